"""The interface of a wire."""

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
    #: The messages of one exchange that wait for one another, and so each pay the latency.
    trips = 1
    #: The share of a difference's energy that is lost, however small the difference is.
    miss = 0.0

    def is_exact(self, dtype: torch.dtype) -> bool:
        """Whether values of this type arrive unchanged, so that partners on one host may mix in place."""
        return False

    def pieces_per_trip(self, slots: int, slot_bytes: int, masked: bool) -> int:
        """How many pieces may be on the same trip at once, given the size of the outbox."""
        return slots

    @abstractmethod
    def cut(self, x: Tensor, slot_bytes: int, masked: bool) -> Sequence[Tensor]:
        """x in pieces, for `mix` or for `mix_masked`."""

    @abstractmethod
    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        """What one target is sent for a tensor of so many values."""

    @abstractmethod
    def mix(self, piece: Piece) -> Iterator[None]:
        """Post the piece, yield once during each trip, then mix what was heard into `piece.x`.

        Values that are not finite are left out, and their rank is given to `piece.refuse`.
        """

    @abstractmethod
    def mix_masked(self, piece: Piece) -> Iterator[None]:
        """As `mix`, but the host reads no value: masks go to `piece.checks.note_finite`.

        All ranks use it once one has a GPU. The number of its kernels does not grow with the piece.
        """
