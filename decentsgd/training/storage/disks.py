"""Which ranks see the same folder. Hosts may share one, or each have its own under the same path."""

from __future__ import annotations

import contextlib
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from decentsgd.comm.agreement import Agreement

T = TypeVar("T")


class Disks:
    """Collective to construct. `touch` makes an empty file, or raises InputError."""

    def __init__(self, folder: Path, channel: Agreement, touch: Callable[[Path], None]) -> None:
        self._channel, what = channel, "while opening the run folder"
        # Host names say nothing about mounts, so each rank leaves a marker and looks for the others'.
        job = channel.from_first(lambda: uuid.uuid4().hex, what)
        marker = folder / f".{job}-{channel.rank}"
        try:
            channel.together(lambda: touch(marker), what)
            first = next(rank for rank in range(channel.size) if (folder / f".{job}-{rank}").exists())
            self._disk_of = channel.gather(first, what)
        finally:
            with contextlib.suppress(OSError):
                marker.unlink()

    @property
    def mates(self) -> list[int]:
        """The live ranks that see this rank's folder, itself included."""
        return [rank for rank in self._channel.members if self.shared(rank, self._channel.rank)]

    def shared(self, one: int, other: int) -> bool:
        return self._disk_of[one] == self._disk_of[other]

    def on_each(self, function: Callable[[], T], what: str) -> list[T]:
        """Call `function` on one rank of each disk, and give all ranks the results. Collective."""
        channel = self._channel
        if len(set(self._disk_of.values())) == 1:
            return [channel.from_first(function, what, channel.patience)]
        acts = channel.rank == self.mates[0]
        heard = channel.collect(lambda: [function()] if acts else [], what, channel.patience)
        return [result for results in heard.values() for result in results]
