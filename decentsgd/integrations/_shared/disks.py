"""Checkpoints on hosts that may or may not share a disk. All ranks call what takes a channel."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from decentsgd import storage
from decentsgd.comm.channel import Channel
from decentsgd.errors import Explained, Failure

SAVING, RESUMING = "to save a checkpoint", "to resume from a checkpoint"
_PIECE_BYTES = 2**24


def new_mark(channel: Channel) -> str:
    """A name for one save, the same on all ranks. A later save's sorts after it, and after any plain UUID."""
    return channel.from_first(lambda: f"t{time.time_ns()}-{uuid.uuid4().hex}", SAVING, channel.patience)


def write_together(channel: Channel, folder: Path, write: Callable[[], object]) -> None:
    """Call `write` on every rank. If it fails on one, all raise."""

    def attempt() -> None:
        try:
            write()
        except Explained:
            raise
        except Exception as error:  # torch and safetensors have their own errors for a full disk
            raise Failure(f"cannot save a checkpoint in {folder}: {error}") from error

    channel.together(attempt, SAVING, channel.patience)


def is_writer(channel: Channel, folder: Path) -> bool:
    """Whether this is the lowest of the ranks that share this folder. It writes the framework's files."""
    stem = f".{new_mark(channel)}"
    probe = folder / f"{stem}.{channel.rank}"
    try:
        write_together(channel, folder, lambda: storage.write_bytes(probe, b""))
        lowest = min(int(each.suffix[1:]) for each in folder.glob(f"{stem}.*"))
        channel.barrier(SAVING, channel.patience)
    finally:
        with suppress(OSError):
            probe.unlink()
    return lowest == channel.rank


class Staging:
    """A hidden folder in `root`, whose files replace those in `root` once all ranks have written theirs."""

    def __init__(self, root: Path, name: str) -> None:
        self.root, self.folder, self._whole = root, root / f".{name}.saving", root / f".{name}.saved"

    @contextmanager
    def saving(self, channel: Channel) -> Iterator[bool]:
        """The block fills `folder`, and returns only if all ranks have. Yields `is_writer`."""
        writer = is_writer(channel, self.root)

        def begin() -> None:
            if writer:
                self.finish()
                shutil.rmtree(self.folder, ignore_errors=True)
                self.folder.mkdir()

        def commit() -> None:
            if writer:
                for name in files_in(self.folder):
                    with (self.folder / name).open("rb") as file:
                        os.fsync(file.fileno())
                self.folder.rename(self._whole)
                self.finish()

        try:
            write_together(channel, self.root, begin)
            yield writer
            write_together(channel, self.root, commit)
        finally:
            if writer:
                shutil.rmtree(self.folder, ignore_errors=True)

    def finish(self) -> None:
        """Move a whole save into place. Call it before reading, since a kill may have come first. Local."""
        move_files(self._whole, self.root)


def files_in(folder: Path) -> list[str]:
    """The paths of all files below the folder, relative to it."""
    return [os.path.relpath(Path(at, name), folder) for at, _, names in os.walk(folder) for name in names]


def move_files(source: Path, target: Path, last: str = "") -> None:
    """Move all files over those in `target`, and remove `source`. Several ranks may do so at once."""
    for name in sorted(files_in(source), key=lambda name: name == last):
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            (source / name).replace(target / name)
    shutil.rmtree(source, ignore_errors=True)


@contextmanager
def copied(
    channel: Channel, source: int, takers: Sequence[int], folder: Path, names: Sequence[str]
) -> Iterator[Path]:
    """Send these files from the source to the takers. Yields a temporary folder there, else `folder`."""
    if not takers:
        yield folder
        return
    mine = {name: (folder / name).stat().st_size for name in names} if channel.rank == source else None
    sizes = channel.gather(mine, RESUMING, channel.patience)[source] or {}
    with tempfile.TemporaryDirectory() as temporary:
        here = Path(temporary) if channel.rank in takers else folder
        if channel.rank in (among := [source, *takers]):
            for name, size in sizes.items():
                _broadcast_file(channel, among, here, name, size)
        channel.barrier(RESUMING, channel.patience)
        yield here


def _broadcast_file(channel: Channel, among: list[int], folder: Path, name: str, size: int) -> None:
    sends, path = channel.rank == among[0], folder / name
    if os.path.isabs(name) or os.pardir in Path(name).parts:
        raise Failure(f"rank {among[0]} offered the file {name}, which lies outside its checkpoint")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("rb" if sends else "wb") as file:
        for start in range(0, size, _PIECE_BYTES):
            length = min(_PIECE_BYTES, size - start)
            piece = bytearray(file.read(length)) if sends else bytearray(length)
            channel.broadcast_(torch.frombuffer(piece, dtype=torch.uint8), among[0], RESUMING, among)
            if not sends:
                file.write(piece)
