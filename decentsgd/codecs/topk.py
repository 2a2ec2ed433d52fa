"""Codecs that send a fraction of the entries, as values and integer indices."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs.base import AddingCodec
from decentsgd.codecs.packing import aligned, join, take
from decentsgd.comm import devices
from decentsgd.errors import InputError


@dataclass(frozen=True)
class TopK(AddingCodec):
    """The entries of largest magnitude."""

    fraction: float = 0.1

    def __post_init__(self) -> None:
        if not (isinstance(self.fraction, int | float) and 0 < self.fraction <= 1):
            raise InputError(f"the fraction must be above 0 and at most 1, not {self.fraction!r}")

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        kept = self._kept(count)
        return aligned(kept * dtype.itemsize) + kept * _index_type(count).itemsize

    def encode(self, x: Tensor, random: np.random.Generator) -> Tensor:
        indices = self._choose(x, self._kept(len(x)), random)
        return join(x[indices], indices.to(_index_type(len(x))))

    def add_(self, target: Tensor, message: Tensor, weight: float = 1.0) -> None:
        values, indices = take(message, self._kept(len(target)), target.dtype)
        target.index_add_(0, indices.view(_index_type(len(target))), values, alpha=weight)

    def stable_gamma(self, length: int) -> float:
        return self.fraction

    def _kept(self, count: int) -> int:
        return max(1, int(self.fraction * count + 1e-9))

    def _choose(self, x: Tensor, kept: int, random: np.random.Generator) -> Tensor:
        if x.is_cpu and x.element_size() >= 4:  # several times faster than torch.topk
            return torch.from_numpy(np.argpartition(np.abs(x.numpy()), -kept)[-kept:])
        return x.abs().topk(kept, sorted=False).indices


class RandomK(TopK):
    """Entries chosen at random, not rescaled."""

    def stable_gamma(self, length: int) -> float:
        return self.fraction / 2

    def _choose(self, x: Tensor, kept: int, random: np.random.Generator) -> Tensor:
        if x.is_cuda:
            generator = devices.generator(int(random.integers(2**62)), x.device)
            return torch.randperm(len(x), generator=generator, device=x.device)[:kept]
        return torch.from_numpy(random.choice(len(x), kept, replace=False, shuffle=False))


def _index_type(count: int) -> torch.dtype:
    return torch.int32 if count <= 2**31 else torch.int64
