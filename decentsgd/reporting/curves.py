"""A metric against steps, time or bytes: a line for each group, in a band that spans its seeds."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decentsgd.formatting import byte_unit
from decentsgd.plotting import pyplot
from decentsgd.reporting.formats import printable
from decentsgd.reporting.groups import Group
from decentsgd.reporting.view import AXES, View, default_axes

_COLOURS = 10
_DASHES = ("-", "--", "-.", ":")  # they also tell lines apart in a print without colour
_MOST_POINTS_WITH_MARKERS = 20
_WIDEST_RATIO_ON_A_LINEAR_AXIS = 20
_LEGEND_CHARACTERS_A_PANEL = 34


def draw(groups: Sequence[Group], view: View, scale: str, legend: str) -> Any:
    """A matplotlib figure with a panel for each axis."""
    axes = view.against or default_axes([run for group in groups for run in group.runs], view)
    room = _LEGEND_CHARACTERS_A_PANEL * max(2, len(axes))
    entries = [textwrap.fill(_entry(group, legend), room) for group in groups]
    columns = max(1, min(len(entries), room // (max(map(len, entries)) + 4)))
    legend_rows = math.ceil(sum(1 + entry.count("\n") for entry in entries) / columns)
    size = (max(4.5, 3 * len(axes)), 3 + 0.22 * legend_rows)
    figure, (panels,) = pyplot().subplots(
        1, len(axes), sharey=True, squeeze=False, layout="constrained", figsize=size
    )
    curves = [_by_seed(group, [view.metric, *(axis.key for axis in axes)]) for group in groups]

    for place, (panel, axis) in enumerate(zip(panels, axes, strict=True), start=1):
        ends = [end for curve in curves for end in curve[place].mean(0)[-1:] if end >= 0] or [0]
        unit, symbol = byte_unit(max(ends)) if axis is AXES["bytes"] else (1, "")
        for index, curve in enumerate(curves):
            x, ys, colour = curve[place].mean(0) / unit, curve[0], f"C{index % _COLOURS}"
            marker = "." if len(x) <= _MOST_POINTS_WITH_MARKERS else ""
            panel.plot(x, ys.mean(0), color=colour, linestyle=_DASHES[index % len(_DASHES)], marker=marker)
            if len(ys) > 1:
                panel.fill_between(x, ys.min(0), ys.max(0), color=colour, alpha=0.2, linewidth=0)
        panel.set_xlabel(f"{axis.label} ({symbol})" if symbol else axis.label)
        if _is_wide(ends):
            panel.set_xscale("log")
            panel.xaxis.set_major_formatter("{x:g}")
        elif axis.key in ("epoch", "step"):
            panel.locator_params(axis="x", integer=max(ends) >= 1, min_n_ticks=1, nbins=5)
        panel.grid(alpha=0.3)
        if view.goal is not None:
            panel.axhline(view.goal.level, color="grey", linewidth=1, linestyle="--")

    first, values = panels[0], np.concatenate([curve[0].ravel() for curve in curves])
    suits_log = not view.is_accuracy and (values >= 0).all() and _is_wide(values[values > 0].tolist())
    if scale == "log" or (scale == "auto" and suits_log):
        first.set_yscale("log")
    first.set_ylabel(_label(view), parse_math=False)
    if view.goal is not None:
        level, where = view.goal.level, first.get_yaxis_transform()
        text = f"target {level:g}{' %' * view.is_accuracy}"
        x, side = (0.98, "right") if view.goal.rising else (0.02, "left")  # where curves are not
        first.text(x, level, text, transform=where, ha=side, va="top", color="grey")
    # The texts are set afterwards, because matplotlib drops an entry that starts with an underscore.
    lines = first.get_lines()[: len(groups)]
    key = figure.legend(lines, ["-"] * len(lines), loc="outside lower center", ncols=columns, frameon=False)
    for text, entry in zip(key.get_texts(), entries, strict=True):
        text.set(text=entry, parse_math=False, usetex=False)
    return figure


def _by_seed(group: Group, keys: list[str]) -> NDArray[np.float64]:
    """Indexed by key, seed and point. The points are those that all seeds with any result have reached."""
    curves = [curve for run in group.runs if (curve := run.curve(keys[0]))] or [[]]
    seeds = [{vars(line).get("step", line["epoch"]): line for line in curve} for curve in curves]
    shared = sorted(set.intersection(*map(set, seeds)))
    return np.array([[[seed[point][key] for point in shared] for seed in seeds] for key in keys], float)


def _is_wide(values: Sequence[float]) -> bool:
    return 0 < _WIDEST_RATIO_ON_A_LINEAR_AXIS * min(values, default=0) < max(values, default=0)


def _entry(group: Group, legend: str) -> str:
    name = group.name.replace("%3A", ":")  # which a sweep cannot put into a folder's name
    unsaid = ", ".join(words for words in group.setup.split(", ") if words not in name.split(","))
    both = f"{name}: {unsaid}" if unsaid else name
    return printable({"run": name, "setup": group.setup}.get(legend, both))


def _label(view: View) -> str:
    if view.is_accuracy:
        return f"test accuracy, {'own models' if view.own else 'averaged model'} (%)"
    return printable(view.averaged.replace("_", " ")) + ", own models" * view.own
