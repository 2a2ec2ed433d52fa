"""What one rank does in one round, as the exchange sees it."""

from collections.abc import Mapping
from typing import NamedTuple


class Links(NamedTuple):
    #: The ranks that hear this one.
    targets: tuple[int, ...]
    #: The weight of each rank that this one hears.
    weights: Mapping[int, float]
    #: Whether it and one partner hear only each other, with one weight, and both know that.
    paired: bool
    step: int
    #: Equal on all ranks, and different in each round, for the randomness that partners share.
    key: tuple[int, ...]

    @property
    def what(self) -> str:
        return f"in step {self.step}"
