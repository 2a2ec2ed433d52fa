from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.algorithms.step import Everyone, Step
from decentsgd.graph_manager import Schedule
from decentsgd.graph_manager.analysis.weights import splits_mass


@dataclass
class PushSum(Algorithm):
    """Stochastic gradient push (Assran et al., arXiv 1811.10792), for links that go one way.

    The columns of A sum to 1, Δ is what the optimizer added, and the mass w starts at 1:

        z ← A (z + Δ);   w ← A w;   x = z / w

    The model holds x. One copy of it is kept, to find Δ.
    """

    supports = frozenset()
    usual_schedule = "directed"
    elementwise = True
    keeps_mean = False
    wrappable = False

    def objection_to_schedule(self, schedule: Schedule) -> str | None:
        if splits_mass(schedule):
            return None
        return "it needs columns that sum to 1, no negative weight, and a path from every rank to every other"

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        return {"mass": 1.0, "last": x.clone()}

    def before_rounds(self, x: Tensor, step: Step) -> None:
        mass, last = step.state["mass"], step.state["last"]
        if mass != 1:  # z gains Δ, so x gains Δ / w
            x.sub_(last).div_(mass).add_(last)
        last.copy_(x)

    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        state = neighbours.state
        masses = neighbours.exchange(torch.tensor([state["mass"]], dtype=torch.float64, device="cpu"))
        gained = {peer: neighbours.weights[peer] * mass.item() for peer, mass in masses.items()}
        state["mass"] = state["mass"] * (1 - sum(neighbours.shares.values())) + sum(gained.values())
        # The new z / w is the mean of the old x, each weighed by the mass that came with it.
        neighbours.mix_(x, {peer: mass / state["mass"] for peer, mass in gained.items()})
        state["last"].copy_(x)

    def after_overwrite(self, x: Tensor, step: Step) -> None:
        step.state["last"].copy_(x)

    def exact_average(self, x: Tensor, everyone: Everyone) -> None:
        state = everyone.state
        everyone.mean_(x.add_(state["last"] * (state["mass"] - 1)))  # of z + Δ; the masses' mean is 1
        if everyone.lasts:
            state["mass"] = 1.0
            state["last"].copy_(x)
