"""Everything that is stored: written whole or not at all, checked, and read in any released version.

A new field needs no new version: its reader gives it a default. A version is for a field whose meaning
changes, and comes with a migration.
"""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import fcntl
import hashlib
import itertools
import json
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

from decentsgd.errors import Damaged, Failure, InputError

T = TypeVar("T")
Content = dict[str, Any]

_SEAL, _END = b', "sha256": "', b'"}\n'


@dataclasses.dataclass(frozen=True)
class Format:
    """A kind of stored thing. `migrations[k]` turns version k + 1 into the next."""

    name: str
    migrations: Sequence[Callable[[Content], Content]] = ()

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def stamp(self, content: Mapping[str, Any]) -> Content:
        return {"format_version": self.version, **content}

    def upgrade(self, content: Any, where: object) -> Content:
        """The content in today's version. Raises Damaged if it has none, and InputError for a later one."""
        version = content.get("format_version") if isinstance(content, dict) else None
        if type(version) is not int or version < 1:
            raise Damaged(f"{where} is not a {self.name}: it has no valid format_version")
        if version > self.version:
            raise InputError(
                f"{where} has format {version}, and this decentsgd reads a {self.name} up to format "
                f"{self.version}; upgrade decentsgd"
            )
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return content


def from_fields(kind: Callable[..., T], content: Mapping[str, Any]) -> T:
    """The dataclass `kind` from stored fields. Unknown ones are dropped, and absent ones take defaults."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in content.items() if name in names})


@contextlib.contextmanager
def replacing(path: Path, *, alone: bool = True) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path`, on disk, once the block has ended without an error.

    `alone` says that no one else writes it meanwhile. What a kill leaves is then reused by the next try.
    """
    partial = path.with_name(f".{path.name if alone else uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        sync_folder(path.parent)
    except (OSError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        # torch.save reports a failed write as a RuntimeError, with the OSError as its context.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise Failure(f"cannot write {path}: {cause.strerror or cause}") from error


def sync_folder(folder: Path) -> None:
    """Make the folder's list of names durable, on file systems that can."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def free_folder(out: str, checkpoints: str) -> Iterator[str]:
    """For ranks on one disk that were given the same folder: lock `out`, `out/extra-1` or a further one.

    Of those that no other process holds, it is the one with the newest checkpoint. `checkpoints` is a glob
    for those, whose names end in their step.
    """

    def newest(folder: Path) -> int:
        steps = (re.search(r"\d+$", each.name) for each in folder.glob(checkpoints))
        return max((int(step[0]) for step in steps if step), default=-1)

    root = Path(out)
    known = sorted([root, *sorted(root.glob("extra-*/"))], key=newest, reverse=True)
    for folder in itertools.chain(known, (root / f"extra-{number}" for number in itertools.count(1))):
        with contextlib.ExitStack() as stack:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                lock = stack.enter_context((folder / ".lock").open("a"))
            except OSError as error:
                raise InputError(
                    f"cannot write to {folder}: {error.strerror}; choose another folder"
                ) from error
            if not _is_taken(lock):
                yield str(folder)
                return


def _is_taken(lock: IO[str]) -> bool:
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some file systems have no locks
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def write_bytes(path: Path, content: bytes, *, alone: bool = True) -> None:
    """Leaves a file alone that holds the content already."""
    with contextlib.suppress(OSError):
        if path.stat().st_size == len(content) and path.read_bytes() == content:
            return
    with replacing(path, alone=alone) as file:
        file.write(content)


def write_text(path: Path, text: str, *, alone: bool = True) -> None:
    write_bytes(path, text.encode(errors="surrogateescape"), alone=alone)


def write_tensors(path: Path, content: Any) -> str:
    """Returns the file's checksum."""
    import torch

    with replacing(path) as file:
        torch.save(content, file)
    return checksum(path)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def is_intact(path: Path) -> bool:
    """Whether a file that torch.save wrote is there, and agrees with the checksums inside it."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged header raises many kinds
        return False


def write_sealed(path: Path, kind: Format, content: Mapping[str, Any], *, alone: bool = True) -> None:
    """JSON whose last entry is the checksum of all bytes before that entry."""
    write_bytes(path, _sealed(json.dumps(kind.stamp(content)).encode()[:-1]), alone=alone)


def read_sealed(path: Path, kind: Format, *, since: int) -> Content:
    """Read what `write_sealed` wrote. Versions before `since` had no checksum."""
    try:
        raw = path.read_bytes()
        content = json.loads(raw)
        if _SEAL in raw and raw.endswith(_END):
            whole = raw == _sealed(raw.rpartition(_SEAL)[0])
        else:  # a later format may be sealed in another way
            version = content["format_version"]
            whole = version > kind.version or (version < since and "sha256" not in content)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise Damaged(f"{path} is damaged") from error
    if not whole:
        raise Damaged(f"{path} is damaged")
    return kind.upgrade(content, path)


def _sealed(body: bytes) -> bytes:
    return body + _SEAL + hashlib.sha256(body).hexdigest().encode() + _END
