"""The command line of `python -m decentsgd.report`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from decentsgd.commands import BAD_INPUT, DONE, Parser, print_error
from decentsgd.errors import InputError
from decentsgd.plotting import check_replaceable, pyplot, save_figure
from decentsgd.reporting import curves, formats, table, times
from decentsgd.reporting.best import best_of
from decentsgd.reporting.groups import groups_of
from decentsgd.reporting.runs import read_run, runs_in
from decentsgd.reporting.view import AXES, Axis, choose

_KEY = """\
Results are the averaged model's; own: the mean of the ranks' own models. ±: standard deviation over seeds.
Times leave out evaluation. sent: by all ranks. waiting: share of the time in exchanges, with encoding."""


def main(argv: Sequence[str]) -> int:
    """Return the exit code: 0, or 2 for bad input."""
    try:
        _report(_parser().parse_intermixed_args(argv))
    except InputError as error:
        print_error(str(error))
        return BAD_INPUT
    return DONE


def check_flags(flags: Sequence[str]) -> None:
    """Raise InputError for what is wrong whatever the runs are."""
    _check_outputs(asked := _parser(add_help=False).parse_args([*flags, "RUN"]))
    _check_best(asked)
    if asked.plot or asked.time:
        pyplot()


def _parser(add_help: bool = True) -> Parser:
    parser = Parser(
        prog="python -m decentsgd.report",
        description="Compare runs of decentsgd.train, finished or not, in a table and a plot.",
        epilog=_KEY,
        allow_abbrev=False,
        add_help=add_help,
    )
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a folder that train wrote, or a folder of such")
    add("--metric", metavar="NAME", help="any logged metric (default: suboptimality, accuracy or test loss)")
    add(
        "--target",
        metavar="[METRIC=]LEVEL",
        help="show what it took to reach this, as in 85 or loss=2.1 (default: the best that all reached)",
    )
    add("--against", type=_axes, default=[], metavar="AXIS,...", help=f"costs to show: {', '.join(AXES)}")
    add("--own", action="store_true", help="judge the target and draw the curves by the ranks' own models")
    add("--each", action="store_true", help="do not join runs that differ only by their seed")
    add("--best", action="store_true", help="keep only each method's best rate, momentum and schedule")
    add("--tuned", type=_names, default=[], metavar="OPTION,...", help="more options for --best to choose")
    add("--plot", metavar="FILE", help="draw the metric against steps, time and bytes (.png, .svg, .pdf)")
    add("--scale", choices=("linear", "log"), help="of the plot's metric (default: by its range)")
    add("--legend", choices=("run", "setup"), help="name each curve by only this column")
    add("--time", metavar="FILE", help="draw where each rank's time went (.png, .svg, .pdf)")
    add("--csv", type=Path, metavar="FILE", help="also write the table as CSV")
    add("--latex", type=Path, metavar="FILE", help="also write the table as a LaTeX tabular")
    return parser


def _axes(word: str) -> list[Axis]:
    try:
        return [AXES[name.strip().replace("_", "-")] for name in word.split(",")]
    except KeyError as error:
        raise argparse.ArgumentTypeError(f"expected some of {', '.join(AXES)}, not {error}") from None


def _names(word: str) -> list[str]:
    return [name.strip().rpartition(".")[2].replace("-", "_") for name in word.split(",")]


def _report(asked: argparse.Namespace) -> None:
    if asked.plot is None and (asked.scale or asked.legend):
        raise InputError(f"--{'scale' if asked.scale else 'legend'} has no effect without --plot")
    _check_outputs(asked)
    _check_best(asked)
    runs = [read_run(run) for folder in asked.runs for run in runs_in(folder)]
    for path, numbers in (damage for run in runs for damage in run.damaged_lines.items()):
        print(
            f"warning: skipped {len(numbers)} unreadable line(s) of {path}, starting at line {numbers[0]}",
            file=sys.stderr,
        )
    view = choose(runs, asked.metric, asked.target, asked.own, asked.against)
    groups = groups_of(runs, asked.each)
    if asked.best:
        groups = best_of(groups, view, asked.tuned)
    columns = table.comparison(groups, view)
    print(formats.as_markdown(columns), _KEY, sep="\n\n", flush=True)
    for path, text_of in ((asked.csv, formats.as_csv), (asked.latex, formats.as_latex)):
        if path is not None:
            _write(path, text_of(columns))
    if asked.plot is not None:
        started = [group for group in groups if any(run.logged for run in group.runs)]
        if not started:
            raise InputError("there is nothing to plot until a run has been evaluated")
        save_figure(curves.draw(started, view, asked.scale or "auto", asked.legend or "both"), asked.plot)
        print(f"wrote {asked.plot}")
    if asked.time is not None:
        save_figure(times.draw([run for group in groups for run in group.runs]), asked.time)
        print(f"wrote {asked.time}")


def _check_best(asked: argparse.Namespace) -> None:
    if asked.tuned and not asked.best:
        raise InputError("--tuned has no effect without --best")
    if asked.best and (asked.each or "seed" in asked.tuned):
        raise InputError("--best compares the means over seeds, since a best seed is luck; do not part them")


def _check_outputs(asked: argparse.Namespace) -> None:
    """A table replaces only an earlier table, and not a run's log or the paper that is to include it."""
    paths = [os.path.realpath(path) for path in (asked.csv, asked.latex, asked.plot, asked.time) if path]
    if len(set(paths)) < len(paths):
        raise InputError("--csv, --latex, --plot and --time need a file each")
    for picture in filter(None, (asked.plot, asked.time)):
        check_replaceable(picture)
    for flag, path in (("--csv", asked.csv), ("--latex", asked.latex)):
        if path and os.path.isfile(path) and os.access(path, os.R_OK):
            with path.open(errors="replace") as file:
                if not formats.is_table(file.read(1000)):
                    raise InputError(f"{path} is not a table that report wrote; give {flag} another file")


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", newline="")
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    print(f"wrote {path}")
