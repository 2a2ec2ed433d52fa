"""Step rate when, in every step, one rank at random is held up for five compute times.

Compute is a sleep beside a small real model, as if each rank had an accelerator. With real compute on
shared cores, a straggler would hand its core to the others and hide the very delay being measured.
"""

import argparse
import time
from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import DDP, DecentDP, Gossip, LocalSGD, mlp
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import interface_bytes

CONTENDERS = [
    *(Gossip(every=every, overlap=overlap) for every in (1, 4) for overlap in (False, True)),
    DDP(),
    DecentDP(topology="one-peer-exp"),
    DecentDP(topology="ring"),
    LocalSGD(period=4),
]
DELAY = 5
WARM_UP = 3


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    stragglers = np.random.default_rng(options.seed).integers(job.size, size=options.steps)
    generator = torch.Generator().manual_seed(job.rank)
    x, y = torch.randn(32, 64, generator=generator), torch.randint(10, (32,), generator=generator)
    for contender in harness.chosen(CONTENDERS, options):
        torch.manual_seed(0)
        contender.start(mlp(64, 64, 10))
        job.barrier()
        counter = interface_bytes()
        for _ in range(WARM_UP):
            contender.step(x, y)
        job.barrier()
        start = time.perf_counter()
        for straggler in stragglers:
            time.sleep(options.compute_ms / 1e3 * (1 + DELAY * (straggler == job.rank)))
            contender.step(x, y)
        contender.settle()
        seconds = max(job.gather(time.perf_counter() - start))
        job.check_traffic(contender, WARM_UP + options.steps, job.traffic_since(counter))
        contender.close()
        yield {**harness.describe(contender), "rate": options.steps / seconds}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--ranks", type=int, default=8, choices=(2, 4, 8, 16), help="one on each host (8)")
    parser.add_argument("--steps", type=int, default=60, help="timed steps of each contender (60)")
    parser.add_argument("--compute-ms", type=float, default=20, help="one compute time (20)")
    parser.add_argument("--seed", type=int, default=0, help="picks the stragglers, the same for all (0)")
    options = parser.parse_args()
    harness.check_contenders(CONTENDERS, options)
    rows = harness.run(measure, options, ranks=options.ranks, rate="1gbit")
    rates = {row["label"]: row["rate"] for row in rows}
    findings = [
        reporting.finding(
            f"{label.capitalize()} in every step, over DDP's rate",
            reporting.ratio(rates.get(label), rates.get(DDP().label)),
        )
        for label in ("gossip", "gossip overlapped")
    ]
    paragraphs = [
        f"{options.steps} steps, until all ranks are done. Compute sleeps for {options.compute_ms:g} ms, "
        f"and in each step one rank sleeps {DELAY} times as long on top.",
        reporting.table(["contender", "steps a second"], ([label, f"{x:.1f}"] for label, x in rates.items())),
        "\n".join(findings),
    ]
    title = f"A random straggler, {options.ranks} hosts at 1gbit"
    reporting.publish("stragglers", title, paragraphs, rows, reporting.bars(rows, "rate", "steps a second"))


if __name__ == "__main__":
    main()
