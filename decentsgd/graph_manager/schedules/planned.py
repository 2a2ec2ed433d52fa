"""The planned schedule: MATCHA's budget of matchings, spent where they remove the most disagreement.

A first plan follows the covariance C of the disagreement and always takes a heavy matching. Sweeps of policy
iteration then replace each matching and its weights by better ones, judged by what the rest of the endlessly
repeated plan makes of the result. That also smooths the seam between two periods.
"""

from __future__ import annotations

from fractions import Fraction
from math import ceil
from operator import itemgetter
from typing import NamedTuple

import networkx as nx
import numpy as np

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.matchings import decompose
from decentsgd.graph_manager.progress import counting
from decentsgd.graph_manager.schedules.cycle import Cycle, as_fraction, cycle_state
from decentsgd.graph_manager.schedules.solvers.covariance import Operator, add_noise, gaps, steady_state
from decentsgd.graph_manager.schedules.solvers.heavy_matching import HeavyMatchings
from decentsgd.graph_manager.schedules.solvers.laplacians import across

# A weight above 1/2 makes a pair overshoot, which carries news along a path faster. It also gives the round
# the eigenvalue 1 - 2w, which lowers the stable learning rate. Past 0.6 little more is gained.
LEAST_WEIGHT, MOST_WEIGHT = 0.25, 0.6
#: Sweeps find a local optimum, so where they are cheap there is a first plan for each of these.
FIRST_WEIGHTS = MOST_WEIGHT, 0.5
#: A sweep keeps an n x n matrix for each matching. All sweeps together get this many numbers (256 MiB).
SWEEP_ENTRIES = 2**25
SWEEPS = 3
SHORTEST_PERIOD = 24
#: Of a period's matchings together. Each takes some 400 bytes.
MAX_PAIRS = 3_000_000


class Choice(NamedTuple):
    """One matching of a plan."""

    u: np.ndarray
    v: np.ndarray
    weights: np.ndarray

    def operator(self, size: int) -> Operator:
        return Operator(np.append(self.u, self.v), np.append(self.v, self.u), np.tile(self.weights, 2), size)

    def pairs(self) -> list[tuple[int, int, float]]:
        return sorted(zip(self.u.tolist(), self.v.tolist(), self.weights.tolist(), strict=True))


def build_planned(graph: nx.Graph, budget: float, seed: int) -> Cycle:
    if len(graph) == 1:
        return Cycle(cycle_state("planned", graph, budget, seed, [], Fraction(0)))
    split = decompose(graph)
    allowed = as_fraction(budget) * len(split)
    planner = Planner(HeavyMatchings(split, len(graph)))
    least = max(ceil(allowed), planner.shortest_period())
    while True:
        # Of the lengths on offer, the first whose whole number of steps wastes least of the budget.
        count = max(range(least, 2 * least), key=lambda k: Fraction(k, ceil(k / allowed)))
        check_period(graph, count)
        rate = Fraction(count, ceil(count / allowed))
        steps = gaps(count, rate)
        longest = max(steps)
        if plan := planner.best([gap / longest for gap in steps]):
            return Cycle(cycle_state("planned", graph, budget, seed, [[each.pairs()] for each in plan], rate))
        least *= 2  # disagreement across an unused cut grows without bound, so a longer plan will cross it


def check_period(graph: nx.Graph, count: int) -> None:
    widest = min(len(graph) // 2, 2 * len(nx.maximal_matching(graph)))  # no matching has more pairs
    if count * widest > MAX_PAIRS:
        raise InputError(
            f"a plan for {graph.name} needs {count:,} matchings of up to {widest:,} pairs, and the limit is "
            f"{MAX_PAIRS:,} pairs in all; use a graph with smaller hubs, or the fixed schedule"
        )


class Planner:
    """``noise[k]`` is the noise that arrives between matching k - 1 of the period and matching k."""

    def __init__(self, matchings: HeavyMatchings) -> None:
        self._matchings = matchings
        self.size, self.u, self.v = matchings.size, matchings.u, matchings.v

    def shortest_period(self) -> int:
        """Long enough for a hub to serve all that depend on it several times."""
        ends, others = np.append(self.u, self.v), np.append(self.v, self.u)
        dependants = np.bincount(ends, 1 / np.bincount(ends)[others]).max()
        return max(round(6 * dependants), SHORTEST_PERIOD)

    def best(self, noise: list[float]) -> list[Choice] | None:
        """The best plan found, or None if the period is too short for it to connect the graph."""
        affordable = SWEEP_ENTRIES // (len(noise) * self.size**2)
        plans = [self._greedy(noise, weight) for weight in FIRST_WEIGHTS[: max(1, affordable // SWEEPS)]]
        plans = [plan for plan in plans if self._connects(plan)]
        if plans and affordable:
            refined = [self._refined(plan, noise, min(SWEEPS, affordable)) for plan in plans]
            return min(refined, key=itemgetter(0))[1]
        return plans[0] if plans else None

    def _greedy(self, noise: list[float], weight: float) -> list[Choice]:
        """Two periods of heavy matchings, of which the first only warms the covariance up."""
        covariance, plan = np.zeros((self.size, self.size)), []
        for amount in counting(noise * 2, "matching"):
            add_noise(covariance, amount)
            edges = self._matchings.choose(across(covariance, self.u, self.v))
            plan.append(Choice(self.u[edges], self.v[edges], np.full(len(edges), weight)))
            covariance = plan[-1].operator(self.size).both(covariance)
        return plan[len(noise) :]

    def _connects(self, plan: list[Choice]) -> bool:
        used = nx.empty_graph(self.size)
        used.add_edges_from((u, v) for choice in plan for u, v, _ in choice.pairs())
        return nx.is_connected(used)

    def _refined(self, plan: list[Choice], noise: list[float], sweeps: int) -> tuple[float, list[Choice]]:
        """The steady disagreement and the plan, after those of the sweeps that improve it."""
        value, covariance = self._judged(plan, noise)
        for _ in range(sweeps):
            better = self._sweep(plan, noise, covariance)
            if not self._connects(better):
                break
            reached, covariance = self._judged(better, noise)
            if not reached < value:
                break
            plan, value = better, reached
        return value, plan

    def _judged(self, plan: list[Choice], noise: list[float]) -> tuple[float, np.ndarray]:
        """What is to be made small, and the covariance at the end of a period. A sweep may follow."""
        return steady_state([choice.operator(self.size) for choice in plan], noise, self.size)

    def _offers(self, gains: np.ndarray) -> list[np.ndarray]:
        """The edges of the matchings that are worth a try."""
        return [self._matchings.choose(gains)]

    def _charge(self, choice: Choice) -> float:
        """What a matching costs, in the units of its gain. Here all cost the same."""
        return 0.0

    def _sweep(self, plan: list[Choice], noise: list[float], covariance: np.ndarray) -> list[Choice]:
        # Leaving C behind after a matching adds trace(P C) to all later steps together. The matchings are
        # symmetric, so P obeys the covariance's own recurrence, run backwards.
        operators = [choice.operator(self.size) for choice in reversed(plan)]
        following = [*noise[1:], noise[0]][::-1]
        _, price = steady_state(operators, following, self.size)
        prices = []
        for operator, amount in zip(operators, following, strict=True):
            add_noise(price, amount)
            prices.append(price.copy())
            price = operator.both(price)

        better = []
        for choice, amount in zip(plan, noise, strict=True):
            add_noise(covariance, amount)
            better.append(self._improved(choice, covariance, prices.pop()))
            covariance = better[-1].operator(self.size).both(covariance)
        return better

    def _improved(self, choice: Choice, covariance: np.ndarray, price: np.ndarray) -> Choice:
        """The matching at hand or a new one, whichever leaves less of ``trace(P W C W^T)``."""
        product = covariance @ price
        product = (product + product.T) / 2
        # On its own, an edge with weight w gains 2 w slope - w^2 curvature.
        slope = across(product, self.u, self.v)
        curvature = across(covariance, self.u, self.v) * across(price, self.u, self.v)
        weights = np.clip(slope / np.maximum(curvature, 1e-12), LEAST_WEIGHT, MOST_WEIGHT)
        offers = self._offers(weights * (2 * slope - weights * curvature))
        rivals = choice, *(Choice(self.u[edges], self.v[edges], weights[edges]) for edges in offers)
        tuned = (_tuned(rival, covariance, price, product) for rival in rivals)
        return max(tuned, key=lambda each: each[0] - self._charge(each[1]))[1]


def _tuned(
    choice: Choice, covariance: np.ndarray, price: np.ndarray, product: np.ndarray
) -> tuple[float, Choice]:
    """A matching's gain, and its weights fitted jointly: a few safe gradient steps on a quadratic."""
    u, v, weights = choice

    def between(matrix: np.ndarray) -> np.ndarray:
        images = matrix[u] - matrix[v]
        return images.take(u, axis=1) - images.take(v, axis=1)

    slope, curvature = across(product, u, v), between(covariance) * between(price)
    damping = np.abs(curvature).sum(axis=1) + 1e-12
    for _ in range(4):
        weights = np.clip(weights + (slope - curvature @ weights) / damping, LEAST_WEIGHT, MOST_WEIGHT)
    return weights @ (2 * slope - curvature @ weights), Choice(u, v, weights)
