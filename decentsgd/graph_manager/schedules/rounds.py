"""A round: one simultaneous exchange, described by who hears whom with which weight."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, count

import numpy as np

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.matchings import Edge, Matching

Arc = tuple[int, int, float]
#: For sums of weights. Wide enough for those that were computed in float32.
TOLERANCE = 1e-5


class Round:
    """An immutable set of messages that all carry their senders' vectors from before the round.

    The arc ``(source, target, weight)`` means ``x_target += weight * (x_source - x_target)``.
    """

    def __init__(self, arcs: Iterable[tuple[int, int, float]]) -> None:
        self._arcs = tuple(_checked(arc) for arc in arcs)
        seen: set[Edge] = set()
        for source, target, _ in self._arcs:
            if (source, target) in seen:
                raise InputError(f"a round has the arc {source} -> {target} twice; add the weights up")
            seen.add((source, target))

    @staticmethod
    def from_matchings(matchings: Iterable[Iterable[tuple[int, int]]], weight: float) -> Round:
        """The round in which both ends of every edge move towards each other by ``weight``."""
        union = Union([paired((u, v, weight) for u, v in matching) for matching in matchings])
        Round(union.arcs)  # refuses an edge that is in two matchings
        return union

    @property
    def arcs(self) -> tuple[Arc, ...]:
        return self._arcs

    def sends(self, rank: int) -> tuple[int, ...]:
        """The ranks that ``rank`` sends its vector to."""
        return self._targets.get(rank, ())

    def receives(self, rank: int) -> tuple[tuple[int, float], ...]:
        """The ``(source, weight)`` pairs that ``rank`` mixes in, in the order of the arcs."""
        return self._sources.get(rank, ())

    def shares(self, rank: int) -> tuple[float, ...]:
        """The weight with which each rank in `sends` hears ``rank``."""
        return tuple(dict(self.receives(target))[rank] for target in self.sends(rank))

    @property
    def matchings(self) -> list[Matching]:
        """The links in use, whatever their direction, each in the first matching that has room for it."""
        matchings: list[Matching] = []
        taken: defaultdict[int, set[int]] = defaultdict(set)
        for u, v in dict.fromkeys((min(u, v), max(u, v)) for u, v, _ in self.arcs):
            index = next(j for j in count() if j not in taken[u] and j not in taken[v])
            if index == len(matchings):
                matchings.append([])
            matchings[index].append((u, v))
            taken[u].add(index)
            taken[v].add(index)
        return matchings

    def matrix(self, size: int) -> np.ndarray:
        """The dense W for which the round is ``x <- W x``."""
        matrix = np.eye(size)
        for source, target, weight in self.arcs:
            if max(source, target) >= size:
                raise InputError(f"a round has the arc {source} -> {target}, but there are {size} ranks")
            matrix[target, source] += weight
            matrix[target, target] -= weight
        return matrix

    @cached_property
    def _targets(self) -> dict[int, tuple[int, ...]]:
        table = defaultdict(list)
        for source, target, _ in self.arcs:
            table[source].append(target)
        return {rank: tuple(targets) for rank, targets in table.items()}

    @cached_property
    def _sources(self) -> dict[int, tuple[tuple[int, float], ...]]:
        table = defaultdict(list)
        for source, target, weight in self.arcs:
            table[target].append((source, weight))
        return {rank: tuple(sources) for rank, sources in table.items()}

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Round) and self.arcs == other.arcs)

    def __hash__(self) -> int:
        return hash(self.arcs)

    def __repr__(self) -> str:
        return f"Round({list(self.arcs)})"


class Union(Round):
    """Several matchings in one round.

    A rank's share is looked up in the parts, so a schedule that draws a new union for every step pays
    for the number of matchings, not for the number of edges.
    """

    def __init__(self, parts: Sequence[Round]) -> None:
        self._parts = tuple(part for part in parts if part.arcs)

    @cached_property
    def _arcs(self) -> tuple[Arc, ...]:  # type: ignore[override]
        return tuple(arc for part in self._parts for arc in part.arcs)

    def sends(self, rank: int) -> tuple[int, ...]:
        return tuple([target for part in self._parts for target in part.sends(rank)])

    def receives(self, rank: int) -> tuple[tuple[int, float], ...]:
        return tuple([source for part in self._parts for source in part.receives(rank)])

    @property
    def matchings(self) -> list[Matching]:
        return [matching for part in self._parts for matching in part.matchings]


def paired(pairs: Iterable[Sequence]) -> Round:
    """The round in which, for each ``(u, v, weight)``, u and v move towards each other by that weight."""
    return Round(arc for u, v, weight in pairs for arc in ((u, v, weight), (v, u, weight)))


def columns(arcs: Iterable[Sequence[float]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The sources, the targets and the weights of these arcs."""
    sources, targets, weights = np.fromiter(chain.from_iterable(arcs), float).reshape(-1, 3).T
    return sources.astype(int), targets.astype(int), weights


def is_balanced(arcs: Iterable[Arc], size: int) -> bool:
    """Whether each rank is heard with as much weight as it hears with, which keeps the ranks' mean."""
    sources, targets, weights = columns(arcs)
    gains = np.bincount(targets, weights, size) - np.bincount(sources, weights, size)
    return bool(np.abs(gains).max() <= TOLERANCE)


def _checked(arc: tuple[int, int, float]) -> Arc:
    try:
        source, target, weight = arc
        source, target, weight = operator.index(source), operator.index(target), float(weight)
    except (TypeError, ValueError):
        raise InputError(f"an arc is (source rank, target rank, weight), not {arc!r}") from None
    if source < 0 or target < 0:
        raise InputError(f"the arc {source} -> {target} has a negative rank; ranks count from 0")
    if source == target:
        raise InputError(f"rank {source} has an arc to itself; leave it out, its own weight is implied")
    if not math.isfinite(weight):
        raise InputError(f"the arc {source} -> {target} has the weight {weight}; weights must be finite")
    return source, target, weight
