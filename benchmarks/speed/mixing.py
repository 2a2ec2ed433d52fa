"""One step's mixing of ResNet-18 between two ranks on one host, beside gloo and a plain memory copy."""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.nn.utils import parameters_to_vector

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.harness import Job, Row
from benchmarks.speed.training_step import resnet18

GOSSIP, GLOO, COPY = LABELS = "gossip", "gloo all-reduce", "one memory copy"
WARM_UP = 3


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    model = resnet18()
    flat = parameters_to_vector(model.parameters()).detach()
    source, copy = flat.clone(), flat.clone()

    def all_reduce() -> None:
        # The sum alone, which favours gloo: a mean would need another pass over the buffer.
        dist.all_reduce(flat)

    with decentsgd.Gossip(model) as gossip:
        actions = {GOSSIP: gossip.step, GLOO: all_reduce, COPY: lambda: copy.copy_(source)}
        samples: dict[str, list[float]] = {label: [] for label in actions if harness.wanted(label, options)}
        for _ in range(WARM_UP + options.samples):
            flat.copy_(source)
            # Taking turns exposes all to the same drift, and none finds its own data still in the cache.
            for label, times in samples.items():
                job.comm.Barrier()
                start = time.perf_counter()
                with torch.no_grad():
                    actions[label]()
                times.append(time.perf_counter() - start)
    for label, times in samples.items():
        slower = [max(pair) for pair in zip(*job.gather(times[WARM_UP:]), strict=True)]
        yield {
            "label": label,
            "family": label,
            "ours": label == GOSSIP,
            "ms": 1e3 * statistics.median(slower),
        }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--samples", type=int, default=50, help="timed calls of each contender (50)")
    options = parser.parse_args()
    harness.check_choice(LABELS, options)
    rows = harness.run(measure, options, ranks=2, one_host=True)
    ours, gloo, copy = (reporting.least(rows, "ms", label) for label in LABELS)
    findings = [
        reporting.finding("Gossip's speed over gloo's", reporting.ratio(gloo, ours)),
        reporting.finding("Gossip's time over a copy's", reporting.ratio(ours, copy)),
    ]
    paragraphs = [
        f"Median of {options.samples} calls, on the slower rank. Both ranks make the copy at once.",
        reporting.table(["contender", "ms"], ([row["label"], f"{row['ms']:.2f}"] for row in rows)),
        "\n".join(findings),
    ]
    title = "Mixing ResNet-18, 2 ranks on one host"
    reporting.publish("mixing", title, paragraphs, rows, reporting.bars(rows, "ms", "ms a call"))


if __name__ == "__main__":
    main()
