"""What the user's DistributedDataParallel, or FullyShardedDataParallel, does for a model already."""

import gc
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from decentsgd.engine.kinds import class_names


def kept_equal_with(model: nn.Module) -> set[int]:
    """The job's ranks whose gradients are averaged with this one's, if the model is a DDP or holds one."""
    return _ranks(model, model.modules())


def wrapped_among(model: nn.Module) -> set[int]:
    """The same for a DDP around the model, as a framework keeps one to itself.

    That leaves no mark on the model, so this looks through all objects. It may find one that is out of use.
    """
    return _ranks(model, gc.get_objects()) if dist.is_available() and dist.is_initialized() else set()


def split_among(model: nn.Module) -> set[int]:
    """The job's ranks that hold its shards under the first FSDP, whose shards look like whole parameters."""
    each: Any
    for each in model.modules():
        if "FullyShardedDataParallel" in class_names(each) and each.sharding_strategy.name != "NO_SHARD":
            return _members(each.process_group)
    return set()


def _ranks(model: nn.Module, candidates: Iterable[object]) -> set[int]:
    trained = {id(parameter) for parameter in model.parameters() if parameter.requires_grad}
    for each in candidates:
        # Not isinstance, which asks the object for its class and so sets off lazy proxies.
        if issubclass(type(each), DistributedDataParallel):
            assert isinstance(each, DistributedDataParallel)
            if trained and trained <= set(map(id, each.parameters())):
                return _members(each.process_group)
    return set()


def _members(group: dist.ProcessGroup) -> set[int]:
    try:
        return set(dist.get_process_group_ranks(group))
    except (KeyError, ValueError):  # it has been destroyed
        return set()
