"""What travels between a rank and an owner: the rotated code, plain floats, or any codec's messages.

All work on float32 blocks, a row of 256 values each, that hold the tiles of some owners end to end. This file
has the steps in plain torch, and `fused.py` has faster ones that do the same.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decentsgd.algorithms.mean.layout import Layout
from decentsgd.algorithms.mean.tiles import Tile, blocks_in
from decentsgd.codecs.base import ByteCodec
from decentsgd.codecs.hadamard import BLOCK, Hadamard, block_bytes

FARTHEST = 1e15  # a movement beyond this counts as infinite, because sums of its squares would be
_CPU_PIECE, _GPU_PIECE = 2**9, 2**14  # blocks at a time: within a CPU's cache, and few calls on a GPU


class Format(ABC):
    """`seed` is the same on all ranks, and new for each trip."""

    @property
    def has_fixed_lengths(self) -> bool:
        return self.bytes_for([Tile(False, (1, BLOCK), (1, 1), 0)]) is not None

    @abstractmethod
    def bytes_for(self, tiles: Sequence[Tile]) -> int | None:
        """The length of the message for one owner's tiles, or None if it depends on the values."""

    def usual_bytes(self, tiles: Sequence[Tile]) -> int:
        """That length, or else what it is for Gaussian values."""
        if (length := self.bytes_for(tiles)) is not None:
            return length
        noise = np.random.default_rng(0).normal(0, 1e-3, (blocks_in(tiles), BLOCK))
        values = torch.from_numpy(noise).float()
        return len(self.round(values, torch.zeros_like(values), Layout((tuple(tiles),), values.device), 0)[0])

    def encode(
        self, values: Tensor, error: Tensor, layout: Layout, seed: int
    ) -> tuple[Sequence[Tensor], Tensor]:
        """Each owner's message, and the error that is left after it. The values are used up."""
        messages = self.round(values, error, layout, seed)
        self.add_(values, messages, layout, seed, -1)
        return messages, values.add_(error).to(error.dtype)

    def encode_movement(
        self, x: Tensor, theta: Tensor, error: Tensor, layout: Layout, seed: int
    ) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        """`encode` for x − θ, and whether that is finite. If not, the messages say zero."""
        d, finite = movement(x, theta, layout)
        return *self.encode(d, error, layout, seed), finite

    def land(
        self,
        x: Tensor,
        theta: Tensor,
        error: Tensor,
        layout: Layout,
        seed: int,
        messages: Sequence[Tensor],
        stays: Tensor,
        as_change: bool,
    ) -> None:
        """θ += what the messages say, and x = θ. With `as_change`, x ends as what that would add to it.

        In the tiles where x stays, x − θ holds what the code has missed, so no error is kept.
        """
        self.add_(u := layout.empty(torch.float32).zero_(), messages, layout, seed, 1)
        error.masked_fill_(layout.per_block(stays), 0)
        for tile, step, stay in zip(layout.tiles, layout.matrices(u), stays, strict=True):
            own, common = tile.of(x), tile.of(theta).add_(step).to(x.dtype)
            if as_change:
                torch.sub(common, own, out=own).masked_fill_(stay, 0)
            else:
                torch.where(stay, own, common, out=own)

    @abstractmethod
    def round(self, values: Tensor, error: Tensor, layout: Layout, seed: int) -> Sequence[Tensor]:
        """For each owner, the bytes of its values plus the error that earlier messages left."""

    @abstractmethod
    def add_(
        self, target: Tensor, messages: Sequence[Tensor], layout: Layout, seed: int, weight: float
    ) -> None:
        """Add what the owners' messages say, times the weight."""

    @abstractmethod
    def mean(self, messages: Sequence[Tensor], tiles: Sequence[Tile], seed: int) -> tuple[Tensor, Tensor]:
        """The mean of what all ranks' messages for these tiles say, and each block's mean energy."""


@dataclass(frozen=True)
class Rotated(Format):
    """The Hadamard code. Its blocks are independent, so the messages of all owners are made at once."""

    bits: int

    def __str__(self) -> str:
        return f"{self.bits} bits a value"

    def bytes_for(self, tiles: Sequence[Tile]) -> int:
        return blocks_in(tiles) * block_bytes(self.bits)

    def round(self, values: Tensor, error: Tensor, layout: Layout, seed: int) -> Sequence[Tensor]:
        code = Hadamard(self.bits, seed, values.device)
        rows = torch.cat([code.encode(_with_error(*piece, most=1)) for piece in _pieces(values, error)])
        return self._by_owner(rows, layout)

    def add_(
        self, target: Tensor, messages: Sequence[Tensor], layout: Layout, seed: int, weight: float
    ) -> None:
        code = Hadamard(self.bits, seed, target.device)
        for piece, rows in _pieces(target, torch.cat(tuple(messages)).view(len(target), -1)):
            piece.add_(code.decode(rows), alpha=weight)

    def mean(self, messages: Sequence[Tensor], tiles: Sequence[Tile], seed: int) -> tuple[Tensor, Tensor]:
        rows = torch.stack(tuple(messages)).view(len(messages), blocks_in(tiles), -1)
        code, length = Hadamard(self.bits, seed, rows.device), -(-_piece_length(rows) // len(messages))
        means, energies = zip(*map(code.mean, rows.split(length, 1)), strict=True)
        return torch.cat(means), torch.cat(energies)

    def _by_owner(self, rows: Tensor, layout: Layout) -> Sequence[Tensor]:
        return rows.view(-1).split([blocks * block_bytes(self.bits) for blocks in layout.blocks_by_owner])


@dataclass(frozen=True)
class Coded(Format):
    """One call of a codec for each message."""

    codec: ByteCodec
    name: str

    def __str__(self) -> str:
        return self.name

    def bytes_for(self, tiles: Sequence[Tile]) -> int | None:
        return self._for(tiles).bytes_for(blocks_in(tiles) * BLOCK, torch.float32)

    def round(self, values: Tensor, error: Tensor, layout: Layout, seed: int) -> Sequence[Tensor]:
        # Ranks draw the same numbers, so that equal movements give equal messages. A sparse codec sends
        # mostly old error, and so needs a far higher limit on it.
        counts = layout.blocks_by_owner
        return [
            self._for(tiles).encode(_with_error(*own, most=1e3).view(-1), np.random.default_rng(seed))
            for tiles, *own in zip(layout.deal, values.split(counts), error.split(counts), strict=True)
        ]

    def add_(
        self, target: Tensor, messages: Sequence[Tensor], layout: Layout, seed: int, weight: float
    ) -> None:
        pieces = target.split(layout.blocks_by_owner)
        for tiles, piece, message in zip(layout.deal, pieces, messages, strict=True):
            self._for(tiles).add_(piece.view(-1), message, weight)

    def mean(self, messages: Sequence[Tensor], tiles: Sequence[Tile], seed: int) -> tuple[Tensor, Tensor]:
        total = messages[0].new_zeros((blocks_in(tiles), BLOCK), dtype=torch.float32)
        codec, energy = self._for(tiles), total.new_zeros(len(total))
        for message in messages:
            values = codec.decode(message, total.view(-1)).view_as(total)
            total += values
            energy += values.norm(dim=1).square()
        return total.div_(len(messages)), energy / len(messages)

    def _for(self, tiles: Sequence[Tile]) -> ByteCodec:
        return self.codec.for_tensors([tile.blocks * BLOCK for tile in tiles])


@dataclass(frozen=True)
class Floats(ByteCodec):
    dtype: torch.dtype

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        return count * self.dtype.itemsize

    def encode(self, x: Tensor, random: np.random.Generator) -> Tensor:
        most = torch.finfo(self.dtype).max
        return x.clamp(-most, most).to(self.dtype).view(torch.uint8)

    def decode(self, message: Tensor, like: Tensor) -> Tensor:
        return message.clone().view(self.dtype).to(like.dtype)  # the copy is aligned


def movement(x: Tensor, theta: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """x − θ in blocks, and whether that is finite. If not, it is replaced by zeros."""
    # A 16-bit x set out from θ rounded, and that rounding is no movement.
    d, start = layout.empty(torch.float32).zero_(), theta.to(x.dtype)
    for tile, moved in zip(layout.tiles, layout.matrices(d), strict=True):
        torch.sub(tile.of(x), tile.of(start), out=moved)
    finite = d.norm(dim=1).max() < FARTHEST
    return d.masked_fill_(~finite, 0), finite


def _with_error(values: Tensor, error: Tensor, *, most: float) -> Tensor:
    """Their sum. A block's error is cut to `most` times its values, so that what stands still sends 0."""
    error = error.float()
    share = most * values.norm(dim=1, keepdim=True) / (error.norm(dim=1, keepdim=True) + 1e-30)
    return values.addcmul(error, share.clamp_(max=1))


def _piece_length(like: Tensor) -> int:
    return _CPU_PIECE * torch.get_num_threads() if like.is_cpu else _GPU_PIECE


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(_piece_length(tensor)) for tensor in tensors), strict=True)
