"""How often a schedule talks, and how much."""

from __future__ import annotations

import numpy as np

from decentsgd.graph_manager.analysis.sampling import WINDOW, asked
from decentsgd.graph_manager.analysis.soundness import HORIZON, connected_after
from decentsgd.graph_manager.schedules.base import Schedule, Solved
from decentsgd.graph_manager.schedules.cycle import Cycle
from decentsgd.graph_manager.schedules.rounds import columns

_TALKS = 64  # steps that talk, over which their spacing is measured


def messages_per_step(schedule: Schedule) -> float:
    """The long-run mean of the rank that sends the most."""
    assert schedule.size is not None
    if isinstance(schedule, Solved):
        usage = schedule.usage()
    else:
        steps = list(asked(schedule, range(WINDOW)))
        usage = [(round_, 1 / len(steps)) for _, rounds in steps for round_ in rounds]
    sent = np.zeros(schedule.size)
    for round_, rate in usage:
        sent += rate * np.bincount(columns(round_.arcs)[0], minlength=schedule.size)
    return float(sent.max())


def steps_between_talks(schedule: Schedule) -> float:
    """The mean distance from one step that has rounds to the next."""
    talks, t = 0, 0
    for t, rounds in asked(schedule, range(HORIZON if schedule.size != 1 else 1)):  # noqa: B007
        if (talks := talks + bool(rounds)) == _TALKS:
            break
    return (t + 1) / talks if talks else 1.0


def rounds_to_mix(schedule: Schedule) -> int:
    """The rounds in which every rank hears of every other: one-peer's cycle, or those that join them all."""
    if isinstance(schedule, Cycle) and schedule.name == "one-peer":
        return max(1, len(schedule.rounds))
    steps = min(connected_after(schedule) or WINDOW, HORIZON)
    return max(1, sum(len(rounds) for _, rounds in asked(schedule, range(steps))))
