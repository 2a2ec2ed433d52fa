from dataclasses import dataclass

from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.neighbours import Neighbours


@dataclass
class Mix(Algorithm):
    """The weighted average, x_i += Σ w_ij (x_j − x_i): the rule of D-PSGD and MATCHA."""

    supports = frozenset({"overlap", "wire", "survive"})
    elementwise = True

    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        neighbours.mix_(x)

    update.only_mixes = True  # type: ignore[attr-defined]  # so an overlapped round can do without a copy
