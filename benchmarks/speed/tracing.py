"""What `trace=` adds to a step. Ranks exchange in every step of a small model, where it weighs the most.

Two copies of the training take turns, one with a trace. The file is written by a thread every few seconds,
which would fall into either's turn, so a write of the full file is timed apart and added.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from statistics import median

import torch
from torch import nn

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.contenders import mlp
from benchmarks.common.harness import Job, Row
from decentsgd.algorithms import Mean
from decentsgd.engine import tracing

METHODS = {
    "gossip": {},
    "gossip overlapped": {"overlap": True},
    "mean": {"algorithm": Mean(period=1)},
}
TURN = 10  # steps


def training(gossip: decentsgd.Gossip, model: nn.Module) -> Callable[[], float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, y = torch.randn(128, 784), torch.randint(10, (128,))

    def take_turn() -> float:
        start = time.perf_counter()
        for _ in range(TURN):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            gossip.step()
        gossip.finish()
        return (time.perf_counter() - start) / TURN

    return take_turn


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    for label, settings in METHODS.items():
        if not harness.wanted(label, options):
            continue
        path, models = job.folder / "trace.json", [mlp(784, 500, 500, 10) for _ in range(2)]
        with (
            decentsgd.Gossip(models[0], **settings) as plain,
            decentsgd.Gossip(models[1], trace=path, **settings) as traced,
        ):
            turns = [training(plain, models[0]), training(traced, models[1])]
            pairs = [[turn() for turn in turns] for _ in range(1 + options.turns)][1:]
            events = traced._trace._events
            events.extend(list(events) * (events.maxlen // len(events)))
            traced._trace.collect()
            start = time.thread_time()
            traced._trace._file.write()
            writing = (time.thread_time() - start) / tracing._WRITE_EVERY_S
        yield {
            "label": label,
            "step_ms": 1e3 * median(without for without, _ in pairs),
            "recording": median(with_trace / without for without, with_trace in pairs) - 1,
            "writing": writing,
        }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--turns", type=int, default=60, help=f"of {TURN} steps, for each copy (60)")
    options = parser.parse_args()
    harness.check_choice(list(METHODS), options)
    rows = harness.run(measure, options, ranks=2, one_host=True)
    lines = (
        [r["label"], f"{r['step_ms']:.2f}", f"{r['recording']:.2%}", f"{r['writing']:.2%}"] for r in rows
    )
    table = reporting.table(["method", "ms a step", "added by recording", "added by writing"], lines)
    reporting.publish("tracing", "The cost of a trace, on 2 ranks of one host", [table], rows)


if __name__ == "__main__":
    main()
