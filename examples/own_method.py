"""A new update rule and a new schedule, written outside the package. From the repository's top folder:

    mpirun -np 4 python -m decentsgd.train --schedule examples.own_method:RandomPairs \\
        --algorithm examples.own_method:HeavyBall --algorithm-option beta=0.2

In your own loop: `decentsgd.Gossip(model, schedule=RandomPairs(), algorithm=HeavyBall(0.2))`.
"""

from dataclasses import dataclass

import numpy as np
import torch

from decentsgd.algorithms import Algorithm, Neighbours
from decentsgd.graph_manager import Round, Schedule


class RandomPairs(Schedule):
    """At each step the ranks pair up at random, and each pair averages."""

    def rounds_at(self, t: int) -> list[Round]:
        order = np.random.default_rng([self.seed, t]).permutation(self.size)  # the same on every rank
        return [Round.from_matchings([zip(order[::2], order[1::2], strict=False)], weight=0.5)]


@dataclass
class HeavyBall(Algorithm):
    """Gossip with momentum of its own: v ← β v + Σ w (x_j − x_i), then x += v."""

    beta: float = 0.2

    def initial_state(self, x: torch.Tensor, constant: bool) -> dict:
        return {"velocity": torch.zeros_like(x)}

    def update(self, x: torch.Tensor, neighbours: Neighbours) -> None:
        velocity = neighbours.state["velocity"].mul_(self.beta)
        for rank, theirs in neighbours.exchange(x).items():
            velocity.add_(theirs - x, alpha=neighbours.weights[rank])
        x += velocity
