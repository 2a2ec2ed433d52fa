from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.algorithms.step import Everyone, Step
from decentsgd.graph_manager import Schedule
from decentsgd.graph_manager.analysis.weights import is_one_tree


@dataclass
class Relay(Algorithm):
    """RelaySGD (Vogels et al., arXiv 2110.04175): on a tree, every model reaches every rank, late but whole.

    From the messages m of the round before, each with the count of the models that it sums:

        m_i→j = x_i + Σ_{k≠j} m_k→i;   x_i ← ((n − count) x_i + Σ_k m_k→i) / n

    Until all models have arrived, the rank's own stands in for the missing ones. The schedule's weights play
    no part. It keeps a copy of the model for each neighbour.
    """

    supports = frozenset()
    usual_schedule = "spanning-tree"
    elementwise = True
    keeps_mean = False
    wrappable = False

    def objection_to_schedule(self, schedule: Schedule) -> str | None:
        if is_one_tree(schedule):
            return None
        return "every round must be one and the same tree, or a model would be counted twice or not at all"

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        return {"sums": {}, "counts": {}}

    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        state, n = neighbours.state, neighbours.size
        sums = _relayed(x, state["sums"], neighbours)
        counts = _relayed(torch.ones(1, dtype=torch.int64, device=x.device), state["counts"], neighbours)
        state.update(sums=sums, counts=counts)
        x.copy_(sum(sums.values(), x * (n - sum(counts.values())))).div_(n)

    def after_overwrite(self, x: Tensor, step: Step) -> None:
        step.state.update(sums={}, counts={})

    def exact_average(self, x: Tensor, everyone: Everyone) -> None:
        everyone.mean_(x)
        if everyone.lasts:  # the models on their way are from before it
            everyone.state.update(sums={}, counts={})


def _relayed(own: Tensor, before: dict[int, Tensor], neighbours: Neighbours) -> dict[int, Tensor]:
    """Send each neighbour `own` plus what the others sent before, and return what they send now."""
    messages = {j: sum((m for k, m in before.items() if k != j), own) for j in neighbours.targets}
    return {k: m.clone() for k, m in neighbours.exchange(messages).items()}
