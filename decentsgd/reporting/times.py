"""Where each rank's time went: a panel for each run, and in it a bar for each rank."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np

from decentsgd.errors import InputError
from decentsgd.plotting import pyplot
from decentsgd.reporting import labels
from decentsgd.reporting.formats import printable
from decentsgd.reporting.runs import Run

_PARTS = {"compute": "tab:blue", "encoding": "tab:orange", "waiting": "silver"}
_MOST_RUNS = 24
_MOST_NAMED_RANKS = 32
_INCHES_A_RANK = 0.22


def draw(runs: Sequence[Run]) -> Any:
    """A matplotlib figure. All panels have one scale, so that a faster run has shorter bars."""
    if len(runs) > _MOST_RUNS:
        raise InputError(f"--time draws at most {_MOST_RUNS} runs, not {len(runs)}; name fewer")
    if lacking := [run for run in runs if not run.times]:
        raise InputError(
            f"{lacking[0].folder} has no ranks.jsonl for --time to draw; train writes it at each evaluation"
        )
    heights = [0.3 + _INCHES_A_RANK * min(len(run.times), _MOST_NAMED_RANKS) for run in runs]
    figure, panels = pyplot().subplots(
        len(runs),
        sharex=True,
        squeeze=False,
        layout="constrained",
        height_ratios=heights,
        figsize=(7, 0.9 + sum(heights) + 0.35 * len(runs)),
    )
    for (panel,), run, name in zip(panels, runs, labels.names(runs), strict=True):
        places, left = np.arange(len(run.times)), np.zeros(len(run.times))
        named = len(places) <= _MOST_NAMED_RANKS
        for part, colour in _PARTS.items():
            seconds = np.nan_to_num([line[f"{part}_s"] for line in run.times])
            panel.barh(places, seconds, 0.8 if named else 1, left, color=colour, label=part)
            left += seconds
        shown = places[:: 1 if named else len(places) // 8]
        panel.set_yticks(shown, [f"rank {run.times[place]['rank']:.0f}" for place in shown])
        panel.set_ylim(len(places) - 0.4, -0.6)
        title = textwrap.fill(printable(f"{name}: {run.method}"), 80)
        panel.set_title(title, loc="left", fontsize="medium", parse_math=False)
    panel.set_xlabel("seconds in training steps")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure
