"""`mpirun -np 2 python -m decentsgd.profile`: measure the network and a model, and write a plan."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from decentsgd.comm.launch import launcher_rank
from decentsgd.commands import BAD_INPUT, Parser, explained, print_error
from decentsgd.errors import InputError
from decentsgd.graph_manager import SCHEDULES
from decentsgd.training.options import values
from decentsgd.training.options.declared import FLAGS, flag
from decentsgd.training.tasks import TASKS

# These mean what they mean in train, so that the step measured is the step trained.
_AS_IN_TRAIN = ("model", "dataset", "data_root", "classes", "batch_size", "optimizer", "amp", "device")


class _Parser(Parser):
    def print_help(self, file: Any = None) -> None:
        if launcher_rank() == 0:
            super().print_help(file)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(
        prog="mpirun -np N python -m decentsgd.profile",
        description="Measure the network and a model, and write a plan and a graph of the links for train.",
        allow_abbrev=False,
    )

    def add(name: str, default: Any, *, type: Callable[[str], Any], help: str, **more: Any) -> None:
        shown = help if default is None else f"{help} (default: {default})"
        parser.add_argument(flag(name), default=default, type=explained(type), help=shown, **more)

    for field in FLAGS:
        if field.name in (*_AS_IN_TRAIN, "sites"):
            settings = dict(field.metadata["argparse"])
            if read := TASKS["classification"].readers.get(field.name):
                settings |= {"type": read, "help": f"a built-in {field.name} or package.module:factory"}
            add(field.name, field.default, **settings)
    add(
        "graph",
        None,
        metavar="NAME|FILE",
        type=values.text,
        help="whose edges are measured and planned for (default: complete)",
    )
    add(
        "schedule",
        None,
        metavar="NAME",
        type=values.choice(*SCHEDULES),
        help=f"to plan for: {', '.join(SCHEDULES)} (default: train's, or link-aware on unequal links)",
    )
    add("stages", None, metavar="K", type=values.count, help="show and store the cuts for K stages")
    add("out", "profile.json", metavar="FILE", type=values.text, help="where the plan goes")
    add(
        "links",
        None,
        metavar="FILE",
        type=_graph_file,
        help="where the measured graph goes (default: beside the plan)",
    )
    add(
        "link_seconds",
        60,
        metavar="SECONDS",
        type=values.positive,
        help="after so long, only links that connect the graph are still measured",
    )
    add("plot", None, metavar="FILE", type=values.text, help="draw the bandwidth curve and the timeline")
    add("timeout", 600, metavar="SECONDS", type=values.positive, help="how long to wait for another rank")
    options = parser.parse_args(argv)
    files = {flag(name): path for name in ("out", "plot", "links") if (path := getattr(options, name))}
    for (one, path), (other, other_path) in combinations(files.items(), 2):
        if Path(path).resolve() == Path(other_path).resolve():
            raise InputError(f"{one} and {other} both name {path}; give two files")
    # For the train command that is printed at the end.
    options.repeated = {
        name: value for name in _AS_IN_TRAIN if (value := getattr(options, name)) != parser.get_default(name)
    }
    return options


def _graph_file(word: str) -> str:
    if Path(word).suffix.lower() not in (".gml", ".graphml"):
        raise ValueError(f"expected a file that ends in .gml or .graphml, not {word!r}")
    return word


def main(argv: Sequence[str] | None = None) -> int:
    try:
        options = parse(argv)
    except InputError as error:
        if launcher_rank() != 0:
            return 0  # a launcher may end the job at the first failure, before rank 0 has said why
        print_error(str(error))
        return BAD_INPUT

    from decentsgd.profiling.command import run

    return run(options)


if __name__ == "__main__":
    sys.exit(main())
