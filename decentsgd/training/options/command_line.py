"""From the words of a command line to checked options. Loads neither torch nor MPI."""

from __future__ import annotations

import argparse
import difflib
import importlib.util
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from decentsgd.commands import Parser, explained
from decentsgd.errors import InputError
from decentsgd.factories import is_factory
from decentsgd.training.options import config_file, original
from decentsgd.training.options.declared import FLAGS, FREE, SECTIONS, flag, having
from decentsgd.training.options.resolved import Options

DESCRIPTION = """\
Train a model on ranks that average with their neighbours:

  mpirun -np 8 python -m decentsgd.train
  torchrun --nproc-per-node 8 -m decentsgd.train
  python -m decentsgd.train --virtual 8
  python -m decentsgd.train --meet HOST:PORT --steps 10000 --out runs/shared
  python -m decentsgd.train --config experiment.toml

With no flags it trains LeNet-5 on a sample of Fashion-MNIST that ships in the package.
Exit codes: 0 done, 2 bad input, 75 stopped early with a checkpoint, any other a failure."""


@dataclass(frozen=True)
class Request:
    options: Options
    notes: list[str]
    rank_logs: original.LogFiles | None
    #: Its name in a sweep, if it is part of one.
    name: str | None = None


@dataclass(frozen=True)
class Experiment:
    """All that a command line asks for: one run, or the runs of a sweep in the folder `sweep`."""

    requests: list[Request]
    sweep: Path | None = None
    #: The flags of `report`, if that is to follow.
    report: list[str] | None = None


def _parser() -> tuple[Parser, list[str]]:
    parser = Parser(
        prog="python -m decentsgd.train",
        usage="[mpirun -np N] %(prog)s [flags]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    known = ["--help"]

    def add(group: argparse._ArgumentGroup, names: Sequence[str], settings: dict[str, Any]) -> None:
        if "type" in settings:
            settings = {**settings, "type": explained(settings["type"])}
        group.add_argument(*names, **settings)
        known.extend(names)

    for field in FLAGS:
        if field.name in SECTIONS:
            group = parser.add_argument_group(SECTIONS[field.name])
        settings = dict(field.metadata["argparse"], dest=field.name)
        if field.default is not None and "action" not in settings:
            settings["help"] += f" (default: {show(field.default)})"
        add(group, [flag(field.name)], settings)
    text = "read options, or a sweep over them, from a TOML file; flags win"
    add(group, ["--config"], {"metavar": "FILE", "action": "append", "help": text})
    group.add_argument("-h", "--help", action="store_true", help="show this text")
    group = parser.add_argument_group(original.TITLE)
    for names, settings in original.FLAGS.items():
        add(group, names.split(), settings)
    return parser, known


def show(value: Any) -> str:
    """A value as it is written on a command line."""
    if isinstance(value, dict):
        return " ".join(f"{key}={item}" for key, item in value.items())
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def wants_help(argv: Sequence[str]) -> bool:
    return "-h" in argv or "--help" in argv


def help_text() -> str:
    return _parser()[0].format_help()


def parse(argv: Sequence[str]) -> Request:
    """The first run that a command line asks for."""
    return parse_experiment(argv).requests[0]


def parse_experiment(argv: Sequence[str]) -> Experiment:
    """Read a command line and its config file, or raise InputError naming the flag or key at fault."""
    flags = read_flags(argv)
    path, *more = flags.pop("config", [None])
    if more:
        raise InputError("--config is given twice; a command reads one file")
    translation = original.Translation(flags)
    if path is None:
        return Experiment([_request(Options.resolve(translation.given, translation.defaults), translation)])

    config, given = config_file.read(path), translation.given
    sweep = Path(given.get("out") or config.base.get("out") or f"runs/{Path(path).stem}")
    requests: list[Request] = []
    written: set[str] = set()
    for words, chosen in config.runs(given):
        own, name = chosen.keys() - given.keys(), None
        written |= own
        try:
            in_sweep = {"out": str(sweep), "resume": True} if config.is_sweep else {}
            options = Options.resolve(chosen | in_sweep, translation.defaults, optional=frozenset(own))
        except InputError as error:
            where = ", ".join([path, *(word for _, word in words)])
            raise InputError(f"{where}: {error}") from None
        if config.is_sweep:
            name = config_file.folder_name([w for key, w in words if key not in options.without_effect()])
            options = replace(options, out=str(sweep / name))
        requests.append(_request(options, translation, name))
    # Runs may differ in what they use, but a key that none uses is a mistake, unless a flag caused that.
    for key in sorted(written.difference(*(request.options.given for request in requests))):
        problem = f"{path}: {key} has no effect {requests[0].options.without_effect().get(key, 'here')}"
        if given.keys() <= set(having(FREE)) - {"steps", "graph"}:
            raise InputError(f"{problem}; leave it out")
        requests[0].notes.append(problem)
    if not config.is_sweep:
        if config.report is not None and requests[0].options.out is None:
            raise InputError(f"{path}: [report] needs `out`, the folder of the run")
        return Experiment(requests, None, config.report)
    if any(request.options.survive or request.options.meet or request.rank_logs for request in requests):
        raise InputError("a sweep cannot go with --survive, --meet or --savePath, which are for one run")
    return Experiment(_distinct(requests), sweep, config.report)


def _distinct(requests: list[Request]) -> list[Request]:
    """An axis that has no effect on a case would repeat it."""
    firsts: dict[str, Request] = {}
    for request in requests:
        firsts.setdefault(repr(request.options.record() | {"out": None}), request)
    for name, count in Counter(str(request.name).casefold() for request in firsts.values()).items():
        if count > 1:
            raise InputError(f"{count} runs of the sweep are called {name}; give each case its own name")
    return list(firsts.values())


def read_flags(argv: Sequence[str]) -> dict[str, Any]:
    """The values of those flags that are given."""
    parser, known = _parser()
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        word = unknown[0].partition("=")[0]
        if not word.startswith("-"):
            raise InputError(f"{unknown[0]!r} follows no flag that takes a value; see --help")
        close = [name for name in known if name.startswith(word)] or difflib.get_close_matches(word, known)
        raise InputError(f"unknown flag {word}; " + (f"did you mean {close[0]}?" if close else "see --help"))
    return vars(namespace)


def _request(options: Options, translation: original.Translation, name: str | None = None) -> Request:
    for board in ("tensorboard", "wandb"):
        if getattr(options, board) and importlib.util.find_spec(board) is None:
            raise InputError(f"--{board} needs the {board} package: pip install {board}")
    if name is not None and isinstance(options.trace, str):
        raise InputError("the runs of a sweep would replace each other's trace; give --trace without a file")
    notes = list(translation.notes)
    if "data_root" in options.given and options.dataset == "fashion-sample" and not is_factory(options.task):
        notes.append("fashion-sample ships in the package, so --data-root is not read; see --dataset")
    on_disk = options.dataset in ("imagenet", "folder") or is_factory(options.dataset)
    if options.workers and not on_disk and not is_factory(options.task):
        notes.append(f"{options.dataset} is held in memory, so --workers starts no processes")
    return Request(options, notes, translation.log_files(options), name)
