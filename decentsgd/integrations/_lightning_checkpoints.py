"""The checkpoints of the Lightning strategy. Each disk gets Lightning's file, and its own ranks' files."""

import os
from collections.abc import Mapping
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy

from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.integrations._shared import disks, own_state
from decentsgd.integrations._shared.disks import RESUMING, SAVING
from decentsgd.integrations._shared.rank_files import RankFiles
from decentsgd.integrations._shared.replica import Replica, sums

_MARK = "decentsgd"  # the key in a checkpoint that ties it to the ranks' files


class CheckpointingStrategy(DDPStrategy):
    """Rank 0 decides the checkpoints' names and which to delete, since the ranks' metrics may differ."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._replica: Replica | None = None
        self._resumed: Path | None = None
        self._written: Path | None = None  # by this rank, at the latest save
        self._folders: dict[str, Path] = {}  # those that this rank writes in, by rank 0's names for them
        self._removed: list[str] = []  # by rank 0, and not yet on other disks

    def setup_environment(self) -> None:
        """Lightning offers a strategy no hooks at these points."""
        super().setup_environment()
        trainer = self._module.trainer
        trainer.save_checkpoint = partial(self._save_mean, trainer)  # type: ignore[method-assign]
        trainer._checkpoint_connector.resume_start = partial(self._load_newest, trainer)  # type: ignore[method-assign]
        for each in trainer.checkpoint_callbacks:
            if isinstance(each, ModelCheckpoint):
                vars(each).update(file_exists=_exists_on_any_disk, _link_checkpoint=_link_on_each_disk)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        replica, self._written = self._replica, None
        if replica is None or replica.failed or replica.model is not self._module or _is_url(filepath):
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        channel, io, mark = replica.channel, self.checkpoint_io, disks.new_mark(replica.channel)
        firsts = Path(channel.from_first(lambda: os.path.abspath(filepath), SAVING))
        path = Path(filepath).with_name(firsts.name)
        if "averaging_state" in checkpoint:
            self._average_ema(checkpoint["state_dict"])
        staging = disks.Staging(path.parent, path.name)
        staged = staging.folder / path.name
        with staging.saving(channel) as writes:
            if writes:
                self._folders[str(firsts.parent)] = path.parent
            self._remove_on_other_disks()
            if "optimizer_states" in checkpoint:
                own_state.save(replica, _files_of(staged), mark)
            # Another plugin may write later or elsewhere, so it is given the real name.
            target = staged if type(io) is TorchCheckpointIO else path
            write = partial(io.save_checkpoint, checkpoint | {_MARK: mark}, target, storage_options)
            disks.write_together(channel, path.parent, lambda: writes and write())
            written = _files_of(staged).names()
            channel.barrier(SAVING)
        if writes:
            self._written = path
            _files_of(path).remove(but=written)

    def remove_checkpoint(self, filepath: Any) -> None:
        """Not all ranks come here, so other disks follow at the next save, or at the end of the fit."""
        super().remove_checkpoint(filepath)
        if self.is_global_zero and not _is_url(filepath):
            _files_of(Path(filepath)).remove()
            self._removed.append(os.path.abspath(filepath))

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        assert self._resumed is not None
        own_state.resume(
            self._running, _files_of(self._resumed), lambda own: own["mark"] == checkpoint.get(_MARK)
        )

    def teardown(self) -> None:
        if self._replica is not None and not self._replica.failed:
            self._remove_on_other_disks()
        super().teardown()

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _running(self) -> Replica:
        assert self._replica is not None
        return self._replica

    def _save_mean(self, trainer: Trainer, *args: Any, **kwargs: Any) -> None:
        with nullcontext() if self._replica is None else self._replica.mean():
            if self._replica is not None:
                self._replica.renew_mean()
            type(trainer).save_checkpoint(trainer, *args, **kwargs)

    def _average_ema(self, weights: dict[str, Any]) -> None:
        """WeightAveraging saves its own model. Averaged in place, that is also what a resume goes on from."""
        channel = self._running.channel
        mine = sums((name, each) for name, each in weights.items() if getattr(each, "ndim", None) is not None)
        heard = channel.gather(mine, SAVING).values()
        for name in mine:
            if len({each[name] for each in heard}) > 1 and weights[name].is_floating_point():
                channel.mean_(weights[name], SAVING)

    def _remove_on_other_disks(self) -> None:
        channel = self._running.channel
        removed, self._removed = channel.from_first(lambda: self._removed, SAVING, channel.patience), []
        for path in map(Path, () if channel.is_first else removed):
            if (folder := self._folders.get(str(path.parent))) is not None:
                self.checkpoint_io.remove_checkpoint(folder / path.name)
                _files_of(folder / path.name).remove()

    def _load_newest(self, trainer: Trainer, path: Any = None, *args: Any, **kwargs: Any) -> None:
        """A rank whose file is missing, damaged or older than another's loads a copy of that one."""
        connector = trainer._checkpoint_connector
        load = partial(type(connector).resume_start, connector)
        with closing(Channel(attach())) as channel:
            paths = channel.gather(path and str(path), RESUMING, channel.patience)
            path = path or next(filter(None, paths.values()), None)
            self._resumed = real = Path(os.path.realpath(path or ""))
            if path is None or _is_url(path):
                load(path, *args, **kwargs)
                return
            disks.Staging(real.parent, real.name).finish()
            channel.barrier(RESUMING)
            mine = failure = None
            try:
                load(path, *args, **kwargs)
                mine = connector._loaded_checkpoint.get(_MARK, ""), real.name
            except Exception as error:
                failure = error
            heard = channel.gather(mine, RESUMING, channel.patience)
            if not (loaded := {rank: each for rank, each in heard.items() if each is not None}):
                assert failure is not None
                raise failure
            source = max(loaded, key=loaded.__getitem__) if trainer.state.fn == "fit" else min(loaded)
            takers = [rank for rank in heard if rank not in loaded or loaded[rank][0] != loaded[source][0]]
            if channel.rank in takers:
                self._resumed = real.with_name(Path(loaded[source][1]).name)
            with disks.copied(channel, source, takers, real.parent, [real.name]) as folder:
                if channel.rank in takers:
                    load(folder / self._resumed.name, *args, **kwargs)
                    connector._ckpt_path = path


def _exists_on_any_disk(path: Any, trainer: Trainer) -> bool:
    """ModelCheckpoint asks rank 0 alone, whose disk may be new. It would then overwrite the others' files."""
    return trainer.strategy.reduce_boolean_decision(get_filesystem(path).exists(path), all=False)


def _link_on_each_disk(trainer: Trainer, path: str, link: str) -> None:
    written = getattr(trainer.strategy, "_written", None)
    if not trainer.is_global_zero and written is not None and written.name != Path(link).name:
        Path(link).unlink(missing_ok=True)
        with suppress(OSError):  # the file system has no links, and rank 0's copy must do
            Path(link).symlink_to(os.path.relpath(written, Path(link).parent))
    ModelCheckpoint._link_checkpoint(trainer, path, link)


def _files_of(checkpoint: Path) -> RankFiles:
    return RankFiles(checkpoint.parent, f"{checkpoint.name}.")


def _is_url(path: Any) -> bool:
    return "://" in str(path)
