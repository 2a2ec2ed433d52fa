"""Leaves an Accelerator its sharded data, devices and mixed precision, and takes its DDP away."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from decentsgd.comm.attaching import attach
from decentsgd.errors import InputError
from decentsgd.integrations._shared.refusing import EVERY_STEP, WHOLE_MODEL, refuse
from decentsgd.integrations._shared.streams import shard_streams

_SHARDING = {
    "DEEPSPEED": "DeepSpeed",
    "FSDP": "FSDP",
    "MEGATRON_LM": "Megatron-LM",
    "TP": "tensor parallelism",
}


def adapt(accelerator: Any) -> None:
    """Call it before the accelerator prepares anything. Collective."""
    kind, loaders = accelerator.distributed_type.value, accelerator.dataloader_config
    if kind in _SHARDING:
        raise refuse(_SHARDING[kind], WHOLE_MODEL)
    if getattr(accelerator, "parallelism_config", None) is not None:
        raise refuse("parallelism_config", WHOLE_MODEL)
    if accelerator.device.type not in ("cpu", "cuda"):
        raise refuse(f"the {accelerator.device.type} device", "only CPUs and CUDA work", "choose one of them")
    if loaders.dispatch_batches:
        raise refuse("dispatch_batches", EVERY_STEP)
    if not loaders.even_batches:
        raise refuse("even_batches=False", "all ranks must take the same number of steps")
    if accelerator.num_processes != (ranks := attach().size):
        raise InputError(
            f"accelerate counts {accelerator.num_processes} of the job's {ranks} ranks, so they would not "
            "get their own batches; import decentsgd's integration before you make TrainingArguments or an "
            "Accelerator"
        )
    shard_streams(accelerator)
    accelerator.prepare_model = partial(accelerator.prepare_model, evaluation_mode=True)  # all but DDP


@contextmanager
def writing(settings: Any, state: Any, is_writer: bool) -> Iterator[None]:
    """Inside, the framework writes its files on this rank only if `is_writer`.

    By itself it can choose only rank 0, or the first rank of each host, and disks need not follow hosts.
    `settings` holds `save_on_each_node`, and `state` is accelerate's PartialState.
    """
    before = settings.save_on_each_node, state.local_process_index
    settings.save_on_each_node, state.local_process_index = True, int(not is_writer)
    try:
        yield
    finally:
        settings.save_on_each_node, state.local_process_index = before
