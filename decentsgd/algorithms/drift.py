"""Drift correction: each rank learns to cancel its data's pull away from the others."""

from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.step import Everyone, Step
from decentsgd.algorithms.wrapper import Wrapper
from decentsgd.exchange.scratch import cache_length


class WithDrift(Wrapper):
    """Related to Scaffnew (Mishchenko et al., arXiv 2202.09357), but for any optimizer.

        in each step:        x += lr c
        after its rounds:    c += gain (what they added to x) / L

    L is the sum of lr since any rank last exchanged. All ranks have the same L, so their c sum to zero; a
    rank's own sum would bias the optimum. It sends nothing, and keeps one copy of the model.
    """

    uses_rates = True

    def __init__(self, inner: Algorithm, gain: float) -> None:
        super().__init__(inner)
        self._gain = gain

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        # The sums of lr are kept by (start, stop): "running" since the last exchange, "span" up to it.
        own = {"c": torch.zeros_like(x), "running": {}, "span": {}}
        return super().initial_state(x, constant) | {"_drift": own}

    def before_rounds(self, x: Tensor, step: Step) -> None:
        own = step.state["_drift"]
        for part, lr in step.rates:
            x[part].add_(own["c"][part], alpha=lr)
            own["running"][part.start, part.stop] = own["running"].get((part.start, part.stop), 0.0) + lr
        if step.rounds or step.averages:
            own["span"], own["running"] = own["running"], {}
        super().before_rounds(x, step)

    def after_rounds(self, x: Tensor, step: Step) -> None:
        super().after_rounds(x, step)
        own = step.state["_drift"]
        if step.rounds or step.averages:
            assert step.before is not None
            for (start, stop), total in own["span"].items():
                if total > 0:
                    # In short parts, so that the difference needs no memory of the slice's size.
                    parts = (each[start:stop].split(cache_length(x)) for each in (own["c"], x, step.before))
                    for c, after, before in zip(*parts, strict=True):
                        c.add_(after - before, alpha=self._gain / total)

    def after_deaths(self, x: Tensor, everyone: Everyone) -> None:
        super().after_deaths(x, everyone)
        c = everyone.state["_drift"]["c"]
        c -= everyone.mean_(c.clone())
