"""The command line of `python -m decentsgd.report`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from decentsgd.errors import InputError
from decentsgd.plotting import save_figure
from decentsgd.reporting import curves, table
from decentsgd.reporting.runs import read_run, runs_in

_KEY = """\
test: accuracy of the averaged model. own: mean accuracy of the ranks' own models.
Times leave out evaluation. sent: by all ranks. waiting: share of the time spent in communication."""


def main(argv: Sequence[str]) -> int:
    """Return the exit code: 0, or 2 for bad input."""
    parser = argparse.ArgumentParser(
        prog="python -m decentsgd.report",
        description="Compare runs of decentsgd.train, finished or not, in a table and a plot.",
        epilog=_KEY,
        allow_abbrev=False,
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a folder that train wrote, or a folder of such"
    )
    parser.add_argument(
        "--target",
        type=float,
        metavar="PERCENT",
        help="show the time to this test accuracy (default: the highest that all the runs reached)",
    )
    parser.add_argument(
        "--own", action="store_true", help="judge the target and draw the curves by the ranks' own models"
    )
    parser.add_argument(
        "--plot", metavar="FILE", help="draw accuracy against epochs, seconds and bytes (.png, .svg, .pdf)"
    )
    arguments = parser.parse_intermixed_args(argv)
    try:
        _report(arguments.runs, arguments.target, arguments.own, arguments.plot)
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def _report(folders: Sequence[Path], target: float | None, own: bool, plot: str | None) -> None:
    if target is not None and not 1 < target <= 100:
        raise InputError(
            f"--target {target:g} is not an accuracy in per cent above 1; write it as in --target 85"
        )
    runs = [read_run(run) for folder in folders for run in runs_in(folder)]
    for run in runs:
        if run.damaged_lines:
            print(
                f"warning: skipped {len(run.damaged_lines)} unreadable line(s) of "
                f"{run.folder / 'metrics.jsonl'}, starting at line {run.damaged_lines[0]}",
                file=sys.stderr,
            )
    print(table.comparison(runs, target or table.common_target(runs, own), own), _KEY, sep="\n\n", flush=True)
    if plot is not None:
        started = [run for run in runs if run.epochs]
        if not started:
            raise InputError("there is nothing to plot until a run has finished its first epoch")
        save_figure(curves.draw(started, target, own), plot)
        print(f"wrote {plot}")
