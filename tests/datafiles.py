"""Write small data sets in the real formats. Each class is a pattern plus noise, so a model can learn them.

Each writer returns (images, labels) for training and for testing, with images as (N, C, H, W) bytes.
"""

import gzip
import pickle
import struct
from pathlib import Path

import numpy as np
from PIL import Image


def make_images(count, shape, classes, seed):
    rng = np.random.default_rng(seed)
    labels = rng.permutation(count) % classes
    channels, height, width = shape
    coarse = np.random.default_rng(0).integers(0, 192, (classes, channels, 2, 2))
    patterns = coarse.repeat(-(-height // 2), 2).repeat(-(-width // 2), 3)[:, :, :height, :width]
    return (patterns.astype(np.uint8)[labels] + rng.integers(0, 64, (count, *shape), np.uint8)), labels


def _train_and_test(train, test, shape, classes):
    return make_images(train, shape, classes, seed=1), make_images(test, shape, classes, seed=2)


def write_cifar10(root, train=500, test=100):
    folder = Path(root) / "cifar-10-batches-py"
    parts = (images, labels), held_out = _train_and_test(train, test, (3, 32, 32), 10)
    for number, rows in enumerate(np.array_split(np.arange(train), 5), start=1):
        _write_batch(folder / f"data_batch_{number}", images[rows], labels=labels[rows])
    _write_batch(folder / "test_batch", held_out[0], labels=held_out[1])
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}, 2))
    return parts


def write_cifar100(root, train=500, test=100):
    folder = Path(root) / "cifar-100-python"
    parts = _train_and_test(train, test, (3, 32, 32), 100)
    for name, (images, labels) in zip(("train", "test"), parts, strict=True):
        _write_batch(folder / name, images, fine_labels=labels, coarse_labels=labels // 5)
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": [str(n) for n in range(100)]}, 2))
    return parts


class _Python2Pickler(pickle._Pickler):
    """The published files come from Python 2: byte strings, integer flags, and NumPy's old module names."""

    def save(self, value, save_persistent_id=True):
        if isinstance(value, str | bytes):
            raw = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(raw)) + raw)
        else:
            super().save(int(value) if isinstance(value, bool) else value, save_persistent_id)

    def save_global(self, value, name=None):
        self.write(
            pickle.GLOBAL + f"{value.__module__.replace('._core', '.core')}\n{value.__name__}\n".encode()
        )


def _write_batch(path, images, **labels):
    batch = {key: values.tolist() for key, values in labels.items()}
    batch |= {"batch_label": path.name, "data": images.reshape(len(images), -1)}
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        _Python2Pickler(file, 2).dump(batch)


def write_idx_set(folder, train=200, test=50, *, prefixes=("train", "t10k"), classes=10, gzipped=False):
    """The four files of a data set of the MNIST family, straight into `folder`."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    parts = _train_and_test(train, test, (1, 28, 28), classes)
    for prefix, (images, labels) in zip(prefixes, parts, strict=True):
        files = {
            "images-idx3-ubyte": struct.pack(">4i", 2051, len(images), 28, 28) + images.tobytes(),
            "labels-idx1-ubyte": struct.pack(">2i", 2049, len(labels)) + bytes(labels.tolist()),
        }
        for name, content in files.items():
            path = Path(folder) / f"{prefix}-{name}{'.gz' if gzipped else ''}"
            path.write_bytes(gzip.compress(content) if gzipped else content)
    return parts


def write_mnist(root, train=200, test=50):
    return write_idx_set(Path(root) / "MNIST/raw", train, test)


def write_emnist(root, train=200, test=50):
    prefixes = "emnist-balanced-train", "emnist-balanced-test"
    return write_idx_set(Path(root) / "EMNIST/raw", train, test, prefixes=prefixes, classes=47)


def write_image_folder(root, train=24, test=6, *, shape=(3, 20, 24), classes=3, suffix=".png"):
    """root/train/CLASS/FILE and root/val/CLASS/FILE, which is also ImageNet's layout."""
    parts = _train_and_test(train, test, shape, classes)
    for name, (images, labels) in zip(("train", "val"), parts, strict=True):
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            path = Path(root) / name / f"n{label:08d}" / f"{index:06d}{suffix}"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.transpose(1, 2, 0).squeeze()).save(path)
    return parts
