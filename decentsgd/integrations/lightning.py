"""A Lightning strategy with gossip in place of DDP."""

import os
import signal
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging
from decentsgd.errors import InputError
from decentsgd.gossip import Gossip
from decentsgd.integrations._shared import launching, needing
from decentsgd.integrations._shared.generators import Generators
from decentsgd.integrations._shared.refusing import EVERY_STEP, checked_options, refuse
from decentsgd.integrations._shared.replica import Replica, held

with needing("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint, Timer
    from lightning.pytorch.plugins.environments import (
        LightningEnvironment,
        SLURMEnvironment,
        TorchElasticEnvironment,
    )
    from lightning.pytorch.strategies import Strategy
    from lightning.pytorch.utilities.exceptions import SIGTERMException
    from lightning.pytorch.utilities.model_helpers import is_overridden

    from decentsgd.integrations._lightning_checkpoints import CheckpointingStrategy

__all__ = ["GossipStrategy"]

_STOP, _TERMINATE, _REQUEUE = 1, 2, 4


class GossipStrategy(CheckpointingStrategy):
    """`Trainer(strategy=GossipStrategy(**options))`, with `Gossip`'s arguments.

    Validation and a checkpoint's weights use the ranks' mean, and `fit` leaves it on every rank. Beside each
    checkpoint lies a file of each rank's own state. Logs gain `bytes_sent`, `disagreement` and each
    rank's `stats()`.
    """

    strategy_name = "gossip"

    def __init__(self, **options: Any) -> None:
        self._options = checked_options(options)
        launched = all(name in os.environ for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
        super().__init__(cluster_environment=_Launched() if launched else LightningEnvironment())
        self._stopping = False
        self._signalled = 0  # the requests that signals have made
        self._updates = _Updates()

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
        self._replica, self._stopping, self._signalled = None, False, 0
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if self._layer_sync:
            raise refuse("sync_batchnorm", EVERY_STEP)
        Strategy.setup(self, trainer)
        self._generators = Generators(self.root_device)
        parts: dict[str, Any] = {"precision": self.precision_plugin, "random": self._generators}
        self._replica = Replica(self._module, lambda: self.optimizers, self._options, **parts)

        users = [each for each in callbacks if not isinstance(each, _Hook)]
        callbacks[:] = [_First(self), *users, _Last(self)]
        if self.is_global_zero and self.world_size > 1 and any(map(_asks_the_time, callbacks)):
            advice = "count steps instead, or use Timer(interval='epoch')"
            warnings.warn(f"with max_time or train_time_interval, {EVERY_STEP}; {advice}", stacklevel=1)
        # Lightning spreads the news of a SIGTERM by a broadcast before every batch. Here it is a request.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        trainer._signal_connector._sigterm_notifier_fn = self._note_signal  # type: ignore[assignment]
        # The module's own hooks may step, ask to stop or swap weights too, and no callback runs after those.
        meet = partial(self._after_hooks, meeting=True)
        _follow(trainer.fit_loop.epoch_loop.automatic_optimization, "_optimizer_step", self._step)
        _follow(trainer.fit_loop, "on_run_start", meet)
        _follow(trainer.fit_loop, "on_advance_start", meet)
        _follow(trainer._logger_connector, "on_epoch_end", meet)
        _follow(trainer.fit_loop.epoch_loop.val_loop, "on_run_start", self._replica.renew_mean)
        if is_overridden("on_train_batch_end", self._module):
            _follow(trainer._logger_connector, "on_batch_end", partial(self._after_hooks, meeting=False))

    # Training

    def on_train_start(self) -> None:
        if not self._module.automatic_optimization:
            self._updates.watch(self._module)
        signals = self._module.trainer._signal_connector
        if SLURMEnvironment.detect() and not signals._has_already_handler(signal.SIGUSR1):
            signals._register_signal(signal.SIGUSR1, self._note_signal)

    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._replica is not None:
            self._replica.add_loss(closure_loss)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        self._updates.note()  # also if a gradient scaler skips it on this rank
        return super().optimizer_step(*args, **kwargs)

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
        self._updates.close()
        if self._replica is not None and self._module.trainer.state.fn == "fit":
            self._replica.finish()  # a fit may have had nothing to do, or its last hooks swapped weights in
        super().teardown()

    def _after_batch(self) -> None:
        if not self._module.automatic_optimization and self._updates.ended_with_batch():
            self._step()

    def _after_hooks(self, meeting: bool) -> None:
        if self._module.trainer.training:
            if self._updates.made_since():
                self._step()
            self._settle_requests(meeting)

    def _step(self) -> None:
        self._running.step()
        self._updates.reset()

    def _note_signal(self, number: int, *_: Any) -> None:
        self._signalled |= _TERMINATE if number == signal.SIGTERM else _REQUEUE

    def _settle_requests(self, meeting: bool) -> None:
        trainer = self._module.trainer
        # Under min_epochs a stop stays pending for long, and the ranks must not meet over it in each step.
        asked = _STOP * (trainer.should_stop and not self._stopping) | self._signalled
        granted = self._running.requests.settle(asked, meeting)
        trainer.should_stop = self._stopping = (self._stopping and trainer.should_stop) or bool(
            granted & _STOP
        )
        if granted & _TERMINATE:
            trainer._signal_connector.received_sigterm = True
        if granted & _REQUEUE:
            self._running.requests.settle(0, meeting=True)  # the other ranks' news of the same signal
            self._signalled &= ~_REQUEUE
            trainer._signal_connector._slurm_sigusr_handler_fn(signal.SIGUSR1, None)  # type: ignore[arg-type]


class _Updates:
    """Under manual optimization, tells a batch that ends an update from one that only adds to a gradient."""

    def __init__(self) -> None:
        self._hook = ExitStack()
        self._module: nn.Module | None = None
        self._stepped = False
        self._sample = torch.empty(0)

    def watch(self, module: nn.Module) -> None:
        self._module = module
        self._hook.enter_context(register_optimizer_step_post_hook(self._note_if_ours))
        self.reset()

    def note(self) -> None:
        self._stepped = True

    def made_since(self) -> bool:
        return self._module is not None and self._stepped

    def ended_with_batch(self) -> bool:
        """Whether an optimizer stepped, the weights were moved by hand, or the batch left no gradient.

        The last holds where one rank alone has skipped its step, and the others still count on its gossip.
        """
        assert self._module is not None
        return (
            self._stepped
            or all(each.grad is None for each in self._module.parameters())
            or not torch.equal(self._sample, self._take_sample())
        )

    def reset(self) -> None:
        if self._module is not None:
            self._stepped, self._sample = False, self._take_sample()

    def close(self) -> None:
        self._hook.close()
        self._module = None

    def _note_if_ours(self, optimizer: Optimizer, *_: Any) -> None:
        assert self._module is not None
        self._stepped |= bool(held(optimizer, self._module))

    def _take_sample(self) -> Tensor:
        assert self._module is not None
        return torch.cat([each.detach().reshape(-1)[:8] for each in self._module.parameters()])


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

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._strategy._after_batch()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if not isinstance(exception, SIGTERMException):  # only that one comes on all ranks in the same step
            self._strategy.on_exception(exception)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._strategy._running.finish()


class _Last(_Hook):
    """After the user's callbacks, which may ask to stop."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any) -> None:
        self._strategy._after_hooks(meeting=False)
        accumulates = pl_module.automatic_optimization and trainer.fit_loop._should_accumulate()
        if trainer._logger_connector.should_update_logs and not accumulates:
            figures = self._strategy._running.metrics()
            pl_module.log_dict(
                {name: float(value) for name, value in figures.items()}, on_step=True, on_epoch=False
            )


class _Launched(TorchElasticEnvironment):
    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def _follow(owner: object, method: str, then: Callable[[], None]) -> None:
    def followed(*args: Any, **kwargs: Any) -> None:
        getattr(type(owner), method)(owner, *args, **kwargs)
        then()

    setattr(owner, method, followed)


def _asks_the_time(callback: Callback) -> bool:
    """Whether it has rank 0 broadcast its clock after each batch."""
    if isinstance(callback, Timer):
        return callback._duration is not None and callback._interval == "step"
    return isinstance(callback, ModelCheckpoint) and callback._train_time_interval is not None


launching.pose_as_torchrun()
