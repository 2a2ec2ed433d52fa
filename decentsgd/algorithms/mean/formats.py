"""What travels between a rank and an owner: the rotated code, plain floats, or any codec's messages.

All work on float32 blocks, a row of 256 values each, that hold the tiles of some owners end to end.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decentsgd.algorithms.mean.tiles import Deal, Tile, blocks_in
from decentsgd.codecs.base import ByteCodec
from decentsgd.codecs.hadamard import BLOCK, SPACING, Hadamard, block_bytes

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
        return len(self.encode(values, torch.zeros_like(values), (tuple(tiles),), 0)[0])

    @abstractmethod
    def encode(self, values: Tensor, error: Tensor, deal: Deal, seed: int) -> Sequence[Tensor]:
        """For each owner, the bytes of its values plus the error that earlier messages left."""

    @abstractmethod
    def add_(self, target: Tensor, messages: Sequence[Tensor], deal: Deal, seed: int, weight: float) -> None:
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

    def encode(self, values: Tensor, error: Tensor, deal: Deal, seed: int) -> Sequence[Tensor]:
        code = Hadamard(self.bits, seed, values.device)
        rows = torch.cat([code.encode(_with_error(*piece, most=1)) for piece in _pieces(values, error)])
        return rows.view(-1).split([self.bytes_for(tiles) for tiles in deal])

    def add_(self, target: Tensor, messages: Sequence[Tensor], deal: Deal, seed: int, weight: float) -> None:
        code = Hadamard(self.bits, seed, target.device)
        for piece, rows in _pieces(target, torch.cat(tuple(messages)).view(len(target), -1)):
            piece.add_(code.decode(rows), alpha=weight)

    def mean(self, messages: Sequence[Tensor], tiles: Sequence[Tile], seed: int) -> tuple[Tensor, Tensor]:
        rows = torch.stack(tuple(messages)).view(len(messages), blocks_in(tiles), -1)
        code, length = Hadamard(self.bits, seed, rows.device), -(-_piece_length(rows) // len(messages))
        means, energies = zip(*map(code.mean, rows.split(length, 1)), strict=True)
        return torch.cat(means), torch.cat(energies)


@dataclass(frozen=True)
class Coded(Format):
    """One call of a codec for each message."""

    codec: ByteCodec
    name: str

    def __str__(self) -> str:
        return self.name

    def bytes_for(self, tiles: Sequence[Tile]) -> int | None:
        return self._for(tiles).bytes_for(blocks_in(tiles) * BLOCK, torch.float32)

    def encode(self, values: Tensor, error: Tensor, deal: Deal, seed: int) -> Sequence[Tensor]:
        # Ranks draw the same numbers, so that equal movements give equal messages. A sparse codec sends
        # mostly old error, and so needs a far higher limit on it.
        counts = [blocks_in(tiles) for tiles in deal]
        return [
            self._for(tiles).encode(_with_error(*own, most=1e3).view(-1), np.random.default_rng(seed))
            for tiles, *own in zip(deal, values.split(counts), error.split(counts), strict=True)
        ]

    def add_(self, target: Tensor, messages: Sequence[Tensor], deal: Deal, seed: int, weight: float) -> None:
        pieces = target.split([blocks_in(tiles) for tiles in deal])
        for tiles, piece, message in zip(deal, pieces, messages, strict=True):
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


BY_WIRE: dict[str, Format] = {f"diff{bits}": Rotated(bits) for bits in SPACING} | {
    "fp16": Coded(Floats(torch.float16), "float16"),
    "bf16": Coded(Floats(torch.bfloat16), "bfloat16"),
    "fp32": Coded(Floats(torch.float32), "float32"),
}


def _with_error(values: Tensor, error: Tensor, *, most: float) -> Tensor:
    """Their sum. A block's error is cut to `most` times its values, so that what stands still sends 0."""
    error = error.float()
    share = most * values.norm(dim=1, keepdim=True) / (error.norm(dim=1, keepdim=True) + 1e-30)
    return values.addcmul(error, share.clamp_(max=1))


def _piece_length(like: Tensor) -> int:
    return _CPU_PIECE * torch.get_num_threads() if like.is_cpu else _GPU_PIECE


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(tensor.split(_piece_length(tensor)) for tensor in tensors), strict=True)
