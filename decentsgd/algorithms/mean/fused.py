"""The rotated code with each step in one pass over memory, where `kernels/` has kernels for the slice."""

from collections.abc import Sequence
from types import ModuleType

import torch
from torch import Tensor

from decentsgd.algorithms.mean import kernels
from decentsgd.algorithms.mean.formats import FARTHEST, Rotated
from decentsgd.algorithms.mean.layout import Layout
from decentsgd.algorithms.mean.tiles import Tile
from decentsgd.codecs.hadamard import BLOCK, Hadamard, block_bytes


class Fused(Rotated):
    def encode(
        self, values: Tensor, error: Tensor, layout: Layout, seed: int
    ) -> tuple[Sequence[Tensor], Tensor]:
        if (fused := kernels.for_slice(values)) is None:
            return super().encode(values, error, layout, seed)
        rows, left, _ = self._encode(fused, values, None, error, layout, seed)
        return self._by_owner(rows, layout), left

    def encode_movement(
        self, x: Tensor, theta: Tensor, error: Tensor, layout: Layout, seed: int
    ) -> tuple[Sequence[Tensor], Tensor, Tensor]:
        if (fused := kernels.for_slice(x)) is None:
            return super().encode_movement(x, theta, error, layout, seed)
        _require_like(theta, x.shape, torch.float32)
        rows, left, norms = self._encode(fused, x, theta, error, layout, seed)
        finite = norms.max() < FARTHEST
        return self._by_owner(rows.mul_(finite), layout), left, finite

    def mean(self, messages: Sequence[Tensor], tiles: Sequence[Tile], seed: int) -> tuple[Tensor, Tensor]:
        mean = messages[0].new_empty((len(messages[0]) // block_bytes(self.bits), BLOCK), dtype=torch.float32)
        if (fused := kernels.for_slice(mean)) is None:
            return super().mean(messages, tiles, seed)
        code, energies = Hadamard(self.bits, seed, mean.device), mean.new_empty(len(mean))
        fused.reduce(torch.stack(tuple(messages)), code, mean, energies)
        return mean, energies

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
        if (fused := kernels.for_slice(x)) is None:
            return super().land(x, theta, error, layout, seed, messages, stays, as_change)
        code = Hadamard(self.bits, seed, x.device)
        fused.land(x, theta, error, layout, code, torch.cat(tuple(messages)), stays, as_change)

    def _encode(
        self, fused: ModuleType, x: Tensor, theta: Tensor | None, error: Tensor, layout: Layout, seed: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        _require_like(error, (layout.blocks, BLOCK), torch.bfloat16)
        rows = x.new_empty((layout.blocks, block_bytes(self.bits)), dtype=torch.uint8)
        left, norms = torch.empty_like(error), x.new_empty(layout.blocks, dtype=torch.float32)
        fused.encode(x, theta, error, layout, Hadamard(self.bits, seed, x.device), left, rows, norms)
        return rows, left, norms


def _require_like(state: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    """The kernels check no bounds, and the state may have come from a file or from another rank."""
    if state.shape != shape or state.dtype != dtype or not state.is_contiguous():
        raise ValueError(
            f"the mean's state has {tuple(state.shape)} {state.dtype}, not {tuple(shape)} {dtype}"
        )
