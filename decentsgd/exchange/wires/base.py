"""The interface of a wire: the messages by which neighbours mix one piece of their models."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from decentsgd.exchange.routes import Piece


class Wire(ABC):
    #: Whether each element's result depends on that element alone, so that tied copies stay equal.
    elementwise = True
    #: Whether it needs every link to go both ways.
    two_way = False
    #: How many messages an exchange sends one after another. Each costs the link's latency.
    trips = 1
    #: The squared error of a decoded difference, as a share of that difference's squared norm.
    miss = 0.0

    def is_exact(self, dtype: torch.dtype) -> bool:
        """Whether values of this type arrive unchanged, so that partners on one host may mix in place."""
        return False

    def pieces_per_trip(self, slots: int, slot_bytes: int, masked: bool) -> int:
        """How many pieces may be on the same trip at once, given the size of the outbox."""
        return slots

    @abstractmethod
    def cut(self, x: Tensor, slot_bytes: int, masked: bool) -> Sequence[Tensor]:
        """x in pieces for `mix`. `masked` says whether any rank has a GPU, which prefers large pieces."""

    @abstractmethod
    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        """What one target is sent for a tensor of so many values."""

    @abstractmethod
    def mix(self, piece: Piece) -> Iterator[None]:
        """Post the piece, yield once during each trip, then mix what was heard into `piece.x`.

        Values that are not finite are left out, and their rank is noted by `piece.refuse` or `piece.check`.
        With `piece.masked` the host must read no value, and the kernels must not grow in number with x.
        """
