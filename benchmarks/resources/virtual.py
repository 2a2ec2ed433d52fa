"""What virtual ranks cost: beside a plain loop over the models, and as their number grows.

python -m benchmarks.resources.virtual
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from benchmarks.common.reporting import table
from decentsgd import data, models, training
from decentsgd.graph_manager import build_schedule, load_graph


def train(ranks: int, steps: int, *flags: str) -> tuple[dict, float]:
    """The run's last line, and the seconds that a step of all ranks takes."""
    with tempfile.TemporaryDirectory() as out:
        assert training.run(["--virtual", ranks, "--steps", steps, "--out", out, *flags]) == 0
        line = json.loads(Path(out, "metrics.jsonl").read_text().splitlines()[-1])
    return line, line["elapsed_s"] / steps


def plain_loop(ranks: int, steps: int) -> float:
    """The same training with no framework: the models are rows of one matrix, which W multiplies."""
    sample, schedule = data.load("fashion-sample"), build_schedule(load_graph("complete", ranks))
    nets = [models.build("mlp", sample.shape, sample.classes) for _ in range(ranks)]
    rows = torch.stack([torch.nn.utils.parameters_to_vector(net.parameters()).detach() for net in nets])
    for net, row in zip(nets, rows, strict=True):
        torch.nn.utils.vector_to_parameters(row, net.parameters())
    optimizers = [torch.optim.SGD(net.parameters(), lr=0.03, momentum=0.9) for net in nets]
    batches = sample.train.batches(
        np.random.default_rng(0).integers(len(sample.train), size=(ranks * steps, 4))
    )
    mixed, ends = torch.empty_like(rows), []
    for t in range(steps):
        for net, optimizer in zip(nets, optimizers, strict=True):
            x, y = next(batches)
            cross_entropy(net(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        rows.copy_(torch.mm(torch.from_numpy(schedule.matrix(t)).float(), rows, out=mixed))
        ends.append(time.perf_counter())
    return float(np.median(np.diff(ends)))


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    line, ours_s = train(256, 100, "--model", "mlp", "--batch-size", "4")
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    plain_s = plain_loop(256, 8)
    rows = [
        [
            "256 ranks, mlp",
            f"{1e6 * ours_s / 256:.0f}",
            f"{line['test_acc']:.1f} %, {peak_gb:.2f} GB at most",
        ],
        [
            "a plain loop over them",
            f"{1e6 * plain_s / 256:.0f}",
            f"we run at {plain_s / ours_s:.2f} of its speed",
        ],
    ]
    each = {n: train(n, 40 * 1024 // n, "--task", "quadratic")[1] / n for n in (64, 1024)}
    rows += [
        [f"{n:,} ranks, quadratic", f"{1e6 * s:.0f}", f"{s / each[64]:.2f} of 64's"] for n, s in each.items()
    ]
    print(table(["run", "µs a rank and step", ""], rows))


if __name__ == "__main__":
    main()
