"""Schedules that repeat a list of matrices, whose links may go one way: directed, and a user's own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.matchings import is_complete
from decentsgd.graph_manager.schedules.base import header
from decentsgd.graph_manager.schedules.cycle import Cycle, as_fraction
from decentsgd.graph_manager.schedules.rounds import Arc, Round, is_balanced


class Push(Round):
    """The arc ``(source, target, weight)`` hands over that share of what the source has."""

    def matrix(self, size: int) -> np.ndarray:
        return Round((v, u, weight) for u, v, weight in self.arcs).matrix(size).T


class Matrices(Cycle):
    """A matrix is kept as its arcs. Its diagonal fills up the rows to 1 or, if it `pushes`, the columns."""

    kind = "matrices"

    def __init__(self, state: dict[str, Any]) -> None:
        self.pushes: bool = state["pushes"]
        super().__init__(state)

    def _round(self, stored: Any) -> Round:
        return (Push if self.pushes else Round)(stored)

    @cached_property
    def matchings_per_step(self) -> float:
        return sum(len(round_.matchings) * times for round_, times in self.usage())


def build_directed(graphs: Sequence[nx.Graph], budget: float, seed: int) -> Matrices:
    """Each rank splits what it has evenly over itself and the ranks that its edges lead to.

    A complete graph stands for the exponential graph of Assran et al., arXiv 1811.10792: in turn, each rank
    sends to the one 1, 2, 4, ... places ahead.
    """
    size, rounds = len(graphs[0]), []
    for graph in graphs:
        if is_complete(graph) and not graph.is_directed():
            hops = (1 << e for e in range((size - 1).bit_length()))
            rounds += [[(u, (u + hop) % size, 0.5) for u in range(size)] for hop in hops]
        else:
            rounds.append([(u, v, 1 / (1 + len(graph[u]))) for u in graph for v in graph[u]])
    pushes = not all(is_balanced(arcs, size) for arcs in rounds)
    return _repeating("directed", graphs, budget, seed, rounds, pushes)


def build_given(
    graphs: Sequence[nx.Graph], rounds: Sequence[Sequence[Arc]], pushes: bool, budget: float, seed: int
) -> Matrices:
    for u, v, weight in (arc for arcs in rounds for arc in arcs):
        if not any(graph.has_edge(u, v) for graph in graphs):
            raise InputError(
                f"the mixing matrix has {weight:g} in row {v} and column {u}, but the graph does not link "
                "these ranks; leave the graph out, the matrix says who talks"
            )
    return _repeating("matrix", graphs, budget, seed, rounds, pushes)


def _repeating(
    name: str,
    graphs: Sequence[nx.Graph],
    budget: float,
    seed: int,
    rounds: Sequence[Sequence[Arc]],
    pushes: bool,
) -> Matrices:
    stored = [[list(arc) for arc in arcs] for arcs in rounds] if budget and any(rounds) else []
    own = {"rounds": stored, "rate": str(as_fraction(budget)), "pushes": pushes}
    return Matrices(header(Matrices.kind, name, graphs, budget, seed) | own)
