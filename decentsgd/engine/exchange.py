"""What the loop needs to know of a method: when a slice has its turn, and what happens in it.

There are two kinds: gossip on a schedule (`gossip_rounds.py`), and a meeting of all ranks (`all_ranks.py`).
"""
# ruff: noqa: B027 (some methods are optional)

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms import Algorithm, Step
from decentsgd.comm.worker import Worker
from decentsgd.engine.layout import Slot
from decentsgd.engine.slices import Slice
from decentsgd.engine.topology import Topology
from decentsgd.exchange.checks import Checks

#: A slice's rounds in one step. It is empty if the slice stays silent.
Rounds = Sequence[Any]


class Exchange(ABC):
    """Constructing it, `allocate`, `prepare` and `set_members` are collective."""

    #: The rule that the engine runs.
    rule: Algorithm
    #: Where values that are not finite are noted.
    checks: Checks
    #: The graph and its schedule, if the method has them.
    topology: Topology | None = None
    #: How a GPU's tensors travel, in words.
    route: str | None = None
    #: What `traffic` chose, in words.
    choice: str | None = None
    #: The messages of a round that wait for one another, and so each pay the latency.
    trips = 1
    #: The steps over which the slices take turns.
    turns = 1
    #: Whether the ranks meet over the gradients, inside the optimizer's step.
    on_gradients = False

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A flat buffer for parameters."""
        return torch.empty(numel, dtype=dtype, device=device)

    @abstractmethod
    def prepare(self, slots: Sequence[Slot], buffers: Sequence[Tensor]) -> list[Slice]:
        """Get ready for a model with this layout, and cut it into slices."""

    @abstractmethod
    def worker(self) -> Worker:
        """What runs exchanges in the background, until the next `prepare`."""

    @abstractmethod
    def talks(self, t: int) -> bool:
        """Whether any slice has rounds in step t."""

    @abstractmethod
    def rounds(self, part: Slice, t: int) -> Rounds: ...

    @abstractmethod
    def peers(self, part: Slice, rounds: Rounds) -> tuple[int, ...]:
        """The ranks that these rounds wait for."""

    def reach(self, part: Slice, rounds: Rounds) -> float:
        """How far these rounds move a rank, as a share of its distance from the mean. Both are squared."""
        return 1.0

    @abstractmethod
    def run(self, x: Tensor, part: Slice, rounds: Rounds, step: Step, loss: float | None) -> int:
        """Carry the rounds out on x, which is the slice or a copy of it. Returns the bytes that were sent."""

    def has_shortcut(self, rounds: Rounds) -> bool:
        """Whether `run_to_change` can serve these rounds."""
        return False

    def run_to_change(self, x: Tensor, part: Slice, rounds: Rounds, step: Step) -> int:
        """As `run`, but x ends as what would have been added to it. That saves a second copy."""
        raise NotImplementedError

    def set_members(self, members: Sequence[int]) -> None:
        """Go on among these ranks. Nothing is in flight."""

    @abstractmethod
    def close(self) -> None: ...
