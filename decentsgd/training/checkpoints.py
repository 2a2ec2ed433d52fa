"""Checkpoints on disk. One is a folder with a file for each rank, and a manifest that is written last.

    checkpoints/step-00000470/rank-0.pt ... rank-7.pt checkpoint.json

The manifest holds each rank's SHA-256, so a checkpoint is either whole or known not to be.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import re
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from decentsgd.errors import InputError
from decentsgd.training.exits import Failure
from decentsgd.training.files import sync_folder, write_tensors, write_text

if TYPE_CHECKING:
    from decentsgd.transport.channel import Channel

FORMAT_VERSION = 1
MANIFEST = "checkpoint.json"


class Damaged(Failure):
    """A checkpoint that was complete once cannot be read any more."""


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

    def continues_exactly(self, ranks: int) -> bool:
        return self.ranks == ranks == len(self.files)


def rank_file(rank: int) -> str:
    return f"rank-{rank}.pt"


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Checkpoints:
    """The checkpoints of a run. The newest two are kept. Methods that take `channel` are collective."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.newest: Path | None = None

    def _folders(self) -> dict[int, Path]:
        matches = (re.fullmatch(r"step-(\d+)", path.name) for path in self._root.glob("step-*"))
        return {int(match[1]): self._root / match[0] for match in matches if match}

    def save(
        self, channel: Channel, manifest: Manifest, state: dict[str, Any], prune: bool, timeout: float
    ) -> None:
        """Write this rank's `state`. `prune` is set on one rank of each host, whose disk may be its own."""
        folder = self._root / f"step-{manifest.step:08d}"
        path, what = folder / rank_file(channel.rank), f"while saving step {manifest.step}"

        def write_own() -> tuple[str, str]:
            write_tensors(path, {"format_version": FORMAT_VERSION, **state})
            return path.name, _digest(path)

        def write_manifest() -> None:
            content = {"format_version": FORMAT_VERSION, **dataclasses.asdict(manifest), "files": files}
            write_text(folder / MANIFEST, json.dumps(content) + "\n")
            sync_folder(self._root)

        try:
            files = dict(channel.collect(write_own, what, timeout).values())
            channel.from_first(write_manifest, what, timeout)
        except Failure as error:
            shutil.rmtree(folder, ignore_errors=True)
            kept = f"--resume continues from {self.newest}" if self.newest else "there is no checkpoint yet"
            raise Failure(f"{error}; {kept}") from error
        previous, self.newest = self.newest, folder
        if prune:
            for step, old in self._folders().items():
                if step < manifest.step and old != previous:
                    shutil.rmtree(old, ignore_errors=True)

    def find(self, channel: Channel, timeout: float) -> tuple[Manifest | None, list[str]]:
        """The newest whole checkpoint, if any was ever completed, and what is wrong with newer ones."""
        what = "while looking for a checkpoint"
        damage: list[str] = []
        for folder in channel.from_first(self._completed, what):
            try:
                manifest = channel.from_first(partial(_read_manifest, folder), what)
                channel.together(partial(_verify, folder, manifest, channel), what, timeout)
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

    def precede(self, path: Path) -> bool:
        """Whether `path` exists and was written after the newest checkpoint."""
        assert self.newest is not None
        return path.exists() and path.stat().st_mtime_ns >= (self.newest / MANIFEST).stat().st_mtime_ns

    def load(self, name: str) -> dict[str, Any]:
        """One rank's file of the checkpoint that `find` chose."""
        assert self.newest is not None
        return torch.load(self.newest / name, map_location="cpu", weights_only=True)


def _read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if version <= FORMAT_VERSION:
            return Manifest(**{field.name: content[field.name] for field in dataclasses.fields(Manifest)})
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"{path} is damaged") from error
    raise InputError(
        f"{folder} has checkpoint format {version}, and this decentsgd reads up to {FORMAT_VERSION}; "
        "upgrade decentsgd to resume it"
    )


def _verify(folder: Path, manifest: Manifest, channel: Channel) -> None:
    """Check the files that this rank is going to load."""
    if manifest.continues_exactly(channel.size):
        names = [rank_file(channel.rank)]
    else:
        names = list(manifest.files) if channel.rank == channel.members[0] else []
    for name in names:
        try:
            whole = _digest(folder / name) == manifest.files.get(name)
        except OSError as error:
            raise Damaged(f"{folder / name} cannot be read: {error.strerror}") from error
        if not whole:
            raise Damaged(f"{folder / name} is damaged")
