"""Calls into cpu.c, which pip compiles where it finds a compiler. The calls release the GIL."""

import ctypes
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from decentsgd.algorithms.mean.layout import Layout
from decentsgd.codecs.hadamard import Hadamard


def encode(
    x: Tensor, theta: Tensor | None, error: Tensor, layout: Layout, code: Hadamard, *outputs: Tensor
) -> None:
    """The outputs are the new error, the rows of bytes, and the norm of each block's values."""
    table = torch.tensor([[0, 1, x.numel(), 0, 1, 0, 0]], device="cpu") if theta is None else layout.table
    _call("encode", x, theta, table, len(table), error, code.signs, code.bits, code.spacing, *outputs)


def reduce(rows: Tensor, code: Hadamard, mean: Tensor, energies: Tensor) -> None:
    _call("reduce", rows, len(rows), len(mean), code.signs, code.bits, mean, energies)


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
    _call("land", x, theta, layout.table, len(stays), rows, code.signs, code.bits, stays, error, as_change)


def _call(name: str, *arguments: Tensor | float | None) -> None:
    getattr(_library(), name)(*map(_for_c, arguments))


def _for_c(value: Tensor | float | None) -> object:
    if isinstance(value, Tensor):
        assert value.is_contiguous()
        return ctypes.c_void_p(value.data_ptr())
    if value is None:
        return None
    return ctypes.c_int64(value) if isinstance(value, int) else ctypes.c_double(value)


@cache
def _library() -> ctypes.CDLL:
    found = find_spec(f"{__package__}._compiled")
    assert found is not None
    return ctypes.CDLL(found.origin)
