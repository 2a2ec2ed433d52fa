"""Whether the DiLoCo baseline of `train` computes what torchft's does, on two test hosts."""

import argparse
import sys
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import Contender, LocalSGD, mlp
from benchmarks.common.diloco_peers import DiLoCo, TorchftDiLoCo
from benchmarks.common.harness import Job, Row

STEPS, PERIOD, OUTER = 60, 5, {"lr": 0.7, "momentum": 0.9}
REFERENCE = TorchftDiLoCo(period=PERIOD, **OUTER)
# Local SGD shows how large the gap to a different method is.
OTHERS = [DiLoCo(period=PERIOD, **OUTER), DiLoCo(period=PERIOD, bits=4, **OUTER), LocalSGD(period=PERIOD)]
ROUNDING = 1e-4


def way_gone(job: Job, contender: Contender) -> Tensor:
    torch.manual_seed(0)
    contender.start(model := mlp(20, 32, 4))
    start = parameters_to_vector(model.parameters()).detach()
    torch.manual_seed(1 + job.rank)
    for x in torch.randn(STEPS, 16, 20):
        contender.step(x, x[:, job.rank : job.rank + 4].argmax(1))
    way = parameters_to_vector(model.parameters()).detach() - start
    contender.close()
    return way


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    reference = way_gone(job, REFERENCE)
    for contender in harness.chosen(OTHERS, options):
        gap = float((way_gone(job, contender) - reference).norm() / reference.norm())
        yield {**harness.describe(contender), "gap": max(job.gather(gap))}


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.check_contenders(OTHERS, options)
    harness.require(REFERENCE)
    rows = harness.run(measure, options, ranks=2)
    paragraphs = [
        f"A 20-32-4 perceptron after {STEPS} steps with an outer step in {PERIOD}, each rank on its own "
        "labels. The gap is the distance to torchft's parameters, over the way that those have gone.",
        reporting.table(["contender", "gap"], ([row["label"], f"{row['gap']:.1e}"] for row in rows)),
    ]
    reporting.publish("diloco_check", "DiLoCo beside torchft's", paragraphs, rows)
    if any(not row["gap"] < ROUNDING for row in rows if row["family"] == "DiLoCo"):
        sys.exit("error: the two differ by more than rounding explains")


if __name__ == "__main__":
    main()
