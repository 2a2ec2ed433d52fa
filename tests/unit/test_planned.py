"""The planned schedule's promises, the measure behind them, and the default schedules under overlap."""

import statistics

import networkx as nx
import numpy as np
import pytest

from decentsgd.graph_manager import build_schedule, load_graph
from decentsgd.graph_manager.analysis.disagreement import steady_disagreement
from decentsgd.graph_manager.schedules import planned

BUDGETS = 0.1, 0.25, 0.5
OTHER_GRAPHS = {
    "triangle": nx.cycle_graph(3),
    "diamond": nx.diamond_graph(),  # its heaviest edge blocks both of its perfect matchings
    "star": nx.star_graph(7),
    "tree": nx.balanced_tree(3, 2),
    "barbell": nx.barbell_graph(4, 3),
    "ring": nx.cycle_graph(24),
    "florentine": nx.florentine_families_graph(),
}


def advantage(graph, budget):
    matcha, ours = (build_schedule(graph, name, budget=budget) for name in ("matcha", "planned"))
    assert ours.matchings_per_step <= matcha.matchings_per_step + 1e-6
    return steady_disagreement(matcha) / steady_disagreement(ours)


@pytest.mark.parametrize(
    ("name", "graph", "size", "budget", "steps", "tolerance"),
    [
        ("fixed", "graph0", 8, 0.3, 100, 1e-6),
        ("one-peer", "complete", 6, 0.75, 160, 1e-6),
        ("planned", "graph0", 8, 0.1, 240, 1e-6),
        ("planned", "star", 17, 0.5, 120, 1e-6),
        ("matcha", "graph0", 8, 0.5, 10_000, 0.04),
    ],
)
def test_steady_disagreement_is_the_limit_of_the_recurrence(name, graph, size, budget, steps, tolerance):
    schedule = build_schedule(load_graph(graph, size), name, budget=budget)
    covariance, traces = np.zeros((size, size)), []
    for t in range(600 + steps):
        w = schedule.matrix(t)
        covariance = w @ (covariance + np.eye(size) - 1 / size) @ w.T
        traces.append(np.trace(covariance) / size)
    assert steady_disagreement(schedule) == pytest.approx(np.mean(traces[600:]), rel=tolerance)


def test_planned_beats_matcha_on_the_papers_graphs():
    ratios = [advantage(load_graph(f"graph{index}"), budget) for index, budget in enumerate(BUDGETS * 2)]
    assert min(ratios) >= 1.5
    assert statistics.median(ratios) >= 3


@pytest.mark.parametrize("name", OTHER_GRAPHS)
def test_planned_beats_matcha_elsewhere(name):
    assert min(advantage(OTHER_GRAPHS[name], budget) for budget in (0.1, 0.5)) >= 1.5


def test_sweeps_improve_on_the_first_plan_which_is_good_alone(monkeypatch):
    graph = load_graph("graph4")
    refined = advantage(graph, 0.25)
    monkeypatch.setattr(planned, "SWEEP_ENTRIES", 0)
    assert 1.5 <= advantage(graph, 0.25) < refined


def test_a_plan_is_deterministic_and_spends_whole_matchings_evenly():
    first, second = (build_schedule(load_graph("graph0"), budget=0.5) for _ in range(2))
    assert first.state_dict() == second.state_dict()
    assert [len(first.rounds_at(t)) for t in range(200)] == [2, 3] * 100
    assert all(len(round_.matchings) == 1 for round_ in first.rounds)


@pytest.mark.parametrize(
    ("graph", "budget"),
    [(nx.star_graph(26), 1e-3), (nx.barbell_graph(9, 2), 1e-200), (nx.lollipop_graph(12, 1), 1e-3)],
)
def test_information_crosses_the_graph_at_any_budget(graph, budget):
    schedule = build_schedule(graph, "planned", budget=budget)
    steps = [
        (k + 1) * schedule.rate.denominator // schedule.rate.numerator for k in range(len(schedule.rounds))
    ]
    used = nx.Graph(
        edge for t in steps for s in (t - 1, t) for each in schedule.matchings_at(s) for edge in each
    )
    assert len(used) == len(graph) and nx.is_connected(used)


def test_a_period_too_short_to_connect_the_graph_is_lengthened(monkeypatch):
    monkeypatch.setattr(planned.Planner, "shortest_period", lambda self: 1)
    schedule = build_schedule(nx.star_graph(10), "planned", budget=0.1)
    assert {edge for t in range(100) for [edge] in schedule.matchings_at(t)} == set(nx.star_graph(10).edges)


def final_error(schedule, overlap):
    """Momentum SGD on quadratics whose lr * curvature spans 0.01 to 0.4, from a start 1 apart."""
    rates = np.array([0.01, 0.03, 0.1, 0.2, 0.3, 0.4])
    x = np.random.default_rng(0).normal(size=(schedule.size, len(rates)))
    momentum, matrices = np.zeros_like(x), {}
    for t in range(400):
        rounds = schedule.rounds_at(t)
        w = matrices[rounds] if rounds in matrices else matrices.setdefault(rounds, schedule.matrix(t))
        momentum = 0.9 * momentum + x
        x = w @ x - rates * momentum if overlap else w @ (x - rates * momentum)
    return np.abs(x).max()


def test_one_peer_trains_with_overlap_on_any_size():
    for size in *range(2, 34), 47, 63, 65, 85, 127, 129:
        schedule = build_schedule(load_graph("complete", size))
        assert max(final_error(schedule, overlap) for overlap in (False, True)) < 1e-3, size


@pytest.mark.parametrize(("graph", "size"), [("graph0", 8), ("graph1", 16), ("ring", 32), ("star", 8)])
def test_planned_trains_with_overlap_where_fixed_diverges(graph, size):
    schedule = build_schedule(load_graph(graph, size))
    assert max(final_error(schedule, overlap) for overlap in (False, True)) < 1e-3
    half = build_schedule(load_graph(graph, size), budget=0.5)
    assert final_error(half, overlap=True) < 1e-3
    if graph in ("graph1", "ring"):
        assert final_error(build_schedule(load_graph(graph, size), "fixed"), overlap=True) > 1
