"""SparseLoCo's codec (Sarfi et al., arXiv 2508.15706): the largest entries of each chunk, in two bits."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs.base import AddingCodec
from decentsgd.codecs.packing import in_rows, pack_bits, packed_bytes, take, unpack_bits
from decentsgd.errors import InputError

CHUNK = 4096
ENTRY_BITS = 14  # twelve for its place in the chunk, one for its sign, one for which of two sizes it has
SIZES_BITS = 32  # a chunk's two sizes, in bfloat16


@dataclass(frozen=True)
class ChunkedTopK(AddingCodec):
    """A kept entry arrives with its sign, and with the mean magnitude of its chunk's larger or smaller ones.

    The last chunk is filled with zeros. What is sent for those is dropped, unless the caller has padded x.
    """

    density: float = 1 / 32

    def __post_init__(self) -> None:
        if not (isinstance(self.density, int | float) and 1 / CHUNK <= self.density <= 1):
            raise InputError(f"the density must be from 1/{CHUNK} to 1, not {self.density!r}")

    @property
    def kept(self) -> int:
        """The entries that each chunk sends."""
        return round(CHUNK * self.density)

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        chunks = -(-count // CHUNK)
        return chunks * SIZES_BITS // 8 + packed_bytes(chunks * self.kept, ENTRY_BITS)

    def encode(self, x: Tensor, random: np.random.Generator | None = None) -> Tensor:
        chunks = in_rows(x, CHUNK)
        if x.is_cpu:  # several times faster than torch.topk
            places = torch.from_numpy(np.argpartition(chunks.abs().numpy(), -self.kept)[:, -self.kept :])
        else:
            places = chunks.abs().topk(self.kept, sorted=False).indices
        values = chunks.gather(1, places)
        large = values.abs() > values.abs().mean(1, keepdim=True)
        sizes = [(values.abs() * among).sum(1) / among.sum(1).clamp(min=1) for among in (~large, large)]
        codes = (4 * places + 2 * (values < 0) + large).view(-1).int()
        head = torch.stack(sizes, 1).bfloat16().view(-1).view(torch.uint8)
        return torch.cat([head, pack_bits(codes, ENTRY_BITS)])

    def add_(self, target: Tensor, message: Tensor, weight: float = 1.0) -> None:
        chunks = -(-len(target) // CHUNK)
        sizes = take(message, 2 * chunks, torch.bfloat16)[0]
        codes = unpack_bits(message[sizes.nbytes :], ENTRY_BITS, chunks * self.kept).view(chunks, self.kept)
        values = sizes.view(chunks, 2).float().gather(1, codes.long() & 1) * (1 - (codes & 2))
        places = (codes >> 2) + CHUNK * torch.arange(chunks, device=target.device)[:, None]
        values = values.masked_fill_(places >= len(target), 0).view(-1).to(target.dtype)
        target.index_add_(0, places.view(-1).clamp_(max=len(target) - 1), values, alpha=weight)

    def stable_gamma(self, length: int) -> float:
        return self.density
