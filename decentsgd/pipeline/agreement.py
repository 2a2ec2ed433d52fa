"""Checks that end the same way on every rank, so that bad input on one cannot leave the others waiting."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from decentsgd.errors import InputError
from decentsgd.pipeline.layers import Weight


def require_same_options(options: list[dict[str, Any]]) -> None:
    """Refuse ranks whose options differ from the first rank's."""
    for rank, theirs in enumerate(options):
        for name, value in theirs.items():
            if value != options[0][name]:
                raise InputError(
                    f"rank 0 has {name}={options[0][name]!r} but rank {rank} has {name}={value!r}; "
                    "give every rank the same model and options"
                )


def require_same_weights(surveys: list[list[list[Weight]]]) -> None:
    """Refuse ranks whose models differ from the first rank's in names, shapes, dtypes or ties."""
    first, *others = ([weight for layer in survey for weight in layer] for survey in surveys)
    for rank, theirs in enumerate(others, start=1):
        for expected, found in zip_longest(first, theirs, fillvalue="no further weight"):
            if expected != found:
                raise InputError(
                    f"rank 0's model has {expected} where rank {rank}'s has {found}; "
                    "give every rank the whole model, the same on each"
                )
