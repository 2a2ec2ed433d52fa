"""The files that a framework's checkpoint gains: one for each rank, which that rank writes."""

import pickle
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from decentsgd import storage
from decentsgd.comm.channel import Channel
from decentsgd.errors import Damaged, InputError
from decentsgd.integrations._shared import disks

_FORMAT = storage.Format("rank's file of a checkpoint")


class RankFiles:
    """`{prefix}gossip-rank{r}-of-{n}.pt` in a folder. A rank may see only those of its own host."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self.folder, self._start = folder, f"{prefix}gossip-rank"

    def name(self, rank: int, size: int) -> str:
        return f"{self._start}{rank}-of-{size}.pt"

    def names(self) -> list[str]:
        pattern = re.compile(re.escape(self._start) + r"\d+-of-\d+\.pt")
        return sorted(path.name for path in self.folder.glob("*.pt") if pattern.fullmatch(path.name))

    def write(self, rank: int, size: int, content: dict[str, Any]) -> None:
        with storage.replacing(self.folder / self.name(rank, size)) as file:
            torch.save(_FORMAT.stamp(content), file)

    def readable(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The name and content of each that is not damaged. Tensors stay on disk until they are used."""
        for name in self.names():
            with suppress(Damaged):
                yield name, read(self.folder / name, lazily=True)

    def remove(self, but: Collection[str] = ()) -> None:
        for name in self.names():
            if name not in but:
                (self.folder / name).unlink(missing_ok=True)


def read(path: Path, lazily: bool = False) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
    except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
        raise Damaged(f"{path} is damaged or cannot be read") from error
    return _FORMAT.upgrade(content, path)


@contextmanager
def on_every_rank(channel: Channel, folder: Path, is_whole: bool) -> Iterator[Path]:
    """A checkpoint's folder, or a copy of another host's where this one's is missing or older. Collective."""
    files = RankFiles(folder)

    def mark() -> str | None:
        return max((each["mark"] or "" for _, each in files.readable()), default="") if is_whole else None

    marks = channel.collect(mark, disks.RESUMING, channel.patience)
    if not (whole := {rank: each for rank, each in marks.items() if each is not None}):
        raise InputError(f"no rank has a complete checkpoint at {folder}; name one that exists")
    source = max(whole, key=whole.__getitem__)
    takers = [rank for rank in marks if marks[rank] != marks[source]]
    names = sorted(set(disks.files_in(folder)) - set(files.names())) if takers else []
    with disks.copied(channel, source, takers, folder, names) as here:
        for own in folder.glob("*") if channel.rank in takers else ():  # such as its random state
            with suppress(FileExistsError):
                (here / own.name).symlink_to(own.absolute())
        yield here
