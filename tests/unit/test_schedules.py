"""Rounds, what all schedules share, and the fixed and one-peer schedules."""

import json
import pickle
from functools import reduce

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decentsgd.errors import InputError
from decentsgd.graph_manager import (
    Round,
    Schedule,
    build_schedule,
    load_graph,
    load_graphs,
    relabelled,
    restore_schedule,
)
from decentsgd.graph_manager.schedules.catalog import CATALOG, DIRECTED

SCHEDULES = (*CATALOG, DIRECTED)  # those that need no link figures


def used_edges(schedule, steps):
    return {edge for t in steps for matching in schedule.matchings_at(t) for edge in matching}


def test_a_round_of_one_way_arcs():
    round_ = Round([(2, 0, 0.25), (1, 0, 0.5), (0, 1, 0.125)])
    assert round_.receives(0) == ((2, 0.25), (1, 0.5))
    assert (round_.sends(0), round_.sends(2), round_.receives(2), round_.sends(3)) == ((1,), (0,), (), ())
    assert round_.matchings == [[(0, 2)], [(0, 1)]]
    assert round_.matrix(3).tolist() == [[0.25, 0.5, 0.25], [0.125, 0.875, 0], [0, 0, 1]]
    with pytest.raises(AttributeError):
        round_.arcs = ()
    with pytest.raises(InputError, match="there are 2 ranks"):
        round_.matrix(2)


def test_a_round_of_matchings_keeps_their_order():
    matchings = [[(0, 3)], [(1, 2)], [(0, 1), (2, 3)]]
    round_ = Round.from_matchings(matchings, 0.25)
    assert round_.matchings == matchings
    assert round_.receives(0) == ((3, 0.25), (1, 0.25))
    assert round_.sends(0) == (3, 1)
    assert {round_} == {Round(round_.arcs)}
    with pytest.raises(InputError, match="twice"):
        Round.from_matchings([[(0, 1)], [(1, 0)]], 0.25)


@pytest.mark.parametrize(
    ("arcs", "message"),
    [
        ([(1, 1, 0.5)], "itself"),
        ([(0, 1, 0.5), (0, 1, 0.1)], "twice"),
        ([(0, 1, float("nan"))], "finite"),
        ([(0, -1, 0.5)], "negative"),
        ([(0, 1)], "an arc is"),
        ([(0.5, 1, 0.5)], "an arc is"),
    ],
)
def test_bad_arcs_are_refused(arcs, message):
    with pytest.raises(InputError, match=message):
        Round(arcs)


def test_a_users_schedule_needs_only_its_rounds():
    first, second = Round.from_matchings([[(0, 1)]], 0.5), Round.from_matchings([[(1, 2)]], 0.5)

    class Mine(Schedule):
        def rounds_at(self, t):
            return [first, second] if t % 4 == 0 else []

    mine = Mine()
    assert (mine.matchings_per_step, mine.graphs, mine.state_dict(), mine.constant) == (0.5, (), None, False)
    assert mine.matchings_at(4) == [[(0, 1)], [(1, 2)]]
    with pytest.raises(InputError, match="size"):
        mine.matrix(0)
    mine.size = 3
    assert (mine.matrix(0) @ [4, 0, 0]).tolist() == [2, 1, 1]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(["fixed", "matcha", "one-peer", "planned", "metropolis", "random-peer"]),
    family=st.sampled_from(["erdos-renyi", "geometric", "star", "ring"]),
    size=st.integers(1, 12),
    copies=st.sampled_from([1, 1, 2]),
    budget=st.floats(0.05, 1),
    seed=st.integers(0, 1000),
)
def test_any_schedule_keeps_the_mean_the_graph_and_the_budget(name, family, size, copies, budget, seed):
    graphs = relabelled(load_graph("complete" if name == "one-peer" else family, size, seed=seed), copies)
    schedule = build_schedule(graphs, name, budget=budget, seed=seed)
    restored = restore_schedule(json.loads(json.dumps(schedule.state_dict())))
    assert restored.state_dict() == schedule.state_dict()
    assert (restored.name, restored.size, restored.budget, restored.seed) == (name, size, budget, seed)
    assert [list(graph.edges) for graph in restored.graphs] == [list(graph.edges) for graph in graphs]

    unpickled = pickle.loads(pickle.dumps(schedule))
    for t in [10**12, *range(12)]:
        assert schedule.rounds_at(t) == restored.rounds_at(t) == unpickled.rounds_at(t)
        assert all(nx.is_matching(graphs[t % copies], set(each)) for each in schedule.matchings_at(t))
        matrix = schedule.matrix(t)
        np.testing.assert_allclose([matrix.sum(axis=0), matrix.sum(axis=1)], 1)
        for round_ in schedule.rounds_at(t):
            heard = {(source, rank, w) for rank in range(size) for source, w in round_.receives(rank)}
            assert heard == set(round_.arcs)
            assert {arc[:2] for arc in heard} == {
                (rank, to) for rank in range(size) for to in round_.sends(rank)
            }

    full = build_schedule(graphs, name if "peer" in name else "fixed").matchings_per_step
    assert budget * full * 0.99 <= schedule.matchings_per_step <= budget * full + 1e-6
    counted = np.mean([len(schedule.matchings_at(t)) for t in range(400)])
    assert counted == pytest.approx(schedule.matchings_per_step, abs=0.3 if name == "matcha" else 0.07)


def test_the_default_schedule():
    assert build_schedule(load_graph("ring", 3)).name == "one-peer"
    assert build_schedule(load_graph("ring", 4)).name == "planned"
    assert build_schedule([load_graph("complete", 4), load_graph("ring", 4)]).name == "planned"


@pytest.mark.parametrize("name", SCHEDULES)
def test_one_rank_has_no_rounds(name):
    schedule = build_schedule(load_graph("complete", 1), name)
    assert not schedule.rounds_at(0) and schedule.matchings_per_step == 0


@pytest.mark.parametrize(
    ("name", "graph", "size", "budget", "constant"),
    [
        ("fixed", "ring", 5, 0.3, True),
        ("matcha", "ring", 5, 1, True),
        ("matcha", "ring", 5, 0.5, False),
        ("one-peer", "complete", 2, 0.5, True),
        ("one-peer", "complete", 4, 1, False),
        ("planned", "ring", 5, 1, False),
    ],
)
def test_constant_means_one_matrix(name, graph, size, budget, constant):
    schedule = build_schedule(load_graph(graph, size), name, budget=budget)
    assert schedule.constant == constant
    assert (len({round_ for t in range(30) for round_ in schedule.rounds_at(t)}) == 1) == constant


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "fastest"}, "choose from fixed, matcha"),
        ({"name": "one-peer"}, "needs a complete graph"),
        ({"seed": 0.5}, "seed"),
        *(({"budget": budget}, "budget") for budget in (-1, 1.5, float("nan"), "0.5")),
        ({"graph": []}, "one size"),
        ({"graph": [nx.path_graph(3), nx.path_graph(4)]}, "one size"),
        ({"graph": nx.empty_graph(2)}, "disconnected"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        build_schedule(**{"graph": nx.path_graph(3), **options})


def test_a_state_is_replayed_not_solved_again():
    schedule = build_schedule(nx.path_graph(2), "matcha")
    state = schedule.state_dict()
    state["alpha"] = 0.125
    assert restore_schedule(state).matrix(0)[0, 1] == 0.125
    assert schedule.state_dict()["alpha"] == pytest.approx(0.5)
    with pytest.raises(InputError, match="upgrade"):
        restore_schedule(state | {"format_version": 2})
    with pytest.raises(InputError, match="damaged"):
        restore_schedule({"format_version": 1, "kind": "matcha"})


def test_fixed_is_the_best_constant_weight_and_is_not_clipped():
    graph = load_graph("star", 8)
    expected = np.eye(8) - 2 / (1 + 8) * nx.laplacian_matrix(graph).toarray()
    np.testing.assert_allclose(build_schedule(graph, "fixed").matrix(3), expected, atol=1e-14)
    assert expected[0, 0] < 0


@pytest.mark.parametrize(
    ("budget", "steps"), [(0.1, [9, 19]), (1 / 3, [2, 5, 8, 11, 14, 17]), (0.3, [3, 6, 9, 13, 16, 19])]
)
@pytest.mark.parametrize("name", ["fixed", "one-peer"])
def test_a_budget_spaces_the_full_schedules_steps_evenly(name, budget, steps):
    full, thinned = (build_schedule(load_graph("complete", 5), name, budget=b) for b in (1, budget))
    assert [t for t in range(20) if thinned.rounds_at(t)] == steps
    assert [thinned.rounds_at(t) for t in steps] == [full.rounds_at(t) for t in range(len(steps))]


def test_one_peer_reaches_the_exact_mean_with_one_partner_a_round():
    lengths = {}
    for size in *range(2, 66), 85, 127, 128, 129:
        schedule = build_schedule(load_graph("complete", size))
        lengths[size] = len(schedule.rounds)
        assert all(len(schedule.matchings_at(t)) == 1 for t in range(lengths[size]))
        cycle = reduce(np.matmul, [schedule.matrix(t) for t in reversed(range(lengths[size]))])
        np.testing.assert_allclose(cycle, 1 / size, atol=1e-14)
    assert [lengths[size] for size in (3, 5, 6, 7, 8, 12, 24, 25)] == [3, 5, 4, 5, 3, 5, 6, 9]


@pytest.mark.parametrize("name", ["fixed", "matcha", "planned"])
@pytest.mark.parametrize(("copies", "budget"), [(2, 1), (2, 0.5), (3, 1 / 3), (2, 0.05)])
def test_in_a_rotation_every_graph_gets_its_turn(name, copies, budget):
    graphs = relabelled(load_graph("ring", 6), copies)
    schedule = build_schedule(graphs, name, budget=budget)
    for index, graph in enumerate(graphs):
        assert used_edges(schedule, range(index, 600, copies)) == set(graph.edges)


def test_a_rotation_spreads_a_low_budget_out():
    schedule = build_schedule(relabelled(load_graph("ring", 6), 3), "fixed", budget=0.1)
    assert set(np.diff([t for t in range(300) if schedule.rounds_at(t)])) <= set(range(8, 15))


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "directed"])
@pytest.mark.parametrize("budget", [1, 0.4])
def test_graphs_that_are_connected_only_together(name, budget):
    islands = [(0, 5), (1, 2), (1, 6), (2, 6), (3, 4)] + [(4, 7)] * (name != "one-peer")
    graphs = load_graphs([nx.Graph(islands), nx.Graph([(0, 1), (2, 3), (5, 7)])], 8)
    assert sorted(graphs[0].edges) == sorted(islands)
    schedule = build_schedule(graphs, name, budget=budget)
    restored = restore_schedule(json.loads(json.dumps(schedule.state_dict())))
    for index, graph in enumerate(graphs):
        assert used_edges(schedule, range(index, 200, 2)) <= set(graph.edges)
    for t in range(20):
        assert restored.rounds_at(t) == schedule.rounds_at(t)
        assert all(nx.is_matching(graphs[t % 2], set(each)) for each in schedule.matchings_at(t))
        for round_ in schedule.rounds_at(t):
            assert {(u, v, w) for v in range(8) for u, w in round_.receives(v)} == set(round_.arcs)
            assert {(u, v) for u in range(8) for v in round_.sends(u)} == {arc[:2] for arc in round_.arcs}
    product = reduce(np.matmul, [schedule.matrix(t) for t in reversed(range(600))])
    np.testing.assert_allclose(product, 1 / 8, atol=1e-6)


def test_the_sides_of_a_cube_in_turn_give_the_exact_mean():
    schedule = build_schedule([nx.Graph((u, u ^ bit) for u in range(8)) for bit in (1, 2, 4)])
    assert (schedule.name, schedule.matchings_per_step) == ("one-peer", 1)
    np.testing.assert_allclose(schedule.matrix(2) @ schedule.matrix(1) @ schedule.matrix(0), 1 / 8)
    with pytest.raises(InputError, match="even together, the 2 graphs are disconnected"):
        build_schedule(schedule.graphs[:2])


def test_a_state_may_have_fields_that_this_version_does_not_know():
    def extended(value):
        if isinstance(value, dict):
            return {key: extended(item) for key, item in value.items()} | {"later": 1}
        return [extended(item) for item in value] if isinstance(value, list) else value

    for name in SCHEDULES:
        schedule = build_schedule([nx.complete_graph(3)] * 2, name, budget=0.5)
        restored = restore_schedule(extended(schedule.state_dict()))
        assert [restored.rounds_at(t) for t in range(20)] == [schedule.rounds_at(t) for t in range(20)]
        assert len(restored.graphs) == 2
