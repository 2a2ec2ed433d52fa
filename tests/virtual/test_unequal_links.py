"""Gossip, train and the modelled time on links with figures of their own."""

import networkx as nx
import pytest
import torch

import dense
import toys
from decentsgd import Gossip, InputError, simulate, training
from decentsgd.algorithms import Outer
from decentsgd.graph_manager import build_schedule
from dense import Vector
from networks import seconds_a_step, two_rooms


@pytest.mark.virtual(4)
@pytest.mark.parametrize("overlap", [False, True])
def test_it_follows_the_dense_recurrence_in_the_seconds_given(comm, overlap):
    gossip = Gossip(model := Vector(), two_rooms(), comm_seconds=0.001, overlap=overlap, comm=comm)
    dense.train(gossip, model, comm, range(12))
    gossip.finish()
    dense.assert_row(model, dense.recurrence(gossip.schedule, 4, 12, overlap=overlap), comm)
    spent = seconds_a_step(gossip.schedule, two_rooms(), 8 * dense.LENGTH, 500)
    assert spent == pytest.approx(0.001, rel=0.02)


def build(graph, **options):
    model = Vector(8192, torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return Gossip(model, graph, "link-aware", optimizer=optimizer, **options), model, optimizer


def train(gossip, model, optimizer, rank, until):
    for t in range(gossip.steps, until):
        model.x.grad = model.x.detach() - torch.from_numpy(dense.pull(t, 4, 8192)[rank]).float()
        optimizer.step()
        gossip.step()


def test_the_wire_sets_the_message_and_all_parts_resume_exactly():
    options = {
        "wire": "diff4",
        "outer": Outer(0.7, 0.5),
        "drift": 0.05,
        "overlap": True,
        "comm_seconds": 1e-3,
    }

    def program(world):
        gossip, *rest = whole = build(two_rooms(), **options)
        train(*whole, world.rank, 7)
        resumed = build(two_rooms(), **options)
        resumed[0].load_state_dict(state := gossip.state_dict())
        for each in whole, resumed:
            train(*each, world.rank, 14)
            each[0].finish()
        assert torch.equal(rest[0].x, resumed[1].x) and gossip.bytes_sent
        with pytest.raises(InputError, match=r"saved with schedule .* link figures"):
            build(two_rooms(slow=11), **options)[0].load_state_dict(state)
        return gossip.schedule

    # Four bits a value and the probes, which make a trip of their own.
    spent = seconds_a_step(simulate(program, 4)[0], two_rooms(), 8192 * 4.15 / 8, 3000, trips=2)
    assert spent == pytest.approx(1e-3, rel=0.06)


@pytest.mark.parametrize(("traffic", "seconds"), [(0.02, None), (0.02, 0.1), (1, 3e-4)])
def test_traffic_and_seconds_are_both_ceilings(traffic, seconds):
    def program(world):
        gossip = build(two_rooms(), traffic=traffic, comm_seconds=seconds)[0]
        return gossip.schedule, gossip.choice

    schedule, choice = simulate(program, 4)[0]
    sent = max(sum(len(r.sends(k)) for t in range(3000) for r in schedule.rounds_at(t)) for k in range(4))
    shares = [sent / 3000 * schedule.message.bytes / (1.5 * 4 * 8192) / traffic]
    if seconds:
        shares.append(seconds_a_step(schedule, two_rooms(), schedule.message.bytes, 3000, 2) / seconds)
    assert 0.9 < max(shares) < 1.03
    assert "the diff" in choice


@pytest.mark.virtual(4)
def test_what_cannot_work_is_refused(comm):
    def refused(message, *arguments, **options):
        with pytest.raises(InputError, match=message):
            Gossip(Vector(), *arguments, comm=comm, **options)

    refused("needs comm_seconds", two_rooms(), "link-aware")
    refused("comm_seconds needs the schedule", two_rooms(), "planned", comm_seconds=1)
    refused("needs comm_seconds above 0", two_rooms(), comm_seconds=0)
    refused("between 0 and 1 has no bandwidth_mbit", "ring", comm_seconds=1)
    refused("differ in their graph", two_rooms(slow=1 + comm.rank), comm_seconds=1)


@pytest.mark.virtual(4)
def test_survivors_plan_again_on_the_links_that_are_left(comm, monkeypatch):
    topology = Gossip(Vector(), two_rooms(), comm_seconds=0.001, comm=comm)._engine.exchange.topology
    if comm.rank == 1:  # virtual ranks cannot die, so this one is told that rank 0 has
        alone = {"members": [1, 2, 3], "size": 4, "rank": 1, "patience": 1, "from_first": lambda f, *_: f()}
        monkeypatch.setattr(topology, "_channel", type("Channel", (), alone))
        topology.replan()
        left = nx.convert_node_labels_to_integers(two_rooms().subgraph([1, 2, 3]), ordering="sorted")
        spent = seconds_a_step(topology.schedule, left, 8 * dense.LENGTH, 500)
        assert spent == pytest.approx(0.001, rel=0.02)


def run(out, graph, flags):
    nx.write_gml(graph, path := out.with_suffix(".gml"))
    return training.run(["--out", out, "--graph", path, *f"--virtual 4 --task quadratic {flags}".split()])


def test_train_resumes_exactly_and_only_on_the_same_links(tmp_path, capsys):
    flags = "--comm-seconds 0.001 --compute-ms 2 --eval-every 4 --resume --steps"
    assert (
        run(tmp_path / "a", two_rooms(), f"{flags} 12") == run(tmp_path / "b", two_rooms(), f"{flags} 4") == 0
    )
    assert run(tmp_path / "b", two_rooms(latency=2), f"{flags} 12") == 2
    assert "link figures" in capsys.readouterr().err
    assert run(tmp_path / "b", two_rooms(), f"{flags} 12") == 0
    whole, parts = (toys.metrics(tmp_path / name)[-1] for name in "ab")
    assert (whole["suboptimality"], whole["modelled_s"]) == (parts["suboptimality"], parts["modelled_s"])
    schedule = build_schedule(two_rooms(), "link-aware", seconds=0.001, message_bytes=80)
    assert whole["modelled_s"] == pytest.approx(12 * (0.002 + seconds_a_step(schedule, two_rooms(), 80, 12)))
    assert run(tmp_path / "b", two_rooms(), f"{flags} 16 --comm-seconds 0.002") == 0
    assert "0.002 s of rounds a step" in capsys.readouterr().out


@pytest.mark.parametrize(("latency", "messages"), [(0, 2), (50, 1)])
def test_streaming_cuts_a_model_up_only_where_the_latency_allows(latency, messages):
    def program(world):
        graph = nx.Graph([(0, 1, {"bandwidth_mbit": 10, "latency_ms": latency})])
        gossip, *rest = build(graph, comm_seconds=0.005, overlap=True, drift=0.01)
        train(gossip, *rest, world.rank, 1)
        return len(gossip.state_dict()["slices"])

    assert simulate(program, 2) == [messages] * 2


# A model is 80 bytes, which take 10 ms on the slow links here.
@pytest.mark.parametrize(
    ("flags", "milliseconds"),
    [
        ("", 5 + 1 + 10 + 0.00064),
        ("--link-mbit 0.032", 5 + 1 + 40),
        ("--average-every 1", 5 + 2 + 16),
    ],
)
def test_the_modelled_time_goes_by_the_slowest_edge(flags, milliseconds, tmp_path):
    assert run(tmp_path / "a", two_rooms(0.064), f"--schedule fixed --compute-ms 5 --steps 2 {flags}") == 0
    assert toys.metrics(tmp_path / "a")[-1]["modelled_s"] == pytest.approx(2 * milliseconds / 1000)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--schedule link-aware", "needs --comm-seconds"),
        ("--schedule planned --comm-seconds 1", "--comm-seconds has no effect"),
        ("--comm-seconds 1 --rotate 2", "--rotate has no effect"),
        ("--comm-seconds 1", "between 0 and 3 has bandwidth_mbit -1"),
        ("--compute-ms 1", "between 0 and 3 has bandwidth_mbit -1"),
    ],
)
def test_train_refuses(flags, message, tmp_path, capsys):
    assert run(tmp_path / "a", two_rooms(slow=-1), flags) == 2
    assert message in capsys.readouterr().err
