"""The run folder: claiming it, and the files in it that people and `report` read."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import itertools
import json
import logging
import os
import platform
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import decentsgd
from decentsgd.comm.agreement import Agreement
from decentsgd.comm.mpi.group import MpiGroup
from decentsgd.errors import Failure, InputError
from decentsgd.storage import is_intact, write_bytes, write_text
from decentsgd.training.storage.config import FORMAT, read_config
from decentsgd.training.storage.disks import Disks

_log = logging.getLogger("decentsgd")

# A requeued job may start while the ranks of the killed one are still going down.
LOCK_PATIENCE_S = 3.0


class Holdings(NamedTuple):
    """What the folder holds on one disk."""

    #: Where that is, in words.
    place: str
    #: The names of a run's files and folders that are there and not empty.
    names: list[str]
    config: dict[str, Any] | None
    #: Whether config.json is whole, but another program's.
    is_foreign: bool


class RunFolder:
    """A folder that this job alone writes, on each of its disks, until `close()` or the end of its processes.

    Constructing it and `holdings` are collective.
    """

    def __init__(self, out: str | None, channel: Agreement) -> None:
        self._channel, what = channel, "while opening the run folder"
        self._lock: int | None = None
        self._board: Any = None
        self._on_board = 0
        self._written: int | None = None
        self._made = out is None or not os.path.exists(out)
        self.path = path = Path(out or channel.from_first(_new_folder, what))
        self.config, self.model = path / "config.json", path / "model.pt"
        self.metrics, self.steps = path / "metrics.jsonl", path / "steps.jsonl"
        self._times = path / "ranks.jsonl"
        self.checkpoints, self._board_folder = path / "checkpoints", path / "tensorboard"
        try:
            self.disks = Disks(path, channel, self._touch)
            self._claim(what)
        except InputError:
            self.close()
            raise

    def _touch(self, file: Path) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file.touch()
        except OSError as error:
            raise _unwritable(self.path, error) from error

    def _claim(self, what: str) -> None:
        """One rank of each disk shuts out other jobs. All then share the lock, so that it outlives any."""

        def lock() -> None:
            self._take_lock(fcntl.LOCK_EX)
            self._take_lock(fcntl.LOCK_SH)

        made, self._made = self._made, False  # if another job has the lock, the folder is that job's
        self.disks.on_each(lock, what)
        if not self._channel.group.in_one_process:  # a lock belongs to the process
            self._channel.together(lambda: self._take_lock(fcntl.LOCK_SH), what)
        self._made = made

    def holdings(self) -> list[Holdings]:
        return self.disks.on_each(self._own_holdings, "while looking into the run folder")

    def _own_holdings(self) -> Holdings:
        paths = self.config, self.model, self.metrics, self.steps, self.checkpoints, self._board_folder
        names = [path.name for path in (*paths, self._times) if _has_content(path)]
        config, is_foreign = self.own_config(), False
        with contextlib.suppress(OSError, ValueError):
            is_foreign = config is None and json.loads(self.config.read_bytes()) is not None
        channel, place = self._channel, str(self.path)
        if self.disks.mates != channel.members:
            place += f" on the disk of rank {channel.job_ranks[channel.rank]}"
        return Holdings(place, names, config, is_foreign)

    def _take_lock(self, kind: int) -> None:
        """A POSIX record lock: it changes kind atomically, and no forked loader process inherits it."""
        try:
            if self._lock is None:
                self._lock = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise _unwritable(self.path, error) from error
        deadline = time.monotonic() + LOCK_PATIENCE_S
        while True:
            try:
                fcntl.lockf(self._lock, kind | fcntl.LOCK_NB)
                return
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    if kind == fcntl.LOCK_EX:
                        _log.warning(
                            f"note: {self.path} cannot be locked ({error.strerror}); run one job in it"
                        )
                    return
            if time.monotonic() > deadline:
                raise InputError(f"another job is writing to {self.path}; wait for it, or use another --out")
            time.sleep(0.1)

    def write_config(self, config: Mapping[str, Any]) -> None:
        versions = {
            "decentsgd": decentsgd.__version__,
            "python": platform.python_version(),
            **{name: metadata.version(name) for name in ("torch", "numpy")},
        }
        if isinstance(group := self._channel.group, MpiGroup):
            library, release = group.MPI.get_vendor()
            versions |= {
                "mpi4py": metadata.version("mpi4py"),
                "mpi": f"{library} {'.'.join(map(str, release))}",
            }
        self._write_config(FORMAT.stamp({**config, "versions": versions, "finished": False}))

    def _write_config(self, config: Mapping[str, Any]) -> None:
        write_text(self.config, json.dumps(config, indent=2) + "\n")

    def own_config(self) -> dict[str, Any] | None:
        """The content of config.json, if that is there, whole and a run's."""
        with contextlib.suppress(InputError):
            return read_config(self.path)
        return None

    def mark_finished(self) -> None:
        if (config := self.own_config()) and config.get("finished") is False:
            self._write_config(config | {"finished": True})

    def has_final_model(self) -> bool:
        """Whether model.pt is whole, and not from before the run was made longer."""
        return (self.own_config() or {}).get("finished", True) and is_intact(self.model)

    def write_metrics(self, history: Sequence[Mapping[str, Any]], tensorboard: bool, by_step: bool) -> None:
        """Make the logs hold exactly `history`, whatever an interrupted job or a dead rank left in them."""
        if self._written is None:
            write_text(self.metrics, _as_text(history))
        else:  # writing all again would make frequent evaluations ever slower
            _append(self.metrics, history[self._written :])
        self._written = len(history)
        if not tensorboard:
            return
        if self._board is None:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(self._board_folder), purge_step=0)
        for line in history[self._on_board :]:
            for name in line.keys() - {"epoch"}:
                self._board.add_scalar(name, line[name], line["step" if by_step else "epoch"])
        self._on_board = len(history)
        self._board.flush()

    def write_model(self, state: Mapping[str, Any]) -> None:
        """A file that holds this model already is left alone; a damaged or older one is replaced."""
        import torch

        own = {key: value.cpu() if isinstance(value, torch.Tensor) else value for key, value in state.items()}
        torch.save(own, content := io.BytesIO())
        write_bytes(self.model, content.getvalue())

    def write_times(self, lines: Iterable[Mapping[str, float]]) -> None:
        write_text(self._times, _as_text(list(lines)))

    def log_step(self, line: Mapping[str, Any]) -> None:
        _append(self.steps, [line])

    def forget_steps_after(self, step: int) -> None:
        """A resumed run takes those steps again. A line that a kill cut short goes too."""
        if self.steps.exists():
            lines = self.steps.read_text(errors="replace").splitlines(keepends=True)
            found = ((line, re.match(r'{"step": (\d+),.*}\n', line)) for line in lines)
            write_text(self.steps, "".join(line for line, match in found if match and int(match[1]) <= step))

    def close(self) -> None:
        """Release the lock. A folder that was made for a run which never began is removed."""
        if self._board is not None:
            self._board.close()
        with contextlib.suppress(OSError):
            if self._made and os.listdir(self.path) == [".lock"]:
                (self.path / ".lock").unlink()
                self.path.rmdir()
        if self._lock is not None:
            os.close(self._lock)
        self._board, self._lock, self._made = None, None, False


def _as_text(lines: Sequence[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(line) + "\n" for line in lines)


def _append(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    try:
        with path.open("a") as file:
            file.write(_as_text(lines))
    except OSError as error:
        raise Failure(f"cannot write {path}: {error.strerror}") from error


def _has_content(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists() and path.stat().st_size > 0


def _new_folder() -> str:
    stamp = time.strftime("%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = Path("runs", stamp if attempt == 1 else f"{stamp}-{attempt}")
        try:
            path.mkdir(parents=True)
            break
        except OSError as error:
            if not path.exists():
                raise _unwritable(path.parent, error) from error
    return str(path)


def _unwritable(path: Path, error: OSError) -> InputError:
    reason = "it is a file" if path.is_file() else error.strerror
    return InputError(f"cannot use {path} as the run folder: {reason}; choose another --out")
