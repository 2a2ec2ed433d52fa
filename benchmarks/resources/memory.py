"""The resident memory that communication adds to a rank, in copies of the model, on two hosts."""

import argparse
import ctypes
import gc
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import DDP, Contender, DecentDP, Gossip, LocalSGD, Traffic, mlp, model_bytes
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import interface_bytes

CONTENDERS = [
    *(Gossip(bf16=bf16, overlap=overlap) for bf16 in (False, True) for overlap in (False, True)),
    *(Traffic(0.01, overlap=overlap) for overlap in (False, True)),
    DDP(),
    DDP(fp16=True),
    DecentDP(),
    LocalSGD(period=2),
]
STEPS = 3  # to warm up, and as many again to measure
TRAFFIC_STEPS = 14  # which span two rounds and an outer step


def status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(field))


def resident() -> int:
    """Resident bytes once everything unused has gone back to the system. Also starts a new peak."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS")


def footprint(job: Job, contender: Contender, width: int) -> tuple[int, int, int]:
    """Bytes held between steps, bytes at a step's peak, and the size of the model."""
    x, y = torch.randn(8, width), torch.randint(width, (8,))
    steps = TRAFFIC_STEPS if isinstance(contender, Traffic) else STEPS
    before = resident()
    torch.manual_seed(0)
    contender.start(mlp(*[width] * 17))
    job.barrier()
    counter = interface_bytes()
    for _ in range(steps):
        contender.step(x, y)
    resident()
    for _ in range(steps):
        contender.step(x, y)
    peak = status_bytes("VmHWM")
    contender.settle()
    held, size = resident(), model_bytes(contender.model)
    job.check_traffic(contender, 2 * steps, job.traffic_since(counter))
    contender.close()
    return held - before, peak - before, size


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    contenders = harness.chosen(CONTENDERS, options)
    for contender in contenders:  # so that nobody is charged for loading its code
        footprint(job, contender, width=64)
    footprint(job, Contender(), options.width)
    bare_held, bare_peak, size = footprint(job, Contender(), options.width)
    for contender in contenders:
        held, peak, _ = footprint(job, contender, options.width)
        held, peak = max(job.gather(held - bare_held)), max(job.gather(peak - bare_peak))
        yield {**harness.describe(contender), "held": held / size, "peak": peak / size, "model_bytes": size}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--width", type=int, default=1000, help="of the model's 16 square layers (1000)")
    options = parser.parse_args()
    harness.check_contenders(CONTENDERS, options)
    # With a fixed threshold, glibc returns every freed tensor to the system at once.
    rows = harness.run(measure, options, ranks=2, env={"MALLOC_MMAP_THRESHOLD_": "65536"})
    paragraphs = [
        f"Beyond what the same training takes without communication, for a model of "
        f"{rows[0]['model_bytes'] / 1e6:.0f} MB. Start-up is left out of the peak.",
        reporting.table(
            ["contender", "copies held between steps", "copies at a step's peak"],
            ([row["label"], f"{row['held']:.2f}", f"{row['peak']:.2f}"] for row in rows),
        ),
    ]
    figure = reporting.bars(rows, "held", "copies of the model held between steps")
    reporting.publish("memory", "Extra memory a rank, 2 hosts", paragraphs, rows, figure)


if __name__ == "__main__":
    main()
