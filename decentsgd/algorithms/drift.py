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

        in each step:        x += c · lr / (the highest lr so far)
        after its rounds:    c += gain · (what they added to x) / (the steps since any rank last exchanged)

    No rate enters the second line, so the ranks' c sum to zero whatever their rates, and a tiny rate cannot
    blow c up. It sends nothing, and keeps one copy of the model.
    """

    uses_rates = True

    def __init__(self, inner: Algorithm, gain: float) -> None:
        super().__init__(inner)
        self._gain = gain

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        # "running" counts the steps since the last exchange, and "span" those up to it.
        own = {"c": torch.zeros_like(x), "highest": {}, "running": 0, "span": 0}
        return super().initial_state(x, constant) | {"_drift": own}

    def before_rounds(self, x: Tensor, step: Step) -> None:
        own = step.state["_drift"]
        for part, lr in step.rates:
            key = part.start, part.stop
            highest = own["highest"][key] = max(lr, own["highest"].get(key, 0.0))
            x[part].add_(own["c"][part], alpha=lr / (highest or 1))
        own["running"] += 1
        if step.rounds or step.averages:
            own["span"], own["running"] = own["running"], 0
        super().before_rounds(x, step)

    def after_rounds(self, x: Tensor, step: Step) -> None:
        super().after_rounds(x, step)
        own = step.state["_drift"]
        if step.rounds or step.averages:
            assert step.before is not None
            # In short pieces, so that the difference needs no memory of the slice's size.
            pieces = (each.split(cache_length(x)) for each in (own["c"], x, step.before))
            for c, after, before in zip(*pieces, strict=True):
                c.add_(after - before, alpha=self._gain / own["span"])

    def after_deaths(self, x: Tensor, everyone: Everyone) -> None:
        super().after_deaths(x, everyone)
        c = everyone.state["_drift"]["c"]
        c -= everyone.mean_(c.clone())
