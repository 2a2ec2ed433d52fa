"""A rule around another rule."""

from typing import Any

from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.algorithms.step import Everyone, Step


class Wrapper(Algorithm):
    """Does what the inner rule does. A subclass adds to that, and keeps its state under a key of its own."""

    def __init__(self, inner: Algorithm) -> None:
        self._inner = inner
        self.uses_rates = self.uses_rates or inner.uses_rates

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        return self._inner.initial_state(x, constant)

    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        self._inner.update(x, neighbours)

    def before_optimizer_step(self, x: Tensor, step: Step) -> None:
        self._inner.before_optimizer_step(x, step)

    def after_optimizer_step(self, x: Tensor, step: Step) -> None:
        self._inner.after_optimizer_step(x, step)

    def before_rounds(self, x: Tensor, step: Step) -> None:
        self._inner.before_rounds(x, step)

    def after_rounds(self, x: Tensor, step: Step) -> None:
        self._inner.after_rounds(x, step)

    def after_overwrite(self, x: Tensor, step: Step) -> None:
        self._inner.after_overwrite(x, step)

    def exact_average(self, x: Tensor, everyone: Everyone) -> None:
        self._inner.exact_average(x, everyone)

    def after_deaths(self, x: Tensor, everyone: Everyone) -> None:
        self._inner.after_deaths(x, everyone)

    def _has_own(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Wrapper, hook) or self._inner._has_own(hook)
