"""What the comparison table holds. `formats` writes it out."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from decentsgd.formatting import size_text
from decentsgd.reporting.groups import Group
from decentsgd.reporting.runs import Line, Run
from decentsgd.reporting.view import AXES, Axis, View, common_goal, default_axes
from decentsgd.training.options.goals import Goal

_ABSENT = "-"

Show = Callable[[float], str]


class Cell(NamedTuple):
    """`spread` is the seeds' sample standard deviation."""

    text: str
    mean: float | None = None
    spread: float | None = None


class Column(NamedTuple):
    title: str
    cells: list[Cell]
    #: The unit of the cells' numbers, which may be empty. None for a column of text.
    unit: str | None = None


def _seconds(seconds: float) -> str:
    return (
        f"{seconds:.3g} s" if seconds < 0.1 else f"{seconds:.2f} s" if seconds < 10 else f"{seconds:,.1f} s"
    )


def _count(value: float) -> str:
    return f"{round(value, 2 if value < 10 else 1 if value < 100 else 0):,.10g}"


_COSTS: dict[str, tuple[Show, str]] = {
    "step": (_count, ""),
    "epoch": (_count, ""),
    "elapsed_s": (_seconds, "s"),
    "modelled_s": (_seconds, "s"),
    "bytes_sent": (size_text, "B"),
}


def comparison(groups: Sequence[Group], view: View) -> list[Column]:
    runs = [run for group in groups for run in group.runs]

    def final(title: str, key: str, show: Show, unit: str = "") -> Column:
        return Column(title, [_cell([_last(run)[key] for run in g.runs], show) for g in groups], unit)

    def logs(key: str) -> bool:
        return any(key in run.logged for run in runs)

    columns = [
        Column("run", [Cell(group.name) for group in groups]),
        Column("setup", [Cell(group.setup) for group in groups]),
    ]
    if len(runs) > len(groups):
        columns.append(Column("seeds", [_cell([len(group.runs)], _count) for group in groups], ""))
    progress = AXES["steps" if any(run.options.get("steps") for run in runs) else "epochs"]
    columns += [
        final("ranks", "ranks", _count),
        Column(progress.word, [_done(g, progress) for g in groups], ""),
    ]

    show = "{:.2f}".format if view.is_accuracy else "{:.4g}".format
    columns.append(final("test %" if view.is_accuracy else view.averaged, view.averaged, show))
    if view.is_accuracy or logs(f"local_{view.averaged}"):
        columns.append(final("own %" if view.is_accuracy else "own", f"local_{view.averaged}", show))

    goal = view.goal or common_goal(runs, view)
    level = "target" if goal is None else f"{goal.level:g}{' %' * view.is_accuracy}{' own' * view.own}"
    steps, time, _ = default_axes(runs, view)
    by_default = [time] if steps is AXES["epochs"] else [steps, time]
    for axis in (axes := view.against or by_default):
        title = f"to {level}" if axes == [AXES["time"]] else f"{axis.word} to {level}"
        columns.append(Column(title, [cost(group, goal, axis) for group in groups], _COSTS[axis.key][1]))

    columns.append(final("time", "elapsed_s", _seconds, "s"))
    if logs("modelled_s"):
        columns.append(final("modelled time", "modelled_s", _seconds, "s"))
    columns.append(final("sent", "bytes_sent", size_text, "B"))
    if not all(run.options.get("virtual") for run in runs):
        waiting = [_cell(list(map(_waiting, group.runs)), "{:.1f} %".format) for group in groups]
        columns.append(Column("waiting", waiting, "%"))
    return columns


def _last(run: Run) -> Line:
    """The last evaluation, so that a row's figures are of one moment; before the first, the last step."""
    return next((log[-1] for log in (run.epochs, run.steps) if log), Line())


def _cell(values: Sequence[float], show: Show) -> Cell:
    if any(map(math.isnan, values)):
        return Cell(_ABSENT)
    mean, spread = fmean(values), stdev(values) if len(values) > 1 else None
    return Cell(f"{show(mean)} ± {show(float(f'{spread:.2g}'))}" if spread else show(mean), mean, spread)


def _done(group: Group, axis: Axis) -> Cell:
    done = [vars(_last(run)).get(axis.key, 0) for run in group.runs]
    cell = _cell(done, _count)
    if not (unfinished := [run.options[axis.word] for run in group.runs if _is_short(run, axis)]):
        return cell
    reach = " to ".join(map(_count, sorted({min(done), max(done)})))
    return cell._replace(text=f"{reach} of {unfinished[-1]:,}")


def has_finished(run: Run) -> bool:
    return not any(_is_short(run, AXES[name]) for name in ("steps", "epochs"))


def _is_short(run: Run, axis: Axis) -> bool:
    last, planned, until = _last(run), run.options.get(axis.word), run.options.get("until")
    return isinstance(planned, int) and vars(last).get(axis.key, 0) < planned and not _has_met(until, last)


def _has_met(until: object, line: Line) -> bool:
    try:
        return Goal.read(str(until)).met_by(vars(line))
    except ValueError:
        return False


def cost(group: Group, goal: Goal | None, axis: Axis) -> Cell:
    """A mean over only the seeds that got there would flatter the method, so then there is none."""
    if goal is None or not any(curves := [run.curve(goal.metric) for run in group.runs]):
        return Cell(_ABSENT)
    firsts = [next((line for line in curve if goal.met_by(vars(line))), None) for curve in curves]
    costs = [line[axis.key] for line in firsts if line is not None]
    if len(costs) < len(firsts):
        return Cell(f"{len(costs)} of {len(firsts)} reached" if costs else "not reached")
    return _cell(costs, _COSTS[axis.key][0])


def _waiting(run: Run) -> float:
    """Virtual ranks wait for each other's compute, which says nothing about a method."""
    last = _last(run)
    return math.nan if run.options.get("virtual") else 100 * last["comm_s"] / (last["elapsed_s"] or math.nan)
