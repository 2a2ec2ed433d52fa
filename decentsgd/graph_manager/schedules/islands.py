"""A rotation's graph that is not connected by itself: each island follows a schedule of its own."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import networkx as nx

from decentsgd.graph_manager.graphs.loading import load_graph, pack_graph
from decentsgd.graph_manager.graphs.matchings import Matching
from decentsgd.graph_manager.schedules.base import Solved, header
from decentsgd.graph_manager.schedules.rounds import Round


class Islands(Solved):
    """Islands of one shape share a part. ``members[p]`` has the ranks of each island that follows part p."""

    kind = "islands"

    def __init__(self, state: dict[str, Any], parts: Sequence[Solved]) -> None:
        super().__init__(state)
        self.parts = tuple(parts)
        self.members: list[list[list[int]]] = state["members"]
        self.rate = max((part.rate for part in parts), default=self.rate)

    def rounds_at(self, t: int) -> Sequence[Round]:
        turns = zip_longest(*(part.rounds_at(t) for part in self.parts))
        return tuple(_Spread(self, {p: each for p, each in enumerate(turn) if each}) for turn in turns)

    def usage(self) -> list[tuple[Round, float]]:
        return [
            (_Spread(self, {p: piece}), n) for p, part in enumerate(self.parts) for piece, n in part.usage()
        ]

    def first_uses(self, start: int = 0) -> Iterator[tuple[int, Round]]:
        def of_part(index: int) -> Iterator[tuple[int, Round]]:
            return ((t, _Spread(self, {index: piece})) for t, piece in self.parts[index].first_uses(start))

        return heapq.merge(*map(of_part, range(len(self.parts))), key=itemgetter(0))

    @cached_property
    def matchings_per_step(self) -> float:
        """The busiest island's, since islands talk at the same time."""
        return max((part.matchings_per_step for part in self.parts), default=0.0)


def build_islands(
    build: Callable[[nx.Graph, float, int], Solved], name: str, graph: nx.Graph, budget: float, seed: int
) -> Islands:
    shapes: dict[str, tuple[nx.Graph, list[list[int]]]] = {}
    for ranks in sorted(sorted(each) for each in nx.connected_components(graph) if len(each) > 1):
        island = load_graph(graph.subgraph(ranks).copy())
        shapes.setdefault(repr((len(ranks), pack_graph(island))), (island, []))[1].append(ranks)
    parts = [build(island, budget, seed) for island, _ in shapes.values()]
    own = {"members": [members for _, members in shapes.values()], "parts": [p.state_dict() for p in parts]}
    return Islands(header(Islands.kind, name, [graph], budget, seed) | own, parts)


class _Spread(Round):
    """Rounds of some parts, on all the islands that follow them."""

    def __init__(self, islands: Islands, rounds: Mapping[int, Round]) -> None:
        self._members, self._rounds = islands.members, rounds
        self._arcs = tuple((ranks[u], ranks[v], w) for each, ranks in self._copies() for u, v, w in each.arcs)

    @property
    def matchings(self) -> list[Matching]:
        own = (
            [[(ranks[u], ranks[v]) for u, v in m] for m in each.matchings] for each, ranks in self._copies()
        )
        return [[edge for matching in turn for edge in matching] for turn in zip_longest(*own, fillvalue=[])]

    def _copies(self) -> Iterator[tuple[Round, list[int]]]:
        return ((each, ranks) for part, each in self._rounds.items() for ranks in self._members[part])
