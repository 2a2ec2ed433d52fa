"""Read a run's folder, whether the run has finished, is still going, or was cut off."""

import json
import math
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from decentsgd.errors import InputError
from decentsgd.training.storage.config import read_config


class Line(SimpleNamespace):
    """The finite numbers in a line of a log. `line[name]` is NaN for any other."""

    def __getitem__(self, name: str) -> float:
        return vars(self).get(name, math.nan)


@dataclass(frozen=True)
class Run:
    folder: Path
    method: str
    ranks: int | None
    options: dict[str, Any]
    #: By each step at which the run was resumed with other options or ranks, what they were before.
    changes: dict[int, dict[str, Any]]
    #: The lines of metrics.jsonl, one for each evaluation, and those of steps.jsonl.
    epochs: list[Line]
    steps: list[Line]
    #: The lines of ranks.jsonl, one for each rank.
    times: list[Line]
    #: By file, the numbers of the lines that were skipped, apart from an unfinished last.
    damaged_lines: dict[Path, list[int]]

    @cached_property
    def logged(self) -> list[str]:
        return list(dict.fromkeys(name for line in (*self.epochs, *self.steps) for name in vars(line)))

    def curve(self, metric: str) -> list[Line]:
        """The lines that have this metric, from the log that has more of them."""
        return max(
            ([line for line in log if metric in vars(line)] for log in (self.epochs, self.steps)), key=len
        )


def runs_in(folder: Path) -> list[Path]:
    """The runs directly inside a folder that is not one itself; else the folder."""
    if os.path.exists(folder / "config.json"):
        return [folder]
    return sorted(metrics.parent for metrics in folder.glob("*/metrics.jsonl")) or [folder]


def read_run(folder: Path) -> Run:
    config, damaged = read_config(folder), dict[Path, list[int]]()
    epochs = _read_log(folder / "metrics.jsonl", "epoch", damaged)
    steps = _read_log(folder / "steps.jsonl", "step", damaged)
    times = _read_log(folder / "ranks.jsonl", "rank", damaged)
    method, ranks = str(config.get("method") or ""), config.get("ranks")
    try:
        changes = {int(change["step"]): dict(change["before"]) for change in config.get("changes", ())}
    except (LookupError, TypeError, ValueError):
        raise InputError(f"{folder / 'config.json'} is damaged; restore it or leave this run out") from None
    return Run(folder, method, ranks, config["options"], changes, epochs, steps, times, damaged)


def _read_log(path: Path, position: str, damaged: dict[Path, list[int]]) -> list[Line]:
    try:
        texts = path.read_bytes().split(b"\n") if path.exists() else []
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    lines: list[Line] = []
    for number, text in enumerate(texts, start=1):
        line = _parse_line(text)
        if position in vars(line):
            # A run that went back to a checkpoint logs what follows it again.
            order = "step" if "step" in vars(line) else position
            while lines and lines[-1][order] >= line[order]:
                lines.pop()
            lines.append(line)
        elif text.strip() and number < len(texts):
            damaged.setdefault(path, []).append(number)
    return lines


def _parse_line(text: bytes) -> Line:
    try:
        items = json.loads(text).items()
        return Line(**{k: v for k, v in items if isinstance(v, int | float) and math.isfinite(v)})
    except (ValueError, AttributeError, OverflowError):
        return Line()
