"""A Lightning strategy with gossip in place of DDP."""

import os
import uuid
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging
from decentsgd.engine.kinds import class_names
from decentsgd.errors import InputError
from decentsgd.gossip import Gossip
from decentsgd.integrations._shared import launching, needing
from decentsgd.integrations._shared.generators import Generators
from decentsgd.integrations._shared.rank_files import RankFiles
from decentsgd.integrations._shared.refusing import EVERY_STEP, checked_options, refuse
from decentsgd.integrations._shared.replica import SAVING, Replica

with needing("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint, Timer
    from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
    from lightning.pytorch.strategies import DDPStrategy, Strategy
    from lightning.pytorch.utilities.model_helpers import is_overridden

__all__ = ["GossipStrategy"]

_MARK = "decentsgd"  # the key in a checkpoint that ties it to the ranks' files
_STOP, _TERMINATE = 1, 2
_SECOND_MODEL = ("WeightAveraging", "StochasticWeightAveraging")


class GossipStrategy(DDPStrategy):
    """`Trainer(strategy=GossipStrategy(**options))`, with `Gossip`'s arguments.

    Validation and a checkpoint's weights use the ranks' mean, and `fit` leaves it on every rank. Beside each
    checkpoint lies a file of each rank's own state. Logs gain `bytes_sent` and `disagreement`.
    """

    strategy_name = "gossip"

    def __init__(self, **options: Any) -> None:
        self._options = checked_options(options)
        launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        super().__init__(cluster_environment=_Launched() if launched else LightningEnvironment())
        self._replica: Replica | None = None
        self._loaded_path: Any = None
        self._has_stepped = self._stopping = self._signalled = False
        self._removed: list[Path] = []

    @property
    def gossip(self) -> Gossip | None:
        """The Gossip of the latest `fit`; None before the first."""
        return None if self._replica is None else self._replica.gossip

    # Starting. A launcher's count of ranks holds, so that `devices` and `num_nodes` need not repeat it.

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return self.parallel_devices[self.local_rank % len(self.parallel_devices)]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def _configure_launcher(self) -> None:
        if self.world_size > 1:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if self.root_device.type not in ("cpu", "cuda"):
            raise InputError(f"gossip works on CPUs and CUDA, not {self.root_device.type}; set accelerator")
        asked = self.num_nodes * self.num_processes
        if self.root_device.type == "cpu" and self.num_processes > 1 and asked != self.world_size:
            raise InputError(
                f"devices and num_nodes ask for {asked} ranks, but the launcher started {self.world_size}; "
                "leave them out"
            )
        if self.world_size > 1:
            super().setup_distributed()
        if self.world_size != (ranks := attach().size):
            raise InputError(
                f"Lightning counts {self.world_size} of the job's {ranks} ranks, so they would not get their "
                "own batches; set RANK too, or leave WORLD_SIZE and LOCAL_RANK to the launcher"
            )

    def setup(self, trainer: Trainer) -> None:
        if trainer.state.fn == "fit":
            self._setup_fit(trainer)
            return
        Strategy.setup(self, trainer)
        channel = Channel(attach())
        averaging.broadcast_(self._module, channel)  # as DDP does; it sends only what differs
        channel.close()

    def _setup_model(self, model: nn.Module) -> Any:
        return model

    def _setup_fit(self, trainer: Trainer) -> None:
        if self._replica is not None:
            self._replica.close()
        self._replica, self._stopping, self._signalled = None, False, False
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self._layer_sync:
            raise refuse("sync_batchnorm", EVERY_STEP)
        for name in _SECOND_MODEL:
            if any(name in class_names(each) for each in callbacks):
                raise refuse(name, "it would put one rank's own average in the place of the mean")
        Strategy.setup(self, trainer)
        self._generators = Generators(self.root_device)
        parts = {"precision": self.precision_plugin, "random": self._generators}
        self._replica = Replica(self._module, self.optimizers, self._options, **parts)
        if len(set(self._replica.channel.gather(trainer.ckpt_path is None, "to resume").values())) > 1:
            raise InputError("only some ranks found a checkpoint; give ckpt_path a file that all hosts have")

        users = [each for each in callbacks if not isinstance(each, _Hook)]
        callbacks[:] = [_First(self), *users, _Last(self)]
        if self.is_global_zero and self.world_size > 1 and any(map(_asks_the_time, callbacks)):
            advice = "count steps instead, or use Timer(interval='epoch')"
            warnings.warn(f"with max_time or train_time_interval, {EVERY_STEP}; {advice}", stacklevel=1)
        # Lightning spreads the news of a SIGTERM by a broadcast before every batch. Here it is a request.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        trainer._signal_connector._sigterm_notifier_fn = self._note_signal  # type: ignore[method-assign]
        # The module's own hooks may ask to stop too, and no callback runs after those.
        self._settle_after(trainer.fit_loop, "on_run_start", meeting=True)
        self._settle_after(trainer.fit_loop, "on_advance_start", meeting=True)
        self._settle_after(trainer._logger_connector, "on_epoch_end", meeting=True)
        if is_overridden("on_train_batch_end", self._module):
            self._settle_after(trainer._logger_connector, "on_batch_end", meeting=False)

    def _settle_after(self, owner: object, method: str, meeting: bool) -> None:
        def settled() -> None:
            getattr(type(owner), method)(owner)
            if self._module.trainer.training:
                self._settle_requests(meeting)

        setattr(owner, method, settled)

    # Training

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._replica is not None:
            self._replica.add_loss(closure_loss)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        result = super().optimizer_step(optimizer, closure, *args, **kwargs)
        if self._module.automatic_optimization:
            self._running.step()
        else:  # after the batch, when all optimizers have had their turn and no parameter is toggled off
            self._note_step()
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self._has_stepped = False
        with ExitStack() as hooks:
            if not self._module.automatic_optimization:  # it may step them without Lightning's wrapper
                for optimizer in self.optimizers:
                    hooks.enter_context(optimizer.register_step_post_hook(self._note_step))
            result = super().training_step(*args, **kwargs)
        if self._has_stepped:
            self._running.step()
        return result

    def on_validation_start(self) -> None:
        if self._replica is not None:
            self._replica.enter_mean()

    def on_validation_end(self) -> None:
        if self._replica is not None and self._replica.training:
            self._replica.leave_mean()
            self._settle_requests(meeting=True)

    def on_exception(self, exception: BaseException) -> None:
        if self._replica is not None:
            self._replica.abandon()

    def teardown(self) -> None:
        if self._replica is not None:
            self._replica.finish()  # for a fit that had nothing left to do, and so never came to its end
        super().teardown()

    # Checkpoints

    def lightning_module_state_dict(self) -> dict[str, Any]:
        state_dict = super().lightning_module_state_dict
        return state_dict() if self._replica is None else self._replica.mean_weights(state_dict)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        """Of the ranks that share a disk, the first writes Lightning's file, so that each host can resume."""
        replica = self._replica
        if replica is None or replica.model is not self._module or "optimizer_states" not in checkpoint:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        if "://" in str(filepath):
            raise InputError(
                f"the ranks' own states cannot be saved to a URL such as {filepath}; give a folder"
            )
        # A name may hold a metric, in which the ranks may differ.
        news = Path(filepath).name, uuid.uuid4().hex, self._removed
        name, mark, removed = replica.channel.from_first(lambda: news, SAVING, replica.channel.patience)
        path, self._removed = Path(filepath).with_name(name), []
        replica.save(files := _files_of(path), mark)
        if min(files.visible())[0] == self.global_rank:
            self.checkpoint_io.save_checkpoint(
                checkpoint | {_MARK: mark}, path, storage_options=storage_options
            )
            self._remove_on_this_disk([each for each in removed if each != path])

    def remove_checkpoint(self, filepath: Any) -> None:
        """Other disks follow rank 0's at the next save, since the ranks need not agree on what is best."""
        super().remove_checkpoint(filepath)
        if self.is_global_zero and "://" not in str(filepath):
            _files_of(filepath).remove()
            self._removed.append(Path(filepath))

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self._loaded_path = checkpoint_path
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._running.resume(_files_of(os.path.realpath(self._loaded_path)), checkpoint.get(_MARK))

    def _remove_on_this_disk(self, paths: list[Path]) -> None:
        for path in paths:
            self.checkpoint_io.remove_checkpoint(path)
            _files_of(path).remove()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _running(self) -> Replica:
        assert self._replica is not None
        return self._replica

    def _note_step(self, *_: Any) -> None:
        self._has_stepped = True

    def _note_signal(self, *_: Any, **__: Any) -> None:
        self._signalled = True

    def _settle_requests(self, meeting: bool) -> None:
        trainer = self._module.trainer
        # Under min_epochs a stop stays pending for long, and the ranks must not meet over it in each step.
        asked = _STOP * (trainer.should_stop and not self._stopping) | _TERMINATE * self._signalled
        granted = self._running.requests.settle(asked, meeting)
        trainer.should_stop = self._stopping = (self._stopping and trainer.should_stop) or bool(
            granted & _STOP
        )
        if granted & _TERMINATE:
            trainer._signal_connector.received_sigterm = True


class _Hook(Callback):
    """For the points that Lightning offers only to callbacks."""

    def __init__(self, strategy: GossipStrategy) -> None:
        self._strategy = strategy


class _First(_Hook):
    """Before the user's callbacks, so that they see the mean, and may seed the generators as they like.

    To resume within an epoch, Lightning starts a loader that the straight run did not, and that draws a seed.
    """

    def on_train_epoch_start(self, *_: Any, **__: Any) -> None:
        self._strategy._generators.forget()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._strategy._generators.rewind()

    on_train_epoch_end = on_train_batch_start

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._strategy._running.finish()


class _Last(_Hook):
    """After the user's callbacks, which may ask to stop."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._strategy._settle_requests(meeting=False)
        accumulates = pl_module.automatic_optimization and trainer.fit_loop._should_accumulate()
        if trainer._logger_connector.should_update_logs and not accumulates:
            figures = self._strategy._running.metrics()
            pl_module.log_dict(
                {name: float(value) for name, value in figures.items()}, on_step=True, on_epoch=False
            )


class _Launched(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def _files_of(checkpoint: str | os.PathLike[str]) -> RankFiles:
    return RankFiles(Path(checkpoint).parent, f"{Path(checkpoint).name}.")


def _asks_the_time(callback: Callback) -> bool:
    """Whether it has rank 0 broadcast its clock after each batch."""
    if isinstance(callback, Timer):
        return callback._duration is not None and callback._interval == "step"
    return isinstance(callback, ModelCheckpoint) and callback._train_time_interval is not None


launching.pose_as_torchrun()
