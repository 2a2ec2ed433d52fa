from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.algorithms.step import Everyone, Step
from decentsgd.exchange.arithmetic import is_finite
from decentsgd.graph_manager import Schedule
from decentsgd.graph_manager.analysis.weights import keeps_mean


@dataclass
class GradientTracking(Algorithm):
    """Gradient tracking (Nedić et al., arXiv 1607.03218): y follows the mean of all ranks' gradients g.

        y ← W y + g − g_before;   x ← W (x after the optimizer's step along y)

    It sends twice the bytes, and keeps two copies of the model. A rank whose optimizer skips a step counts
    its last gradient again, so the y still sum to what the g do.
    """

    supports = frozenset({"wire"})
    usual_schedule = "metropolis"
    elementwise = True
    wrappable = False

    def objection_to_schedule(self, schedule: Schedule) -> str | None:
        if keeps_mean(schedule):
            return None
        return "it tracks the mean gradient only if the rows and the columns of every round sum to 1"

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        return {"y": torch.zeros_like(x), "g_before": torch.zeros_like(x)}

    def before_optimizer_step(self, x: Tensor, step: Step) -> None:
        assert step.gradient is not None
        for part, _ in step.rates:
            g, y, g_before = step.gradient[part], step.state["y"][part], step.state["g_before"][part]
            # An overflow must not stay in y. And an optimizer that calls its parent's step comes here twice.
            if is_finite(g) and not torch.equal(g, y):
                y.sub_(g_before).add_(g)
                g_before.copy_(g)
                g.copy_(y)

    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        neighbours.mix_(x)
        neighbours.mix_(neighbours.state["y"])

    def exact_average(self, x: Tensor, everyone: Everyone) -> None:
        everyone.mean_(x)
        if everyone.lasts:
            everyone.mean_(everyone.state["y"])
