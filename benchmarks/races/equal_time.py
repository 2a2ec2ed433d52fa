"""`traffic=0.01` against local SGD, PowerSGD and DiLoCo, on skewed images over very slow links.

decentsgd trains first, and its time is the measure: each peer then gets that long, and twice that long. A
run's cosine is fitted to the time that it has, so every contender ends at a rate of zero. Accuracy is taken
off the clock, as in time_to_accuracy.py.
"""

import argparse
import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import Contender, LocalSGD, PowerSGD, Traffic, mlp
from benchmarks.common.diloco_peers import DiLoCo, TorchftDiLoCo
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import interface_bytes
from benchmarks.quality.settings import WORKS
from benchmarks.races import time_to_accuracy
from benchmarks.races.time_to_accuracy import EVERY, SKEWED, Judge, batches

WIDTHS = (784, 128, 10)
STRETCH = 8 * EVERY  # steps between two pauses
# A link that may save up 128 kB would send a whole agreement at once, and so overlap it for free.
BURST = "4kb"


class Entry(NamedTuple):
    contender: Contender
    lr_factor: float  # on DDP's best rate
    times: tuple[int, ...] = (1, 2)  # multiples of decentsgd's time
    stretch: int = STRETCH  # fewer for a contender so slow that it would overrun its time


OURS = Entry(Traffic(0.01, overlap=True), 1)
PEERS = [
    Entry(DiLoCo(period=13, lr=0.7, momentum=0.85, bits=4), 0.3),
    Entry(PowerSGD(rank=1), 0.25),
    Entry(PowerSGD(rank=4), 0.5, (2,)),
    Entry(LocalSGD(period=16), 0.55),
    Entry(LocalSGD(period=32), 0.55, (2,)),
    Entry(TorchftDiLoCo(period=32, lr=0.7, momentum=0.75), 0.357),
]


def run(
    job: Job, entry: Entry, judge: Judge, stream: Iterator, allowed: float, most_steps: float, guess: int
) -> Row:
    """Train for `allowed` seconds or `most_steps`. Until the pace is known, the cosine is `guess` steps long.

    The curve holds (step, seconds, accuracy).
    """
    contender, curve = entry.contender, list[tuple[int, float, float]]()
    steps, elapsed, sent, angle, left = 0, 0.0, 0.0, 0.0, min(most_steps, guess)
    every = min(EVERY, entry.stretch)
    while left > every / 2:
        slots = round(min(left, entry.stretch) / every)
        turn = (math.pi - angle) / max(left, slots * every)
        job.barrier()
        counter, start, marks = interface_bytes(), time.perf_counter(), []
        for slot in range(slots):
            for x, y in itertools.islice(stream, every):
                rate = WORKS["images"].lr * entry.lr_factor * (1 + math.cos(angle)) / 2
                contender.optimizer.param_groups[0]["lr"], angle = rate, angle + turn
                contender.step(x, y)
            judge.keep(slot, contender.model)
            marks.append(time.perf_counter() - start)
        contender.settle()
        seconds = max(job.gather(time.perf_counter() - start))
        sent += job.traffic_since(counter)
        for mark, accuracy in zip(np.max(job.gather(marks), axis=0), judge.accuracies(slots), strict=True):
            steps += every
            curve.append((steps, elapsed + float(mark), accuracy))
        elapsed += seconds
        left = min(most_steps - steps, (allowed - elapsed) * steps / elapsed) if left > entry.stretch else 0
    job.check_traffic(contender, steps, sent)
    figures = {"steps": steps, "seconds": elapsed, "accuracy": curve[-1][2], "mb": sent / 1e6}
    return {**harness.describe(contender), **figures, "curve": curve}


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    torch.set_flush_denormal(True)  # the momentum of dead units would otherwise slow every contender down
    dataset = time_to_accuracy.load(job, options)
    judge = Judge(job, dataset, WIDTHS)
    shard = time_to_accuracy.shard_of(job, dataset, SKEWED, options.seed)

    def fresh(entry: Entry, allowed: float, most_steps: float = math.inf) -> Row:
        torch.manual_seed(options.seed)
        entry.contender.start(mlp(*WIDTHS))
        stream = batches(*shard, options.seed * job.size + job.rank)
        row = run(job, entry, judge, stream, allowed, most_steps, options.steps)
        entry.contender.close()
        return row | {"to_goal": time_to(options.goal, row)}

    yield (ours := fresh(OURS, options.cap, options.steps) | {"given": 1})
    for entry in PEERS:
        for given in entry.times if harness.wanted(entry.contender.label, options) else ():
            yield fresh(entry, given * ours["seconds"]) | {"given": given}


def time_to(accuracy: float, row: Row) -> float | None:
    return next((seconds for _, seconds, reached in row["curve"] if reached >= accuracy), None)


def line(row: Row, ours: Row) -> list[object]:
    times = row["to_goal"], time_to(ours["accuracy"], row)
    return [
        row["label"],
        f"{row['given']}x, {row['seconds']:.1f} s",
        row["steps"],
        f"{row['accuracy']:.2f}",
        *("not reached" if seconds is None else f"{seconds:.1f} s" for seconds in times),
        f"{row['mb']:.1f}",
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=1400, help="that decentsgd takes (1400)")
    parser.add_argument("--cap", type=float, default=22, help="it takes fewer to end in these seconds (22)")
    parser.add_argument("--goal", type=float, default=86, help="test accuracy in per cent (86)")
    parser.add_argument("--rate", default="10mbit", help="of each link, as tc writes it (10mbit)")
    options = time_to_accuracy.parse(parser)
    if options.steps < EVERY:
        parser.error(f"--steps must be at least {EVERY}")
    harness.check_contenders([entry.contender for entry in (OURS, *PEERS)], options)
    rows = harness.run(measure, options, ranks=options.ranks, rate=options.rate, burst=BURST)
    header = ["contender", "time given", "steps", "final accuracy, %", f"time to {options.goal:g} %"]
    paragraphs = [
        f"MLP 784-128-10, Dirichlet 0.1, batch 32 a rank, SGD with momentum 0.9, seed {options.seed}. "
        "Bytes are the interface's count.",
        reporting.table(
            [*header, "time to decentsgd's final accuracy", "MB sent by a rank"],
            (line(row, rows[0]) for row in rows),
        ),
    ]
    curves = [row | {"label": f"{row['label']}, {row['given']}x"} for row in rows]
    title = f"A race on skewed images, {options.ranks} hosts at {options.rate}"
    reporting.publish("race", title, paragraphs, rows, time_to_accuracy.plot(curves, options.goal))


if __name__ == "__main__":
    main()
