"""What `gossip.step()` costs one of 8 ranks on a CPU, at traffic=0.01 and overlapped, beside fused AdamW.

Times are the CPU time of all a rank's threads, without their waits in MPI. The first row is of 8 real ranks.
The others are of a lone rank, whose peers are absent, at two sizes of the model.
"""

import argparse
import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import nn

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.harness import Job, Row
from benchmarks.speed.lone_rank import RANKS, SETTINGS, lone_gossip, tied_gpt
from decentsgd.comm.mpi.waiting import Waiter

REAL, SMALL, LARGE = "7M on 8 ranks", "7M on a lone rank", "70M on a lone rank"
WARM_UP = 13  # two periods

Opener = Callable[[nn.Module, torch.optim.Optimizer], AbstractContextManager[decentsgd.Gossip]]


def ready_to_step(size: str, seed: int = 0) -> tuple[nn.Module, torch.optim.Optimizer]:
    """A model with gradients of this rank's own, and an optimizer that has its state already."""
    torch.manual_seed(seed)
    model = tied_gpt(size)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    optimizer.step()
    return model, optimizer


def peak_mb(reset: bool = False) -> float:
    if reset:
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def cost(size: str, open_gossip: Opener, steps: int, seed: int = 0) -> Row:
    """Gossip's hooks run inside the optimizer's step, and count as Gossip's."""
    model, optimizer = ready_to_step(size, seed)
    starts, ends, waits, until = list[float](), list[float](), list[float](), Waiter.until

    def timed_wait(*arguments: Any) -> None:
        start = time.thread_time()
        until(*arguments)
        waits.append(time.thread_time() - start)

    before = peak_mb(reset=True)
    optimizer.register_step_post_hook(lambda *_: ends.append(time.thread_time()))
    with mock.patch.object(Waiter, "until", timed_wait), open_gossip(model, optimizer) as gossip:
        optimizer.register_step_pre_hook(lambda *_: starts.append(time.thread_time()))
        for count in (WARM_UP, steps):
            del starts[:], ends[:], waits[:]
            start = time.process_time()
            for _ in range(count):
                optimizer.step()
                gossip.step()
            gossip._engine.model.loop.wait()
            total = time.process_time() - start
        adamw = sum(ends) - sum(starts)
        return {
            "ms": 1e3 * (total - adamw - sum(waits)) / steps,
            "adamw_ms": 1e3 * adamw / steps,
            "mb": peak_mb() - before,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
        }


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    def open_gossip(model: nn.Module, optimizer: torch.optim.Optimizer) -> decentsgd.Gossip:
        return decentsgd.Gossip(model, optimizer=optimizer, **SETTINGS)

    rows = job.gather(cost("7M", open_gossip, options.steps, job.rank))
    yield {"label": REAL} | {key: statistics.mean(row[key] for row in rows) for key in rows[0]}


def growth(small: Row | None, large: Row | None) -> list[str]:
    return [
        reporting.finding(f"{what}, the larger model's over the smaller's", reporting.ratio(*values))
        for key, what in (("parameters", "Parameters"), ("ms", "Time"), ("mb", "Memory"))
        for values in [(large and large[key], small and small[key])]
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=25, help="timed steps (25, which is four periods)")
    options = parser.parse_args()
    harness.check_choice([REAL, SMALL, LARGE], options)
    if options.steps < 1:
        parser.error("--steps must be at least 1")
    torch.set_num_threads(1)
    rows = harness.run(measure, options, ranks=RANKS, one_host=True) if harness.wanted(REAL, options) else []
    if labels := [label for label in (SMALL, LARGE) if harness.wanted(label, options)]:
        cost("0.7M", lone_gossip, 1)  # what is loaded only once must not count as the smaller model's memory
        rows += [{"label": label} | cost(label.split()[0], lone_gossip, options.steps) for label in labels]
    lines = (
        [row["label"], *(f"{x:.2f}" for x in (row["ms"], row["adamw_ms"], row["ms"] / row["adamw_ms"])), mb]
        for row in rows
        for mb in [round(row["mb"])]
    )
    by_label = {row["label"]: row for row in rows}
    paragraphs = [
        f"CPU time of a rank's threads, without waits in MPI; the mean of {options.steps} steps after "
        f"{WARM_UP}. Memory is what Gossip adds to the peak of the process.",
        reporting.table(["GPT", "`gossip.step()`, ms", "fused AdamW, ms", "ratio", "MB"], lines),
        "\n".join(growth(by_label.get(SMALL), by_label.get(LARGE))),
    ]
    reporting.publish("step_cost", "The cost of a step on a CPU", paragraphs, rows)


if __name__ == "__main__":
    main()
