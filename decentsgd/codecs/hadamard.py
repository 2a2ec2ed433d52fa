"""A few bits a value, after a rotation that makes the values of a block alike in size.

A block of 256 values is given random signs, and is multiplied as a 16×16 matrix by the Hadamard matrix from
both sides. Whatever the values were, they are then nearly Gaussian, and are rounded to the evenly spaced
levels that suit a Gaussian best. At two bits the error has 12 % of the block's energy.

The levels are odd integers times a 16-bit scale, and the Hadamard matrix holds only ±1. Decoding therefore
rounds nothing, even where matrix products run in TF32 or bfloat16, and gives the same bits on every device.
"""

import hashlib

import numpy as np
import torch
from scipy.linalg import hadamard
from torch import Tensor

from decentsgd.codecs.packing import pack_bits, unpack_bits
from decentsgd.comm import devices

SIDE = 16
BLOCK = SIDE * SIDE
#: For each number of bits, the distance between levels that gives a unit Gaussian the least error.
SPACING = {2: 0.9957, 3: 0.5860, 4: 0.3352, 5: 0.1881, 6: 0.1041, 7: 0.0569, 8: 0.0308}
_MATRIX = hadamard(SIDE, dtype=np.float32)


def block_bytes(bits: int) -> int:
    return BLOCK * bits // 8 + 2


class Hadamard:
    """The code for one set of signs, which `seed` chooses. Each block becomes one row of bytes.

    Use a new seed for each message. What one rotation fails to carry is spiky under that same rotation, so
    sending the error again would hardly shrink it.
    """

    def __init__(self, bits: int, seed: int, device: torch.device) -> None:
        coins = np.unpackbits(np.frombuffer(hashlib.sha256(str(seed).encode()).digest(), np.uint8))
        constants = np.stack([_MATRIX, 1 - 2 * coins.reshape(SIDE, SIDE).astype(np.float32)])
        self.matrix, self.signs = devices.upload(torch.from_numpy(constants), device)
        self.bits, self.spacing, self._top = bits, SPACING[bits], 2**bits - 1

    def encode(self, blocks: Tensor) -> Tensor:
        """Rows of bytes for rows of 256 finite float32 values: the packed codes, then the scale."""
        turned = self._turn(blocks.view(-1, SIDE, SIDE) * self.signs).view(-1, BLOCK)
        # Turning makes the values 16 times as large, so their RMS is the norm of the block.
        spacing = blocks.norm(dim=1, keepdim=True).mul_(self.spacing).clamp_(min=1e-30)
        codes = (turned / spacing).add_(2 ** (self.bits - 1)).clamp_(0, self._top).to(torch.uint8)
        # The scale with the least error. With the spacing itself, a lone value would grow by half.
        levels = _odd(codes, self._top)
        scale = torch.linalg.vecdot(turned, levels) / levels.norm(dim=1).square_().mul_(BLOCK)
        scale = scale.masked_fill_(scale < 1e-30, 0).bfloat16()[:, None]  # some devices flush what is less
        packed = pack_bits(codes.view(-1, 8, BLOCK // 8).transpose(0, 1).reshape(-1), self.bits)
        return torch.cat([*packed.view(self.bits, -1, BLOCK // 8), scale.view(torch.uint8)], 1)

    def decode(self, rows: Tensor) -> Tensor:
        codes, scale = self._unpack(rows)
        if self.bits <= 4:
            values = self._turn(_odd(codes, self._top))
        else:  # in two digits, because bfloat16 holds sums of 16 levels exactly only up to four bits
            values = self._turn(_odd(codes & 15, 15))
            values.add_(self._turn(_odd(codes >> 4, self._top >> 4)), alpha=16)
        return values.mul_(self.signs).view(-1, BLOCK).mul_(scale)

    def mean(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The mean of what rows of the shape (senders, blocks, bytes) say, and each block's mean energy.

        The senders' levels are summed as they are, and turned back once.
        """
        senders = len(rows)
        codes, scale = self._unpack(rows.flatten(0, 1))
        levels = _odd(codes, self._top).view(-1, BLOCK).mul_(scale).view(senders, -1, BLOCK)
        energy = levels.norm(dim=2).square_().mean(0).mul_(BLOCK)
        return self._turn(levels.mean(0).view(-1, SIDE, SIDE)).mul_(self.signs).view(-1, BLOCK), energy

    def _turn(self, squares: Tensor) -> Tensor:
        """H Xᵀ H. Doing it twice gives 256 X."""
        matrices = self.matrix.expand(len(squares), SIDE, SIDE)
        return torch.bmm(matrices, torch.bmm(matrices, squares).mT)

    def _unpack(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        packed = rows[:, :-2].unflatten(1, (self.bits, BLOCK // 8)).transpose(0, 1).reshape(-1)
        codes = unpack_bits(packed, self.bits, len(rows) * BLOCK).view(8, -1, BLOCK // 8).transpose(0, 1)
        scale = rows[:, -2:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
        return codes.reshape(-1, SIDE, SIDE), scale.float()


def _odd(codes: Tensor, top: int) -> Tensor:
    """The codes 0 to `top` as the levels −top, −top + 2, ..., top."""
    return codes.float().mul_(2).sub_(top)
