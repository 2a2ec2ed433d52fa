"""What a method without a graph sees of one meeting of all ranks. Gossip makes these."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from decentsgd.comm import timing
from decentsgd.comm.channel import Channel
from decentsgd.comm.transport import Transport
from decentsgd.exchange.checks import Checks

MEETING_TAG = 0


class Part(NamedTuple):
    """A parameter, or some whole rows of one, as a matrix in a flat tensor. A vector has one column."""

    name: str
    offset: int
    rows: int
    columns: int
    dtype: torch.dtype
    is_embedding: bool

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def of(self, flat: Tensor) -> Tensor:
        return flat[self.offset : self.offset + self.size].view(self.rows, self.columns)


class Meeting:
    """All live ranks, or with sites one of each, numbered from 0. They must make the same calls on it."""

    def __init__(
        self,
        channel: Channel,
        transport: Transport,
        checks: Checks,
        among: Sequence[int] | None,
        state: dict[str, Any],
        step: int,
        tensors: Sequence[Part],
        key: tuple[int, ...],
    ) -> None:
        self._channel, self._transport, self._checks, self._among = channel, transport, checks, among
        self._key, self._what, self._whole = key, f"in step {step}", True
        #: The slice's memory, which Gossip saves and restores.
        self.state = state
        self.step = step
        #: The parameters that make up the slice.
        self.tensors = tensors
        #: Whether `confirm` has found that a rank died.
        self.cut_short = False
        #: Whether `update` must leave in x what it would have added to x.
        self.as_change = False

    @property
    def size(self) -> int:
        """How many ranks meet."""
        return len(self._ranks)

    @property
    def index(self) -> int:
        """This rank's number in the meeting."""
        return self._ranks.index(self._channel.rank)

    @cached_property
    def random(self) -> np.random.Generator:
        """Randomness of this rank and meeting alone, which a resumed run draws again."""
        return np.random.default_rng((*self._key, self._channel.rank))

    def mean_(self, tensor: Tensor) -> Tensor:
        """Set the tensor to its mean over the live ranks, computed in 64 bits, and return it."""
        self._channel.mean_(tensor, self._what, self._among)
        return tensor

    def all_to_all(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        """Send each numbered rank its contiguous tensor, and fill those of `receives` with what they send."""
        ranks, own = self._ranks, self.index
        if own in receives:
            receives[own].copy_(sends[own])
        order = [
            (own + hop) % len(ranks) for hop in range(1, len(ranks))
        ]  # so that no rank is everyone's first
        out, back = ([(each[k], ranks[k]) for k in order if k in each] for each in (sends, receives))
        if out or back:
            carrier = self._transport.carrier((out or back)[0][0].device)
            self._whole &= not carrier.start(out, back, self._what)()

    def confirm(self) -> bool:
        """Whether `all_to_all` reached every survivor. Only a rule that supports `survive` must ask.

        If not, `update` must return with x and the state unchanged, and is then called again.
        """
        if self._channel.survive:
            with timing.waiting_for_all():
                self.cut_short = not self._channel.group.confirm(self._whole, self._what)
        return not self.cut_short

    def report(self, index: int, finite: bool | Tensor) -> None:
        """Say whether that rank's values were finite. If not, this rank will raise NonFinite.

        A mask on a GPU is read later, so that the host does not wait.
        """
        if isinstance(finite, Tensor) and not finite.is_cpu:
            self._checks.note_finite(self._ranks[index], finite)
        elif not finite:
            self._checks.refuse(self._ranks[index], self.step)

    def who_says(self, flag: bool) -> list[int]:
        """The ranks that give True. This takes two trips of its own."""
        flags = torch.zeros(self._channel.size, device="cpu")
        flags[self._channel.rank] = flag
        self.mean_(flags)
        return [index for index, rank in enumerate(self._ranks) if flags[rank]]

    @property
    def _ranks(self) -> Sequence[int]:
        return self._among or self._channel.members
