"""Small image sets that come as a few packed files: find them, fetch them if need be, and read them."""

import logging
import shutil
import socket
import tarfile
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from decentsgd.data.across_ranks import Gather, agreed, once_per_file_system
from decentsgd.data.formats import LARGEST_CIFAR_FILE
from decentsgd.data.samples import Data, ImageBytes, Labels, Pixels
from decentsgd.errors import InputError
from decentsgd.formatting import size_text

_STALLED_DOWNLOAD_S = 60.0

_log = logging.getLogger("decentsgd")


@dataclass(frozen=True)
class Packed:
    """Where a data set's files are and how to read them.

    `folders` are tried in order, relative to the data root; the first is where torchvision puts the files.
    `downloader` names torchvision's class for the set, and `archive` the file that its authors publish.
    """

    name: str
    shape: tuple[int, ...]
    classes: int
    mean: Sequence[float]
    std: Sequence[float]
    read: Callable[[Sequence[Path], tuple[int, ...], int], tuple[Pixels, Labels]]
    train_files: Sequence[str]
    test_files: Sequence[str]
    folders: Sequence[str | Path]
    augment: bool = False
    downloader: str | None = None
    downloader_options: dict[str, str] = field(default_factory=dict)
    archive: str | None = None

    @property
    def files(self) -> list[str]:
        return [*self.train_files, *self.test_files]

    def load(self, root: Path, gather: Gather) -> Data:
        """Collective. Fetches only where none of the files exist, so it never replaces a user's own."""
        absent = agreed(lambda: not any(self._found(root).values()), gather)
        fetch = partial(self._fetch, root) if absent and self.downloader else None
        once_per_file_system(fetch, root, gather)
        return agreed(partial(self._read, root), gather)

    def _found(self, root: Path) -> dict[Path, dict[str, Path]]:
        """For each folder, those of the set's files that it has, plain or gzipped."""
        try:
            return {
                root / folder: {
                    name: path
                    for name in self.files
                    for path in (root / folder / f"{name}.gz", root / folder / name)
                    if path.is_file()
                }
                for folder in self.folders
            }
        except OSError as error:
            raise InputError(f"cannot look for {self.name} in {error.filename}: {error.strerror}") from None

    def _read(self, root: Path) -> Data:
        folder, paths = max(self._found(root).items(), key=lambda item: len(item[1]))
        if not paths:
            raise InputError(self._not_found(root))
        if missing := [name for name in self.files if name not in paths]:
            raise InputError(
                f"{self.name} in {folder} lacks {', '.join(missing)}; add what is missing, or remove the "
                "rest to have it all fetched again"
            )
        train, test = (
            self.read([paths[name] for name in names], self.shape, self.classes)
            for names in (self.train_files, self.test_files)
        )
        return Data(
            self.name,
            self.shape,
            self.classes,
            ImageBytes(*train, self.mean, self.std, augment=self.augment),
            ImageBytes(*test, self.mean, self.std, augment=False),
            str(folder),
        )

    def _fetch(self, root: Path) -> None:
        """Work in a temporary folder, so that an interrupted attempt leaves nothing that looks like data."""
        target = root / self.folders[0]
        archive = root / self.archive if self.archive and (root / self.archive).is_file() else None
        try:
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=root) as staging:
                staged = Path(staging) / self.folders[0]
                if archive:
                    self._unpack(archive, staged)
                else:
                    _log.warning(f"downloading {self.name} to {target}")
                    self._download(staging)
                target.mkdir(parents=True, exist_ok=True)
                for path in staged.iterdir():
                    if not (target / path.name).exists():
                        shutil.move(path, target)
        except Exception as error:  # urllib, tarfile, zlib and torchvision share no narrower class.
            reason = " ".join(str(error).split())
            if archive:
                raise InputError(f"cannot unpack {archive}: {reason}; replace or remove it") from None
            raise InputError(
                f"{self._not_found(root)}, and the download failed ({reason}); put the files there, or "
                "point --data-root at them"
            ) from None

    def _unpack(self, archive: Path, folder: Path) -> None:
        folder.mkdir(parents=True)
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.offset_data + member.size > LARGEST_CIFAR_FILE:
                    raise ValueError(f"it holds more than the limit of {size_text(LARGEST_CIFAR_FILE)}")
                if member.isfile() and (content := tar.extractfile(member)):
                    (folder / Path(member.name).name).write_bytes(content.read())

    def _download(self, root: str) -> None:
        import torchvision

        # torchvision sets no timeout, and would wait for ever behind a firewall that drops packets.
        before = socket.getdefaulttimeout()
        socket.setdefaulttimeout(_STALLED_DOWNLOAD_S)
        try:
            getattr(torchvision.datasets, str(self.downloader))(
                root, download=True, **self.downloader_options
            )
        finally:
            socket.setdefaulttimeout(before)

    def _not_found(self, root: Path) -> str:
        places = " or ".join(str((root / folder).absolute()) for folder in self.folders)
        return f"{self.name} was not found: looked for {', '.join(self.files)} in {places}"
