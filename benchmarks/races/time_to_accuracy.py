"""Training time to a test accuracy on Fashion-MNIST, on an IID and on a skewed split, over slow links.

All contenders start from the same model and see the same batches. Accuracy is that of the mean of the
ranks' models on the whole test set, every 25 steps. On the clock a rank only copies its parameters. The
copies are averaged through a file and evaluated in pauses, before which transfers in flight are awaited
on the clock, so that an overlapped contender gains nothing from a pause.
"""

import argparse
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import DDP, Contender, DecentDP, Gossip, LocalSGD, PowerSGD, mlp
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import interface_bytes
from decentsgd import data
from decentsgd.errors import InputError
from decentsgd.plotting import pyplot

WIDTHS = (784, 500, 500, 10)
BATCH = 32
EVERY = 25  # steps between two copies of the parameters
SLOTS = 16  # the most copies between two pauses
STRETCH = 4.0  # seconds between two pauses, roughly

IID, SKEWED = "iid", "dirichlet:0.1"
GOALS = {IID: 86.0, SKEWED: 84.0}
# Equally many settings for gossip, for local SGD, and for the peers that communicate in every step.
EVERY_STEP = [PowerSGD(rank=1), PowerSGD(rank=4), DecentDP(bucket_mb=1), DDP(fp16=True)]
CONTENDERS = {
    IID: [
        *(Gossip(every=every, overlap=True, bf16=True) for every in (8, 16, 32)),
        Gossip(every=32, bf16=True),
        Gossip(every=32, overlap=True),
        *(LocalSGD(period=period) for period in (48, 32, 64, 128, 16)),
        *EVERY_STEP,
        DDP(),
    ],
    SKEWED: [
        *(Gossip(every=every, overlap=True, bf16=True, qgm=True) for every in (8, 4, 16)),
        Gossip(every=8, overlap=True, bf16=True),
        *(LocalSGD(period=period) for period in (16, 32, 8, 64)),
        *EVERY_STEP,
    ],
}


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


def race(job: Job, contender: Contender, judge: Judge, stream: Iterator, goal: float, cap: float) -> Row:
    """Train until the goal or for `cap` seconds. The curve holds (step, seconds, accuracy, bytes a rank)."""
    curve: list[tuple[int, float, float, float]] = []
    steps, elapsed, sent, slots = 0, 0.0, 0.0, 1
    while elapsed < cap and all(accuracy < goal for _, _, accuracy, _ in curve):
        job.barrier()
        counter, start, marks = interface_bytes(), time.perf_counter(), []
        for slot in range(slots):
            for x, y in itertools.islice(stream, EVERY):
                contender.step(x, y)
            judge.keep(slot, contender.model)
            marks.append((time.perf_counter() - start, interface_bytes() - counter))
        contender.settle()
        seconds = max(job.gather(time.perf_counter() - start))
        traffic = job.traffic_since(counter)
        times, counts = np.transpose(job.gather(marks))
        for slot, accuracy in enumerate(judge.accuracies(slots)):
            steps += EVERY
            curve.append((steps, elapsed + times[slot].max(), accuracy, sent + counts[slot].mean()))
        elapsed, sent = elapsed + seconds, sent + traffic
        slots = max(1, min(SLOTS, math.ceil(min(STRETCH, cap - elapsed) / (seconds / slots))))
    job.check_traffic(contender, steps, sent)
    step, seconds, accuracy, count = next((point for point in curve if point[2] >= goal), curve[-1])
    return {
        **harness.describe(contender),
        "reached": accuracy >= goal,
        "seconds": float(seconds),
        "steps": step,
        "accuracy": accuracy,
        "mb": float(count) / 1e6,
        "curve": curve,
    }


def load(job: Job, options: argparse.Namespace) -> data.Data:
    return data.load(
        "fashion-mnist", options.data_root, gather=lambda item: dict(enumerate(job.gather(item)))
    )


def shard_of(job: Job, dataset: data.Data, split: str, seed: int) -> tuple[Tensor, Tensor]:
    return in_memory(dataset.train, data.split(dataset.train.labels, split, job.size, seed)[job.rank])


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    dataset = load(job, options)
    judge = Judge(job, dataset, WIDTHS)
    for split in options.splits:
        shard = shard_of(job, dataset, split, options.seed)
        records: dict[type, float] = {}
        for contender in harness.chosen(CONTENDERS[split], options):
            kind = type(contender)
            if contender.family == "DDP":
                cap = options.ddp_cap
            else:
                cap = min(options.cap, records.get(kind, math.inf))
            torch.manual_seed(options.seed)
            contender.start(mlp(*WIDTHS))
            stream = batches(*shard, seed=options.seed * job.size + job.rank)
            row = race(job, contender, judge, stream, options.goal or GOALS[split], cap)
            contender.close()
            if row["reached"]:
                records[kind] = min(row["seconds"], records.get(kind, math.inf))
            yield {**row, "split": split}


def lead(whom: str, rows: list[Row], peers: list[Row]) -> str:
    """The peers' best time over gossip's. A peer that was cut off gives only a bound."""
    start = f"- Gossip's lead over {whom}"
    if not peers or not any(row["ours"] for row in rows):
        return f"{start}: not measured"
    ours = min((row["seconds"] for row in rows if row["ours"] and row["reached"]), default=None)
    if ours is None:
        return f"{start}: none, gossip did not reach the accuracy"
    best = min(peers, key=lambda row: row["seconds"])
    return f"{start}: {'' if best['reached'] else 'more than '}{best['seconds'] / ours:.2f}x"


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


def report(rows: list[Row], split: str, options: argparse.Namespace) -> None:
    goal = options.goal or GOALS[split]
    peers = [row for row in rows if not row["ours"]]
    findings = [lead("the fastest peer", rows, peers)]
    if split == IID:
        findings.append(lead("DDP", rows, [row for row in peers if row["family"] == "DDP"]))
    lines = (
        [
            row["label"],
            f"{row['seconds']:.1f} s" if row["reached"] else f"not reached in {row['seconds']:.1f} s",
            row["steps"],
            f"{row['accuracy']:.1f}",
            f"{row['mb']:.1f}",
        ]
        for row in rows
    )
    paragraphs = [
        f"MLP 784-500-500-10, batch {BATCH} a rank, SGD 0.03 with momentum 0.9, seed {options.seed}. "
        f"Accuracy is that of the mean of the ranks' models on all test images, every {EVERY} steps; "
        "averaging for it and evaluation are outside the clock and the byte count. A setting is cut off "
        "at the time cap, or once another setting of the same method has been faster.",
        reporting.table(
            ["contender", f"time to {goal:g} %", "steps", "accuracy, %", "MB sent by a rank"], lines
        ),
        "\n".join(findings),
    ]
    title = f"Time to {goal:g} % on Fashion-MNIST, {split}, {options.ranks} hosts at {options.rate}"
    reporting.publish(
        f"time_to_accuracy_{split.partition(':')[0]}", title, paragraphs, rows, plot(rows, goal)
    )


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


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--splits", nargs="+", choices=list(GOALS), default=list(GOALS), help="(both)")
    parser.add_argument("--goal", type=float, help="test accuracy in per cent (86 for iid, else 84)")
    parser.add_argument("--cap", type=float, default=30, help="seconds that a setting may train (30)")
    parser.add_argument("--ddp-cap", type=float, default=200, help="the same for plain DDP (200)")
    parser.add_argument("--rate", default="100mbit", help="of each link, as tc writes it (100mbit)")
    options = parse(parser)
    harness.check_contenders(
        [contender for split in options.splits for contender in CONTENDERS[split]], options
    )
    rows = harness.run(measure, options, ranks=options.ranks, rate=options.rate)
    for split in options.splits:
        if part := [row for row in rows if row["split"] == split]:
            report(part, split, options)


if __name__ == "__main__":
    main()
