"""A few hundred numbers that stand for a model where only the distances between ranks matter."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

_WIDTH = 509  # a prime, so that no weight matrix's columns line up with it
_ROWS = 4096  # at a time


def sketched(tensors: list[Tensor]) -> list[Tensor]:
    """What to send in place of these tensors: themselves, if that is no more than their sketch."""
    return tensors if sum(each.nbytes for each in tensors) <= 8 * _WIDTH else [_sketch(tensors)]


def _sketch(tensors: Iterable[Tensor]) -> Tensor:
    """The values in rows, added up with random signs that all ranks share.

    That keeps squared distances to about 6 %, and exactly where the values fill less than one row.
    """
    random, start = torch.Generator().manual_seed(0), 0
    pattern = torch.zeros(0, _WIDTH)  # a sign for each value of a block; drawing them anew would be slow
    total = torch.zeros(_WIDTH, dtype=torch.float64)

    def signs(*shape: int) -> Tensor:
        return torch.randint(2, shape, generator=random) * 2 - 1

    for tensor in tensors:
        values = torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor.detach()
        for block in values.reshape(-1).split(_ROWS * _WIDTH):
            end = (start + len(block)) % _WIDTH
            rows = nn.functional.pad(block.double(), (start, -end % _WIDTH)).view(-1, _WIDTH)
            if len(rows) > len(pattern):
                pattern = signs(len(rows), _WIDTH)
            pattern = pattern.to(rows)
            total, start = total.to(rows) + signs(len(rows)).to(rows) @ (rows * pattern[: len(rows)]), end
    return total.cpu()
