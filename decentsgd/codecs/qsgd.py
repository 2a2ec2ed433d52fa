"""QSGD (Alistarh et al., arXiv 1610.02132), scaled as CHOCO-SGD needs it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs.base import AddingCodec
from decentsgd.codecs.packing import join, pack_bits, packed_bytes, take, unpack_bits
from decentsgd.comm import devices
from decentsgd.errors import InputError


@dataclass(frozen=True)
class QSGD(AddingCodec):
    """|x| / ‖x‖₂ rounded at random to one of s levels, and divided by 1 + min(d/s², √d/s) to contract."""

    levels: int = 127

    def __post_init__(self) -> None:
        if not (isinstance(self.levels, int) and 1 <= self.levels < 2**15):
            raise InputError(f"the levels must be a whole number from 1 to 32767, not {self.levels!r}")

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        return 8 + packed_bytes(count, self._bits)

    def encode(self, x: Tensor, random: np.random.Generator) -> Tensor:
        s, norm = self.levels, torch.linalg.vector_norm(x, dtype=torch.float64)
        # Rounding the signed value at random is the same as rounding its magnitude.
        if x.is_cuda:  # the host does not wait for the norm
            generator = devices.generator(int(random.integers(2**62)), x.device)
            levels = torch.rand(len(x), generator=generator, dtype=torch.float32, device=x.device)
            levels.addcmul_(x.float(), (s / norm).masked_fill_(~(norm > 1e-30), 0))
        else:
            levels = torch.from_numpy(random.random(len(x), dtype=np.float32))
            levels.add_(x.float(), alpha=s / norm.item() if norm > 1e-30 else 0.0)
        levels.floor_().nan_to_num_().clamp_(-s, s).add_(s)
        codes = levels.short().byte() if self._bits <= 8 else levels.int()  # faster than straight to bytes
        return join(norm / s / self._divisor(len(x)), pack_bits(codes, self._bits))

    def add_(self, target: Tensor, message: Tensor, weight: float = 1.0) -> None:
        unit, bits = take(message, 1, torch.float64)
        levels = unpack_bits(bits, self._bits, len(target)).float().sub_(self.levels)
        if target.is_cuda:
            target.addcmul_(levels, unit[0], value=weight)
        else:
            target.add_(levels, alpha=weight * unit.item())

    def stable_gamma(self, length: int) -> float:
        return 0.5 / self._divisor(length)

    @property
    def _bits(self) -> int:
        return (2 * self.levels).bit_length()

    def _divisor(self, length: int) -> float:
        return 1 + min(length / self.levels**2, math.sqrt(length) / self.levels)
