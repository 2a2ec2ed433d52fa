"""Tell from a tree of folders which images are of which class, and which are for testing."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from decentsgd.data import images
from decentsgd.data.files import entries, files_under
from decentsgd.errors import InputError
from decentsgd.formatting import counted
from decentsgd.graph_manager.graphs.labels import as_seen

_HOLD_OUT_EVERY = 10
# Whole names only, since a festival or a test_tube is a fine class.
_TEST_PART = re.compile(
    r"(seg[_-])?(train[_-]?)?(test(ing)?|val(id(ation)?)?|eval(uation)?|dev|hold[_-]?out)"
    r"[ _-]?(set|data|images|imgs|split|dir)?\d*",
    re.IGNORECASE,
)

Listing = list[tuple[str, int]]
FindFiles = Callable[[Path], list[str]]


@dataclass
class Layout:
    """The (path, class number) of each image, and notes on what was passed over."""

    classes: list[str]
    train: Listing
    test: Listing
    notes: list[str]


def read_layout(root: Path, find: FindFiles = files_under) -> Layout:
    """`root` holds a training and a test part, or else the classes; then every tenth image is held out."""
    train = _part_named(root, "train")
    layout = read_parts(train, find) if train else _hold_out(root, find)
    if len(layout.classes) == 1:
        only = (train or root) / layout.classes[0]
        raise InputError(
            f"{only} is the only class, so there is nothing to learn; put each class in a folder of its own, "
            "and point --data-root at the folder that holds them, or their train and val parts"
        )
    return layout


def read_parts(train: Path, find: FindFiles = files_under) -> Layout:
    """The training part `train`, and a test part beside it that shares no images with it by its name."""
    root = train.parent
    words = [word for word in ("val", "test") if word not in train.name.lower()]
    test = next(filter(None, (_part_named(root, word) for word in words)), None)
    if test is None:
        raise InputError(
            f"there are no test images beside {train}: looked for "
            f"{' and '.join(f'{word}/CLASS/FILE' for word in words) or 'a part that it does not include'}; "
            f"add them, or use --dataset folder --data-root {train} to hold out every tenth image"
        )
    notes = []
    if unused := [name for name in entries(root)[0] if name not in (train.name, test.name)]:
        notes.append(f"training on {train.name!r} and testing on {test.name!r}; not used: {_some(unused)}")
    train, test = _unwrapped(train), _unwrapped(test)
    classes = _classes(train)
    listings = [_list_images(part, classes, find, notes) for part in (train, test)]
    if shared := sorted(_real_folders(listings[0]) & _real_folders(listings[1])):
        raise InputError(
            f"{train} and {test} both lead to the images in {shared[0]}, so the model would be tested on "
            "what it was trained on; give the test part images of its own"
        )
    return Layout(classes, listings[0], listings[1], notes)


def _part_named(root: Path, word: str) -> Path | None:
    """The folder of classes with the shortest name that has `word` in it: train, Training, seg_train.

    A folder with only images in it is a class, even one of trains. One such as trainval is for training.
    """
    names = (name for name in sorted(_folders(root), key=len) if word in name.lower())
    fitting = (root / name for name in names if word == "train" or "train" not in name.lower())
    return next((folder for folder in fitting if entries(folder)[0]), None)


def _unwrapped(part: Path) -> Path:
    """Unpacking train.zip often gives train/train/CLASS."""
    return part / part.name if entries(part)[0] == [part.name] and entries(part / part.name)[0] else part


def _hold_out(root: Path, find: FindFiles) -> Layout:
    classes = _classes(root)
    notes = []
    if parts := [name for name in classes if _TEST_PART.fullmatch(name)]:
        doubt = f"{root / parts[0]} is named like a part of a data set, but"
        advice = "arrange the images as train/CLASS/FILE and val/CLASS/FILE"
        if len(parts) > 1 or entries(root / parts[0])[0] or any("train" in name.lower() for name in classes):
            raise InputError(
                f"{doubt} there is no {root}/train/CLASS/; {advice} or, if it is a class, rename it"
            )
        notes.append(f"{doubt} is taken for a class; if it is none, move it away")
    # A/cat, A/dog, B/cat and B/dog may be parts of a data set, but may also be two classes.
    inner = Counter(name for label in classes for name in entries(root / label)[0])
    if len(repeated := [name for name, count in inner.items() if count > 1]) > 1:
        notes.append(
            f"the classes are {_some(classes)}, and their folders {_some(repeated)} are pooled; if those "
            "are classes or parts, arrange the images as train/CLASS/FILE and val/CLASS/FILE"
        )
    train = _list_images(root, classes, find, notes)
    if len(train) < _HOLD_OUT_EVERY:
        raise InputError(f"{root} has {len(train)} images, too few to hold every tenth out for testing")
    held_out = slice(_HOLD_OUT_EVERY - 1, None, _HOLD_OUT_EVERY)
    test = train[held_out]
    del train[held_out]
    return Layout(classes, train, test, notes)


def _folders(folder: Path) -> list[str]:
    expected = f"looked for images as {folder.absolute()}/CLASS/FILE"
    if not os.path.isdir(folder):
        raise InputError(f"{expected}: No such file, or it is not a folder; check --data-root")
    if not (names := entries(folder)[0]):
        raise InputError(f"{expected}, but found no folders there; put each class in a folder of its own")
    return names


def _classes(folder: Path) -> list[str]:
    """In order. Of the folders whose names look the same, the first stands for all."""
    names = _folders(folder)
    first: dict[str, str] = {}
    for name in names:
        inner, others = set(entries(folder / name)[0]), set(names) - {name}
        # Numbered classes may each hold numbered folders, their own number among them.
        if len(inner) > 1 and name not in inner and inner <= others and not name.isdigit():
            raise InputError(
                f"{folder / name} would be taken for a class, but holds the classes {_some(sorted(inner))}; "
                f"move it out of {folder}"
            )
        if as_seen(twin := first.setdefault(_class_key(name), name)) != as_seen(name):
            raise InputError(
                f"{folder / name} differs from {twin!r} only in case; join the two folders if they are one "
                "class, and otherwise rename one"
            )
    return list(first.values())


def _class_key(name: str) -> str:
    """Case counts only in a single letter, since a and A are two classes of handwriting."""
    return seen.casefold() if len(seen := as_seen(name)) > 1 else seen


def _list_images(part: Path, classes: Sequence[str], find: FindFiles, notes: list[str]) -> Listing:
    """Adds to `notes` what it leaves out."""
    listing: Listing = []
    others: list[str] = []
    numbers = {_class_key(name): number for number, name in enumerate(classes)}
    for name in _classes(part):
        if _class_key(name) not in numbers:
            raise InputError(f"{part / name} is not a class of the training part; give each class one name")
    present, loose = entries(part)
    for number, name in sorted((numbers[_class_key(name)], name) for name in present):
        paths = find(part / name)
        found = [(path, number) for path in paths if _suffix(path) in images.formats()]
        if not found:
            held = f" but {_by_suffix(paths)}, which Pillow does not read" if paths else ""
            raise InputError(
                f"{part / name} has no images{held}; add PNG or JPEG files, or remove the folder"
            )
        listing += found
        others += [path for path in paths if _suffix(path) not in images.formats()]
    if others:
        notes.append(f"left out {_by_suffix(others)}, which Pillow does not read, such as {others[0]!r}")
    if loose:
        notes.append(f"left out {_by_suffix(loose)} in no class's folder, such as {str(part / loose[0])!r}")
    return listing


def _real_folders(listing: Listing) -> set[str]:
    return set(map(os.path.realpath, {os.path.dirname(path) for path, _ in listing}))


def _suffix(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def _by_suffix(paths: Sequence[str]) -> str:
    commonest = (suffix for suffix, _ in Counter(map(_suffix, paths)).most_common())
    return f"{counted(len(paths), 'file')} ({_some(commonest)})"


def _some(names: Iterable[str]) -> str:
    quoted = list(map(repr, names))
    return ", ".join(quoted[:8]) + (f" and {len(quoted) - 8:,} more" if len(quoted) > 8 else "")
