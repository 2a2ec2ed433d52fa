"""How many models cross the link between two sites in a round, by the interface's counter.

Each site is one test host with four ranks, whose own traffic never reaches the interface.
"""

import argparse
from collections.abc import Iterator

import torch

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import DDP, Given, mlp, model_bytes
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import Hosts, interface_bytes

WIDTHS = (784, 500, 500, 10)
CONTENDERS = [
    Given("sites", "float32", site="host"),
    Given("sites", "float32, overlapped", site="host", overlap=True),
    Given("sites", "diff4", site="host", wire="diff4"),
    Given("one-peer on the ranks", "float32"),
    DDP(),
]


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    x, y = torch.randn(8, WIDTHS[0]), torch.randint(WIDTHS[-1], (8,))
    for contender in harness.chosen(CONTENDERS, options):
        torch.manual_seed(0)
        contender.start(model := mlp(*WIDTHS))
        job.barrier()
        counter = interface_bytes()
        for _ in range(options.rounds):
            contender.step(x, y)
        contender.settle()
        job.barrier()
        models = job.gather((interface_bytes() - counter) / options.rounds / model_bytes(model))
        contender.close()
        yield harness.describe(contender) | {"there": models[0], "back": models[-1]}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="one in each step (12)")
    parser.add_argument("--site-ranks", type=int, default=4, help="in each site (4)")
    options = parser.parse_args()
    harness.check_contenders(CONTENDERS, options)
    rows = harness.run(measure, options, ranks=2 * options.site_ranks, network=Hosts(2, "1gbit"))
    lines = ([row["label"], f"{row['there']:.3f}", f"{row['back']:.3f}"] for row in rows)
    paragraphs = [
        f"MLP 784-500-500-10, the mean of {options.rounds} rounds. Headers and acknowledgements count.",
        reporting.table(["contender", "float32 models a round from site 0", "from site 1"], lines),
    ]
    reporting.publish("site_traffic", f"2 sites of {options.site_ranks} ranks", paragraphs, rows)


if __name__ == "__main__":
    main()
