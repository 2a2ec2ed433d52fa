"""Launches the Triton kernels, on the current stream of the tensors' GPU."""

import warnings
from typing import Any

import torch
import triton
from torch import Tensor

from decentsgd.algorithms.mean.kernels import triton_code, triton_owner
from decentsgd.algorithms.mean.layout import Layout
from decentsgd.codecs.hadamard import Hadamard


def usable() -> bool:
    """Triton needs a GPU of 2020 or later, and builds its launcher with a C compiler and Python's headers."""
    try:
        target = triton.runtime.driver.active.get_current_target()
    except Exception as error:
        warnings.warn(f"Triton cannot start, so the mean runs in slower plain torch: {error}", stacklevel=1)
        return False
    return bool(target.backend == "cuda" and target.arch >= 80)


def encode(
    x: Tensor, theta: Tensor | None, error: Tensor, layout: Layout, code: Hadamard, *outputs: Tensor
) -> None:
    """The outputs are the new error, the rows of bytes, and the norm of each block's values."""
    inputs = x, x if theta is None else theta, error, *_tables(layout, code)
    numbers = layout.blocks, code.spacing, code.bits, theta is not None
    _launch(triton_code.encode, _groups(layout.blocks), *inputs, *outputs, *numbers)


def reduce(rows: Tensor, code: Hadamard, mean: Tensor, energies: Tensor) -> None:
    tensors = rows, code.matrix, code.signs, mean, energies
    _launch(triton_code.reduce, _groups(len(mean)), *tensors, len(mean), len(rows), code.bits)


def land(
    x: Tensor,
    theta: Tensor,
    error: Tensor,
    layout: Layout,
    code: Hadamard,
    rows: Tensor,
    stays: Tensor,
    as_change: bool,
) -> None:
    tensors = x, theta, error, *_tables(layout, code), rows, stays
    _launch(triton_code.land, _groups(layout.blocks), *tensors, layout.blocks, code.bits, as_change)


def outer_step(
    mean: Tensor, energy: Tensor, old: Tensor, new: Tensor, layout: Layout, ranks: int, *numbers: float
) -> Tensor:
    scratch, agreed = torch.empty_like(mean, dtype=torch.float16), torch.empty_like(energy, dtype=torch.bool)
    tensors = mean, energy, old, new, scratch, agreed, layout.table
    _launch(triton_owner.outer_step, len(agreed), *tensors, ranks, *map(float, numbers))
    return agreed


def _tables(layout: Layout, code: Hadamard) -> tuple[Tensor, ...]:
    return layout.table, layout.tile_of_block, code.matrix, code.signs


def _groups(blocks: int) -> int:
    return int(-(-blocks // triton_code.GROUP.value))


def _launch(kernel: Any, programs: int, *arguments: Any) -> None:
    with torch.cuda.device_of(arguments[0]):
        kernel[(programs,)](*arguments, num_warps=8)
