"""Words that tell runs apart."""

import os
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from decentsgd.reporting.runs import Run
from decentsgd.training.options.declared import FLAGS, Trait, having

_METHOD = ("algorithm", "schedule", "budget", "graph")
_NONE_WHERE_UNUSED = tuple(field.name for field in FLAGS if field.default)
_WITHOUT_EFFECT_ON_RESULTS = tuple(having(Trait.INCIDENTAL))


def names(runs: Sequence[Run]) -> list[str]:
    """Each run's path, less the leading folders that all share."""
    paths = [Path(os.path.abspath(run.folder)) for run in runs]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def setups(runs: Sequence[Run], hidden: Collection[str] = ()) -> list[str]:
    """Each run's method, followed by the other options that set it apart from most runs."""
    options = [flat(run.options) for run in runs]
    unshown = (*_METHOD, "asynchronous", *_WITHOUT_EFFECT_ON_RESULTS, *hidden)
    keys = dict.fromkeys(key for each in options for key in each if key not in unshown)
    columns = [_apart(key, [each.get(key) for each in options]) for key in keys]
    return [
        ", ".join(filter(None, [*_method(run), *words, *_changes(run)]))
        for run, *words in zip(runs, *columns, strict=True)
    ]


def _method(run: Run) -> list[str]:
    """`run.method` is the published name and then, after a comma, options that `setups` shows its own way."""
    algorithm, schedule, budget, graph = (run.options.get(key) for key in _METHOD)
    name = run.method.partition(",")[0] or f"{algorithm or ''} {schedule or ''}".strip()
    return [name, Path(str(graph or "")).name, "" if budget in (None, 1) else f"budget {budget}"]


def _changes(run: Run) -> list[str]:
    """The options are those that the run ended with, so one that began otherwise must say so."""
    return [
        f"changed at step {step} from {_earlier(before) or 'other settings'}"
        for step, before in run.changes.items()
    ]


def _earlier(before: dict[str, Any]) -> str:
    """An option without a value was not in use."""
    words = [_option(key, value) for key, value in before.items()]
    return " ".join(filter(None, words)) or " ".join(f"no {key.replace('_', '-')}" for key in before)


def flat(options: dict[str, Any]) -> dict[str, Any]:
    """Each option of a task or a rule is compared by itself."""
    each: dict[str, Any] = {}
    for key, value in options.items():
        each |= {f"{key}.{k}": {k: v} for k, v in value.items()} if isinstance(value, dict) else {key: value}
    return each


def _apart(key: str, values: Sequence[Any]) -> list[str]:
    """Each run's words for this option, or none where most runs have the same."""
    words = [_option(key, value) for value in values]
    if key == "task":  # the first release had no other, and did not record it
        words = [word or "task=classification" for word in words]
    # An option that only some runs use, such as a baseline's unused `wire`, is not yet a difference.
    counts = Counter(word for word in words if word or key not in _NONE_WHERE_UNUSED)
    if "" in counts:  # a switch that is off has no words, so those that have it on must all say so
        return words
    return ["" if 2 * counts[word] > counts.total() else word for word in words]


def _option(key: str, value: Any) -> str:
    if value is None or value is False:
        return ""
    if key == "until":
        return f"until {value}"
    if isinstance(value, dict):
        return " ".join(f"{name}={item}" for name, item in value.items())
    name = key.replace("_", "-")
    if value is True:
        return name
    return f"{name}={','.join(map(str, value)) if isinstance(value, list) else value}"
