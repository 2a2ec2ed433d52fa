"""Measure the network and the model, and plan messages and stages from the measurements."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from decentsgd.profiling.layers import profile_layers
    from decentsgd.profiling.network import profile_network
    from decentsgd.profiling.partitioner import partition
    from decentsgd.profiling.plan import Plan
    from decentsgd.profiling.plan_file import load_plan

__all__ = ["Plan", "load_plan", "partition", "profile_layers", "profile_network"]

# Imported on first use, so that the command's --help needs no torch.
_MODULES = {
    "Plan": "plan",
    "load_plan": "plan_file",
    "partition": "partitioner",
    "profile_layers": "layers",
    "profile_network": "network",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
