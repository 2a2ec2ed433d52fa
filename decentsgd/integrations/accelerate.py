"""Gossip in place of DDP in a loop written with accelerate. Import this before you make the Accelerator."""

import re
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from decentsgd.errors import InputError
from decentsgd.integrations._shared import accelerators, disks, launching, needing, own_state, streams
from decentsgd.integrations._shared.rank_files import RankFiles, on_every_rank
from decentsgd.integrations._shared.refusing import checked_options, refuse, require_independent
from decentsgd.integrations._shared.replica import Replica, held

with needing("accelerate"):
    from accelerate import Accelerator, PartialState
    from accelerate.scheduler import AcceleratedScheduler

__all__ = ["metrics", "prepare"]

_SHARED_FILES = ("optimizer.bin", "model.safetensors", "pytorch_model.bin")  # only a writer's disk has them
_hooks = ExitStack()  # torch's step hooks are global, so only the latest `prepare` has any


def prepare(accelerator: Accelerator, *objects: Any, **options: Any) -> tuple[Any, ...]:
    """`accelerator.prepare(*objects)` without DDP, followed by a `Gossip` with these options.

    The objects hold all models that are trained. From here on the optimizers' steps also gossip, and
    `save_state` and `load_state`, which all ranks call, keep each rank's own state. Evaluate inside
    `gossip.averaged()`, and end with `gossip.average()`.
    """
    options = checked_options(options)
    if not (models := [each for each in objects if isinstance(each, nn.Module)]):
        raise InputError("prepare was given no model; give it all models that you train")
    if accelerator._models or accelerator._optimizers:
        raise InputError(
            "this accelerator has prepared a model or an optimizer already; call prepare first, and only once"
        )
    accelerators.adapt(accelerator)
    streams.drop_padding(accelerator)
    prepared = accelerator.prepare(*objects)
    model = models[0] if len(models) == 1 else nn.ModuleList(models)
    replica = Replica(model, lambda: accelerator._optimizers, options, scaler=accelerator.scaler)
    accelerator._gossip_replica = replica
    _follow_steps(accelerator, replica)
    checkpoints = _Checkpoints(accelerator, replica)
    accelerator.save_state, accelerator.load_state = checkpoints.save, checkpoints.load
    return *(prepared if len(objects) > 1 else [prepared]), replica.gossip


def metrics(accelerator: Accelerator) -> dict[str, float]:
    """`bytes_sent`, `disagreement` and each rank's `stats()`, for `accelerator.log`.

    All ranks call it, and send a few kilobytes.
    """
    if not hasattr(accelerator, "_gossip_replica"):
        raise InputError("metrics takes the accelerator that you gave to prepare")
    return accelerator._gossip_replica.metrics()


class _Rounds:
    """Gossips once in a round of the optimizers: when all have stepped, or when one steps again.

    So a GAN gossips once for both networks, and never between a forward pass and its backward pass.
    """

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._held: dict[Any, set[int]] = {}  # the model's parameters in each optimizer that is in use
        self._stepped: set[Any] = set()
        #: The optimizer whose step is running. It may step others inside.
        self.outermost: Any = None

    def add(self, optimizer: Any) -> bool:
        """Follow it in place of those that held its parameters. Returns whether any are the model's."""
        if ids := held(optimizer, self._replica.model):
            self._held = {other: its for other, its in self._held.items() if its.isdisjoint(ids)}
            self._held[optimizer] = ids
        return bool(ids)

    def note(self, optimizer: Any) -> None:
        if optimizer in self._held or self.add(optimizer):
            again = optimizer in self._stepped
            self._stepped.add(optimizer)
            if (all_stepped := self._stepped >= self._held.keys()) or again:
                self._stepped = set() if all_stepped else {optimizer}
                self._replica.step()

    def before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.outermost is None:
            self.outermost = optimizer

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self.outermost is optimizer:
            self.outermost = None
            self.note(optimizer)


def _follow_steps(accelerator: Accelerator, replica: Replica) -> None:
    rounds, gossip = _Rounds(replica), replica.gossip
    plain_backward, plain_close = accelerator.backward, gossip.close
    plain_optimizer, plain_scheduler = accelerator.prepare_optimizer, accelerator.prepare_scheduler

    def backward(loss: Tensor, **more: Any) -> None:
        replica.add_loss(loss / accelerator.gradient_accumulation_steps)
        plain_backward(loss, **more)

    def step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
        rounds.outermost = optimizer  # a gradient scaler may skip the step inside, and gossip must not
        try:
            result = type(optimizer).step(optimizer, closure)
        finally:
            rounds.outermost = None
        if accelerator.sync_gradients:
            rounds.note(optimizer)
        return result

    def followed(optimizer: Any) -> Any:
        require_independent(replica.model, [optimizer.optimizer])
        if not rounds.add(optimizer):
            way_out = "give all models that you train to decentsgd's prepare"
            raise refuse("an optimizer of another model", "each rank would train that model alone", way_out)
        optimizer.step = MethodType(step, optimizer)
        return optimizer

    def in_step(scheduler: AcceleratedScheduler) -> AcceleratedScheduler:
        scheduler.optimizers = []  # or a rank whose scaler skips a step would fall behind in its rates
        return scheduler

    def close() -> None:
        hooks.close()
        plain_close()

    # These see an optimizer that was not prepared, or that is stepped from inside another's own methods.
    _hooks.close()
    hooks = _hooks.enter_context(ExitStack())
    hooks.enter_context(register_optimizer_step_pre_hook(rounds.before_step))
    hooks.enter_context(register_optimizer_step_post_hook(rounds.after_step))
    accelerator.backward, gossip.close = backward, close  # type: ignore[method-assign]
    accelerator.prepare_optimizer = lambda *args, **kwargs: followed(plain_optimizer(*args, **kwargs))
    accelerator.prepare_scheduler = lambda scheduler: in_step(plain_scheduler(scheduler))
    for optimizer in accelerator._optimizers:
        followed(optimizer)
    for scheduler in accelerator._schedulers:
        in_step(scheduler)


class _Checkpoints:
    """`save_state` and `load_state` with each rank's own state.

    accelerate overwrites a checkpoint in place, and deletes older ones before it saves and only on rank 0's
    disk. So it is given a staging folder, and its automatic names are handled here.
    """

    def __init__(self, accelerator: Accelerator, replica: Replica) -> None:
        self._plain_save, self._plain_load = accelerator.save_state, accelerator.load_state
        self._project, self._replica = accelerator.project_configuration, replica

    def save(self, output_dir: Any = None, *args: Any, **kwargs: Any) -> Path:
        replica, channel, project = self._replica, self._replica.channel, self._project
        automatic, iteration = project.automatic_checkpoint_naming, project.iteration
        if output_dir is None and not automatic:
            raise InputError("save_state needs a folder; give one, or set automatic_checkpoint_naming")
        staging = disks.Staging(Path(project.project_dir if automatic else output_dir), "checkpoint")
        name = f"checkpoints/checkpoint_{iteration}" if automatic else ""
        staged, folder = staging.folder / name, staging.root / name
        if automatic and any(channel.gather(folder.exists(), disks.SAVING, channel.patience).values()):
            raise InputError(f"{folder} exists already; set project_configuration.iteration past it")
        try:
            project.automatic_checkpoint_naming = False
            with replica.mean(), staging.saving(channel) as writes:
                own_state.save(replica, RankFiles(staged), disks.new_mark(channel))
                with accelerators.writing(project, PartialState(), writes):
                    disks.write_together(
                        channel, folder, lambda: self._plain_save(str(staged), *args, **kwargs)
                    )
                written = RankFiles(staged).names()
        finally:
            project.automatic_checkpoint_naming, project.iteration = automatic, iteration
        project.iteration += 1
        if writes:
            RankFiles(folder).remove(but=written)
        if writes and automatic and project.total_limit is not None:
            others = [number for number in self._numbers() if number != iteration]
            for number in others[::-1][max(project.total_limit - 1, 0) :]:
                shutil.rmtree(folder.with_name(f"checkpoint_{number}"))
        channel.barrier(disks.SAVING, channel.patience)
        return folder

    def load(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        replica, channel, project = self._replica, self._replica.channel, self._project
        if input_dir is None and not project.automatic_checkpoint_naming:
            raise InputError("load_state needs a folder; give one, or set automatic_checkpoint_naming")
        folder = Path(project.project_dir if input_dir is None else input_dir).expanduser()
        for root in filter(None, [folder, project.project_dir]):
            disks.Staging(Path(root), "checkpoint").finish()
        channel.barrier(disks.RESUMING, channel.patience)
        if input_dir is None:
            newest = max(channel.gather(max(self._numbers(), default=0), disks.RESUMING).values())
            folder /= f"checkpoints/checkpoint_{newest}"
        replica.gossip.finish()  # or what is in flight would land on the loaded weights
        is_whole = any((folder / name).exists() for name in _SHARED_FILES)
        with on_every_rank(channel, folder, is_whole) as here:
            self._plain_load(str(here), *args, **kwargs)
            own_state.resume(replica, RankFiles(here), own_state.saved_with(replica.model))

    def _numbers(self) -> list[int]:
        """Those of the automatically named checkpoints on this disk, in order."""
        names = (each.name for each in Path(self._project.project_dir, "checkpoints").glob("*"))
        return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"checkpoint_(\d+)", name)))


launching.pose_as_torchrun()
launching.spread_over_cpus()
