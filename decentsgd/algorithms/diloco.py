"""DiLoCo, and the outer step that its relatives share."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.algorithms.outer import Outer
from decentsgd.algorithms.periodic import (
    Fit,
    Periodic,
    check_number,
    fit_period,
    narrowed,
    report_not_finite,
    share_of_mean,
)
from decentsgd.algorithms.step import Step
from decentsgd.codecs.blocks import BLOCK, BLOCK_BYTES, Blocks
from decentsgd.errors import InputError
from decentsgd.exchange.arithmetic import is_finite


class OuterStep(Periodic):
    """With θ the model of the last meeting:   Δ = mean(θ − x);   m ← μ m + Δ;   θ ← θ − lr (Δ + μ m).

    A subclass says how the ranks find the mean Δ. A rank whose weights the user has overwritten sends NaN in
    place of its Δ. All ranks see that in the mean, and start again from the exact mean of their models.
    """

    _outer: Outer

    @abstractmethod
    def mean_movement(self, delta: Tensor, everyone: Meeting) -> Tensor:
        """What all ranks take for the mean of their `delta`. If any is not finite, neither is the result."""

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        return {"theta": x.clone(), "m": torch.zeros_like(x)}

    def after_overwrite(self, x: Tensor, step: Step) -> None:
        step.state["overwritten"] = True

    def update(self, x: Tensor, everyone: Meeting) -> None:  # type: ignore[override]
        state = everyone.state
        theta = state["theta"]
        delta = self.mean_movement(theta - (math.nan if state.get("overwritten") else x), everyone)
        if everyone.cut_short:
            return
        if is_finite(delta):
            x.copy_(self._outer.step_(theta, state["m"], delta, everyone.step + 1))
        elif not report_not_finite(x, everyone):
            state.update(self.initial_state(everyone.mean_(x), True), overwritten=False)
        else:  # whatever else the rule remembers may have taken the values in
            state.update(self.initial_state(theta, True), m=state["m"])


def checked_outer(lr: Any, momentum: Any, warmup: Any = 0) -> Outer:
    if warmup and not momentum:
        raise InputError("the option warmup has no effect without momentum; leave it out")
    return Outer(lr, momentum, warmup=warmup)


@dataclass
class DiLoCo(OuterStep):
    """DiLoCo (Douillard et al., arXiv 2311.08105). With `overlap=True` it is Streaming DiLoCo (2501.18512).

    The period is 100 steps by default. The momentum rises from 0 over `warmup` steps. With `bits=4`, each
    rank averages one shard for all, and both ways travel rounded.
    """

    period: float | None = None
    lr: float = 0.7
    momentum: float = 0.9
    bits: int = 32
    warmup: int = 0
    _wire: str | None = field(default=None, init=False, repr=False)

    supports = frozenset({"overlap", "wire", "traffic", "survive"})

    def __post_init__(self) -> None:
        check_number("period", self.period, 1, optional=True)
        self._outer = checked_outer(self.lr, self.momentum, self.warmup)
        if self.bits not in (4, 32):
            raise InputError(f"the option bits must be 4 or 32, not {self.bits!r}")

    def fit(self, tensors: Sequence[Part], ranks: int, traffic: float | None, wire: str | None) -> Fit:
        if wire and self.bits == 4:
            raise InputError("bits=4 and wire both say what travels; leave one of them out")
        rule, values = replace(self), sum(part.size for part in tensors)
        rule._wire = wire
        in_four_bits = Blocks().bytes_for(values, torch.float32) / (4 * values or 1)
        share = in_four_bits if self.bits == 4 else share_of_mean(tensors, wire)
        return fit_period(rule, share, traffic, self.period, 100)

    def mean_movement(self, delta: Tensor, everyone: Meeting) -> Tensor:
        if self.bits == 32:
            return everyone.mean_(narrowed(delta, self._wire) if self._wire else delta).to(delta.dtype)
        codec = Blocks()
        message = codec.encode(delta)
        shards = dict(enumerate(message.view(-1, BLOCK_BYTES).tensor_split(everyone.size)))
        own = shards[everyone.index]
        heard = {index: torch.empty_like(own) for index in shards}
        everyone.all_to_all(shards, heard)
        like = delta.new_empty(len(own) * BLOCK, dtype=torch.float32)
        mean = torch.stack([codec.decode(each, like) for each in heard.values()]).mean(0)
        everyone.all_to_all(dict.fromkeys(shards, codec.encode(mean).view_as(own)), shards)
        everyone.confirm()
        return codec.decode(message, delta)
