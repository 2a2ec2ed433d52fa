"""The plan command on links with figures: what each schedule achieves in the same seconds a step."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import networkx as nx
import numpy as np

from decentsgd.graph_manager.analysis.disagreement import simple_rate, steady_disagreement
from decentsgd.graph_manager.graphs.links import Link, label_of, links_of
from decentsgd.graph_manager.graphs.loading import undirected
from decentsgd.graph_manager.graphs.matchings import Edge
from decentsgd.graph_manager.progress import working
from decentsgd.graph_manager.schedules.base import SAMPLED_STEPS, Schedule
from decentsgd.graph_manager.schedules.catalog import build_schedule, is_directed
from decentsgd.graph_manager.schedules.cycle import Cycle
from decentsgd.graph_manager.schedules.link_aware import LINK_AWARE, Message, build_link_aware
from decentsgd.graph_manager.schedules.rounds import Round, columns

#: A schedule's rounds may change with its budget, so the one that spends the seconds is found in a few tries.
_TRIES, _CLOSE = 4, 0.03
_MOST_STEPS = 200_000

Point = dict[str, float | None]


class Contest:
    """The link-aware schedule beside others, on one graph and for one size of message."""

    def __init__(self, graph: nx.Graph, message_bytes: float, budget: float, seed: int) -> None:
        self._graph, self._budget, self._seed = graph, budget or 1.0, seed
        self._ours = build_link_aware([undirected(graph)], Message(message_bytes), seed)
        self._links: Mapping[Edge, Link] = links_of(undirected(graph))
        self._times = np.zeros((len(graph), len(graph)))
        for (u, v), link in self._links.items():
            self._times[u, v] = self._times[v, u] = link.seconds(message_bytes)

    def seconds_of(self, name: str, budget: float) -> float:
        return self._seconds(self._built(name, budget))

    def report(self, seconds: float, names: Sequence[str]) -> dict[str, Any]:
        """In JSON's types."""
        uses: Counter[Edge] = Counter()
        for round_, times in self._ours.paced(seconds).usage():
            uses.update({(u, v): times for u, v, _ in round_.arcs if u < v})
        edges = [
            {"ranks": [u, v], "names": [label_of(self._graph, u), label_of(self._graph, v)]}
            | link._asdict()
            | {"seconds": self._times[u, v], "uses_per_step": float(uses[min(u, v), max(u, v)])}
            for (u, v), link in self._links.items()
        ]
        return {
            "message_bytes": self._ours.message.bytes,
            "seconds": seconds,
            "edges": edges,
            "schedules": {name: self.point(name, seconds) for name in (LINK_AWARE, *names)},
        }

    def curves(self, report: dict[str, Any]) -> dict[str, list[Point]]:
        """From a hundredth of the report's seconds to ten times as many. Large graphs get fewer points."""
        factors = (0.01, 0.03, 0.1, 0.3, 1, 3, 10) if len(self._graph) <= 128 else (0.1, 1)
        return {
            name: [known if k == 1 else self.point(name, k * report["seconds"], tries=1) for k in factors]
            for name, known in report["schedules"].items()
        }

    def point(self, name: str, seconds: float, tries: int = _TRIES) -> Point:
        """A schedule at the budget that comes nearest to these seconds."""
        schedule: Schedule = (
            self._ours.paced(seconds) if name == LINK_AWARE else self._built(name, self._budget)
        )
        found = [(spent := self._seconds(schedule), schedule)]
        for _ in range(tries if name != LINK_AWARE and seconds else 0):
            if not spent or abs(spent - seconds) <= _CLOSE * seconds:
                break
            schedule = self._built(
                name, float(simple_rate(Fraction(min(1, schedule.budget * seconds / spent))))
            )
            found.append((spent := self._seconds(schedule), schedule))
        spent, schedule = min(found, key=lambda each: abs(math.log((each[0] or 1) / (seconds or 1))))
        with working(f"measuring the {name} schedule"):
            disagreement = steady_disagreement(schedule)
        budget: Point = {} if name == LINK_AWARE else {"budget": schedule.budget}
        return budget | {
            "matchings_per_step": schedule.matchings_per_step,
            "seconds_per_step": spent,
            "steady_disagreement": disagreement if math.isfinite(disagreement) else None,
        }

    def _built(self, name: str, budget: float) -> Schedule:
        graph = self._graph if is_directed(name) else undirected(self._graph)
        return build_schedule(graph, name, budget=budget, seed=self._seed)

    def _seconds(self, schedule: Schedule) -> float:
        if isinstance(schedule, Cycle):
            return sum(times * self._round_seconds(round_) for round_, times in schedule.usage())
        steps = round(min(4 * SAMPLED_STEPS / min(1, schedule.matchings_per_step or 1), _MOST_STEPS))
        return sum(self._round_seconds(each) for t in range(steps) for each in schedule.rounds_at(t)) / steps

    def _round_seconds(self, round_: Round) -> float:
        """A rank sends its messages one after another, and the round waits for the last rank."""
        sources, targets, _ = columns(round_.arcs)
        return float(np.bincount(sources, self._times[sources, targets], 1).max())
