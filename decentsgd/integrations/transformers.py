"""Hugging Face's Trainer with gossip in place of DDP. Import this before you make TrainingArguments."""

import inspect
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging
from decentsgd.errors import InputError
from decentsgd.gossip import Gossip
from decentsgd.integrations._shared import accelerators, disks, launching, needing, own_state
from decentsgd.integrations._shared.rank_files import RankFiles, on_every_rank
from decentsgd.integrations._shared.refusing import EVERY_STEP, WHOLE_MODEL, checked_options, refuse
from decentsgd.integrations._shared.replica import Replica
from decentsgd.integrations._trainer_member import TrainerMember

with needing("transformers"):
    import accelerate  # noqa: F401  (Trainer asks for it only when it is made)
    from transformers import Trainer, TrainerCallback
    from transformers.integrations import INTEGRATION_TO_CALLBACK

__all__ = ["GossipTrainer", "with_gossip"]

T = TypeVar("T", bound=Trainer)

_REFUSED = {
    "deepspeed": WHOLE_MODEL,
    "fsdp": WHOLE_MODEL,
    "parallelism_config": WHOLE_MODEL,
    "auto_find_batch_size": "a rank that ran out of memory would start again alone",
    "enable_jit_checkpoint": "the ranks would save in different steps",
    "include_num_input_tokens_seen": EVERY_STEP,
}
_DDP_ONLY = ("ddp_find_unused_parameters", "ddp_bucket_cap_mb", "ddp_broadcast_buffers", "ddp_static_graph")
_REQUESTS = ("should_training_stop", "should_epoch_stop", "should_log", "should_evaluate", "should_save")
_LAST_FILE = "trainer_state.json"  # of a checkpoint


class GossipTrainer(Trainer):
    """Trainer, with `gossip` as a dict of `Gossip`'s arguments.

    Evaluation, prediction and saved models use the ranks' mean, and `train` leaves it on every rank.
    Checkpoints also hold each rank's own state. Logs gain `bytes_sent` and `disagreement`, and
    those in `report_to` each rank's `stats()`.
    """

    def __init__(self, *args: Any, gossip: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        self._gossip_options = checked_options({} if gossip is None else gossip)
        self._replica: Replica | None = None
        self._resumed_folder: str | None = None
        self._until_the_end = ExitStack()  # of train()
        self._writes = self._has_best = False
        self._gossip_metrics: dict[str, float] = {}
        self._requested = 0  # as bits, in the order of _REQUESTS
        super().__init__(*args, **kwargs)
        self.callback_handler.callbacks.insert(0, _First(self))
        self._member = TrainerMember(self) if attach().elastic else None

    @property
    def gossip(self) -> Gossip | None:
        """The Gossip of the latest `train`; None before the first."""
        return None if self._replica is None else self._replica.gossip

    def create_accelerator_and_postprocess(self) -> None:
        for name, reason in _REFUSED.items():
            if (value := getattr(self.args, name, None)) and value != "no":
                raise refuse(name, reason)
        if idle := [name for name in _DDP_ONLY if getattr(self.args, name, None) is not None]:
            warnings.warn(f"gossip uses no DDP, so it ignores {', '.join(idle)}", stacklevel=2)
        self.args.average_tokens_across_devices = False  # a rank's gradient is that of its own mean loss
        super().create_accelerator_and_postprocess()
        self._dispatch_as_asked = self.accelerator.dataloader_config.dispatch_batches
        accelerators.adapt(self.accelerator)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        return self._member.sampler(sampler) if self._member else sampler

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._dispatching():
            return super().get_eval_dataloader(*args, **kwargs)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        with self._dispatching():
            return super().get_test_dataloader(*args, **kwargs)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._replica is not None:
            self._replica.close()
        self._replica, self._requested, self._has_best = None, 0, False
        self._writes = self.args.should_save
        self.remove_callback(_Last)
        self.add_callback(_Last(self))
        try:
            with self._until_the_end:
                self._resumed_folder = self._common_checkpoint(resume_from_checkpoint)
                return super().train(self._resumed_folder, *args, **kwargs)
        except BaseException:
            if self._replica is not None:
                self._replica.abandon()
            raise

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        # Subclasses such as TRL's gather figures for their logs from every batch. Here they get the rank's.
        self.accelerator.gather_for_metrics = lambda input_data, use_gather_object=False: input_data
        try:
            loss = super().training_step(*args, **kwargs)
        finally:
            del self.accelerator.gather_for_metrics
        if self._replica is not None:
            self._replica.add_loss(loss)
        return loss

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._mean():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._mean():
            return super().predict(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if self._replica is not None:
            self._replica.renew_mean()
        return super().evaluation_loop(*args, **kwargs)

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        with self._mean():
            super().save_model(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        figures, self._gossip_metrics = self._gossip_metrics, {}
        of_ranks = {name: figures.pop(name) for name in list(figures) if "/" in name}
        logs.update(figures)
        super().log(logs, *args, **kwargs)
        # Only for TensorBoard and its like. They would flood the screen and trainer_state.json.
        loggers: tuple[type[TrainerCallback], ...] = tuple(INTEGRATION_TO_CALLBACK.values())
        for callback in self.callback_handler.callbacks if of_ranks else ():
            if isinstance(callback, loggers):
                callback.on_log(self.args, self.state, self.control, model=self.model, logs=of_ranks)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer comes here after each step and each epoch, to do what the callbacks have asked for."""
        self._settle_requests(meeting=False)
        logs, needs_mean = self.control.should_log, self.control.should_evaluate or self.control.should_save
        self._gossip_metrics = self._running.metrics() if logs else {}
        with self._mean() if needs_mean else nullcontext():  # one averaging serves both
            super()._maybe_log_save_evaluate(*args, **kwargs)
        self._gossip_metrics = {}
        if logs or needs_mean:
            self._settle_requests(meeting=True)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """One rank on each disk writes Trainer's files and deletes older checkpoints, so any disk will do."""
        replica, channel = self._running, self._running.channel
        folder = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        self._writes = disks.is_writer(channel, folder.parent)

        def set_aside() -> None:  # Trainer would overwrite it in place
            if self._writes:
                _settle(folder)
                if folder.exists():
                    folder.rename(_aside(folder))

        try:
            with replica.mean(), self._writing():
                replica.renew_mean()
                disks.write_together(channel, folder, set_aside)
                if not self.args.save_only_model:  # first, since Trainer ends by deleting older checkpoints
                    own_state.save(replica, RankFiles(folder), disks.new_mark(channel))
                super()._save_checkpoint(model, trial, *args, **kwargs)
                channel.barrier(disks.SAVING, channel.patience)
        finally:
            if self._writes:
                _settle(folder)
        channel.barrier(disks.SAVING, channel.patience)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        assert self.model is not None
        dtypes = {name: parameter.dtype for name, parameter in self.model.named_parameters()}
        super()._load_from_checkpoint(*args, **kwargs)
        for name, parameter in self.model.named_parameters():  # peft widens the adapters that it loads
            parameter.data = parameter.data.to(dtypes.get(name, parameter.dtype))

    def _load_best_model(self) -> None:
        self._running.finish()  # first, or what is in flight would land on the best model
        self._has_best = Path(str(self.state.best_model_checkpoint)).is_dir()
        if not self._has_best:  # it comes from another rank when training ends
            self.state.best_model_checkpoint = None
            return
        super()._load_best_model()
        self._until_the_end.enter_context(self._writing())  # Trainer may now delete the other checkpoints

    @contextmanager
    def _writing(self) -> Iterator[None]:
        assert self.model is not None
        rule = "should_save_on_this_rank"  # by which transformers 5 writes a model on rank 0 alone
        with accelerators.writing(self.args, self.args.distributed_state, self._writes), ExitStack() as stack:
            for module in (each for each in self.model.modules() if hasattr(type(each), rule)):
                vars(module)[rule] = bool
                stack.callback(vars(module).pop, rule, None)
            yield

    @contextmanager
    def _dispatching(self) -> Iterator[None]:
        """Rank 0 deals a stream out, as under DDP; otherwise the rows that pad its end would be scored."""
        loaders = self.accelerator.dataloader_config
        loaders.dispatch_batches = self._dispatch_as_asked
        try:
            yield
        finally:
            loaders.dispatch_batches = False

    def _mean(self) -> AbstractContextManager[None]:
        return nullcontext() if self._replica is None else self._replica.mean()

    @property
    def _running(self) -> Replica:
        assert self._replica is not None
        return self._replica

    def _hold_requests(self) -> None:
        for bit, name in enumerate(_REQUESTS):
            self._requested |= bool(getattr(self.control, name)) << bit
            setattr(self.control, name, False)

    def _settle_requests(self, meeting: bool) -> None:
        self._hold_requests()
        granted, self._requested = self._running.requests.settle(self._requested, meeting), 0
        for bit, name in enumerate(_REQUESTS):
            setattr(self.control, name, bool(granted >> bit & 1))

    def _common_checkpoint(self, wanted: Any) -> str | None:
        """The folder to resume from: the newest complete one that any rank was given or, for True, has."""
        if self._member and wanted in (None, True):  # the same script runs on an empty disk and a full one
            wanted = any(map(_saved_step, Path(str(self.args.output_dir)).glob("checkpoint-*")))
        is_path = wanted and wanted is not True
        where = Path(wanted).parent if is_path else Path(str(self.args.output_dir))
        with closing(Channel(attach())) as channel:
            if not any(channel.gather(bool(wanted), disks.RESUMING, channel.patience).values()):
                return None
            asides = list(where.glob(_aside(Path("checkpoint-*")).name))  # of a save that was killed
            if any(channel.gather(bool(asides), disks.RESUMING).values()):
                for each in asides if disks.is_writer(channel, where) else ():
                    _settle(where / each.stem[1:])
                channel.barrier(disks.RESUMING)
            folders = [each for each in where.glob("*") if re.fullmatch(r"checkpoint-\d+", each.name)]
            folders = [Path(wanted)] if is_path else folders if wanted else []
            mine = [(step, each.name) for each in folders if (step := _saved_step(each)) is not None]
            if not (
                found := [each for some in channel.gather(mine, disks.RESUMING).values() for each in some]
            ):
                place = wanted if is_path else where
                raise InputError(f"no rank has a complete checkpoint at {place}; name one that exists")
            folder = where / max(found)[1]
            whole = on_every_rank(channel, folder, _saved_step(folder) is not None)
            return str(self._until_the_end.enter_context(whole))


def _saved_step(checkpoint: Path) -> int | None:
    """None unless the checkpoint is complete."""
    try:
        return int(json.loads((checkpoint / _LAST_FILE).read_bytes())["global_step"])
    except (OSError, ValueError, LookupError):
        return None


def _aside(checkpoint: Path) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.previous")


def _settle(checkpoint: Path) -> None:
    """End a save: keep the new files if they are complete, or else put back what they were to replace."""
    if (aside := _aside(checkpoint)).exists():
        if _saved_step(checkpoint) is not None:
            disks.move_files(checkpoint, aside, last=_LAST_FILE)
        shutil.rmtree(checkpoint, ignore_errors=True)
        aside.rename(checkpoint)


@cache
def with_gossip(trainer: type[T]) -> type[T]:
    """What GossipTrainer is to Trainer, for a subclass: `with_gossip(Seq2SeqTrainer)(..., gossip={...})`."""
    if not (isinstance(trainer, type) and issubclass(trainer, Trainer)):
        raise InputError(f"with_gossip takes a subclass of Trainer, not {trainer!r}")
    if issubclass(trainer, GossipTrainer):
        return trainer
    return cast(type[T], type(f"Gossip{trainer.__name__}", (GossipTrainer, trainer), {}))


class _Hook(TrainerCallback):
    """For the points that Trainer offers only to callbacks."""

    def __init__(self, trainer: GossipTrainer) -> None:
        self._trainer = trainer


class _First(_Hook):
    """Before the user's callbacks, so that they see the model after gossip."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        trainer = self._trainer
        assert trainer.model is not None
        if trainer._member:
            trainer._replica = trainer._member.join(trainer._gossip_options, trainer._resumed_folder)
            return
        trainer._replica = Replica(
            trainer.model,
            lambda: [cast(Any, trainer.optimizer)],
            trainer._gossip_options,
            scaler=trainer.accelerator.scaler,
        )
        if trainer._resumed_folder is not None:
            files = RankFiles(Path(trainer._resumed_folder))
            own_state.resume(trainer._replica, files, own_state.saved_with(trainer.model))

    def on_step_end(self, *_: Any, **__: Any) -> None:
        trainer, scheduler = self._trainer, cast(Any, self._trainer.lr_scheduler)
        # Under DDP all ranks skip a step or none. Here one may, and it must not fall behind in its rates.
        skipped = trainer.accelerator.optimizer_step_was_skipped
        if skipped and "metrics" not in inspect.signature(scheduler.step).parameters:
            scheduler.step()
        if trainer._member:
            trainer._member.step(trainer._running)
        else:
            trainer._running.step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        replica = self._trainer._running
        if replica.training:
            replica.finish()
        # A disk that was replaced on the way may lack the best checkpoint.
        has_best = replica.channel.gather(
            self._trainer._has_best, "for the best model", replica.channel.patience
        )
        if any(has_best.values()):
            order = sorted(has_best, key=lambda rank: not has_best[rank])
            averaging.broadcast_(replica.model, replica.channel, relays=[order])


class _Last(_Hook):
    """After the user's callbacks, which may ask to stop, or swap in weights of their own."""

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self._trainer._hold_requests()  # or this rank alone would leave its epoch before the step's end

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._trainer._running.finish()
        if self._trainer._member:  # which tells those who are still joining that the job is over
            self._trainer._running.gossip.close()


launching.pose_as_torchrun()
launching.spread_over_cpus()
