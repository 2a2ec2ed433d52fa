import math
from dataclasses import dataclass

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.errors import InputError


@dataclass
class Leader(Algorithm):
    """AL-DSGD, also called LLDSGD (He et al., arXiv 2405.11389). It does not keep the mean.

    On a step that is given a loss, among a rank and its neighbours x^N has the lowest loss and x^τ the
    most neighbours. With z the plain gossip result,

        y = (1 − c1 − c2) z + c1 x^N + c2 x^τ
        x = y − p1 (y − x^N) − p2 (y − x^τ)

    Ties go to the rank itself, then to the earliest matching. A NaN loss never leads. Other steps are plain.
    """

    c1: float = 0.3
    c2: float = 0.0
    p1: float = 0.0
    p2: float = 0.0

    supports = frozenset({"overlap", "wire", "survive"})
    uses_loss = True
    elementwise = True
    keeps_mean = False

    def __post_init__(self) -> None:
        usable = all(isinstance(c, int | float) and c >= 0 for c in (self.c1, self.c2, self.p1, self.p2))
        if not usable or max(self.c1 + self.c2, self.p1 + self.p2) > 1:
            raise InputError(
                f"{self}: coefficients must be numbers from 0, with c1 + c2 and p1 + p2 at most 1"
            )

    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        if neighbours.loss is None:
            neighbours.mix_(x)
            return
        mine = torch.tensor([neighbours.loss, len(neighbours.weights)], dtype=torch.float64, device="cpu")
        cards = {
            rank: card.tolist() for rank, card in {neighbours.rank: mine, **neighbours.exchange(mine)}.items()
        }
        best = min(cards, key=lambda rank: (math.isnan(cards[rank][0]), cards[rank][0]))
        busiest = max(cards, key=lambda rank: cards[rank][1])

        # Both equations are weighted averages of the same vectors, so together they only change the weights.
        kept = 1 - self.p1 - self.p2
        weights = {rank: kept * (1 - self.c1 - self.c2) * w for rank, w in neighbours.weights.items()}
        for leader, pull in ((best, kept * self.c1 + self.p1), (busiest, kept * self.c2 + self.p2)):
            if leader != neighbours.rank:
                weights[leader] += pull
        neighbours.mix_(x, weights)
