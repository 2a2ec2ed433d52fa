"""Four bits a value, as DiLoCo sends them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs.base import ByteCodec
from decentsgd.codecs.packing import in_rows

BLOCK = 256  # values that share one 16-bit scale
BLOCK_BYTES = BLOCK // 2 + 2


@dataclass(frozen=True)
class Blocks(ByteCodec):
    """Sixteen even levels, which span the largest magnitude in each block of 256 values.

    A message is the blocks' bytes in a row, so it may be cut, or joined to another, between any two blocks.
    """

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        return -(-count // BLOCK) * BLOCK_BYTES

    def encode(self, x: Tensor, random: np.random.Generator | None = None) -> Tensor:
        blocks = in_rows(x, BLOCK)
        scale = (blocks.abs().amax(1) / 7.5).bfloat16()
        levels = (blocks / scale[:, None].float().clamp(min=1e-30)).floor_().nan_to_num_()
        low, high = levels.clamp_(-8, 7).add_(8).byte().chunk(2, 1)
        return torch.cat([low + 16 * high, scale.view(torch.uint8).view(-1, 2)], 1).view(-1)

    def decode(self, message: Tensor, like: Tensor) -> Tensor:
        rows = message.view(-1, BLOCK_BYTES)
        codes, scale = rows[:, :-2], rows[:, -2:].reshape(-1).clone().view(torch.bfloat16)
        values = (torch.cat([codes & 15, codes >> 4], 1) - 7.5) * scale[:, None].float()
        return values.view(-1)[: len(like)].to(like.dtype)
