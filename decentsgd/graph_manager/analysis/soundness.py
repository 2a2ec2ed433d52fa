"""Whether a schedule can do its job: keep the ranks' mean, and bring all of them together in time."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import scipy

from decentsgd.errors import InputError
from decentsgd.graph_manager.analysis.sampling import WINDOW, asked, window
from decentsgd.graph_manager.schedules.base import Schedule, Solved
from decentsgd.graph_manager.schedules.link_aware import MOST_ROUNDS, LinkAware
from decentsgd.graph_manager.schedules.rounds import TOLERANCE, Round, columns

#: A schedule that needs this many steps to connect the ranks is as good as silent.
HORIZON = 100_000
#: A user's schedule is followed up to the horizon, but past the least steps only for so many seconds.
LEAST_STEPS, SECONDS = 2048, 0.5


class Reach(NamedTuple):
    """How far a schedule's links were followed, and what they joined."""

    first_talk: int | None
    steps: int
    groups: scipy.cluster.hierarchy.DisjointSet


def connected_after(schedule: Schedule) -> int | None:
    """The number of steps after which the links used so far connect all ranks, whatever their direction.

    None if they do not within the steps that were followed. For MATCHA, a large number is an expectation.
    """
    reach = _follow(schedule)
    return reach.steps if reach.groups.n_subsets == 1 else None


def flaws(schedule: Schedule, *, keep_mean: bool = True) -> list[str]:
    """Sentences to warn with; none for a sound schedule. A rule such as push-sum needs no ``keep_mean``."""
    if schedule.budget == 0:  # silent on purpose
        return []
    reach = _follow(schedule)
    found = _mean_flaw(schedule, reach) if keep_mean else None, _reach_flaw(schedule, reach)
    return [flaw for flaw in (*found, _pace_flaw(schedule)) if flaw]


def _pace_flaw(schedule: Schedule) -> str | None:
    if not isinstance(schedule, LinkAware) or schedule.rate < MOST_ROUNDS:
        return None
    return (
        f"the schedule spends only {schedule.seconds_per_step:.3g} s a step, since that pays for the limit "
        f"of {MOST_ROUNDS} rounds; far fewer seconds will mix these links as well"
    )


def _reach_flaw(schedule: Schedule, reach: Reach) -> str | None:
    if reach.groups.n_subsets > 1:
        apart = next(rank for rank in reach.groups if not reach.groups.connected(0, rank))
        cause = "it is silent" if reach.first_talk is None else f"nothing leads from rank 0 to rank {apart}"
        return (
            f"the schedule never connects the ranks in its first {reach.steps:,} steps: {cause}, "
            "so their models will drift apart; add links that join them"
        )
    if reach.steps < HORIZON or reach.first_talk is None:
        return None
    cure = f"raise the budget of {schedule.budget:g}" if schedule.budget < 1 else "let them talk more often"
    if isinstance(schedule, LinkAware) and schedule.seconds:
        cure = f"give it more than {schedule.seconds_per_step:.3g} seconds a step"
    return (
        f"the schedule is practically silent: the ranks first talk at about step {reach.first_talk + 1:,}, "
        f"and are all connected only after {reach.steps:,} steps; {cure}"
    )


def _mean_flaw(schedule: Schedule, reach: Reach) -> str | None:
    if reach.first_talk is None:
        return None
    size, start = len(reach.groups), reach.first_talk
    sound: dict[tuple[int, ...], Sequence[Round]] = {}  # the rounds are kept, or others could get their ids
    for t, rounds in chain(
        window(schedule, range(start, start + WINDOW)), asked(schedule, [reach.steps - 1])
    ):
        if (key := tuple(map(id, rounds))) in sound:
            continue
        sound[key] = rounds
        shares = _shares(rounds, size)
        if not np.abs(shares - 1).max() <= TOLERANCE:
            return (
                f"the schedule does not keep the ranks' mean: after step {t}, rank {shares.argmax()}'s model "
                f"counts {shares.max():.6g} times, so training favours its data; make the weights with which "
                "each rank is heard add up to those with which it hears"
            )
    return None


def _shares(rounds: Sequence[Round], size: int) -> np.ndarray:
    """The column sums of a step's W: how often each rank's model counts in the sum after it."""
    shares = np.ones(size)
    for round_ in reversed(rounds):
        sources, targets, weights = columns(round_.arcs)
        _check_rank(int(np.maximum(sources, targets).max(initial=0)), size)
        moved = weights * shares[targets]
        shares = shares + np.bincount(sources, moved, size) - np.bincount(targets, moved, size)
    return shares


def _follow(schedule: Schedule) -> Reach:
    if (size := schedule.size) is None:
        raise InputError(f"{type(schedule).__name__} does not know the number of ranks; set its `size`")
    groups, first_talk, t = scipy.cluster.hierarchy.DisjointSet(range(size)), None, -1
    if size == 1:
        return Reach(None, 0, groups)
    for t, round_ in schedule.first_uses() if isinstance(schedule, Solved) else _new_rounds(schedule):
        for source, target, weight in round_.arcs if round_ else ():
            _check_rank(max(source, target), size)
            if weight:
                first_talk = t if first_talk is None else first_talk
                if groups.merge(source, target) and groups.n_subsets == 1:
                    return Reach(first_talk, t + 1, groups)
    return Reach(first_talk, t + 1, groups)


def _new_rounds(schedule: Schedule) -> Iterator[tuple[int, Round | None]]:
    """A user's rounds with their steps, but for recent repeats. Last comes the final step, with no round."""
    deadline, t = time.monotonic() + SECONDS, 0
    recent: dict[int, Round] = {}
    for t, rounds in asked(schedule, range(HORIZON)):
        for round_ in rounds:
            if id(round_) not in recent:
                recent[id(round_)] = round_
                yield t, round_
        if len(recent) > 64:
            recent.clear()
        if t >= LEAST_STEPS and time.monotonic() > deadline:
            break
    yield t, None


def _check_rank(rank: int, size: int) -> None:
    if rank >= size:
        raise InputError(f"the schedule names rank {rank}, but there are {size} ranks")
