"""What `train` trains. Importing this table loads no torch."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from decentsgd import data, models
from decentsgd.training.options import values


class Entry(NamedTuple):
    factory: str
    #: In place of the options' own defaults.
    defaults: Mapping[str, Any]
    #: For the options whose choices depend on the task.
    readers: Mapping[str, Callable[[str], str]]
    #: The options that it does not use.
    unused: str = ""
    #: Whether it is a `Convex` task.
    convex: bool = False


def _labelled_data(word: str) -> str:
    try:
        return values.name_or_factory(data.NAMES)(word)
    except ValueError as error:
        hint = "; for files of text or tokens, add --task language" * os.path.exists(os.path.expanduser(word))
        raise ValueError(f"{error}{hint}") from None


_CONVEX_DEFAULTS = {"momentum": 0.0, "lr": 0.1, "device": "cpu"}
_NOT_FOR_CONVEX = "model classes data_root workers weight_decay accumulate amp survive plan"

TASKS = {
    "classification": Entry(
        f"{__name__}.classification:Classification",
        {},
        {"model": values.name_or_factory(models.NAMES), "dataset": _labelled_data},
    ),
    "language": Entry(
        f"{__name__}.language:Language",
        {"model": "gpt", "dataset": "text-sample", "optimizer": "adamw", "batch_size": 4, "epochs": 2}
        | {"lr": 0.004, "lr_schedule": "cosine"},
        {},
    ),
    "quadratic": Entry(
        f"{__name__}.quadratic:Quadratic",
        _CONVEX_DEFAULTS,
        {},
        f"{_NOT_FOR_CONVEX} dataset split batch_size",
        convex=True,
    ),
    "logistic": Entry(
        f"{__name__}.logistic:Logistic", _CONVEX_DEFAULTS | {"dataset": ""}, {}, _NOT_FOR_CONVEX, convex=True
    ),
}
