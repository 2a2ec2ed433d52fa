"""Methods without a graph: all ranks meet once in a period, and leave with the same model."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.errors import InputError
from decentsgd.exchange.arithmetic import is_finite

_NARROW = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Fit(NamedTuple):
    """A method as it is run for one model."""

    #: The rule, with whatever `traffic` has chosen for it.
    rule: "Periodic"
    #: The steps from one meeting to the next. It need not be whole.
    period: float
    #: The settings, for the user to read.
    words: str
    #: Whether the ranks meet over the gradients, before each optimizer step, and never over the model.
    on_gradients: bool = False


class Periodic(Algorithm):
    """A subclass supplies `fit` and `update`. One that keeps the last common model calls it `theta`.

    Its `supports` may also hold "traffic".
    """

    wrappable = False
    needs_streaming = True
    #: Whether a meeting never makes the host read a GPU's values, so that it can run over NCCL.
    stays_on_device = False
    #: Whether `update` heeds `Meeting.as_change`, which saves a copy of the slice under overlap.
    gives_change = False

    @abstractmethod
    def fit(self, tensors: Sequence[Part], ranks: int, traffic: float | None, wire: str | None) -> Fit:
        """Choose the period for this model. Every rank must come to the same result."""

    @abstractmethod
    def update(self, x: Tensor, everyone: Meeting) -> None:  # type: ignore[override]
        """Replace this rank's slice x by the new common model.

        Nothing else looks for NaN here. Keep it out of the result, and name its rank with `everyone.report`.
        """

    def average_gradients(self, gradient: Tensor, everyone: Meeting) -> None:
        """With `Fit.on_gradients`: replace the gradients of `everyone.tensors` by common ones."""
        raise NotImplementedError

    def trips(self, ranks: int) -> int:
        """How many network trips a meeting takes, one after another. A mean scatters, then gathers."""
        return 2

    def cut(self, tensors: Sequence[Part], count: int) -> list[int]:
        """Where `count` slices of a buffer begin: at the rows that lie nearest to equal lengths."""
        total, starts = sum(part.size for part in tensors), [0]
        for wanted in (total * k // count for k in range(1, count)):
            part = next(part for part in tensors if part.offset + part.size > wanted)
            starts.append(part.offset + round((wanted - part.offset) / part.columns) * part.columns)
        return starts


def fit_period(rule: Periodic, share: float, traffic: float | None, period: float | None, usual: int) -> Fit:
    """`share` is what one meeting sends, as a share of a step of DDP. `usual` is the default period."""
    if traffic and period:
        raise InputError("traffic sets the period; leave one of them out")
    period = max(1, round(share / traffic, 6)) if traffic else period or usual
    return Fit(rule, period, f"period {period:.4g}; it sends {share / period:.3%} of DDP's bytes")


def share_of_mean(tensors: Sequence[Part], wire: str | None) -> float:
    """What an exact mean of these tensors sends, as a share of DDP's float32 all-reduce."""
    if wire not in (None, "fp32", *_NARROW):
        raise InputError(f"a mean over all ranks cannot travel as {wire}; use bf16, or diloco with bits=4")
    sent = sum(part.size * travels_as(part.dtype, wire).itemsize for part in tensors)
    return sent / (4 * sum(part.size for part in tensors) or 1)


def travels_as(dtype: torch.dtype, wire: str | None) -> torch.dtype:
    narrow = torch.float32 if wire == "fp32" else _NARROW.get(wire or "", dtype)
    return narrow if narrow.itemsize < dtype.itemsize else dtype


def narrowed(x: Tensor, wire: str | None) -> Tensor:
    """A copy of x in the wire's type. Finite values saturate, and the others stay as they are."""
    if (dtype := travels_as(x.dtype, wire)) == x.dtype:
        return x.clone()
    most = torch.finfo(dtype).max
    return torch.where(x.isfinite(), x.clamp(-most, most), x).to(dtype)


def report_not_finite(x: Tensor, everyone: Meeting) -> bool:
    """After a mean that was not finite: tell all ranks whose x is not. Returns whether there was one."""
    spoilt = everyone.who_says(not is_finite(x))
    for index in spoilt:
        everyone.report(index, False)
    return bool(spoilt)


def check_number(
    name: str, value: Any, least: float, below: float = math.inf, optional: bool = False
) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < below:
        limit = f" and below {below:g}" if below < math.inf else ""
        raise InputError(f"the option {name} must be a number of at least {least:g}{limit}, not {value!r}")
