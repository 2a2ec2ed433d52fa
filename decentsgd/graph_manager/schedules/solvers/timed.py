"""A period of matchings for edges that take unequal times.

Talking twice as often halves the disagreement. So the best period, at any pace, is the one with the least
product of its disagreement at one round a step and the mean time of its rounds.
"""

from __future__ import annotations

from collections.abc import Mapping
from operator import itemgetter

import networkx as nx
import numpy as np
import scipy

from decentsgd.graph_manager.graphs.matchings import Edge, decompose
from decentsgd.graph_manager.progress import counting
from decentsgd.graph_manager.schedules.planned import (
    MOST_WEIGHT,
    SWEEP_ENTRIES,
    Choice,
    Planner,
    check_period,
)
from decentsgd.graph_manager.schedules.rounds import Arc
from decentsgd.graph_manager.schedules.solvers.covariance import add_noise
from decentsgd.graph_manager.schedules.solvers.heavy_matching import HeavyMatchings
from decentsgd.graph_manager.schedules.solvers.laplacians import across

CEILINGS = 10
#: A first plan takes the matching with the most gain / time^p, for each of these p. At p = 1 it starves a
#: slow cut: one that is c times slower should be crossed about sqrt(c) times more rarely, and not c times.
THRIFTS = 0.5, 0.75, 0.25
SWEEPS = 4
SHORTEST_PERIOD = 60
#: A period that leaves a slow cut uncrossed is doubled so often at most, and only while sweeps can afford it.
DOUBLINGS = 2


def timed_plan(graph: nx.Graph, seconds: Mapping[Edge, float]) -> list[list[Arc]]:
    """The ``(u, v, weight)`` of each matching of a period that connects the graph."""
    if len(graph) == 1:
        return []
    planner = _TimedPlanner(HeavyMatchings(decompose(graph), len(graph)), seconds)
    count = max(planner.shortest_period(), SHORTEST_PERIOD)
    check_period(graph, count)
    return [choice.pairs() for choice in planner.plan(count)]


class _TimedPlanner(Planner):
    def __init__(self, matchings: HeavyMatchings, seconds: Mapping[Edge, float]) -> None:
        super().__init__(matchings)
        self._times = np.zeros((self.size, self.size))
        self._times[tuple(np.transpose(list(seconds)))] = list(seconds.values())
        self._times = np.maximum(self._times, self._times.T)
        times = self._times[self.u, self.v]
        levels = np.geomspace(times.min(), times.max(), CEILINGS) * (1 + 1e-9)
        #: For each of a few ceilings, the edges that stay below it.
        self._below = [times <= top for top in np.unique([times[times <= level].max() for level in levels])]
        #: What a second is worth in disagreement, during a sweep.
        self._price_of_time = 0.0

    def plan(self, count: int) -> list[Choice]:
        """The best period found, of at least ``count`` matchings."""
        first = self._thrifty(count, THRIFTS[0])
        for _ in range(DOUBLINGS):
            if not self._connects(first) and 2 * count * self.size**2 <= SWEEP_ENTRIES:
                first = self._thrifty(count := 2 * count, THRIFTS[0])
        if not (affordable := SWEEP_ENTRIES // (count * self.size**2)):
            return self._bridged(first)
        others = THRIFTS[1 : affordable // SWEEPS] if len(self._below) > 1 else ()
        # Bridges are a last resort: they leave some ranks alone for a whole period, which slows training.
        plans = [self._bridged(first), *filter(self._connects, (self._thrifty(count, p) for p in others))]
        refined = (self._refined(plan, [1.0] * len(plan), min(SWEEPS, affordable)) for plan in plans)
        return min(refined, key=itemgetter(0))[1]

    def _bridged(self, plan: list[Choice]) -> list[Choice]:
        """With matchings added for the fastest edges that connect it, so that no rank is left out."""
        groups, times = scipy.cluster.hierarchy.DisjointSet(range(self.size)), self._times[self.u, self.v]
        for choice in plan:
            for u, v, _ in choice.pairs():
                groups.merge(u, v)
        needed, plan = np.zeros(len(times), dtype=bool), list(plan)
        for edge in np.argsort(times, kind="stable") if groups.n_subsets > 1 else ():
            needed[edge] = groups.merge(int(self.u[edge]), int(self.v[edge]))
        while needed.any():
            # Edges that are no slower ride along for free.
            edges = self._matchings.choose(self.size * needed + 1.0 * (times <= times[needed].max()))
            plan.append(Choice(self.u[edges], self.v[edges], np.full(len(edges), 0.5)))
            needed[edges] = False
        return plan

    def _thrifty(self, count: int, thrift: float) -> list[Choice]:
        """Two periods of the matchings that gain the most for their time. The first only warms up."""
        covariance, plan = np.zeros((self.size, self.size)), []
        for _ in counting(range(2 * count), "matching"):
            add_noise(covariance, 1.0)
            gains = across(covariance, self.u, self.v)
            offers = [(gains[each].sum() / self._time(each) ** thrift, each) for each in self._offers(gains)]
            edges = max(offers, key=itemgetter(0))[1]
            plan.append(Choice(self.u[edges], self.v[edges], np.full(len(edges), MOST_WEIGHT)))
            covariance = plan[-1].operator(self.size).both(covariance)
        return plan[count:]

    def _offers(self, gains: np.ndarray) -> list[np.ndarray]:
        return [self._matchings.choose(np.where(below, gains, -np.inf)) for below in self._below]

    def _time(self, edges: np.ndarray) -> float:
        return self._times[self.u[edges], self.v[edges]].max()

    def _charge(self, choice: Choice) -> float:
        return self._price_of_time * self._times[choice.u, choice.v].max()

    def _judged(self, plan: list[Choice], noise: list[float]) -> tuple[float, np.ndarray]:
        after_rounds, covariance = super()._judged(plan, noise)
        disagreement = after_rounds + 0.5  # between two rounds, half of the next one's noise has arrived
        time = np.mean([self._times[choice.u, choice.v].max() for choice in plan])
        self._price_of_time = self.size * disagreement / time
        return disagreement * time, covariance
