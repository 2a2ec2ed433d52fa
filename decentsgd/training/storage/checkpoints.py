"""Checkpoints on disk. One is a folder with a file for each rank, and a manifest that is written last.

    checkpoints/step-00000470/rank-0.pt ... rank-7.pt checkpoint.json

The manifest holds each rank's SHA-256 and its own, so a checkpoint is either whole or known not to be.
"""

from __future__ import annotations

import dataclasses
import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from decentsgd import storage
from decentsgd.comm.agreement import Agreement
from decentsgd.errors import Damaged, Failure, InputError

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

    def continues_exactly(self, ranks: int) -> bool:
        """Whether a job of this size has the very ranks that saved it."""
        return self.ranks == ranks == len(self.files)


def folder_name(step: int) -> str:
    return f"step-{step:08d}"


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


class Checkpoints:
    """The checkpoints of a run. Methods that take `channel` are collective.

    The newest two are kept, and each from which the run went on with a change.
    """

    def __init__(self, root: Path) -> None:
        self._root = root
        self.newest: Path | None = None

    def _folders(self) -> dict[int, Path]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self._root.glob("step-*"))
        return {int(match[1]): self._root / match[0] for match in matches if match}

    def save(self, channel: Agreement, manifest: Manifest, state: dict[str, Any], prune: bool) -> None:
        """Write this rank's `state`. `prune` is set on one rank of each host, whose disk may be its own."""
        folder = self._root / folder_name(manifest.step)
        what = f"while saving step {manifest.step}"
        try:
            files = channel.collect(partial(_write_rank, folder, channel.rank, state), what, channel.patience)
            channel.from_first(partial(_write_manifest, folder, manifest, files), what, channel.patience)
        except Failure as error:
            shutil.rmtree(folder, ignore_errors=True)
            kept = f"--resume continues from {self.newest}" if self.newest else "there is no checkpoint yet"
            raise Failure(f"{error}; {kept}") from error
        previous, self.newest = self.newest, folder
        if prune:
            turning_points = {change["step"] for change in manifest.changes}
            for step, old in self._folders().items():
                if step < manifest.step and old != previous and step not in turning_points:
                    shutil.rmtree(old, ignore_errors=True)

    def save_alone(self, rank: int, manifest: Manifest, state: dict[str, Any]) -> None:
        """A checkpoint of this rank only, for when the ranks can no longer agree. Others may do the same."""
        folder = self._root / folder_name(manifest.step)
        if not (folder / MANIFEST).exists():
            _write_manifest(folder, manifest, {rank: _write_rank(folder, rank, state)}, alone=False)

    def find(self, channel: Agreement) -> tuple[Manifest | None, list[str]]:
        """The newest whole checkpoint, if any was ever completed, and what is wrong with newer ones."""
        what = "while looking for a checkpoint"
        damage: list[str] = []
        for folder in channel.from_first(self._completed, what):
            try:
                manifest = channel.from_first(partial(_read_manifest, folder), what)
                channel.together(partial(_verify, folder, manifest, channel), what, channel.patience)
            except Damaged as error:
                damage.append(str(error))
            else:
                self.newest = folder
                return manifest, damage
        if damage:
            raise InputError(
                f"no checkpoint in {self._root} can be read ({'; '.join(damage)}); restore the files, "
                "or use another --out to start again"
            )
        return None, damage

    def _completed(self) -> list[Path]:
        newest_first = sorted(self._folders().items(), reverse=True)
        return [folder for _, folder in newest_first if (folder / MANIFEST).exists()]

    def load(self, name: str) -> dict[str, Any]:
        """One rank's file of the checkpoint that `find` chose."""
        assert self.newest is not None
        path = self.newest / name
        return _RANK_FORMAT.upgrade(torch.load(path, map_location="cpu", weights_only=True), path)


def _write_rank(folder: Path, rank: int, state: dict[str, Any]) -> str:
    """Returns the file's checksum."""
    return storage.write_tensors(folder / rank_file(rank), _RANK_FORMAT.stamp(state))


def _write_manifest(folder: Path, manifest: Manifest, checksums: dict[int, str], alone: bool = True) -> None:
    files = {rank_file(rank): checksum for rank, checksum in checksums.items()}
    content = dataclasses.asdict(manifest) | {"files": files}
    storage.write_sealed(folder / MANIFEST, _MANIFEST_FORMAT, content, alone=alone)
    storage.sync_folder(folder.parent)


def _read_manifest(folder: Path) -> Manifest:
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


def _verify(folder: Path, manifest: Manifest, channel: Agreement) -> None:
    """Check the files that this rank is going to load."""
    if manifest.continues_exactly(channel.size):
        names = [rank_file(channel.rank)]
    else:
        names = list(manifest.files) if channel.is_first else []
    for name in names:
        storage.verify(folder / name, manifest.files.get(name))
