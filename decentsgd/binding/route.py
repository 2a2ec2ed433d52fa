"""One rank's way through a schedule that all ranks share, and the new schedule after a death."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import networkx as nx

from decentsgd.binding.agreement import digest, require_same
from decentsgd.errors import Disconnected, InputError
from decentsgd.graph_manager import Round, Schedule, build_schedule, load_graph, restore_schedule
from decentsgd.transport.channel import Channel
from decentsgd.transport.waiting import name_ranks

_CHECKED_STEPS = 32  # of a user's own schedule
_WHAT = "to agree on the schedule"


class Links(NamedTuple):
    """A rank's share of a round. `paired`: it and one partner hear only each other, with one weight."""

    targets: tuple[int, ...]
    weights: dict[int, float]
    paired: bool


class _Foreign(Schedule):
    """An object that has `rounds_at` without being a Schedule."""

    def __init__(self, source: Any) -> None:
        self._source = source

    def rounds_at(self, t: int) -> Sequence[Round]:
        return self._source.rounds_at(t)


class Route:
    """Node i of `schedule` is rank `members[i]`. Collective to construct."""

    def __init__(self, channel: Channel, graph: Any, schedule: Any, budget: float, seed: int) -> None:
        self._channel = channel
        self.members = list(range(channel.size))
        self._node = channel.rank
        named = schedule is None or isinstance(schedule, str)
        graphs = channel.together(lambda: _load(graph, channel.size, seed), _WHAT)
        facts = {
            "graph": [f"{g.name or 'one'} with {g.size()} edges ({_fingerprint(g)})" for g in graphs],
            "budget": [str(budget if not isinstance(budget, int) else float(budget))],
            "schedule": [str(schedule) if named else type(schedule).__name__],
        }
        require_same(channel, facts, _WHAT)
        if named:
            self.schedule = self._solve(graphs, schedule, budget, seed)
        else:
            self.schedule = channel.together(lambda: self._checked(schedule, graphs, budget), _WHAT)
            self._align()
        self.identity = _identity(self.schedule)

    def links_at(self, t: int) -> list[Links]:
        return [self._links(round_, t) for round_ in self.schedule.rounds_at(t)]

    def replan(self) -> None:
        """Build the same kind of schedule on the ranks that are left."""
        while (alive := self._channel.members) != self.members:  # one more may die meanwhile
            nodes = {self.members.index(rank): node for node, rank in enumerate(alive)}
            graphs = []
            for whole in self.schedule.graphs:
                graph = nx.empty_graph(len(alive))
                graph.add_edges_from(
                    (nodes[u], nodes[v]) for u, v in whole.edges if u in nodes and v in nodes
                )
                if not nx.is_connected(graph):
                    dead = set(range(self._channel.size)) - set(alive)
                    raise Disconnected(
                        f"without {name_ranks(dead)} the graph has fallen into "
                        f"{nx.number_connected_components(graph)} parts, which cannot reach each other"
                    )
                graphs.append(graph)
            self.schedule = self._solve(graphs, self.schedule.name, self.schedule.budget, self.schedule.seed)
            self.members, self._node = alive, alive.index(self._channel.rank)

    def _solve(self, graphs: list[nx.Graph], name: str | None, budget: float, seed: int) -> Schedule:
        """On one rank, because solvers differ in the last bit between hosts."""

        def solve() -> Any:
            source = graphs if len(graphs) > 1 else graphs[0]
            return build_schedule(source, name, budget=budget, seed=seed).state_dict()

        return restore_schedule(self._channel.from_first(solve, _WHAT))

    def _checked(self, source: Any, graphs: list[nx.Graph], budget: float) -> Schedule:
        size = self._channel.size
        if isinstance(source, type) or not callable(getattr(source, "rounds_at", None)):
            raise InputError(f"schedule must be a name or an object with rounds_at(t), not {source!r}")
        schedule = source if isinstance(source, Schedule) else _Foreign(source)
        if schedule.size is None:
            schedule.size = size
        if schedule.size != size:
            raise InputError(f"the schedule was built for {schedule.size} ranks, but there are {size}")
        if budget not in (1, schedule.budget):
            raise InputError(f"budget={budget} cannot change a schedule object; build the schedule with it")
        if self._channel.survive and not schedule.graphs:
            raise InputError("survive needs a built-in schedule, which can be planned again for fewer ranks")
        for t in range(_CHECKED_STEPS):
            rounds = schedule.rounds_at(t)
            if not isinstance(rounds, Sequence) or not all(isinstance(r, Round) for r in rounds):
                raise InputError(f"rounds_at({t}) must return a list of graph_manager.Round, not {rounds!r}")
            for u, v, _ in (arc for round_ in rounds for arc in round_.arcs):
                if not any(graph.has_edge(u, v) for graph in graphs):
                    raise InputError(
                        f"step {t} of the schedule links {u} and {v}, but the graph on {size} ranks does not"
                    )
        return schedule

    def _align(self) -> None:
        """Ranks that each solved the same schedule take the first one's solution."""
        channel, state = self._channel, self.schedule.state_dict()
        require_same(channel, {"schedule": [_identity(self.schedule)]}, _WHAT)
        first = channel.from_first(lambda: state, _WHAT)
        if first is not None and first != state:
            self.schedule = restore_schedule(first)

    def _links(self, round_: Round, t: int) -> Links:
        node, members = self._node, self.members
        targets, sources = round_.sends(node), round_.receives(node)
        try:
            links = tuple(members[target] for target in targets), {members[s]: w for s, w in sources}
        except IndexError:
            raise InputError(f"step {t} of the schedule names a rank above {len(members) - 1}") from None
        paired = (
            len(sources) == 1
            and targets == (sources[0][0],)
            and round_.sends(targets[0]) == (node,)
            and round_.receives(targets[0]) == ((node, sources[0][1]),)
        )
        return Links(*links, paired)


def _load(graph: Any, size: int, seed: int) -> list[nx.Graph]:
    sources = graph if isinstance(graph, list | tuple) else [graph]
    if not sources:
        raise InputError("the list of graphs is empty")
    return [load_graph(source, size, seed=seed) for source in sources]


def _fingerprint(graph: nx.Graph) -> str:
    return digest(sorted((int(min(edge)), int(max(edge))) for edge in graph.edges))


def _identity(schedule: Schedule) -> str:
    """Text that is equal for equal schedules, whichever host solved them."""
    if not schedule.graphs:
        steps = (
            [[(u, v, round(w, 9)) for u, v, w in r.arcs] for r in schedule.rounds_at(t)]
            for t in range(_CHECKED_STEPS)
        )
        return f"a custom schedule ({digest(steps)})"
    graphs = ", ".join(map(_fingerprint, schedule.graphs))
    return f"{schedule.name} at budget {schedule.budget:g} with seed {schedule.seed} on graph ({graphs})"
