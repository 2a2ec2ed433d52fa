"""The graph and the schedule that all ranks agree on, and one rank's links in each round of it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, TypeVar

import networkx as nx

from decentsgd.algorithms.neighbours import Targets
from decentsgd.comm.agreement import digest
from decentsgd.engine.nodes import Nodes
from decentsgd.errors import Disconnected, InputError
from decentsgd.exchange.links import Links
from decentsgd.formatting import name_ranks
from decentsgd.graph_manager import (
    Round,
    Schedule,
    Solved,
    fingerprint,
    load_graphs,
    restore_schedule,
)
from decentsgd.graph_manager.graphs import families
from decentsgd.graph_manager.graphs.links import FIGURES, describe_links, links_of
from decentsgd.graph_manager.graphs.loading import pack_graph
from decentsgd.graph_manager.schedules.catalog import (
    checked_budget,
    is_directed,
    is_link_aware,
    is_name,
    rebuilt,
    solve,
)
from decentsgd.graph_manager.schedules.given import is_matrix, load_matrices
from decentsgd.graph_manager.schedules.link_aware import LinkAware, Message, build_link_aware
from decentsgd.graph_manager.schedules.matrices import Matrices

T = TypeVar("T")

_CHECKED_STEPS = 32  # of a user's own schedule
_OF_ANY_SIZE = (*families.PLAIN, *families.RANDOM)
_ODD_SIZE = 7  # on which no graph but the complete one is complete
_WHAT = "to agree on the schedule"


class Topology:
    """Node i of `schedule` is rank or site `members[i]`. Constructing it and `settle` are collective.

    Ranks in one process share their graphs and their schedule, and one of them does the work for all.
    """

    schedule: Schedule

    def __init__(self, nodes: Nodes, graph: Any, schedule: Any, budget: float | None, seed: int) -> None:
        channel, self._size = nodes.channel, nodes.count
        self._channel, self._seed, group = channel, seed, channel.group
        self._shared: dict[Hashable, Any] = (
            group.combine(None, lambda _: {}, _WHAT) if group.in_one_process else {}
        )
        self.members = list(range(nodes.count))
        self._node = nodes.index
        #: Whether the schedule is built here, and so at any budget.
        self.is_named = schedule is None or isinstance(schedule, str) or is_matrix(schedule)
        self.is_link_aware = is_link_aware(schedule)
        self._by_names = _for_any_size(graph, schedule, seed) if group.elastic else None

        def load() -> dict[str, list[str]]:
            sources = graph if isinstance(graph, list | tuple) else [graph]
            directed = is_directed(schedule)
            described = self._once(
                ("graphs", seed, directed, self.is_link_aware, *map(_key, sources)),
                lambda: self._load(graph, directed),
            )
            self._graphs = self._shared[described]
            self._given, kind = self._once(("schedule", _key(schedule)), lambda: self._read(schedule))
            amount = float(budget) if isinstance(budget, int) else 1.0 if budget is None else budget
            return {"graph": list(described), "budget": [str(amount)], "schedule": [kind]}

        channel.require_same(channel.together(load, _WHAT, channel.patience), _WHAT)
        if not self.is_named:
            self.schedule = channel.together(lambda: self._checked(schedule, self._graphs, budget), _WHAT)
            marks = self._once(("marks", id(schedule)), lambda: [_identity(self.schedule), self.sample(0)])
            channel.require_same({"schedule": marks}, _WHAT)

    def solve(self, budget: float) -> Schedule:
        """The schedule at this budget, or the user's own. Only the first rank calls it."""
        return solve(self._graphs, self._given, budget, self._seed) if self.is_named else self.schedule

    def solve_for(self, message: Message, seconds: float | None, budget: float) -> Schedule:
        """`solve` for the link-aware schedule."""
        rounds = self._once(message, lambda: build_link_aware(self._graphs, message, self._seed))
        return rounds.paced(seconds, checked_budget(budget))

    def offer(self, schedule: Schedule) -> dict[str, Any] | None:
        """From the first rank's solution, what the others need to `settle` on it."""
        if self._channel.survive and isinstance(schedule, Matrices):
            raise InputError(
                f"survive cannot go with the {schedule.name} schedule, which cannot be planned again for "
                "fewer ranks; use metropolis, planned or one-peer"
            )
        if self.is_named and self._channel.group.in_one_process:
            self._shared["solution"] = schedule
            return None
        return schedule.state_dict()

    def settle(self, state: dict[str, Any] | None) -> None:
        """Take the first rank's solution, because solvers differ in the last bit between hosts."""
        if state is not None and (self.is_named or state != self.schedule.state_dict()):
            self.schedule = restore_schedule(state)
        elif self.is_named:
            self.schedule = self._shared["solution"]
        self.identity = self._once(("identity", id(self.schedule)), lambda: _identity(self.schedule))
        if isinstance(self.schedule, LinkAware) and not self.is_named:  # else the model and the wire say it
            self.identity += f" for messages of {self.schedule.message.bytes:.0f} bytes"
        del self._graphs, self._given, self._shared  # a complete graph is far larger than its schedule

    def state_dict(self) -> dict[str, Any] | None:
        """None after a death, since a schedule for the survivors would not fit the whole job."""
        return self.schedule.state_dict() if len(self.members) == self._size else None

    def restore(self, state: dict[str, Any] | None) -> None:
        """Take a saved schedule. One that is in use already stays, and so stays shared."""
        if state is None or len(self.members) != self._size:
            return
        if not (isinstance(self.schedule, Solved) and self.schedule.has_state(state)):
            self.schedule = restore_schedule(state)

    def sample(self, steps: int) -> str | None:
        """Tells users' schedules apart, also where they differ only after many steps."""
        return None if _packed(self.schedule) else fingerprint(self.schedule, steps)

    def links(
        self, round_: Round, t: int, key: tuple[int, ...], factor: float, carriers: Sequence[int] | None
    ) -> Links:
        """This rank's share of a round, with its weights times `factor`.

        `carriers` gives the rank that speaks for each node, where the nodes are sites.
        """
        node, members = self._node, carriers or self.members
        targets, sources = round_.sends(node), round_.receives(node)
        try:
            ranks = Targets([members[target] for target in targets])
            weights = {members[source]: weight * factor for source, weight in sources}
        except IndexError:
            raise InputError(f"step {t} of the schedule names a rank above {len(members) - 1}") from None
        ranks.weights = partial(round_.shares, node)
        paired = (
            len(sources) == 1
            and targets == (sources[0][0],)
            and round_.sends(targets[0]) == (node,)
            and round_.receives(targets[0]) == ((node, sources[0][1]),)
        )
        return Links(ranks, weights, paired, t, key)

    def replan(self) -> None:
        """Build the same kind of schedule on the ranks that there are now."""
        while (alive := self._channel.members) != self.members:  # one more may die meanwhile
            solve = self._solver_for(alive)
            state: Any = self._channel.from_first(lambda: solve().state_dict(), _WHAT, self._channel.patience)  # noqa: B023
            self.schedule = restore_schedule(state)
            self.members, self._node = alive, alive.index(self._channel.rank)

    def forget_members(self) -> None:
        """A newcomer's schedule is not the others', so all must take part in the next `replan`."""
        self.members = []

    def _solver_for(self, alive: list[int]) -> Callable[[], Schedule]:
        if self._by_names is not None:
            return partial(self._by_names, len(alive), self.schedule.budget)
        nodes = {self.members.index(rank): node for node, rank in enumerate(alive)}
        graphs = []
        for whole in self.schedule.graphs:
            graph = nx.empty_graph(len(alive))
            graph.add_edges_from(
                (nodes[u], nodes[v], {name: data[name] for name in FIGURES if name in data})
                for u, v, data in whole.edges(data=True)
                if u in nodes and v in nodes
            )
            graphs.append(graph)
        if (parts := nx.number_connected_components(nx.compose_all(graphs))) > 1:
            dead = set(range(self._channel.size)) - set(alive)
            raise Disconnected(
                f"without {name_ranks(dead)} the graph has fallen into {parts} parts, which cannot reach "
                "each other"
            )
        return partial(rebuilt, self.schedule, graphs)

    def _once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]

    def _load(self, source: Any, directed: bool) -> tuple[str, ...]:
        """Returns the graphs' descriptions, under which they are kept."""
        graphs = load_graphs(source, self._size, seed=self._seed, directed=directed)
        described = tuple(
            f"{g.name or 'one'} with {g.size()} edges ({_fingerprint(pack_graph(g), len(g))})" for g in graphs
        )
        if self.is_link_aware:
            described += tuple(describe_links(links_of(graph)) for graph in graphs)
        self._shared.setdefault(described, graphs)
        return described

    def _read(self, source: Any) -> tuple[Any, str]:
        """What to `solve`, and text by which the ranks compare it."""
        if is_name(source) or not is_matrix(source):
            return source, str(source) if self.is_named else type(source).__name__
        given = load_matrices(source, self._size)
        return self._shared.setdefault(text := f"a mixing matrix ({digest(given)})", given), text

    def _checked(self, source: Any, graphs: list[nx.Graph], budget: float | None) -> Schedule:
        size = self._size
        if not isinstance(schedule := source, Schedule):
            raise InputError(
                f"schedule must be a name, a mixing matrix or a graph_manager.Schedule, not {source!r}"
            )
        if schedule.size is None:
            schedule.size = size
        if schedule.size != size:
            raise InputError(f"the schedule was built for {schedule.size} ranks, but there are {size}")
        if budget not in (None, 1, schedule.budget):
            raise InputError(f"budget={budget} cannot change a schedule object; build the schedule with it")
        if self._channel.survive and not _packed(schedule):
            raise InputError("survive needs a built-in schedule, which can be planned again for fewer ranks")
        self._once(("steps", id(source)), lambda: self._check_steps(schedule, graphs))
        return schedule

    def _check_steps(self, schedule: Schedule, graphs: list[nx.Graph]) -> None:
        size = self._size
        for t in range(_CHECKED_STEPS):
            rounds = schedule.rounds_at(t)
            if not isinstance(rounds, Sequence) or not all(isinstance(r, Round) for r in rounds):
                raise InputError(f"rounds_at({t}) must return a list of graph_manager.Round, not {rounds!r}")
            for u, v, _ in (arc for round_ in rounds for arc in round_.arcs):
                if not any(graph.has_edge(u, v) for graph in graphs):
                    raise InputError(
                        f"step {t} of the schedule links {u} and {v}, but the graph on {size} ranks does not"
                    )


def _for_any_size(graph: Any, schedule: Any, seed: int) -> Callable[[int, float], Schedule]:
    """Where ranks come and go, the schedule is solved anew for each number of them, at a given budget."""
    names = graph if isinstance(graph, list | tuple) else [graph]
    if not all(isinstance(name, str) and name in _OF_ANY_SIZE for name in names):
        raise InputError(
            f"at a meeting point the graph must exist for any number of ranks; use {', '.join(_OF_ANY_SIZE)}"
        )
    if not is_name(schedule) or is_link_aware(schedule):
        raise InputError("at a meeting point the schedule must be a built-in name, and not link-aware")

    def solved(size: int, budget: float) -> Schedule:
        return solve(load_graphs(graph, size, seed=seed), schedule, budget, seed)

    try:
        solved(_ODD_SIZE, 1.0)
    except InputError as error:
        raise InputError(
            f"at a meeting point the schedule must suit any number of ranks, but {error}"
        ) from None
    return solved


def _key(source: Any) -> Hashable:
    return source if isinstance(source, str | os.PathLike) and isinstance(source, Hashable) else id(source)


def _packed(schedule: Schedule) -> list[dict[str, Any]]:
    """Its graphs, without building a complete one."""
    return schedule.packed_graphs if isinstance(schedule, Solved) else list(map(pack_graph, schedule.graphs))


def _fingerprint(packed: dict[str, Any], size: int) -> str:
    """The digest of the sorted edges. Stored states hold it."""
    if packed["edges"] is not None:
        ends = ((int(u), int(v)) for u, v, *_ in packed["edges"])
        return digest(sorted(ends if packed.get("directed") else ((min(e), max(e)) for e in ends)))
    # The same text for a complete graph, a row at a time.
    names, text = list(map(str, range(size))), hashlib.sha256(b"[")
    for u in range(size - 1):
        text.update(f"{', ' * (u > 0)}({u}, {f'), ({u}, '.join(names[u + 1 :])})".encode())
    text.update(b"]")
    return text.hexdigest()[:12]


def _identity(schedule: Schedule) -> str:
    """Text that is equal for equal schedules, whichever host solved them."""
    if not (packed := _packed(schedule)):
        steps = (
            [[(u, v, round(w, 9)) for u, v, w in r.arcs] for r in schedule.rounds_at(t)]
            for t in range(_CHECKED_STEPS)
        )
        return f"a custom schedule ({digest(steps)})"
    if isinstance(schedule, Matrices) and schedule.name == "matrix":
        content = digest([schedule.pushes, *(round_.arcs for round_ in schedule.rounds)])
        return f"the mixing matrix {content} at budget {schedule.budget:g}"
    graphs = ", ".join(_fingerprint(each, schedule.size or 0) for each in packed)
    if isinstance(schedule, LinkAware):
        graphs += f"; {describe_links(schedule.links)}; {schedule.seconds} s a step"
    return f"{schedule.name} at budget {schedule.budget:g} with seed {schedule.seed} on graph ({graphs})"
