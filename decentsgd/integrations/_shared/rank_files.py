"""The files that a framework's checkpoint gains: one for each rank, which that rank writes."""

import pickle
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from decentsgd import storage
from decentsgd.errors import InputError

_FORMAT = storage.Format("rank's file of a checkpoint")


class RankFiles:
    """`{prefix}gossip-rank{r}-of-{n}.pt` in a folder. A rank may see only those of its own host."""

    def __init__(self, folder: str | Path, prefix: str = "") -> None:
        self._folder, self._start = Path(folder), f"{prefix}gossip-rank"
        self.way_out = f"delete {self._folder / self._start}* to go on from the mean model"

    def path(self, rank: int, size: int) -> Path:
        return self._folder / f"{self._start}{rank}-of-{size}.pt"

    def visible(self) -> Iterator[tuple[int, int]]:
        """The rank and the job's size of each."""
        for path in self._folder.glob("*.pt"):
            if found := re.fullmatch(re.escape(self._start) + r"(\d+)-of-(\d+)\.pt", path.name):
                yield int(found[1]), int(found[2])

    def write(self, rank: int, size: int, content: dict[str, Any]) -> None:
        with storage.replacing(self.path(rank, size)) as file:
            torch.save(_FORMAT.stamp(content), file)

    def read(self, rank: int, size: int, lazily: bool = False) -> dict[str, Any]:
        path = self.path(rank, size)
        try:
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=lazily)
        except (OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError) as error:
            raise InputError(f"{path} is damaged or cannot be read; restore it, or {self.way_out}") from error
        return _FORMAT.upgrade(content, path)

    def remove(self) -> None:
        for rank, size in list(self.visible()):
            with suppress(FileNotFoundError):  # another rank on this disk was first
                self.path(rank, size).unlink()
