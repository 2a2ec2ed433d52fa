"""flaws, connected_after and fingerprint, against dense matrices and plain searches."""

from itertools import count

import networkx as nx
import numpy as np
import pytest

from decentsgd.errors import InputError
from decentsgd.graph_manager import (
    Round,
    Schedule,
    build_schedule,
    connected_after,
    fingerprint,
    flaws,
    load_graph,
    relabelled,
)
from decentsgd.graph_manager.schedules.catalog import CATALOG, DIRECTED

SCHEDULES = (*CATALOG, DIRECTED)  # those that need no link figures
RING = Round((rank, (rank + 1) % 4, 0.5) for rank in range(4))
PAIRS = Round.from_matchings([[(0, 1), (2, 3)]], 0.5)
GATHER = Round((rank, 0, 0.25) for rank in (1, 2, 3))
SPREAD = Round((0, rank, 1.0) for rank in (1, 2, 3))


class Own(Schedule):
    size = 4

    def __init__(self, rounds_at):
        self.function, self.calls = rounds_at, 0

    def rounds_at(self, t):
        self.calls += 1
        return self.function(t)


def every(period, round_=RING, otherwise=()):
    return Own(lambda t: [round_] if (t + 1) % period == 0 else otherwise)


def steps_to_connect(schedule):
    used = nx.empty_graph(schedule.size)
    for t in count():
        if nx.is_connected(used):
            return t
        used.add_edges_from(arc[:2] for round_ in schedule.rounds_at(t) for arc in round_.arcs)


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("budget", [1, 0.3, 0.01])
def test_built_in_schedules_are_sound_and_connect_when_they_say(name, budget):
    graph = load_graph("complete" if name == "one-peer" else "ring", 5)
    halves = [nx.Graph([(0, 1), (1, 2), (0, 2), (3, 4)]), nx.Graph([(2, 3)])]
    for graphs in graph, relabelled(graph, 3), halves, nx.empty_graph(1):
        schedule = build_schedule(graphs, name, budget=budget)
        assert flaws(schedule, keep_mean=name != "directed") == []
        assert connected_after(schedule) == steps_to_connect(schedule)


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_tiny_budget_is_practically_silent(name):
    schedule = build_schedule(load_graph("complete", 2), name, budget=1e-9)
    (flaw,) = flaws(schedule)
    assert "practically silent: the ranks first talk at about step 1,000,0" in flaw
    assert connected_after(schedule) == pytest.approx(1e9, rel=1e-4)


@pytest.mark.parametrize("period", [1, 500, 2000])
def test_rare_talk_is_no_flaw(period):
    for schedule in every(period), every(period, otherwise=[PAIRS]):
        assert flaws(schedule) == []
        assert connected_after(schedule) == period


@pytest.mark.parametrize(
    ("rounds", "cause"),
    [
        ([], "it is silent"),
        ([PAIRS], "from rank 0 to rank 2"),
        ([Round([(0, 1, 0), (1, 2, 0), (2, 3, 0)])], "silent"),
    ],
)
def test_ranks_that_never_meet(rounds, cause):
    schedule = Own(lambda t: rounds)
    (flaw,) = flaws(schedule)
    assert "never connects" in flaw and cause in flaw
    assert connected_after(schedule) is None


@pytest.mark.parametrize("rounds", [[GATHER], [SPREAD], [GATHER, SPREAD], [SPREAD, GATHER], [RING, PAIRS]])
@pytest.mark.parametrize("period", [1, 1500])
def test_the_mean_is_kept_when_the_columns_of_a_whole_step_sum_to_one(rounds, period):
    schedule = Own(lambda t: rounds if (t + 1) % period == 0 else [])
    sums = schedule.matrix(period - 1).sum(axis=0)
    if np.allclose(sums, 1):
        assert flaws(schedule) == []
    else:
        (flaw,) = flaws(schedule)
        assert f"after step {period - 1}, rank {sums.argmax()}'s model counts {sums.max():.6g} times" in flaw
    assert flaws(schedule, keep_mean=False) == []


def test_a_table_that_ends_with_its_run_can_be_analysed():
    table = Own(([[RING]] * 10).__getitem__)
    assert flaws(table) == []
    assert fingerprint(table, 10) != fingerprint(Own(([[PAIRS]] * 10).__getitem__), 10)


def test_a_rank_that_does_not_exist_is_refused():
    with pytest.raises(InputError, match="rank 4, but there are 4"):
        flaws(every(1, Round([(0, 4, 0.5)])))


@pytest.mark.parametrize("steps", [0, 10, 777, 10**5 + 3, 10**12])
def test_a_fingerprint_tells_periods_apart_at_a_bounded_cost(steps):
    schedules = [every(period, otherwise=rest) for period in (50, 51, 500) for rest in ([], [PAIRS])]
    assert len({fingerprint(schedule, steps) for schedule in schedules}) == 6
    assert max(schedule.calls for schedule in schedules) < 3300


def test_a_fingerprint_sees_late_changes_and_long_periods():
    late = Own(lambda t: [RING] if t < 70_000 else [PAIRS])
    assert fingerprint(late, 100) == fingerprint(every(1), 100)
    assert fingerprint(late, 70_001) != fingerprint(every(1), 70_001)
    assert fingerprint(every(5000), 22_500) != fingerprint(every(50_000), 22_500)


def test_a_fingerprint_ignores_rounding_and_caching_and_never_changes():
    rebuilt = Own(lambda t: (Round((u, v, w + 1e-13) for u, v, w in RING.arcs),))
    assert fingerprint(rebuilt, 3000) == fingerprint(every(1), 3000) == "2d73586c6e245fef"
    assert fingerprint(every(1, Round((u, v, w + 1e-8) for u, v, w in RING.arcs)), 3000) != "2d73586c6e245fef"
