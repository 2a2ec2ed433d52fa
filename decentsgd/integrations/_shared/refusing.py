"""What cannot go with gossip in any framework."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from decentsgd.errors import InputError
from decentsgd.gossip import Gossip

WHOLE_MODEL = "each rank needs a whole model and optimizer of its own"
EVERY_STEP = "all ranks would wait for each other in every step"


def refuse(name: str, reason: str, way_out: str = "leave it out") -> InputError:
    return InputError(f"{name} cannot go with gossip: {reason}; {way_out}")


def checked_options(options: Any) -> dict[str, Any]:
    """The names only, so that a slip shows before the data is loaded. Gossip judges the values."""
    if not isinstance(options, Mapping):
        raise InputError(f"gossip must be a dict of Gossip's arguments, not {options!r}")
    known = [name for name in inspect.signature(Gossip).parameters if name not in ("model", "optimizer")]
    for name in options:
        if name not in known:
            raise InputError(f"{name!r} is not an option of gossip here; the options are {', '.join(known)}")
    if options.get("survive"):
        raise refuse("survive", "the framework's own calls need all ranks")
    return dict(options)


def require_independent(model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Refuse a model or an optimizer that works across ranks."""
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise refuse("DistributedDataParallel", EVERY_STEP, "give the model itself")
        if isinstance(module, nn.SyncBatchNorm):
            raise refuse("SyncBatchNorm (sync_batchnorm)", EVERY_STEP, "use plain batch normalization")
    if any(hasattr(parameter, "device_mesh") for parameter in model.parameters()):
        raise refuse("a sharded model (FSDP or tensor parallelism)", WHOLE_MODEL, "load it unsharded")
    for optimizer in optimizers:
        if hasattr(optimizer, "consolidate_state_dict"):
            raise refuse(type(optimizer).__name__, WHOLE_MODEL, "use a plain optimizer")
