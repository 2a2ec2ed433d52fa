"""Finding the checkpoint to go on from, among whatever files the job's disks hold. It is collective."""

from __future__ import annotations

import contextlib
import io
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from decentsgd import storage
from decentsgd.comm.agreement import digest
from decentsgd.comm.channel import Channel
from decentsgd.errors import Damaged, InputError
from decentsgd.formatting import name_ranks
from decentsgd.training.storage import checkpoints
from decentsgd.training.storage.checkpoints import MANIFEST, Manifest, folder_name, rank_file
from decentsgd.training.storage.disks import Disks

_WHAT = "while looking for a checkpoint"
_PIECE_BYTES = 2**24


@dataclass
class Checkpoint:
    """What this job has found of one checkpoint. Old rank r's file is for rank r mod size, of its stage."""

    folder: Path
    manifest: Manifest
    #: For each old rank whose file is sound, the ranks of this job that have checked a copy of it.
    holders: dict[int, list[int]]
    _channel: Channel
    _disks: Disks
    _received: dict[int, bytes] = field(default_factory=dict)

    @property
    def is_exact(self) -> bool:
        """Whether this job has the very ranks that saved it, and all their files."""
        return self.manifest.ranks == self._channel.size == len(self.holders)

    @property
    def lost(self) -> list[int]:
        return [rank for rank in self.manifest.members if rank not in self.holders]

    def losses(self) -> str:
        first, *others = self.lost
        more = f", as is that of {name_ranks(others)}" if others else ""
        return f"the file {self.folder / rank_file(first)} is missing or damaged{more}"

    def fetch(self) -> None:
        """Send each rank those of its files that lie on other disks."""
        channel, what = self._channel, "while sending a checkpoint's file"
        for rank, holders in self.holders.items():
            sender, taker = holders[0], rank % channel.size
            if any(self._disks.shared(holder, taker) for holder in holders):
                continue
            content = bytearray((self.folder / rank_file(rank)).read_bytes() if channel.rank == sender else 0)
            size = channel.gather(len(content), what, channel.patience)[sender]
            if channel.rank in (sender, taker):
                content = content or bytearray(size)
                for piece in torch.frombuffer(content, dtype=torch.uint8).split(_PIECE_BYTES):
                    channel.broadcast_(piece, sender, what, [sender, taker])
            if channel.rank == taker:
                self._received[rank] = bytes(content)

    def states(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """After `fetch`, what this rank's files hold, each with its old rank. Not collective."""
        for rank in self.holders:
            if rank % self._channel.size == self._channel.rank:
                path = self.folder / rank_file(rank)
                source = io.BytesIO(self._received[rank]) if rank in self._received else path
                yield rank, checkpoints.read_rank(source, path)


def find(root: Path, channel: Channel, disks: Disks) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint to go on from, unless there is no file of any, and what is wrong with newer ones.

    That is the newest. But if it lacks files and the one before is whole, as after a kill in the middle of
    saving, the one before is used, because only a whole checkpoint continues the run exactly.
    """

    def begun() -> list[int]:
        folders = checkpoints.folders(root).items()
        return [step for step, each in folders if checkpoints.rank_files(each) or (each / MANIFEST).exists()]

    steps, faults = sorted(set().union(*disks.on_each(begun, _WHAT))), list[str]()
    while steps:
        try:
            found = _examine(root / folder_name(steps.pop()), channel, disks)
        except Damaged as error:
            faults.append(str(error))
            continue
        if found.lost and steps:
            with contextlib.suppress(Damaged):
                if not (before := _examine(root / folder_name(steps[-1]), channel, disks)).lost:
                    return before, [*faults, found.losses()]
        return found, faults
    if faults:
        raise InputError(
            f"no checkpoint in {root} can be read ({'; '.join(faults)}); restore the files, or use another "
            "--out to start again"
        )
    return None, faults


def _examine(folder: Path, channel: Channel, disks: Disks) -> Checkpoint:
    """Raises Damaged unless each stage of the model has a sound file."""

    def read() -> Manifest | None:
        with contextlib.suppress(Damaged):
            return checkpoints.read_manifest(folder)
        return None

    # The ranks of a disk share out the work of checking its files.
    mates, place = len(disks.mates), disks.mates.index(channel.rank)
    mine = {rank: path for rank, path in checkpoints.rank_files(folder).items() if rank % mates == place}
    if manifest := next(filter(None, disks.on_each(read, _WHAT)), None):
        sound = [rank for rank, path in mine.items() if _has_checksum(path, manifest.files.get(path.name))]
    else:
        manifest, sound = _from_rank_files(folder, mine, channel)
    holders: dict[int, list[int]] = {}
    for holder, ranks in channel.gather(sound, _WHAT, channel.patience).items():
        for rank in ranks:
            holders.setdefault(rank, []).append(holder)
    found = Checkpoint(folder, manifest, dict(sorted(holders.items())), channel, disks)
    stages = manifest.options.get("stages") or 1
    if len({rank % stages for rank in holders}) < stages:
        raise Damaged(found.losses() + ", and a stage of the pipeline has no other" * (stages > 1))
    return found


def _has_checksum(path: Path, expected: str | None) -> bool:
    try:
        return storage.checksum(path) == expected
    except OSError:
        return False


def _from_rank_files(folder: Path, mine: dict[int, Path], channel: Channel) -> tuple[Manifest, list[int]]:
    """The manifest that most files hold, and those of this rank's files that hold it.

    They differ if a job that was killed while saving left some files, and a later job wrote others.
    """
    texts: dict[str, str] = {}

    def read() -> dict[int, str]:
        digests: dict[int, str] = {}
        for rank, path in mine.items():
            with contextlib.suppress(Damaged, KeyError):  # the files of version 0.2.0 hold no manifest
                if storage.is_intact(path):
                    text = checkpoints.read_rank(path, path, lazily=True)["manifest"]
                    texts[digests.setdefault(rank, digest([text]))] = text
        return digests

    heard = channel.collect(read, _WHAT, channel.patience)
    if not (counts := Counter(each for digests in heard.values() for each in digests.values())):
        raise Damaged(f"{folder / MANIFEST} is missing or damaged, and no rank's file can stand in for it")
    chosen = counts.most_common(1)[0][0]
    reader = next(rank for rank, digests in heard.items() if chosen in digests.values())
    text = channel.gather(texts[chosen] if channel.rank == reader else "", _WHAT)[reader]
    sound = [rank for rank, each in heard[channel.rank].items() if each == chosen]
    return storage.from_fields(Manifest, json.loads(text)), sound
