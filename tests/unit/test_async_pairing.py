"""The pairing protocol under any order of events, with no thread and no clock; and the flags of --async."""

import random
from collections import Counter, defaultdict, deque
from functools import partial

import networkx as nx
import pytest

import decentsgd
from decentsgd import InputError
from decentsgd.asynchronous.pairing import PATIENCE, Control, Pairing
from decentsgd.training.methods.building import method_name
from decentsgd.training.options.command_line import parse
from dense import Vector


class Network:
    """Messages keep their order on each link. An exchange can end only if each is the other's partner."""

    def __init__(self, graph, seed=0):
        self.links, self.met = defaultdict(deque), Counter()
        self.ranks = [Pairing(rank, graph[rank], seed, partial(self._send, rank)) for rank in sorted(graph)]
        self._ending = set()

    def _send(self, source, target, message):
        self.links[source, target].append(message)

    def deliver(self, source, target):
        self.ranks[target].hear(source, self.links[source, target].popleft())

    def deliver_all(self):
        while link := next((link for link, messages in self.links.items() if messages), None):
            self.deliver(*link)

    def exchange(self, low, high):
        self.met[low, high] += 1
        self._ending |= {low, high}

    def release(self, rank):
        self._ending.discard(rank)
        self.ranks[rank].release()

    def events(self, asking):
        ranks = self.ranks
        events = [partial(self.deliver, *link) for link, messages in self.links.items() if messages]
        events += [partial(self.release, rank) for rank in sorted(self._ending)]
        for rank, each in enumerate(ranks):
            peer = each.partner
            if peer is not None and rank < peer and ranks[peer].partner == rank:
                events += [] if {rank, peer} & self._ending else [partial(self.exchange, rank, peer)]
            events += [each.ask] if each.free and asking else []
        return events


GRAPHS = {
    "triangle": nx.cycle_graph(3),
    "ring of 5": nx.cycle_graph(5),
    "star": nx.star_graph(5),
    "star around the last": nx.relabel_nodes(nx.star_graph(5), {0: 5, 5: 0}),
    "barbell": nx.barbell_graph(3, 0),
    "complete": nx.complete_graph(5),
}


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("seed", range(2))
def test_no_order_of_events_deadlocks_and_every_link_is_used(name, seed):
    network, chance = Network(GRAPHS[name], seed), random.Random(seed)
    for _ in range(4000):
        events = network.events(asking=True)
        # Exchanges last long, so that ranks are mostly busy, and insist.
        chance.choices(events, [0.02 if getattr(e, "func", 0) == network.exchange else 1 for e in events])[
            0
        ]()
    for rank in network.ranks:
        rank.quiet = True
    for _ in range(500):
        if events := network.events(asking=False):
            chance.choice(events)()
    assert all(rank.free for rank in network.ranks) and not any(network.links.values())
    assert network.met.keys() == {tuple(sorted(edge)) for edge in GRAPHS[name].edges}


def test_ranks_that_always_ask_around_an_odd_ring_at_the_same_time_still_meet():
    network = Network(nx.cycle_graph(3, nx.DiGraph))  # each knows only the next
    for _ in range(PATIENCE):
        assert all(rank.free for rank in network.ranks)
        for rank in network.ranks:
            rank.ask()
        for message in (Control.ASK, Control.NO):
            for link in [
                link for link, messages in network.links.items() if messages and messages[0] is message
            ]:
                network.deliver(*link)
    network.deliver_all()
    assert any(rank.partner is not None for rank in network.ranks)


@pytest.mark.parametrize(("asker", "busy"), [(0, 1), (1, 0)])
def test_a_neighbour_that_always_comes_at_a_bad_time_is_served_at_last(asker, busy):
    network = Network(nx.DiGraph([(asker, busy), (busy, 2)]))
    for _ in range(PATIENCE + 1):
        if network.ranks[busy].free:
            network.ranks[busy].ask()
            network.deliver_all()
            network.ranks[asker].ask()
            network.deliver_all()
            assert (network.ranks[busy].partner, network.ranks[asker].partner) == (2, None)
            network.release(2)
            network.release(busy)
            network.deliver_all()
    assert (network.ranks[busy].partner, network.ranks[asker].partner) == (asker, busy)


def test_a_rank_that_leaves_answers_a_question():
    network = Network(nx.path_graph(2))
    network.ranks[0].ask()
    network.ranks[0].hear(1, Control.LEAVING)
    network.ranks[0].ask()
    assert network.ranks[0].free


def test_a_paused_rank_refuses_and_is_never_insisted_on():
    network = Network(nx.path_graph(2))
    network.ranks[1].paused = True
    for _ in range(2 * PATIENCE):
        network.ranks[0].ask()
        network.deliver_all()
        assert all(rank.free for rank in network.ranks)


def test_virtual_ranks_are_refused():
    with pytest.raises(InputError, match="needs mpirun or torchrun"):
        decentsgd.simulate(lambda world: decentsgd.AsyncGossip(Vector()), 2)


@pytest.mark.parametrize(
    "flags",
    [
        *(
            "--traffic 0.1",
            "--schedule matcha",
            "--budget 0.5",
            "--overlap",
            "--average-every 5",
            "--sites 2",
        ),
        *("--drift 0.1", "--outer-lr 0.5", "--plan plan.json", "--deterministic", "--graph ring --rotate 2"),
        *("--algorithm choco", "--algorithm ddp", "--stages 2", "--survive", "--virtual 4"),
    ],
)
def test_flags_that_cannot_go_with_async_are_refused_by_name(flags):
    with pytest.raises(InputError) as refusal:
        parse(["--async", *flags.split()])
    assert "--async" in str(refusal.value) and flags.rpartition("--")[2].split()[0] in str(refusal.value)


def test_a_config_file_asks_for_it_as_the_flag_does(tmp_path):
    (tmp_path / "run.toml").write_text("async = true\nwire = 'diff4'\n")
    options = parse(["--config", str(tmp_path / "run.toml")]).options
    assert options == parse(["--async", "--wire", "diff4"]).options
    assert method_name(options) == "asynchronous gossip, diff4 wire"
