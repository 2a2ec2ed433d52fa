"""What distance adds to the step of a model as large as ResNet-18, on two hosts.

Most of the compute is a sleep, as if each rank had an accelerator. Every contender but the first sends about
a hundredth of DDP's bytes.
"""

import argparse
import time
from collections.abc import Iterator

import torch

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import Contender, Given, Traffic, mlp
from benchmarks.common.diloco_peers import DiLoCo
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import Hosts, Link, interface_bytes

CONTENDERS = [
    Contender(),
    Given("traffic 0.01 overlapped", "delay 3", traffic=0.01, overlap=True, delay=3),
    Traffic(0.01, overlap=True),
    Traffic(0.01),
    DiLoCo(period=13, lr=0.7, momentum=0.85, bits=4),
]
WARM_UP = 13  # steps, in which TCP opens its window


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    torch.set_flush_denormal(True)
    generator = torch.Generator().manual_seed(job.rank)
    x, y = torch.randn(4, 784, generator=generator), torch.randint(10, (4,), generator=generator)
    for contender in harness.chosen(CONTENDERS, options):
        torch.manual_seed(0)
        contender.start(mlp(784, options.width, options.width, 10))
        counter = interface_bytes()
        for steps in WARM_UP, options.steps:
            job.barrier()
            start = time.perf_counter()
            for _ in range(steps):
                time.sleep(options.sleep_ms / 1e3)
                contender.step(x, y)
            seconds = time.perf_counter() - start
        contender.settle()
        job.check_traffic(contender, WARM_UP + options.steps, job.traffic_since(counter))
        contender.close()
        yield {**harness.describe(contender), "ms": 1e3 * max(job.gather(seconds)) / options.steps}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--delays", type=float, nargs="+", default=[0, 50], help="one way, in ms (0 50)")
    parser.add_argument("--rate", default="100mbit", help="of the link, as tc writes it (100mbit)")
    parser.add_argument("--steps", type=int, default=39, help="timed steps of each contender (39)")
    parser.add_argument("--sleep-ms", type=float, default=100, help="added to each step's compute (100)")
    parser.add_argument("--width", type=int, default=3000, help="of the two hidden layers (3000)")
    options = parser.parse_args()
    harness.check_contenders(CONTENDERS, options)
    launches = [
        harness.run(measure, options, ranks=2, network=Hosts(2, options.rate, pairs={(0, 1): Link(None, ms)}))
        for ms in options.delays
    ]
    lines = (
        [rows[0]["label"], *(f"{row['ms']:.0f}" for row in rows)] for rows in zip(*launches, strict=True)
    )
    paragraphs = [
        f"The mean of {options.steps} steps in ms, of which {options.sleep_ms:g} are a sleep.",
        reporting.table(["contender", *(f"{ms:g} ms apart" for ms in options.delays)], lines),
    ]
    rows = [
        row | {"delay_ms": ms} for ms, found in zip(options.delays, launches, strict=True) for row in found
    ]
    reporting.publish("latency", f"A large model on two distant hosts at {options.rate}", paragraphs, rows)


if __name__ == "__main__":
    main()
