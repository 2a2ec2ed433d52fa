"""The link-aware schedule: so many seconds a step, spent where they remove the most disagreement.

A round is one matching, and lasts as long as its slowest edge. So most rounds keep to fast links, and the
slow links that cannot be done without are used rarely and all at once. The rounds depend on the links and
the message alone. The seconds only set their pace.
"""

from __future__ import annotations

from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import networkx as nx

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.links import FIGURES, Link, links_of
from decentsgd.graph_manager.graphs.matchings import Edge
from decentsgd.graph_manager.progress import working
from decentsgd.graph_manager.schedules.cycle import Cycle, cycle_state
from decentsgd.graph_manager.schedules.solvers.timed import timed_plan

LINK_AWARE = "link-aware"
#: A step. More would only be a long wait for a mean that is as good as exact.
MOST_ROUNDS = 256


class Message(NamedTuple):
    """What a rank sends its partner in a round."""

    bytes: float
    #: The parts of it that wait for one another, and so each pay the latency.
    trips: int = 1


class LinkAware(Cycle):
    """At budget 1 it spends ``seconds`` a step on average or, if that is None, runs one round a step."""

    kind = LINK_AWARE

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(state)
        self.seconds: float | None = state["seconds"]
        self.message = Message(*state["message"])
        self.links: dict[Edge, Link] = {(u, v): Link(*figures) for u, v, *figures in state["links"]}
        #: What each of its `rounds` takes.
        self.round_seconds = [
            max(self.links[u, v].seconds(*self.message) for u, v, _ in pairs) for (pairs,) in state["rounds"]
        ]

    @cached_property
    def graphs(self) -> tuple[nx.Graph, ...]:
        graph = nx.empty_graph(self.size)
        graph.add_edges_from(
            (*edge, dict(zip(FIGURES, link, strict=True))) for edge, link in self.links.items()
        )
        graph.name = self.packed_graphs[0]["name"]
        return (graph,)

    @property
    def seconds_per_step(self) -> float:
        """The long-run mean."""
        return float(self.rate) * self._mean_round

    @property
    def spare_trips(self) -> float:
        """How many more trips of a message would make its rounds a tenth longer, at most."""
        latencies = (
            max(self.links[u, v].latency_ms for u, v, _ in pairs) for (pairs,) in self._state["rounds"]
        )
        return 0.1 * sum(self.round_seconds) / max(sum(latencies) / 1e3, 1e-300)

    def paced(self, seconds: float | None, budget: float = 1.0) -> LinkAware:
        """The same rounds at another pace. Nothing is solved again."""
        rate = 0.0
        if self.rounds:
            rate = min(budget * (1 if seconds is None else seconds / self._mean_round), MOST_ROUNDS)
        # Nine digits keep the fraction short, and let a pace that is meant to be whole be so.
        pace = {"seconds": seconds, "budget": budget, "rate": str(Fraction(f"{rate:.9g}"))}
        return LinkAware(self._state | pace)

    def carrying(self, message: Message) -> LinkAware:
        """The same rounds and seconds for another message, which a plan of its own would serve better."""
        return LinkAware(self._state | {"message": list(message)}).paced(self.seconds, self.budget)

    @property
    def _mean_round(self) -> float:
        return sum(self.round_seconds) / max(len(self.rounds), 1)

    def __repr__(self) -> str:
        return f"<{self.name} schedule for {self.size} ranks at {self.seconds_per_step:.3g} s a step>"


def build_link_aware(graphs: list[nx.Graph], message: Message, seed: int) -> LinkAware:
    """At one round a step, for a list of one loaded graph."""
    if len(graphs) > 1:
        raise InputError(
            f"the {LINK_AWARE} schedule plans for one network, and cannot rotate through {len(graphs)} "
            "graphs; give one graph with all the links"
        )
    (graph,), links = graphs, links_of(graphs[0])
    with working(f"solving the {LINK_AWARE} schedule for {len(graph):,} ranks"):
        plan = timed_plan(graph, {edge: link.seconds(*message) for edge, link in links.items()})
    state = cycle_state(LINK_AWARE, graph, 1.0, seed, [[pairs] for pairs in plan], Fraction(bool(plan)))
    own = {"seconds": None, "message": list(message), "links": [[*e, *links[e]] for e in sorted(links)]}
    return LinkAware(state | own | {"kind": LinkAware.kind})


def positive(value: Any, name: str, example: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 1e-15 <= float(value) <= 1e15:
        raise InputError(f"the {LINK_AWARE} schedule needs {name} above 0, such as {example}, not {value!r}")
    return float(value)
