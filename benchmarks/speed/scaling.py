"""How one step's mixing grows with the number of hosts and with the model, beside gloo's all-reduce."""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.contenders import all_reduce_bytes
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import interface_bytes
from decentsgd.plotting import pyplot

PIECE_BYTES = {"gossip": None, "gossip, 60 kB pieces": 60_000}
GLOO = "gloo all-reduce"
LABELS = (*PIECE_BYTES, GLOO)


@contextmanager
def mixer(label: str, size: int, comm: Any, group: dist.ProcessGroup) -> Iterator[tuple[Callable, float]]:
    """A function that mixes `size` bytes once, and the bytes that a rank has to send for it."""
    if label == GLOO:
        flat = torch.zeros(size // 4)
        yield lambda: dist.all_reduce(flat, group=group), all_reduce_bytes(size, comm.size)
    else:
        model = torch.nn.Linear(size // 4, 1, bias=False)
        with decentsgd.Gossip(model, piece_bytes=PIECE_BYTES[label], comm=comm) as gossip:
            yield gossip.step, size


def time_case(label: str, size: int, comm: Any, group: dist.ProcessGroup, steps: int) -> tuple[float, float]:
    """This rank's median seconds a step, and its bytes a step."""
    with mixer(label, size, comm, group) as (mix, payload):
        dist.barrier(group)
        counter = interface_bytes()
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            mix()
            dist.barrier(group)  # the step is over once the last packet has arrived everywhere
            times.append(time.perf_counter() - start)
        sent = (interface_bytes() - counter) / steps
    harness.check_traffic(label, payload, sent)
    return statistics.median(times), sent


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    small = 4 * round(options.mb * 1e6 / 4)
    for ranks in (count for count in (2, 4, 8, 16) if count <= job.size):
        inside = job.rank < ranks
        comm, group = job.comm.Split(int(inside)), dist.new_group(list(range(ranks)))
        for size in [small, 10 * small] if ranks in (2, job.size) else [small]:
            for label in (label for label in LABELS if harness.wanted(label, options)):
                result = time_case(label, size, comm, group, options.steps) if inside else None
                seconds, sent = zip(*job.gather(result)[:ranks], strict=True)
                yield {
                    "label": label,
                    "ranks": ranks,
                    "mb": size / 1e6,
                    "ms_per_mb": max(seconds) / size * 1e9,
                    "copies_sent": statistics.mean(sent) / size,
                }
        comm.Free()


def plot(rows: list[Row]) -> Any:
    figure, axes = pyplot().subplots(layout="constrained")
    for label, mb in dict.fromkeys((row["label"], row["mb"]) for row in rows):
        line = [(row["ranks"], row["ms_per_mb"]) for row in rows if (row["label"], row["mb"]) == (label, mb)]
        axes.plot(*zip(*line, strict=True), marker="o", label=f"{label}, {mb:g} MB")
    axes.set(xlabel="hosts", ylabel="ms a step for each MB of model", ylim=(0, None))
    axes.legend()
    return figure


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--ranks", type=int, default=16, choices=(2, 4, 8, 16), help="the most hosts (16)")
    parser.add_argument("--mb", type=float, default=2, help="the smaller model; the other is 10 times it (2)")
    parser.add_argument("--steps", type=int, default=7, help="timed steps of each case (7)")
    parser.add_argument("--rate", default="100mbit", help="of each link, as tc writes it (100mbit)")
    options = parser.parse_args()
    harness.check_choice(LABELS, options)
    rows = harness.run(measure, options, ranks=options.ranks, rate=options.rate)

    def spread(label: str, key: str) -> float | None:
        values = [row[key] for row in rows if row["label"] == label]
        return max(values) / min(values) if values else None

    findings = [
        reporting.finding(f"{label}, {name}", spread(label, key))
        for label in PIECE_BYTES
        for name, key in [("time per byte", "ms_per_mb"), ("bytes per rank", "copies_sent")]
    ]
    paragraphs = [
        f"Median of {options.steps} steps, on the slowest rank. Bytes are the interface's count. "
        "A ratio is the largest figure over the smallest.",
        reporting.table(
            ["contender", "hosts", "model, MB", "ms for each MB", "model copies sent by a rank"],
            (
                [
                    row["label"],
                    row["ranks"],
                    f"{row['mb']:g}",
                    f"{row['ms_per_mb']:.1f}",
                    f"{row['copies_sent']:.3f}",
                ]
                for row in rows
            ),
        ),
        "\n".join(findings),
    ]
    reporting.publish("scaling", f"Scaling, hosts at {options.rate}", paragraphs, rows, plot(rows))


if __name__ == "__main__":
    main()
