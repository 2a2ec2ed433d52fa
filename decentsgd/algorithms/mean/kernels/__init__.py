"""The mean's passes over a slice, fused: in Triton for CUDA, and in C for the CPU.

Both offer `encode`, `reduce` and `land`, with the same arguments, and CUDA also has `outer_step`. They read
and write the same messages as the plain torch in `formats.py`, which serves where they cannot. So all three
can meet in one job.
"""

import importlib
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

#: For each kind of device: our module, what it needs, and the types of parameters that it takes.
_KERNELS = {
    "cpu": ("cpu", f"{__name__}._compiled", {torch.float32}),
    "cuda": ("cuda", "triton", {torch.float32, torch.bfloat16}),
}


def for_slice(x: Tensor) -> ModuleType | None:
    return _load(x.device.type, x.dtype)


@cache
def _load(device: str, dtype: torch.dtype) -> ModuleType | None:
    name, needs, dtypes = _KERNELS.get(device, ("", "", set()))
    if dtype not in dtypes or not find_spec(needs):
        return None
    module = importlib.import_module(f"{__name__}.{name}")
    return module if device == "cpu" or module.usable() else None
