"""Two balanced stages on two cores, against the unsplit model and torch.distributed.pipelining.

    python -m benchmarks.speed.pipeline

Every rank computes on one core of its own. The contenders take turns, step by step and in shuffled order, so
that a slow spell hits all alike, and each one's gradients are checked against the unsplit model's.
"""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.functional import mse_loss

from benchmarks.common import harness
from benchmarks.common.reporting import Row, finding, publish, table
from decentsgd.pipeline import Pipeline

STAGES, BLOCKS = 2, 8
WHOLE, PIECES = "unsplit, whole batch", "unsplit, micro-batches"
APART = "both stages at once, without messages"
OURS, THEIRS = "decentsgd 1F1B, MPI", "torch.distributed.pipelining 1F1B, gloo"

Contender = tuple[nn.Module, Callable[[], object]]  # this rank's layers, and what fills in their gradients


def contenders(job: harness.Job, options: argparse.Namespace) -> dict[str, Contender]:
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    count, width = options.microbatches, options.width
    x, y = torch.randn(2, count * options.rows, width, generator=torch.Generator().manual_seed(1))

    def model() -> nn.Sequential:
        torch.manual_seed(0)
        blocks = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(BLOCKS)
        )
        return nn.Sequential(*blocks)

    def own_stage() -> nn.Sequential:
        return model()[job.rank * BLOCKS // STAGES : (job.rank + 1) * BLOCKS // STAGES]

    def local(net: nn.Module, pieces: int) -> Contender:
        def backward() -> None:
            for inputs, targets in zip(x.chunk(pieces), y.chunk(pieces), strict=True):
                (mse_loss(net(inputs), targets) / pieces).backward()

        return net, backward

    def unsplit(pieces: int) -> Contender:
        return local(model(), pieces) if job.rank == 0 else (nn.Sequential(), lambda: None)

    def ours(schedule: str, backend: str) -> Contender:
        pipe = Pipeline(model(), STAGES, count, schedule, backend=backend, device="cpu")
        return pipe.module, lambda: pipe.train_step(x, y, mse_loss)

    def theirs() -> Contender:
        part = own_stage()
        stage = PipelineStage(part, job.rank, STAGES, torch.device("cpu"))
        schedule = Schedule1F1B(stage, count, loss_fn=mse_loss)
        return part, (lambda: schedule.step(x)) if job.rank == 0 else (lambda: schedule.step(target=y))

    return {
        WHOLE: unsplit(1),
        PIECES: unsplit(count),
        APART: local(own_stage(), count),
        OURS: ours("1f1b", "mpi"),
        "decentsgd 1F1B, gloo": ours("1f1b", "gloo"),
        "decentsgd GPipe, MPI": ours("gpipe", "mpi"),
        THEIRS: theirs(),
    }


def measure(job: harness.Job, options: argparse.Namespace) -> Iterator[Row]:
    field = contenders(job, options)
    seconds: dict[str, list[float]] = {label: [] for label in field}
    if hasattr(os, "sched_setaffinity"):
        # Otherwise a rank that wakes from a wait can land on the other's core. gloo's threads stay free.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[job.rank * len(cores) // STAGES]})
    for step in range(options.warm_up + options.steps):
        for label, (module, backward) in random.Random(step).sample(list(field.items()), len(field)):
            module.zero_grad()
            job.barrier()
            start = time.perf_counter()
            backward()
            seconds[label].append(max(job.gather(time.perf_counter() - start)))

    expected = job.gather({name: each.grad for name, each in field[WHOLE][0].named_parameters()})[0]
    for label, (module, _) in field.items():
        for name, parameter in module.named_parameters():
            error = float((parameter.grad - expected[name]).norm() / expected[name].norm())
            if label != APART and not error < 1e-3:
                raise RuntimeError(f"{label}: the gradient of {name} is off by {error:.2g} of its norm")
        low, median, high = statistics.quantiles(seconds[label][options.warm_up :], n=4)
        yield {"label": label, "ms": 1e3 * median, "low_ms": 1e3 * low, "high_ms": 1e3 * high}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--microbatches", type=int, default=8, help="micro-batches in a step (8)")
    parser.add_argument("--rows", type=int, default=256, help="rows in a micro-batch (256)")
    parser.add_argument("--width", type=int, default=512, help="width of the eight blocks (512)")
    parser.add_argument("--steps", type=int, default=40, help="timed steps (40)")
    parser.add_argument("--warm-up", type=int, default=2, help="untimed steps before them (2)")
    options = parser.parse_args()
    if options.only:
        parser.error("--only does not apply here: every contender is measured against the others")
    if options.steps < 2 or options.microbatches < STAGES:
        parser.error("--steps and --microbatches must be at least 2")
    rows = harness.run(measure, options, ranks=STAGES, one_host=True)

    ms = {row["label"]: row["ms"] for row in rows}
    unsplit = min(ms[WHOLE], ms[PIECES])
    stretch = (options.microbatches + STAGES - 1) / options.microbatches  # filling and draining
    limit, floor = stretch / STAGES, stretch * ms[APART] / unsplit
    lines = [
        (
            row["label"],
            f"{row['ms']:.1f}",
            f"{row['low_ms']:.1f} to {row['high_ms']:.1f}",
            f"{row['ms'] / unsplit:.3f}",
        )
        for row in rows
    ]
    findings = [
        finding(f"Time over the faster unsplit step's (the limit is {limit:.2f})", ms[OURS] / unsplit),
        finding("Time over torch.distributed.pipelining's", ms[OURS] / ms[THEIRS]),
    ]
    paragraphs = [
        f"Forward and backward through {BLOCKS} blocks of width {options.width}, in {options.microbatches} "
        f"micro-batches of {options.rows} rows; medians of {options.steps} steps.",
        table(["", "ms a step", "quartiles", "share of unsplit"], lines),
        f"With free messages and an even pace, these cores would allow a share of {floor:.2f}.",
        "\n".join(findings),
    ]
    publish("pipeline", "Pipeline stages", paragraphs, rows)


if __name__ == "__main__":
    main()
