"""Outer momentum: Nesterov's method on the way that a rank has come since its last outer step."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.step import Step
from decentsgd.algorithms.wrapper import Wrapper
from decentsgd.errors import InputError

_BLOCK = 1024


@dataclass(frozen=True)
class Outer:
    """The outer step of DiLoCo (Douillard et al., arXiv 2311.08105), taken by each rank on its own.

    With θ the rank's parameters after its last outer step, every `every` steps:

        Δ = θ − x;   m ← μ m + Δ;   θ ← θ − lr (Δ + μ m);   x ← θ

    Without `every` it follows each cycle of rounds that has mixed all ranks. It sends nothing, keeps two
    copies of the model, and multiplies the effective learning rate by lr / (1 − μ).

    Over the first `warmup` steps, μ rises evenly from 0 to `momentum`. Early in training the way turns too
    fast for momentum, which sets a transformer back for good.
    """

    lr: float
    momentum: float
    every: int | None = None
    warmup: int = 0

    def __post_init__(self) -> None:
        if not (isinstance(self.lr, Real) and 0 < float(self.lr) < math.inf):
            raise InputError(f"the outer lr must be a number above 0, not {self.lr!r}")
        if not (isinstance(self.momentum, Real) and 0 <= float(self.momentum) < 1):
            raise InputError(f"the outer momentum must be at least 0 and below 1, not {self.momentum!r}")
        if self.every is not None and not (isinstance(self.every, Integral) and self.every >= 1):
            raise InputError(f"the outer step's every must be a whole number of steps, not {self.every!r}")
        if not (isinstance(self.warmup, Integral) and self.warmup >= 0):
            raise InputError(f"the outer step's warmup must be a whole number of steps, not {self.warmup!r}")

    def momentum_after(self, steps: int) -> float:
        return self.momentum * steps / self.warmup if steps < self.warmup else self.momentum

    def step_(self, theta: Tensor, m: Tensor, delta: Tensor, steps: int) -> Tensor:
        """Move θ and m, after so many steps of training, and return θ. It overwrites Δ."""
        momentum = self.momentum_after(steps)
        m.mul_(momentum).add_(delta)
        return theta.sub_(delta.add_(m, alpha=momentum), alpha=self.lr)


class CappedOuter(Outer):
    """The momentum only steers: in each block of values, the step is no longer than Δ.

    So it leaves the effective learning rate as it is, and stops when the optimizer does.
    """

    def step_(self, theta: Tensor, m: Tensor, delta: Tensor, steps: int) -> Tensor:
        momentum = self.momentum_after(steps)
        whole = len(delta) // _BLOCK * _BLOCK
        for where, width in ((slice(whole), _BLOCK), (slice(whole, None), len(delta) - whole)):
            if width:
                way, memory = delta[where].view(-1, width), m[where].view(-1, width)
                most = _lengths(way)
                way.add_(memory.mul_(momentum).add_(way), alpha=momentum)
                way.mul_((most / (_lengths(way) + 1e-30)).clamp_(max=self.lr))
        return theta.sub_(delta)


def _lengths(rows: Tensor) -> Tensor:
    return rows.norm(dim=1, keepdim=True, dtype=torch.promote_types(rows.dtype, torch.float32))


class WithOuter(Wrapper):
    """`cycle` is the number of rounds that mix all ranks."""

    def __init__(self, inner: Algorithm, outer: Outer, cycle: int) -> None:
        super().__init__(inner)
        self._outer, self._cycle = outer, cycle

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        own = {"theta": x.clone(), "m": torch.zeros_like(x), "rounds": 0, "period": 0}
        return super().initial_state(x, constant) | {"_outer": own}

    def after_rounds(self, x: Tensor, step: Step) -> None:
        super().after_rounds(x, step)
        own = step.state["_outer"]
        if self._is_due(own, step):
            delta = torch.sub(own["theta"], x, out=x)
            x.copy_(self._outer.step_(own["theta"], own["m"], delta, step.number + 1))

    def after_overwrite(self, x: Tensor, step: Step) -> None:
        super().after_overwrite(x, step)
        step.state["_outer"]["theta"].copy_(x)
        step.state["_outer"]["m"].zero_()

    def _is_due(self, own: dict[str, Any], step: Step) -> bool:
        if self._outer.every is not None:  # a streamed slice may have been away in the very step
            before, own["period"] = own["period"], (step.number + 1) // self._outer.every
            return own["period"] > before
        cycles, own["rounds"] = divmod(own["rounds"] + step.rounds, self._cycle)
        if step.averages:
            own["rounds"] = 0
        return cycles > 0 or step.averages
