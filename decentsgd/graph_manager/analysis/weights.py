"""What a schedule's weights are like, for rules and wires that are right only on some.

A built-in schedule is judged by all that it is made of, and a user's own by its first steps.
"""

from __future__ import annotations

import networkx as nx
import numpy as np

from decentsgd.graph_manager.analysis.sampling import WINDOW, window
from decentsgd.graph_manager.schedules.base import Schedule, Solved
from decentsgd.graph_manager.schedules.matrices import Matrices
from decentsgd.graph_manager.schedules.rounds import TOLERANCE, Round, columns, is_balanced


def needs_mass(schedule: Schedule) -> bool:
    """Whether only its columns sum to 1, so that what a rank hears is no average."""
    return isinstance(schedule, Matrices) and schedule.pushes


def keeps_mean(schedule: Schedule) -> bool:
    """Whether the rows and the columns of every round sum to 1."""
    assert schedule.size is not None
    return all(is_balanced(piece.arcs, schedule.size) for piece in _pieces(schedule))


def splits_mass(schedule: Schedule) -> bool:
    """Whether the weights, read as the senders' shares, leave every rank some mass for good."""
    if keeps_mean(schedule):  # all masses stay at 1
        return True
    if isinstance(schedule, Matrices) and not schedule.pushes:
        return False
    links = nx.empty_graph(schedule.size, nx.DiGraph)
    for piece in _pieces(schedule):
        links.add_edges_from(arc[:2] for arc in piece.arcs)
        sources, targets, weights = columns(piece.arcs)
        heard, given = (np.bincount(ranks, weights, len(links)) for ranks in (targets, sources))
        shares = np.append(weights, 1 - given)
        if shares.min() < -TOLERANCE or (1 - given + heard).min() <= TOLERANCE:
            return False
    return nx.is_strongly_connected(links)


def is_symmetric(schedule: Schedule) -> bool:
    """Whether the two ends of every link hear each other, with one weight."""
    for piece in _pieces(schedule):
        weights = {(u, v): weight for u, v, weight in piece.arcs}
        if any(abs(weights.get((v, u), np.inf) - weight) > TOLERANCE for (u, v), weight in weights.items()):
            return False
    return True


def only_round(schedule: Schedule) -> Round | None:
    """The round that the schedule repeats, if it has no other."""
    if isinstance(schedule, Solved) and not schedule.constant:
        return None
    seen = {id(each): each for _, rounds in window(schedule, range(WINDOW)) for each in rounds}
    rounds = list(seen.values()) or _pieces(schedule)
    return rounds[0] if len({frozenset(each.arcs) for each in rounds}) == 1 else None


def talks_once_a_step(schedule: Schedule) -> bool:
    return schedule.budget == 1 and all(len(rounds) == 1 for _, rounds in window(schedule, range(WINDOW)))


def is_one_tree(schedule: Schedule) -> bool:
    """Whether every round is the same tree on all ranks, used both ways."""
    if (round_ := only_round(schedule)) is None:
        return False
    links = nx.empty_graph(schedule.size, nx.DiGraph)
    links.add_edges_from(arc[:2] for arc in round_.arcs)
    tree = links.to_undirected()
    return nx.is_tree(tree) and links.size() == 2 * tree.size()


def _pieces(schedule: Schedule) -> list[Round]:
    if isinstance(schedule, Solved):
        return [piece for piece, _ in schedule.usage()]
    return list({id(each): each for _, rounds in window(schedule, range(WINDOW)) for each in rounds}.values())
