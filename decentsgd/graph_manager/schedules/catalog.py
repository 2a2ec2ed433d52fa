"""Building a schedule by name, and restoring one from its state."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, NamedTuple

import networkx as nx

from decentsgd.errors import Damaged, InputError
from decentsgd.graph_manager.graphs.loading import load_graphs, whole_number
from decentsgd.graph_manager.graphs.matchings import is_complete
from decentsgd.graph_manager.progress import working
from decentsgd.graph_manager.schedules.base import FORMAT, Schedule, Solved, header
from decentsgd.graph_manager.schedules.cycle import Cycle
from decentsgd.graph_manager.schedules.fixed import build_fixed
from decentsgd.graph_manager.schedules.given import is_matrix, load_matrices
from decentsgd.graph_manager.schedules.islands import Islands, build_islands
from decentsgd.graph_manager.schedules.link_aware import (
    LINK_AWARE,
    LinkAware,
    Message,
    build_link_aware,
    positive,
)
from decentsgd.graph_manager.schedules.matcha import Matcha, build_matcha
from decentsgd.graph_manager.schedules.matrices import Matrices, build_directed, build_given
from decentsgd.graph_manager.schedules.metropolis import build_metropolis, build_spanning_tree
from decentsgd.graph_manager.schedules.one_peer import build_one_peer
from decentsgd.graph_manager.schedules.planned import build_planned
from decentsgd.graph_manager.schedules.random_peer import RandomPeer, build_random_peer
from decentsgd.graph_manager.schedules.rotation import Rotation


class Entry(NamedTuple):
    #: From a graph, a budget and a seed.
    build: Callable[[nx.Graph, float, int], Solved]
    #: The class that replays its state.
    replay: type[Solved]
    #: Whether it can run on a graph.
    suits: Callable[[nx.Graph], bool] = lambda graph: True


CATALOG = {
    "fixed": Entry(build_fixed, Cycle),
    "matcha": Entry(build_matcha, Matcha),
    "one-peer": Entry(build_one_peer, Cycle, suits=is_complete),
    "planned": Entry(build_planned, Cycle),
    "metropolis": Entry(build_metropolis, Cycle),
    "random-peer": Entry(build_random_peer, RandomPeer),
    "spanning-tree": Entry(build_spanning_tree, Cycle),
}
#: The one schedule that keeps the direction of edges. It takes a list of graphs whole.
DIRECTED = "directed"
SCHEDULES = (*CATALOG, DIRECTED, LINK_AWARE)


def build_schedule(
    graph: nx.Graph | Sequence[nx.Graph],
    name: Any = None,
    *,
    budget: float = 1.0,
    seed: int = 0,
    seconds: float | None = None,
    message_bytes: float | None = None,
) -> Schedule:
    """Solves the schedule ``name`` for a graph, or for a list of graphs that take turns step by step.

    The graphs of a list need to be connected only together. None means one-peer on a complete graph and
    planned on any other. A mixing matrix, a list of them or their file may stand in for the name.
    ``budget``, from 0 to 1, is the share of the schedule's full traffic. Linear algebra differs in the last
    bit between hosts, so solve on one rank and give the others its `Schedule.state_dict`.

    The link-aware schedule spends ``seconds`` a step on average, on messages of ``message_bytes``. It takes
    one graph, whose edges have ``bandwidth_mbit`` and ``latency_ms``.
    """
    graphs = load_graphs(graph, directed=is_directed(name))
    if is_link_aware(name) or (name is None and seconds is not None):
        seconds = positive(seconds, "a number of seconds a step", "seconds=0.05")
        message = Message(positive(message_bytes, "a message size", "message_bytes=10**7"))
        budget, seed = checked_budget(budget), whole_number(seed, "the seed")
        return build_link_aware(graphs, message, seed).paced(seconds, budget)
    if (seconds, message_bytes) != (None, None):
        raise InputError(f"seconds and message_bytes are for the {LINK_AWARE} schedule; leave them out")
    return solve(graphs, name, budget, seed)


def rebuilt(old: Schedule, graphs: list[nx.Graph]) -> Solved:
    """A built-in schedule of the same kind and pace, for other graphs."""
    if isinstance(old, LinkAware):
        return build_link_aware(load_graphs(graphs), old.message, old.seed).paced(old.seconds, old.budget)
    return solve(load_graphs(graphs), old.name, old.budget, old.seed)


def is_link_aware(schedule: Any) -> bool:
    return isinstance(schedule, str) and schedule == LINK_AWARE


def is_directed(schedule: Any) -> bool:
    """Whether the graphs for this schedule are to be loaded with the direction of their edges."""
    return isinstance(schedule, str) and schedule == DIRECTED


def is_name(schedule: Any) -> bool:
    """A file that is called like a built-in schedule does not hide it."""
    return schedule is None or (isinstance(schedule, str) and schedule in SCHEDULES)


def solve(graphs: list[nx.Graph], name: Any, budget: float, seed: int) -> Solved:
    """`build_schedule` for graphs that are loaded already, and any schedule but link-aware."""
    budget, seed = checked_budget(budget), whole_number(seed, "the seed")
    if not is_name(name):
        if not is_matrix(name):
            raise InputError(
                f"there is no schedule {name!r}; choose from {', '.join(SCHEDULES)}, or give a mixing matrix "
                "or its file"
            )
        given = load_matrices(name, len(graphs[0]))
        return build_given(graphs, given.rounds, given.pushes, budget, seed)
    if name == DIRECTED:
        return build_directed(graphs, budget, seed)
    name = name or default_name(graphs)
    if budget == 0:
        return Cycle(header(Cycle.kind, name, graphs, budget, seed) | {"rounds": [], "rate": "0"})
    with working(f"solving the {name} schedule for {len(graphs[0]):,} ranks"):
        parts = [_build(name, each, budget, seed + index) for index, each in enumerate(graphs)]
    if len(parts) == 1:
        return parts[0]
    state = header(Rotation.kind, name, graphs, budget, seed)
    return Rotation(state | {"parts": [part.state_dict() for part in parts]}, parts)


def restore_schedule(state: dict[str, Any]) -> Schedule:
    """The schedule that gave this `Schedule.state_dict`, step for step. Nothing is solved again."""
    try:
        return _restore(state)
    except InputError:
        raise
    except (Damaged, KeyError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(f"this is not the state of a schedule, or it is damaged ({error!r})") from None


def default_name(graphs: Sequence[nx.Graph]) -> str:
    """one-peer if every rank is linked to all that it can reach in its graph, and otherwise planned."""
    islands = ((graph, island) for graph in graphs for island in nx.connected_components(graph))
    complete = all(len(graph[rank]) == len(island) - 1 for graph, island in islands for rank in island)
    return "one-peer" if complete else "planned"


def _build(name: str, graph: nx.Graph, budget: float, seed: int) -> Solved:
    build = CATALOG[name].build
    return (
        build(graph, budget, seed)
        if nx.is_connected(graph)
        else build_islands(build, name, graph, budget, seed)
    )


def checked_budget(budget: Any) -> float:
    if not isinstance(budget, Real) or not 0 <= float(budget) <= 1:
        raise InputError(f"the budget is a fraction of at least 0 and at most 1, such as 0.5, not {budget!r}")
    return abs(float(budget))


def _restore(state: dict[str, Any]) -> Solved:
    state = FORMAT.upgrade(state, "this state")
    for whole in Rotation, Islands:
        if state["kind"] == whole.kind:
            return whole(state, [_restore(part) for part in state["parts"]])
    replays: list[type[Solved]] = [*(entry.replay for entry in CATALOG.values()), Matrices, LinkAware]
    return ({"fixed": Cycle} | {replay.kind: replay for replay in replays})[state["kind"]](state)
