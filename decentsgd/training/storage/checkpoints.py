"""Checkpoints on disk. One is a folder with a file for each rank, and a manifest that is written last.

    checkpoints/step-00000470/rank-0.pt ... rank-7.pt checkpoint.json

Where hosts have their own disks, each holds its ranks' files and a copy of the manifest. The manifest has
each file's SHA-256 and its own. Each rank's file also holds the manifest, without those checksums, so that
any one file is enough to go on from.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch

from decentsgd import storage
from decentsgd.comm.agreement import Agreement
from decentsgd.errors import Damaged, Failure
from decentsgd.training.storage.disks import Disks

MANIFEST = "checkpoint.json"


def _name_the_metric(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew only classification, and counted right answers."""
    tally = dict(state["tally"])
    tally["sums"] = {"acc": 100.0 * tally.pop("correct")}
    return state | {"tally": tally}


_MANIFEST_FORMAT = storage.Format("checkpoint", [dict])  # version 2 added the manifest's own checksum
_RANK_FORMAT = storage.Format("checkpoint", [_name_the_metric])


@dataclass(frozen=True)
class Manifest:
    """What all ranks share. `ranks` is the size of the job, and `files` lists those that were alive."""

    epoch: int
    step_in_epoch: int
    step: int
    history: list[dict[str, Any]]
    options: dict[str, Any]
    inputs: dict[str, str]
    tuning: dict[str, Any]
    ranks: int
    files: dict[str, str] = dataclasses.field(default_factory=dict)
    #: Each resume with other ranks or options: its "step", what was different "before", and the "checkpoint".
    changes: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    #: All ranks' bytes so far, apart from those in their tallies. Without it, the last line's figure counts.
    bytes_sent: int | None = None

    @property
    def members(self) -> list[int]:
        return [rank for rank in range(self.ranks) if rank_file(rank) in self.files]


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


class Checkpoints:
    """Writes a run's checkpoints. Each disk keeps the newest two, and each from before a change.

    `resumed` is the folder of the checkpoint that this job went on from.
    """

    def __init__(self, root: Path, channel: Agreement, disks: Disks, resumed: Path | None) -> None:
        self._root, self._channel, self._disks, self._newest = root, channel, disks, resumed

    def save(self, manifest: Manifest, state: dict[str, Any]) -> None:
        """Collective. `state` is this rank's part."""
        channel, folder = self._channel, self._root / folder_name(manifest.step)
        what, write = f"while saving step {manifest.step}", partial(_write_rank, folder, channel.rank, state)
        try:
            checksums = channel.collect(partial(write, manifest, channel.members), what, channel.patience)
            self._disks.on_each(partial(self._complete, folder, manifest, checksums), what)
        except Failure as error:
            if self._newest is None:  # the files that could be written are all that there is
                raise Failure(f"{error}; there is no whole checkpoint yet") from error
            _remove(folder)
            raise Failure(f"{error}; --resume continues from {self._newest}") from error
        self._newest = folder

    def _complete(self, folder: Path, manifest: Manifest, checksums: dict[int, str]) -> None:
        """All ranks' files are on their disks by now, so older ones can go."""
        _write_manifest(folder, manifest, checksums)
        kept = {change["step"] for change in manifest.changes if change["checkpoint"]}
        for step, old in folders(self._root).items():
            if step < manifest.step and old != self._newest and step not in kept:
                _remove(old)

    def save_alone(self, manifest: Manifest, state: dict[str, Any]) -> None:
        """A checkpoint of this rank only, for when the ranks can no longer agree. Others may do the same."""
        folder, rank = self._root / folder_name(manifest.step), self._channel.rank
        if folder != self._newest and not (folder / MANIFEST).exists():
            checksum = _write_rank(folder, rank, state, manifest, [rank])
            _write_manifest(folder, manifest, {rank: checksum})


def folders(root: Path) -> dict[int, Path]:
    """By step, the checkpoints of which this disk holds anything."""
    matches = (re.fullmatch(r"step-(\d{8,})", path.name) for path in root.glob("step-*"))
    return {int(match[1]): root / match[0] for match in matches if match}


def rank_files(folder: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"rank-(\d+)\.pt", path.name) for path in folder.glob("rank-*.pt"))
    return {int(match[1]): folder / match[0] for match in matches if match}


def read_rank(source: Path | IO[bytes], path: Path, *, lazily: bool = False) -> dict[str, Any]:
    try:
        state = torch.load(source, map_location="cpu", weights_only=True, mmap=lazily)
    except Exception as error:  # torch raises many kinds
        raise Damaged(f"{path} is damaged, or holds more than tensors and plain values") from error
    return _RANK_FORMAT.upgrade(state, path)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    content = storage.read_sealed(path, _MANIFEST_FORMAT, since=2)
    try:
        manifest = storage.from_fields(Manifest, content)
        # Version 1 has no checksum, but it says some things twice.
        twice = folder.name == folder_name(manifest.step) and manifest.epoch == len(manifest.history)
    except (TypeError, ValueError) as error:
        raise Damaged(f"{path} is damaged") from error
    if not (twice or "sha256" in content):
        raise Damaged(f"{path} is damaged")
    return manifest


def _content(manifest: Manifest, checksums: dict[int, str]) -> dict[str, Any]:
    return vars(manifest) | {"files": {rank_file(rank): checksum for rank, checksum in checksums.items()}}


def _write_rank(
    folder: Path, rank: int, state: dict[str, Any], manifest: Manifest, members: list[int]
) -> str:
    """Returns the file's checksum."""
    state = state | {"manifest": json.dumps(_content(manifest, dict.fromkeys(members, "")))}
    return storage.write_tensors(folder / rank_file(rank), _RANK_FORMAT.stamp(state))


def _write_manifest(folder: Path, manifest: Manifest, checksums: dict[int, str]) -> None:
    storage.write_sealed(folder / MANIFEST, _MANIFEST_FORMAT, _content(manifest, checksums), alone=False)
    storage.sync_folder(folder.parent)


def _remove(folder: Path) -> None:
    """Only a checkpoint's own files go. What a user has put beside them stays, with the folder."""
    with contextlib.suppress(OSError):  # another rank may be removing it too
        for path in (folder / MANIFEST, *rank_files(folder).values(), *folder.glob(".*.partial")):
            with contextlib.suppress(OSError):
                path.unlink()
        folder.rmdir()
