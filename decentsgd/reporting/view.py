"""What a report looks at: a metric, a level to reach, and the costs to measure them against."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from decentsgd.errors import InputError
from decentsgd.reporting.runs import Run
from decentsgd.training.options.goals import Goal, is_tested, logged_name


class Axis(NamedTuple):
    key: str
    word: str
    label: str


AXES = {
    "steps": Axis("step", "steps", "step"),
    "epochs": Axis("epoch", "epochs", "epoch"),
    "time": Axis("elapsed_s", "time", "training time (s)"),
    "modelled-time": Axis("modelled_s", "modelled time", "modelled time (s)"),
    "bytes": Axis("bytes_sent", "bytes", "sent by all ranks"),
}


class View(NamedTuple):
    #: Its name in the logs.
    metric: str
    #: Whether it is that of the ranks' own models.
    own: bool
    goal: Goal | None
    #: The axes that were asked for, if any were.
    against: Sequence[Axis]

    @property
    def averaged(self) -> str:
        return self.metric.removeprefix("local_")

    @property
    def is_accuracy(self) -> bool:
        return self.averaged == "test_acc"


def choose(runs: Sequence[Run], metric: str | None, target: str | None, own: bool, axes: list[Axis]) -> View:
    logged = list(dict.fromkeys(name for run in runs for name in run.logged))
    goal = _goal(target) if target and any(sign in target for sign in "<>=") else None
    names = {logged_name(name, logged) for name in (metric, goal and goal.metric) if name}
    if len(names) > 1:
        raise InputError(f"--metric is {metric}, but --target is a level of another; give one report to each")
    tested = (name for name in ("suboptimality", "test_acc", *logged) if name in logged and is_tested(name))
    name = names.pop() if names else next(tested, "train_loss" if "train_loss" in logged else "test_acc")
    own = own or name.startswith("local_")
    name = f"local_{name.removeprefix('local_')}" if own else name
    if logged and name not in logged and (metric or goal or own):
        raise InputError(f"no run has logged {name}; they have {', '.join(logged)}")
    for axis in axes:
        if not any(axis.key in vars(line) for run in runs for line in run.curve(name)):
            raise InputError(f"no run has logged its {axis.word} beside {name}; choose another --against")
    view = View(name, own, None, axes)
    if target and goal is None:
        goal = _goal(f"{name}={target}")
        if view.is_accuracy and not 1 < goal.level <= 100:
            raise InputError(
                f"--target {goal.level:g} is not an accuracy in per cent above 1; write it as in --target 85"
            )
    return view._replace(goal=goal and goal._replace(metric=name))


def common_goal(runs: Sequence[Run], view: View) -> Goal | None:
    """The best level that every run with a result has reached: in tenths of a point, or in three digits."""
    try:
        goal = Goal.read(f"{view.metric}=0")
    except ValueError:
        return None
    sign = 1 if goal.rising else -1
    curves = filter(None, (run.curve(view.metric) for run in runs))
    if (level := min((max(sign * line[view.metric] for line in c) for c in curves), default=None)) is None:
        return None
    unit = 0.1 if view.is_accuracy else 10 ** (math.floor(math.log10(max(abs(level), 1e-300))) - 2)
    return goal._replace(level=sign * float(f"{math.floor(round(level / unit, 6)) * unit:.12g}"))


def default_axes(runs: Sequence[Run], view: View) -> list[Axis]:
    """Progress, time and bytes. Time is the modelled one if all runs have that."""
    by_step = not view.is_accuracy or any(run.options.get("steps") for run in runs)
    modelled = all("modelled_s" in run.logged for run in runs)
    return [
        AXES["steps" if by_step else "epochs"],
        AXES["modelled-time" if modelled else "time"],
        AXES["bytes"],
    ]


def _goal(word: str) -> Goal:
    try:
        return Goal.read(word)
    except ValueError as error:
        raise InputError(f"--target: {error}") from None
