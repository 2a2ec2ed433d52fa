"""The exact mean of the parameters: now and then, or after every step."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.algorithms.periodic import (
    Fit,
    Periodic,
    check_number,
    fit_period,
    narrowed,
    report_not_finite,
    share_of_mean,
)
from decentsgd.exchange.arithmetic import is_finite


@dataclass
class LocalSGD(Periodic):
    """Local SGD (Stich, arXiv 1805.09767): the exact mean every `period` steps, which is 100 by default.

    On a narrow wire a rank moves by the difference between the mean and its own rounded values, so steps
    that are smaller than the rounding still add up.
    """

    period: float | None = None
    _wire: str | None = field(default=None, init=False, repr=False)

    supports = frozenset({"overlap", "wire", "traffic", "survive"})
    elementwise = True

    def __post_init__(self) -> None:
        check_number("period", self.period, 1, optional=True)

    def fit(self, tensors: Sequence[Part], ranks: int, traffic: float | None, wire: str | None) -> Fit:
        rule = replace(self)
        rule._wire = wire
        return fit_period(rule, share_of_mean(tensors, wire), traffic, self.period, 100)

    def update(self, x: Tensor, everyone: Meeting) -> None:  # type: ignore[override]
        mean = self._mean_(narrowed(x, self._wire), everyone)
        if not is_finite(mean):
            report_not_finite(x, everyone)
        elif mean.dtype == x.dtype:
            x.copy_(mean)
        else:
            x += mean.to(x.dtype) - narrowed(x, self._wire)

    def _mean_(self, x: Tensor, everyone: Meeting) -> Tensor:
        return everyone.mean_(x)


@dataclass
class AllReduce(LocalSGD):
    """The exact mean after every step."""

    period: float | None = field(default=1, init=False, repr=False)

    supports = frozenset({"overlap", "wire", "survive"})


@dataclass
class RingAllReduce(AllReduce):
    """Reduce-scatter, then all-gather, with each rank sending only to the next."""

    supports = frozenset()
    elementwise = False

    def trips(self, ranks: int) -> int:
        return 2 * (ranks - 1)

    def _mean_(self, x: Tensor, everyone: Meeting) -> Tensor:
        own, n = everyone.index, everyone.size
        chunks, before, after = x.tensor_split(n), (own - 1) % n, (own + 1) % n
        for hop in range(n - 1):
            total = chunks[(own - hop - 1) % n]
            everyone.all_to_all(
                {after: chunks[(own - hop) % n]}, {before: (heard := torch.empty_like(total))}
            )
            total += heard
        chunks[after].div_(n)
        for hop in range(n - 1):
            everyone.all_to_all({after: chunks[(after - hop) % n]}, {before: chunks[(own - hop) % n]})
        return x
