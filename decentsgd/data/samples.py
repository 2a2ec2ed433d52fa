"""What a loaded data set looks like, and the kind that lives in memory as bytes."""

from __future__ import annotations

import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike, NDArray

if TYPE_CHECKING:
    import torch

    Batch = tuple[torch.Tensor, torch.Tensor]

Indices = NDArray[np.int64]
Labels = NDArray[np.int64]
Pixels = NDArray[np.uint8]
Request = tuple[Indices, int | None]

_PADDING = 4


class Samples(ABC):
    """The training or test part of a data set. `labels[i]` is the class, or region of text, of sample i."""

    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def batches(
        self, index_batches: Iterable[ArrayLike], *, seeds: Iterable[int] | None = None, workers: int = 0
    ) -> Iterator[Batch]:
        """Yield (inputs, labels) on the CPU for each list of indices.

        Batch k's augmentation depends on `seeds[k]` alone; without seeds there is none. Global random
        generators are left as they were. `workers` processes read ahead where samples are not in memory.
        """
        indices = (np.asarray(batch, dtype=np.int64) for batch in index_batches)
        if seeds is None:
            return self._serve(zip(indices, itertools.repeat(None)), workers)
        return self._serve(zip(indices, seeds, strict=True), workers)

    @abstractmethod
    def _serve(self, requests: Iterable[Request], workers: int) -> Iterator[Batch]: ...


@dataclass(frozen=True)
class Data:
    """A data set. `shape` is that of one input; `source` says where it was read from.

    `notes` are sentences that the user should see, such as which files were left out. For text, `classes`
    is the size of the vocabulary and `text_checksum` is set.
    """

    name: str
    shape: tuple[int, ...]
    classes: int
    train: Samples
    test: Samples
    source: str
    notes: tuple[str, ...] = ()
    text_checksum: int | None = None

    @property
    def is_text(self) -> bool:
        return self.text_checksum is not None

    @property
    def fingerprint(self) -> str:
        """Text that tells data sets apart by what they hold. Checkpoints store it."""
        if not self.is_text:
            return label_fingerprint(self.train.labels, self.test.labels)
        windows = f"{len(self.train)} + {len(self.test)} examples of {self.shape[0]} tokens"
        return f"{windows} with text checksum {self.text_checksum:08x}"

    @property
    def in_common(self) -> str:
        """The part of the fingerprint that machines at a meeting point must share."""
        return self.fingerprint


def label_fingerprint(train: Labels, test: Labels) -> str:
    checksum = zlib.crc32(train.tobytes() + test.tobytes())
    return f"{len(train)} + {len(test)} examples with label checksum {checksum:08x}"


class ImageBytes(Samples):
    """Images held as one (N, C, H, W) array of bytes, augmented and normalised a batch at a time."""

    def __init__(
        self, images: Pixels, labels: Labels, mean: Sequence[float], std: Sequence[float], *, augment: bool
    ) -> None:
        self.images, self.labels, self._augment = images, labels, augment
        self._scale = (1 / (255 * np.array(std))).astype(np.float32).reshape(-1, 1, 1)
        self._shift = (np.array(mean) / np.array(std)).astype(np.float32).reshape(-1, 1, 1)

    def _serve(self, requests: Iterable[Request], workers: int) -> Iterator[Batch]:
        import torch

        for indices, seed in requests:
            images = self.images[indices]
            if self._augment and seed is not None:
                images = _crop_and_flip(images, np.random.default_rng(seed))
            inputs = images.astype(np.float32, order="C")
            inputs *= self._scale
            inputs -= self._shift
            yield torch.from_numpy(inputs), torch.from_numpy(self.labels[indices])


def _crop_and_flip(images: Pixels, rng: np.random.Generator) -> Pixels:
    """Pad each image with black, cut a window of its own size at random, and mirror one in two."""
    count, channels, height, width = images.shape
    padded = np.zeros((count, channels, height + 2 * _PADDING, width + 2 * _PADDING), np.uint8)
    padded[:, :, _PADDING:-_PADDING, _PADDING:-_PADDING] = images
    top, left = rng.integers(2 * _PADDING + 1, size=(2, count))
    windows = sliding_window_view(padded, (height, width), axis=(2, 3))
    cropped: Pixels = windows[np.arange(count), :, top, left]
    mirrored = rng.random(count) < 0.5
    cropped[mirrored] = cropped[mirrored, :, :, ::-1]
    return cropped
