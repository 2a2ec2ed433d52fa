"""Words that tell runs apart."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from decentsgd.reporting.runs import Run

_METHOD = ("algorithm", "schedule", "budget", "graph")
_NONE_WHERE_UNUSED = ("wire", "rotate", "leader_every", "momentum", "microbatches", "pipeline_schedule")
_WITHOUT_EFFECT_ON_RESULTS = ("out", "resume", "checkpoint_every", "tensorboard", "timeout", "data_root")


def names(runs: Sequence[Run]) -> list[str]:
    """Each run's path, less the leading folders that all share."""
    paths = [Path(os.path.abspath(run.folder)) for run in runs]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def setups(runs: Sequence[Run]) -> list[str]:
    """Each run's method, followed by the other options in which the runs differ."""
    keys = dict.fromkeys(key for run in runs for key in run.options)
    differing = [
        key for key in keys if key not in _METHOD + _WITHOUT_EFFECT_ON_RESULTS and _differs(key, runs)
    ]
    return [
        ", ".join(filter(None, [*_method(run), *(_option(key, run.options.get(key)) for key in differing)]))
        for run in runs
    ]


def _method(run: Run) -> list[str]:
    """`run.method` is the published name and then, after a comma, options that `setups` shows its own way."""
    algorithm, schedule, budget, graph = (run.options.get(key) for key in _METHOD)
    name = run.method.partition(",")[0] or f"{algorithm or ''} {schedule or ''}".strip()
    return [name, Path(str(graph or "")).name, "" if budget in (None, 1) else f"budget {budget}"]


def _differs(key: str, runs: Sequence[Run]) -> bool:
    """An option that only some runs use, such as a baseline's unused `wire`, is not yet a difference."""
    values = [run.options.get(key) for run in runs]
    if key in _NONE_WHERE_UNUSED:
        values = [value for value in values if value is not None]
    return any(value != values[0] for value in values)


def _option(key: str, value: Any) -> str:
    if value is None or value is False:
        return ""
    if isinstance(value, dict):
        return " ".join(f"{name}={item}" for name, item in value.items())
    name = key.replace("_", "-")
    if value is True:
        return name
    return f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
