"""Image files in one folder for each class: ImageNet, or a user's own."""

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from decentsgd.data import images
from decentsgd.data.layout import Layout, Listing, read_layout, read_parts
from decentsgd.data.samples import Data, ImageBytes, Labels, Samples, label_fingerprint
from decentsgd.errors import InputError
from decentsgd.formatting import counted
from decentsgd.storage import checksum

IMAGENET_SHAPE = (3, 224, 224)
IMAGENET_CLASSES = 1000

_IMAGENET_FOLDERS = (".", "imagenet", "CLS-LOC", "ILSVRC/Data/CLS-LOC")
_MEAN_AND_STD = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}
_LARGEST_SMALL_SIDE = 96
_LARGEST_SET_IN_MEMORY = 2**29
_IMAGES_INSPECTED = 64
# Every rank opens every file, which for a set of ImageNet's size would take many minutes.
_MOST_CHECKED = 50_000


def load_imagenet(root: Path, resumed: str | None) -> Data:
    places = [root / folder for folder in _IMAGENET_FOLDERS]
    home = next((place for place in places if (place / "train").is_dir()), None)
    if home is None:
        raise InputError(
            f"imagenet was not found: looked for train/CLASS/ and val/CLASS/ in "
            f"{' or '.join(str(place.absolute()) for place in places)}; it cannot be downloaded, so point "
            "--data-root at a copy (torchvision.datasets.ImageNet unpacks the archives into this layout)"
        )
    layout = _layout(read_parts, home / "train", resumed)
    if (classes := len(layout.classes)) > IMAGENET_CLASSES:
        raise InputError(f"{home / 'train'} has {classes} classes, more than imagenet; use --dataset folder")
    train = _on_disk(layout.train, IMAGENET_SHAPE, augment=True)
    test = _on_disk(layout.test, IMAGENET_SHAPE, augment=False)
    return Data("imagenet", IMAGENET_SHAPE, IMAGENET_CLASSES, train, test, str(home), tuple(layout.notes))


def load_folder(root: Path, resumed: str | None) -> Data:
    """Small images of one size keep it and stay in memory; all others are treated as ImageNet's are."""
    layout = _layout(read_layout, root, resumed)
    small = _small_shape(layout.train)
    notes = (*layout.notes, *_odd_ones(layout, small))
    shape = small or IMAGENET_SHAPE
    fits = (len(layout.train) + len(layout.test)) * np.prod(shape) <= _LARGEST_SET_IN_MEMORY
    serve = _in_memory if small and fits else _on_disk
    # Grey images tend to be characters or scans, whose meaning a mirror changes.
    parts = serve(layout.train, shape, augment=shape[0] == 3), serve(layout.test, shape, augment=False)
    return Data("folder", shape, len(layout.classes), *parts, str(root), notes)


def _layout(read: Callable[..., Layout], folder: Path, resumed: str | None) -> Layout:
    """A resumed run goes on with the images that it began with, also if an earlier release chose them."""

    def fingerprint(layout: Layout) -> str:
        return label_fingerprint(_labels(layout.train), _labels(layout.test))

    whole = read(folder)
    layout = _checked(whole) if len(whole.train) + len(whole.test) <= _MOST_CHECKED else whole
    if resumed not in (None, fingerprint(layout)):
        with contextlib.suppress(InputError):
            earlier = whole if fingerprint(whole) == resumed else read(folder, _first_release_files)
            if fingerprint(earlier) == resumed:
                note = "the run keeps the images that it began with; a new run would choose others"
                return replace(earlier, notes=[*whole.notes, note])
    return layout


def _first_release_files(folder: Path) -> list[str]:
    """Those with torchvision's endings, in hidden folders too."""
    from torchvision.datasets.folder import is_image_file

    walk = sorted(os.walk(folder, followlinks=True))
    return [f"{at}/{n}" for at, _, names in walk for n in sorted(names) if is_image_file(n) and n[0] != "."]


def _checked(layout: Layout) -> Layout:
    """Refuses an image whose header is bad, and leaves the copies of training images out of the test."""
    train, copies = ({path for path, _ in part} for part in (layout.train, layout.test))
    for path, _ in layout.train + layout.test:
        with images.opened(path):
            pass
    for key in (os.path.getsize, _middle, lambda path: checksum(Path(path))):  # so that few are read whole
        keys = {path: key(path) for path in train | copies}
        shared = {keys[path] for path in train} & {keys[path] for path in copies}
        train, copies = ({path for path in part if keys[path] in shared} for part in (train, copies))
    if not copies:
        return layout
    if not (test := [each for each in layout.test if each[0] not in copies]):
        note = "every test image is a copy of a training image, so the test accuracy is that of training"
        return replace(layout, notes=[*layout.notes, note])
    note = f"not tested on: {counted(len(copies), 'image')} that training has too, such as {min(copies)!r}"
    return replace(layout, test=test, notes=[*layout.notes, note])


def _middle(path: str) -> int:
    with open(path, "rb") as file:
        file.seek(os.path.getsize(path) // 2)
        return hash(file.read(4096))


def _odd_ones(layout: Layout, small: tuple[int, int, int] | None) -> list[str]:
    """A note on the images that differ from those that gave the small shape."""
    listing, odd = layout.train + layout.test, []
    if not small or len(listing) > _MOST_CHECKED:
        return []
    channels, height, width = small
    for path, _ in listing:
        with images.opened(path) as image:
            coloured = channels == 1 and not image.mode.startswith(("1", "L", "I", "F"))
            odd += [path] * (coloured or sorted(image.size) != sorted((width, height)))
    like = f"{width}×{height}{' and grey' * (channels == 1)}"
    return [f"made {like} like the rest: {counted(len(odd), 'image')}, such as {odd[0]!r}"] if odd else []


def _small_shape(listing: Listing) -> tuple[int, int, int] | None:
    """The shape of an input if some evenly spaced images are small and of one size."""
    sizes, modes = set(), set()
    for path, _ in listing[:: max(1, len(listing) // _IMAGES_INSPECTED)]:
        image = images.read(path)
        sizes.add(image.size)
        modes.add(image.mode)
        if len(sizes) > 1 or max(image.size) > _LARGEST_SMALL_SIDE:
            return None
    width, height = sizes.pop()
    return 1 if modes == {"L"} else 3, height, width


def _labels(listing: Listing) -> Labels:
    return np.array([label for _, label in listing], np.int64)


def _in_memory(listing: Listing, shape: tuple[int, int, int], *, augment: bool) -> Samples:
    channels, height, width = shape
    held = np.empty((len(listing), *shape), np.uint8)
    for pixels, (path, _) in zip(held, listing, strict=True):
        image = images.read(path, channels).resize((width, height))
        pixels[:] = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    return ImageBytes(held, _labels(listing), *_MEAN_AND_STD[channels], augment=augment)


def _on_disk(listing: Listing, shape: tuple[int, int, int], *, augment: bool) -> Samples:
    from torchvision import transforms

    from decentsgd.data.on_demand import OnDemand

    channels, *size = shape
    finish = [transforms.ToTensor(), transforms.Normalize(*_MEAN_AND_STD[channels])]
    if shape == IMAGENET_SHAPE:
        plain = [transforms.Resize(256), transforms.CenterCrop(size)]
        varied = [transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip()]
    else:
        plain = [transforms.Resize(size)]
        varied = [*plain, transforms.RandomCrop(size, padding=4), transforms.RandomHorizontalFlip()]
    files = _ImageFiles(listing, channels, transforms.Compose(plain + finish))
    augmented = _ImageFiles(listing, channels, transforms.Compose(varied + finish)) if augment else None
    return OnDemand(files, _labels(listing), augmented)


@dataclass(frozen=True)
class _ImageFiles:
    listing: Listing
    channels: int
    transform: Callable[[Image], Any]

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.listing[index]
        return self.transform(images.read(path, self.channels)), label
