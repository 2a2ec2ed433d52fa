"""Gossip in place of DDP in a loop written with accelerate. Import this before you make the Accelerator."""

import warnings
from collections.abc import Callable
from types import MethodType
from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.errors import InputError
from decentsgd.integrations._shared import accelerators, launching, needing
from decentsgd.integrations._shared.rank_files import RankFiles
from decentsgd.integrations._shared.refusing import checked_options, refuse
from decentsgd.integrations._shared.replica import Replica

with needing("accelerate"):
    from accelerate import Accelerator
    from accelerate.data_loader import IterableDatasetShard
    from accelerate.scheduler import AcceleratedScheduler

__all__ = ["metrics", "prepare"]


def prepare(accelerator: Accelerator, *objects: Any, **options: Any) -> tuple[Any, ...]:
    """`accelerator.prepare(*objects)` without DDP, followed by a `Gossip` with these options.

    The objects hold one model and its optimizer. From here on, each `optimizer.step()` that ends an
    accumulation also gossips, and `save_state` and `load_state`, which all ranks call, keep each rank's
    own state. Evaluate inside `gossip.averaged()`, and end with `gossip.average()`.
    """
    options = checked_options(options)
    models = [each for each in objects if isinstance(each, nn.Module)]
    places = [index for index, each in enumerate(objects) if isinstance(each, Optimizer)]
    if len(models) != 1 or len(places) != 1:
        raise InputError(
            f"prepare takes one model and one optimizer, not {len(models)} and {len(places)}; join several "
            "models in an nn.ModuleDict, and give frozen ones to accelerator.prepare afterwards"
        )
    if accelerator._models or accelerator._optimizers:
        raise InputError(
            "this accelerator has prepared a model or an optimizer already; call prepare first, and only once"
        )
    accelerators.adapt(accelerator)
    prepared = accelerator.prepare(*objects)
    optimizer = prepared[places[0]]
    replica = Replica(models[0], [optimizer], options, scaler=accelerator.scaler)
    accelerator._gossip_replica = replica
    accelerator.prepare_optimizer = _refuse_another_optimizer
    _follow_steps(accelerator, optimizer, replica)
    _follow_checkpoints(accelerator, replica)
    _warn_of_padding(accelerator)
    return *prepared, replica.gossip


def metrics(accelerator: Accelerator) -> dict[str, float]:
    """`bytes_sent` and `disagreement`, for `accelerator.log`. All ranks call it, and send a few kilobytes."""
    if not hasattr(accelerator, "_gossip_replica"):
        raise InputError("metrics takes the accelerator that you gave to prepare")
    return accelerator._gossip_replica.metrics()


def _refuse_another_optimizer(*_: Any, **__: Any) -> NoReturn:
    way_out = "join the models in an nn.ModuleDict with one optimizer, or make a new Accelerator"
    raise refuse("a second optimizer", "each rank would train its model alone", way_out)


def _follow_steps(accelerator: Accelerator, optimizer: Any, replica: Replica) -> None:
    plain_backward, plain_step, plain_scheduler = (
        accelerator.backward,
        optimizer.step,
        accelerator.prepare_scheduler,
    )

    def backward(loss: Tensor, **more: Any) -> None:
        replica.add_loss(loss / accelerator.gradient_accumulation_steps)
        plain_backward(loss, **more)

    def step(_: Any, closure: Callable[[], Any] | None = None) -> Any:
        result = plain_step(closure)
        if accelerator.sync_gradients:
            replica.step()
        return result

    def in_step(scheduler: AcceleratedScheduler) -> AcceleratedScheduler:
        scheduler.optimizers = []  # or a rank whose scaler skips a step would fall behind in its rates
        return scheduler

    accelerator.backward, optimizer.step = backward, MethodType(step, optimizer)
    accelerator.prepare_scheduler = lambda scheduler: in_step(plain_scheduler(scheduler))
    for scheduler in accelerator._schedulers:
        in_step(scheduler)


def _follow_checkpoints(accelerator: Accelerator, replica: Replica) -> None:
    plain_save, plain_load = accelerator.save_state, accelerator.load_state
    folders: list[str] = []

    def save_state(*args: Any, **kwargs: Any) -> Any:
        with replica.mean():
            result = plain_save(*args, **kwargs)
        replica.await_saved()
        return result

    def load_state(*args: Any, **kwargs: Any) -> None:  # its hook knows the folder, but comes too early
        plain_load(*args, **kwargs)
        replica.resume(RankFiles(folders.pop()))

    accelerator.register_save_state_pre_hook(lambda _, __, folder: replica.save(RankFiles(folder)))
    accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder))
    accelerator.save_state, accelerator.load_state = save_state, load_state


def _warn_of_padding(accelerator: Accelerator) -> None:
    plain_gather = accelerator.gather_for_metrics

    def gather_for_metrics(*args: Any, **kwargs: Any) -> Any:
        rows = getattr(accelerator.gradient_state.active_dataloader, "dataset", None)
        if isinstance(rows, IterableDatasetShard) and accelerator.gradient_state.remainder < 0:
            warnings.warn(
                "gather_for_metrics cannot drop the rows that pad this iterable data set's last batch; to "
                "evaluate on it, give its loader to accelerator.prepare before you call decentsgd's prepare",
                stacklevel=2,
            )
        return plain_gather(*args, **kwargs)

    accelerator.gather_for_metrics = gather_for_metrics


launching.pose_as_torchrun()
launching.spread_over_cpus()
