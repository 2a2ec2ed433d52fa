"""The time to make an augmented CIFAR-10 batch, beside a training step of `res` on it. One CPU thread.

The images are random bytes of CIFAR-10's number and size, which take as long to load as the real ones.
"""

import argparse
import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms

from benchmarks.common.reporting import Row, publish, table
from decentsgd import data, models

Batches = Iterator[tuple[torch.Tensor, torch.Tensor]]


def random_cifar10(rng: np.random.Generator) -> tuple[data.Data, np.ndarray]:
    """The loaded data set, and its images as torchvision holds them."""
    images = rng.integers(256, size=(6, 10_000, 3072), dtype=np.uint8)
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    with tempfile.TemporaryDirectory() as root:
        for name, rows in zip(names, images, strict=True):
            batch = {"data": rows, "labels": rng.integers(10, size=len(rows)).tolist()}
            Path(root, name).write_bytes(pickle.dumps(batch))
        return data.load("cifar10", root), images.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)


def image_by_image(images: np.ndarray, labels: np.ndarray, index_batches: np.ndarray) -> Batches:
    """The usual torchvision pipeline for the same augmentation."""
    steps = transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), transforms.ToTensor()
    transform = transforms.Compose([*steps, transforms.Normalize([0.5] * 3, [0.2] * 3)])
    for indices in index_batches:
        inputs = [transform(Image.fromarray(images[index])) for index in indices]
        yield torch.stack(inputs), torch.from_numpy(labels[indices])


def trainer(cifar: data.Data) -> Callable[[torch.Tensor, torch.Tensor], None]:
    model = models.build("res", cifar.shape, cifar.classes)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)

    def step(x: torch.Tensor, y: torch.Tensor) -> None:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()

    return step


def measure(label: str, batches: Batches, step: Callable[[torch.Tensor, torch.Tensor], None]) -> Row:
    """Loading and stepping alternate as in training, so that loading starts from cold caches."""
    loading, stepping = [], []
    start = time.perf_counter()
    for x, y in batches:
        loaded = time.perf_counter()
        step(x, y)
        loading.append(loaded - start)
        start = time.perf_counter()
        stepping.append(start - loaded)
    load_ms, step_ms = (1000 * statistics.median(seconds[1:]) for seconds in (loading, stepping))
    return {"label": label, "load_ms": load_ms, "step_ms": step_ms, "percent": 100 * load_ms / step_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--steps", type=int, default=9, help="timed steps, after one to warm up (9)")
    options = parser.parse_args()
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    cifar, images = random_cifar10(rng)
    indices = rng.integers(len(cifar.train), size=(options.steps + 1, options.batch_size))
    step = trainer(cifar)
    rows = [
        measure("decentsgd.data", cifar.train.batches(indices, seeds=range(len(indices))), step),
        measure("torchvision transforms", image_by_image(images, cifar.train.labels, indices), step),
    ]
    lines = [[r["label"], f"{r['load_ms']:.2f}", f"{r['step_ms']:.0f}", f"{r['percent']:.2f}"] for r in rows]
    paragraphs = [
        f"Batches of {options.batch_size} images of 32x32, one thread; medians of {options.steps} steps.",
        table(["loader", "batch, ms", "`res` step, ms", "% of the step"], lines),
    ]
    publish("loading", "Loading data", paragraphs, rows)


if __name__ == "__main__":
    main()
