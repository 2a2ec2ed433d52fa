"""MATCHA's solution, against published values, known optima and an independent solver."""

import itertools

import networkx as nx
import numpy as np
import pytest
from scipy.optimize import linprog

from decentsgd.graph_manager import build_schedule, load_graph

HARD_GRAPHS = {
    "two": nx.path_graph(2),
    "path": nx.path_graph(40),
    "star": nx.star_graph(30),
    "wheel": nx.wheel_graph(12),
    "tree": nx.random_labeled_tree(40, seed=1),
    "barbell": nx.barbell_graph(8, 4),
    "lollipop": nx.lollipop_graph(12, 12),
    "karate": nx.karate_club_graph(),
    "complete": nx.complete_graph(21),
    "dense": nx.gnp_random_graph(30, 0.9, seed=0),
}


def laplacians(schedule):
    stack = np.zeros((len(schedule.matchings), schedule.size, schedule.size))
    for laplacian, matching in zip(stack, schedule.matchings, strict=True):
        for edge in matching:
            laplacian[np.ix_(edge, edge)] = [[1, -1], [-1, 1]]
    return stack


def lambda2(schedule):
    return np.linalg.eigvalsh(np.tensordot(schedule.probabilities, laplacians(schedule), 1))[1]


@pytest.mark.parametrize(
    ("name", "budget", "expected"),
    [
        ("graph0", 0.1, (0.11224, 0.5621, 0.9368)),
        ("graph0", 0.5, (0.56120, 0.3964, 0.6440)),
        ("graph0", 1, (0.67002, 0.2857, 0.6538)),
        ("graph1", 0.25, (0.03487, 0.5760, 0.9769)),
        ("graph2", 0.5, (0.52312, 0.2534, 0.7577)),
        ("graph3", 0.25, (0.93872, 0.3099, 0.5946)),
        ("graph4", 0.5, (0.66779, 0.2831, 0.6755)),
        ("graph5", 0.5, (0.29289, 0.6074, 0.7839)),
    ],
)
def test_the_values_of_a_conic_solver(name, budget, expected):
    schedule = build_schedule(load_graph(name), "matcha", budget=budget)
    assert lambda2(schedule) == pytest.approx(expected[0], abs=1e-5)
    assert (schedule.alpha, schedule.rho) == pytest.approx(expected[1:], abs=1e-4)


@pytest.mark.parametrize("name", HARD_GRAPHS)
def test_the_answer_is_feasible_and_meets_its_bound(name):
    for budget in 1e-12, 0.01, 0.3, 0.7, 0.999999:
        schedule = build_schedule(HARD_GRAPHS[name], "matcha", budget=budget)
        p = schedule.probabilities
        assert p.min() >= 0 and p.max() <= 1 and p.sum() <= budget * len(p) * (1 + 1e-9)
        assert lambda2(schedule) == pytest.approx(schedule.lambda2, rel=1e-9, abs=0)
        assert schedule.lambda2_bound == pytest.approx(schedule.lambda2, rel=1e-5, abs=0)


@pytest.mark.parametrize("name", ["path", "tree", "barbell", "wheel"])
@pytest.mark.parametrize("budget", [0.05, 0.6])
def test_cutting_planes_bracket_the_answer_and_its_bound(name, budget):
    schedule = build_schedule(HARD_GRAPHS[name], "matcha", budget=budget)
    stack = laplacians(schedule)
    count = len(stack)
    p, cuts, low, high = np.full(count, budget), [], 0, np.inf
    while high - low > 1e-5:
        values, vectors = np.linalg.eigh(np.tensordot(p, stack, 1) + 100 / schedule.size)
        low = max(low, values[0])
        cuts += [[*-(v @ stack @ v), 1] for v in vectors.T[:5]]
        rows, limits = [*cuts, [1] * count + [0]], [0] * len(cuts) + [budget * count]
        *p, high = linprog([0] * count + [-1], rows, limits, bounds=(0, 1)).x
    assert low - 1e-5 <= schedule.lambda2 <= high + 1e-7
    assert schedule.lambda2_bound >= low - 1e-9


@pytest.mark.parametrize("budget", [1e-4, 0.3, 1])
def test_alpha_minimises_the_expectation_over_all_draws(budget):
    schedule = build_schedule(load_graph("graph0"), "matcha", budget=budget)
    p, stack = schedule.probabilities, laplacians(schedule)

    def rho(alpha):
        expected = np.zeros((8, 8))
        for on in itertools.product([0, 1], repeat=len(p)):
            w = np.eye(8) - alpha * np.tensordot(on, stack, 1)
            expected += np.prod(np.where(on, p, 1 - p)) * w @ w
        return np.linalg.eigvalsh(expected - 1 / 8)[-1]

    assert rho(schedule.alpha) == pytest.approx(schedule.rho, abs=1e-12)
    assert schedule.rho < min(rho(schedule.alpha - 1e-4), rho(schedule.alpha + 1e-4))


def test_matchings_are_drawn_independently_with_their_probabilities():
    schedule = build_schedule(load_graph("graph4"), "matcha", budget=0.4, seed=3)
    drawn = map(schedule.matchings_at, range(4000))
    on = np.array([[matching in step for matching in schedule.matchings] for step in drawn], dtype=float)
    p = schedule.probabilities
    np.testing.assert_allclose(on.mean(axis=0), p, atol=0.03)
    np.testing.assert_allclose(np.cov(on.T), np.diag(p * (1 - p)), atol=0.02)
    expected = np.eye(16) - schedule.alpha * np.tensordot(on[7], laplacians(schedule), 1)
    np.testing.assert_allclose(schedule.matrix(7), expected, atol=1e-14)


def test_the_draws_depend_on_the_seed_and_never_change():
    """A checkpoint continues with these draws in every later version."""

    def draws(seed):
        schedule = build_schedule(nx.path_graph(2), "matcha", budget=0.5, seed=seed)
        return "".join(str(len(schedule.rounds_at(t))) for t in range(24))

    assert draws(0) == "011100011010010111000001" != draws(1)
