"""A race's data, and its judge, who scores the contenders off the clock.

All contenders start from the same model and see the same batches. Accuracy is that of the mean of the
ranks' models on the whole test set, every 25 steps. On the clock a rank only copies its parameters. The
copies are averaged through a file and evaluated in pauses, before which transfers in flight are awaited
on the clock, so that an overlapped contender gains nothing from a pause.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.common.contenders import mlp
from benchmarks.common.harness import Job, Row
from decentsgd import data
from decentsgd.errors import InputError
from decentsgd.plotting import pyplot

BATCH = 32
EVERY = 25  # steps between two copies of the parameters
SLOTS = 16  # the most copies between two pauses
SKEWED = "dirichlet:0.1"


class Judge:
    """Keeps copies of this rank's parameters, and later scores the mean of all ranks' copies."""

    def __init__(self, job: Job, dataset: data.Data, widths: tuple[int, ...]) -> None:
        self.job, self.model = job, mlp(*widths)
        self.test = in_memory(dataset.test, np.arange(len(dataset.test)))
        self.copies = torch.zeros(SLOTS, parameters_to_vector(self.model.parameters()).numel())

    @torch.no_grad()
    def keep(self, slot: int, model: torch.nn.Module) -> None:
        torch.cat([parameter.flatten() for parameter in model.parameters()], out=self.copies[slot])

    @torch.no_grad()
    def accuracies(self, slots: int) -> list[float]:
        files = [self.job.folder / f"copies-{rank}.npy" for rank in range(self.job.size)]
        np.save(files[self.job.rank], self.copies[:slots].numpy())
        self.job.barrier()
        scores = {}
        for slot in range(self.job.rank, slots, self.job.size):
            mean = np.mean([np.load(file, mmap_mode="r")[slot] for file in files], axis=0)
            vector_to_parameters(torch.from_numpy(mean), self.model.parameters())
            x, y = self.test
            scores[slot] = 100 * int((self.model(x).argmax(1) == y).sum()) / len(y)
        return [
            score for _, score in sorted(item for part in self.job.gather(scores) for item in part.items())
        ]


def in_memory(part: Any, indices: np.ndarray) -> tuple[Tensor, Tensor]:
    ((x, y),) = part.batches([indices])
    return x.flatten(1), y


def batches(x: Tensor, y: Tensor, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(y), generator=generator)
        for indices in order[: len(y) - len(y) % BATCH].view(-1, BATCH):
            yield x[indices], y[indices]


def load(job: Job, options: argparse.Namespace) -> data.Data:
    return data.load(
        "fashion-mnist", options.data_root, gather=lambda item: dict(enumerate(job.gather(item)))
    )


def shard_of(job: Job, dataset: data.Data, split: str, seed: int) -> tuple[Tensor, Tensor]:
    return in_memory(dataset.train, data.split(dataset.train.labels, split, job.size, seed)[job.rank])


def plot(rows: list[Row], goal: float) -> Any:
    figure, axes = pyplot().subplots(figsize=(10, 5), layout="constrained")
    for index, row in enumerate(rows):
        _, seconds, accuracy, *_ = zip(*row["curve"], strict=True)
        style = {"linestyle": "-" if row["ours"] else "--", "color": pyplot().get_cmap("tab20")(index % 20)}
        axes.plot(seconds, accuracy, marker=".", label=row["label"], **style)
    axes.axhline(goal, color="black", linewidth=0.5)
    axes.set(xscale="log", xlabel="seconds of training", ylabel="test accuracy of the mean model, %")
    axes.set_ylim(goal - 20, goal + 3)
    figure.legend(loc="outside right center", fontsize="small")
    return figure


def parse(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Add the options of every race on Fashion-MNIST, and see that the data is there."""
    parser.add_argument("--ranks", type=int, default=8, choices=(2, 4, 8, 16), help="one on each host (8)")
    parser.add_argument("--seed", type=int, default=0, help="of the model, the split and the order (0)")
    parser.add_argument("--data-root", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    options = parser.parse_args()
    if not options.folder:
        try:  # test hosts have no way out, so a download has to happen here
            data.load("fashion-mnist", options.data_root)
        except InputError as error:
            parser.error(str(error))
    return options
