"""`Gossip.stats` on virtual ranks. A slow rank moves its clock forward, so nothing here is timed."""

import pytest
import torch
from torch import nn

import decentsgd
from decentsgd.algorithms import Choco, DiLoCo, LocalSGD, Mean
from decentsgd.comm import timing

SLOW, LATE_S = 2, 1000.0


def wander(world, steps, slow=None, values=(64, 64), **options):
    """Each rank moves at random. Returns its stats, and the exact disagreement before each step."""
    model, exact = nn.Linear(*values, bias=False), []
    with decentsgd.Gossip(model, **options) as gossip:
        for _ in range(steps):
            model.weight.data += torch.randn_like(model.weight)
            if world.rank == slow:
                timing.set_clock(timing.now() + LATE_S)
            if slow is None:
                exact.append(gossip.disagreement())
            gossip.step()
        return gossip.stats(), exact


def slowest_peers(**options):
    results = decentsgd.simulate(lambda world: wander(world, 6, SLOW, **options), 4)
    return [stats["slowest_peer"] for stats, _ in results], [stats["wait_seconds"] for stats, _ in results]


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "fixed", "graph": "complete"},
        {"schedule": "fixed", "graph": "complete", "overlap": True},
        {"algorithm": Mean(period=2)},
        {"algorithm": Mean(period=2), "overlap": True},
        {"algorithm": LocalSGD(period=2)},
    ],
    ids=str,
)
def test_all_name_the_slow_rank_which_names_nobody(options):
    peers, waits = slowest_peers(**options)
    assert peers == [SLOW, SLOW, -1, SLOW]
    assert waits[SLOW] < LATE_S / 10 and min(waits[:SLOW] + waits[SLOW + 1 :]) > 3 * LATE_S


def test_a_rank_that_never_meets_the_slow_one_names_a_neighbour_that_does():
    (far, *others), _ = slowest_peers(graph="ring", schedule="fixed")
    assert far in (1, 3) and others == [SLOW, -1, SLOW]


def test_an_owner_is_not_blamed_for_the_rank_that_it_waits_for():
    peers, _ = slowest_peers(algorithm=Mean(period=2), values=(2, 2))  # one tile, so only rank 0 owns any
    assert peers == [SLOW, -1, -1, -1]


def test_lateness_that_overlap_hides_is_not_waiting():
    def program(world):
        with decentsgd.Gossip(nn.Linear(4, 4), overlap=True) as gossip:
            for step in range(4):  # rank 1 stays half a step behind
                timing.set_clock(timing.now() + LATE_S * (1.5 if world.rank and not step else 1))
                gossip.step()
            return gossip.stats()

    first, _ = decentsgd.simulate(program, 2)
    assert first["slowest_peer"] == -1 and first["wait_seconds"] < LATE_S / 10


@pytest.mark.parametrize(
    ("options", "steps", "within"),
    [
        ({}, 1, 1.2),
        ({"overlap": True, "values": (300, 200)}, 2, 1.2),
        ({"schedule": "fixed", "graph": "ring"}, 1, 1.2),
        ({"algorithm": Choco("topk:1")}, 1, 1.2),
        ({"algorithm": LocalSGD(period=3)}, 3, 1.2),
        ({"budget": 0, "average_every": 3}, 3, 1.2),
        ({"algorithm": DiLoCo(period=3)}, 3, 1.5),
        ({"algorithm": Mean(period=3)}, 3, 1.5),
    ],
    ids=str,
)
def test_the_estimate_is_near_the_disagreement_before_the_exchange(options, steps, within):
    for stats, exact in decentsgd.simulate(lambda world: wander(world, steps, **options), 4):
        assert 1 / within < stats["disagreement"] / exact[0 if options.get("overlap") else -1] < within


def test_the_estimate_follows_the_run_and_sends_nothing():
    def program(world):
        model = nn.Linear(8, 8)
        with decentsgd.Gossip(model, broadcast=False) as gossip:
            gossip.step()
            early = gossip.stats()
            for _ in range(8):
                gossip.step()
            return early, gossip.stats() if world.rank else None

    early, late = decentsgd.simulate(program, 2)[1]
    assert list(late) == ["steps", "members", "bytes_sent", "wait_seconds", "slowest_peer", "disagreement"]
    assert (late["steps"], late["members"], late["bytes_sent"]) == (9, 2, 9 * 4 * 72)
    assert early["disagreement"] > 0.1 and late["disagreement"] == 0
