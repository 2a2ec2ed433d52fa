"""Image files in one folder for each class: ImageNet, or a user's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from decentsgd.data.samples import Data, ImageBytes, Labels, Samples
from decentsgd.errors import InputError

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGENET_SHAPE = (3, 224, 224)
IMAGENET_CLASSES = 1000

_IMAGENET_FOLDERS = (".", "imagenet", "CLS-LOC", "ILSVRC/Data/CLS-LOC")
_MEAN_AND_STD = {3: ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), 1: ((0.449,), (0.226,))}
_HOLD_OUT_EVERY = 10
_LARGEST_SMALL_SIDE = 96
_LARGEST_SET_IN_MEMORY = 2**29
_IMAGES_INSPECTED = 64

Listing = list[tuple[str, int]]


def load_imagenet(root: Path) -> Data:
    places = [root / folder for folder in _IMAGENET_FOLDERS]
    home = next((place for place in places if (place / "train").is_dir()), None)
    if home is None:
        raise InputError(
            f"imagenet was not found: looked for train/CLASS/ and val/CLASS/ in "
            f"{' or '.join(str(place.absolute()) for place in places)}; it cannot be downloaded, so point "
            "--data-root at a copy (torchvision.datasets.ImageNet unpacks the archives into this layout)"
        )
    classes, train, test = _list_train_and_test(home / "train")
    if classes > IMAGENET_CLASSES:
        raise InputError(f"{home / 'train'} has {classes} classes, more than imagenet; use --dataset folder")
    parts = _on_disk(train, IMAGENET_SHAPE, augment=True), _on_disk(test, IMAGENET_SHAPE, augment=False)
    return Data("imagenet", IMAGENET_SHAPE, IMAGENET_CLASSES, *parts, str(home))


def load_folder(root: Path) -> Data:
    """Small images of one size keep it and stay in memory; all others are treated as ImageNet's are."""
    train_folder = _part_named(root, "train")
    classes, train, test = _list_train_and_test(train_folder) if train_folder else _hold_out(root)
    shape = _shape_for(train)
    fits = (len(train) + len(test)) * np.prod(shape) <= _LARGEST_SET_IN_MEMORY
    serve = _in_memory if shape != IMAGENET_SHAPE and fits else _on_disk
    # Grey images tend to be characters or scans, whose meaning a mirror changes.
    parts = serve(train, shape, augment=shape[0] == 3), serve(test, shape, augment=False)
    return Data("folder", shape, classes, *parts, str(root))


def _part_named(root: Path, word: str) -> Path | None:
    """The folder of classes with the shortest name that has `word` in it: train, Training, seg_train.

    A folder with only images in it is a class, even one of trains.
    """
    named = (root / name for name in sorted(_class_names(root), key=len) if word in name.lower())
    return next((folder for folder in named if any(map(Path.is_dir, folder.glob("[!.]*")))), None)


def _list_train_and_test(train: Path) -> tuple[int, Listing, Listing]:
    test = _part_named(train.parent, "val") or _part_named(train.parent, "test")
    if test is None:
        raise InputError(
            f"there are no test images beside {train}: looked for val/CLASS/FILE and test/CLASS/FILE; "
            f"add them, or use --dataset folder --data-root {train} to hold out every tenth image"
        )
    names = _class_names(train)
    if unknown := sorted(set(_class_names(test)) - set(names)):
        raise InputError(f"{test / unknown[0]} is not a class of {train}; give each class one name")
    return len(names), _list_images(train, names), _list_images(test, names)


def _hold_out(root: Path) -> tuple[int, Listing, Listing]:
    names = _class_names(root)
    train = _list_images(root, names)
    if len(train) < _HOLD_OUT_EVERY:
        raise InputError(f"{root} has {len(train)} images, too few to hold every tenth out for testing")
    held_out = slice(_HOLD_OUT_EVERY - 1, None, _HOLD_OUT_EVERY)
    test = train[held_out]
    del train[held_out]
    return len(names), train, test


def _class_names(folder: Path) -> list[str]:
    expected = f"looked for images as {folder.absolute()}/CLASS/FILE"
    try:
        names = sorted(path.name for path in folder.iterdir() if path.is_dir() and path.name[0] != ".")
    except OSError as error:
        raise InputError(f"{expected}: {error.strerror}; check --data-root") from None
    if not names:
        raise InputError(f"{expected}, but found no folders there; put each class in a folder of its own")
    return names


def _list_images(folder: Path, names: Sequence[str]) -> Listing:
    from torchvision.datasets.folder import is_image_file, make_dataset

    def is_wanted(path: str) -> bool:
        return bool(is_image_file(path)) and not Path(path).name.startswith(".")

    numbers = {name: number for number, name in enumerate(names) if (folder / name).is_dir()}
    try:
        return list(make_dataset(folder, numbers, is_valid_file=is_wanted))
    except FileNotFoundError as error:
        raise InputError(f"in {folder}: {str(error).strip()} Add images or remove those folders") from None


def _shape_for(listing: Listing) -> tuple[int, int, int]:
    images = [_open(path) for path, _ in listing[:: max(1, len(listing) // _IMAGES_INSPECTED)]]
    width, height = images[0].size
    if max(width, height) > _LARGEST_SMALL_SIDE or any(image.size != (width, height) for image in images):
        return IMAGENET_SHAPE
    return 1 if all(image.mode in ("1", "L", "LA") for image in images) else 3, height, width


def _open(path: str, channels: int | None = None) -> Image:
    import PIL.Image

    try:
        with PIL.Image.open(path) as image:
            return image if channels is None else image.convert("L" if channels == 1 else "RGB")
    except (OSError, ValueError, SyntaxError, PIL.Image.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {error}; replace or remove it") from None


def _labels(listing: Listing) -> Labels:
    return np.array([label for _, label in listing], np.int64)


def _in_memory(listing: Listing, shape: tuple[int, int, int], *, augment: bool) -> Samples:
    channels, height, width = shape
    images = np.empty((len(listing), *shape), np.uint8)
    for pixels, (path, _) in zip(images, listing, strict=True):
        pixels[:] = np.atleast_3d(np.asarray(_open(path, channels).resize((width, height)))).transpose(
            2, 0, 1
        )
    return ImageBytes(images, _labels(listing), *_MEAN_AND_STD[channels], augment=augment)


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
        return self.transform(_open(path, self.channels)), label
