"""Look over a folder's images before training, for what would stop it or flatter its result."""

import os
from collections import defaultdict
from pathlib import Path

from decentsgd.data import images
from decentsgd.data.layout import Layout
from decentsgd.formatting import counted
from decentsgd.storage import checksum

# Every rank opens every file, which for a set of ImageNet's size would take many minutes.
_MOST_IMAGES = 50_000


def survey(layout: Layout, small_shape: tuple[int, int, int] | None) -> list[str]:
    """Refuse an image whose header is bad, and return notes on those that are not used just as they are."""
    train, test = ([path for path, _ in part] for part in (layout.train, layout.test))
    if len(train) + len(test) > _MOST_IMAGES:
        return []
    remarks = defaultdict(list)
    for path in train + test:
        for remark in _remarks(path, small_shape):
            remarks[remark].append(path)
    notes = [
        f"{remark}: {counted(len(paths), 'image')}, such as {paths[0]!r}" for remark, paths in remarks.items()
    ]
    if copies := _copies(train, test):
        notes.append(
            f"the test accuracy is too high: the training images include {len(copies):,} of the "
            f"{len(test):,} test images, such as {copies[0]!r}"
        )
    return notes


def _remarks(path: str, small_shape: tuple[int, int, int] | None) -> list[str]:
    with images.opened(path) as image:
        holds = {
            # A camera's JPEG may carry a preview or a depth map as a second frame.
            "only the first frame or page is used": image.format not in ("MPO", "PSD")
            and getattr(image, "is_animated", False),
            "16-bit grey is scaled to 8 bits from its full range": images.has_sixteen_bits(image),
        }
        if small_shape:
            channels, height, width = small_shape
            grey = image.mode in ("1", "L", "LA", "F") or images.has_sixteen_bits(image)
            holds[f"resized to {width}×{height} like the rest"] = sorted(image.size) != sorted(
                (width, height)
            )
            holds["made grey like the rest"] = channels == 1 and not grey
    return [remark for remark, true in holds.items() if true]


def _copies(train: list[str], test: list[str]) -> list[str]:
    """The test files that equal a training file. Cheap comparisons go first, so few are read whole."""
    for key in (os.path.getsize, _middle, lambda path: checksum(Path(path))):
        keys = {path: key(path) for path in train + test}
        shared = {keys[path] for path in train} & {keys[path] for path in test}
        train, test = ([path for path in part if keys[path] in shared] for part in (train, test))
    return test


def _middle(path: str) -> int:
    with open(path, "rb") as file:
        file.seek(os.path.getsize(path) // 2)
        return hash(file.read(4096))
