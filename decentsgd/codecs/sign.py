"""One bit a value."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs.base import AddingCodec
from decentsgd.codecs.packing import aligned, join, pack_bits, packed_bytes, take, unpack_bits
from decentsgd.comm import devices


@dataclass
class Sign(AddingCodec):
    """(‖x‖₁ / d) · sign(x) for each parameter tensor, where d is its length. Zero counts as positive."""

    _sizes: Sequence[int] = field(default=(), init=False, repr=False)

    def for_tensors(self, sizes: Sequence[int]) -> Self:
        codec = type(self)()
        codec._sizes = sizes
        return codec

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        return aligned(max(1, len(self._sizes)) * dtype.itemsize) + packed_bytes(count, 1)

    def encode(self, x: Tensor, random: np.random.Generator) -> Tensor:
        sizes = list(self._sizes or [len(x)])
        if x.is_cuda:  # a few kernels, however many tensors there are
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            scales = (torch.stack(torch._foreach_norm(wide.split(sizes), 1)) / _on(x, sizes)).to(x.dtype)
        else:
            scales = torch.stack([part.abs().mean() for part in x.split(sizes)])
        return join(scales, pack_bits((x < 0).view(torch.uint8), 1))

    def add_(self, target: Tensor, message: Tensor, weight: float = 1.0) -> None:
        sizes = list(self._sizes or [len(target)])
        scales, bits = take(message, len(sizes), target.dtype)
        signs = unpack_bits(bits, 1, len(target)).to(target).mul_(-2).add_(1)
        if target.is_cuda:
            spread = scales.repeat_interleave(_on(target, sizes), output_size=len(target))
            target.addcmul_(signs, spread, value=weight)
            return
        for part, sign, scale in zip(target.split(sizes), signs.split(sizes), scales.tolist(), strict=True):
            part.add_(sign, alpha=weight * scale)


def _on(x: Tensor, sizes: Sequence[int]) -> Tensor:
    return devices.upload(torch.tensor(sizes, device="cpu"), x.device)
