"""One of five ranks is always five times slower: the others' rate, the models' lag, and their sum.

Compute is a sleep, as if each rank had an accelerator, and each step then adds the same vector to the model.
So a model's value tells how many steps of the job it has taken in, and the sum that is due is known.
"""

import argparse
import time
from collections.abc import Callable, Iterator

import numpy as np
import torch

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.harness import Job, Row

RANKS, SLOWNESS, SLOW_RANK = 5, 5, 0
GRAPHS = ("complete", "ring")


class Trainee:
    def __init__(self, job: Job, options: argparse.Namespace) -> None:
        self.model = torch.nn.ParameterList([torch.zeros(options.parameters)])
        self.update = torch.linspace(1, 2, options.parameters)
        self._job = job
        self._compute_s = options.compute_ms / 1e3 * (SLOWNESS if job.rank == SLOW_RANK else 1)

    def train(self, step: Callable[[], object], go_on: Callable[[int, float], bool]) -> list[np.ndarray]:
        """For each rank, a row for the start and each step: the time, and the model's value from then."""
        self._job.barrier()
        trace = [(start := time.monotonic(), 0.0)]
        while go_on(len(trace) - 1, time.monotonic() - start):
            time.sleep(self._compute_s)
            self.model[0].data += self.update
            step()
            trace.append((time.monotonic(), self.model[0][0].item()))
        return self._job.gather(np.array(trace))

    def error_of_the_sum(self, steps: int) -> float:
        total = sum(self._job.gather(self.model[0].detach().double()))
        return (total / (steps * self.update.double()) - 1).abs().max().item()


def fast_rate(traces: list[np.ndarray]) -> float:
    """Steps a second of the slowest among the fast ranks."""
    return min((len(t) - 1) / (t[-1, 0] - t[0, 0]) for rank, t in enumerate(traces) if rank != SLOW_RANK)


def worst_lag(traces: list[np.ndarray]) -> float:
    """The widest gap at any time between two models, in what the mean model gains in a fast rank's step."""
    times = np.concatenate([trace[1:, 0] for trace in traces])
    values = [trace[np.maximum(np.searchsorted(trace[:, 0], times, "right") - 1, 0), 1] for trace in traces]
    steps = [len(trace) - 1 for trace in traces]
    return np.ptp(values, axis=0).max() / (np.mean(steps) / max(steps))


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    def in_time(_: int, seconds: float) -> bool:
        return seconds < options.seconds

    free = fast_rate(Trainee(job, options).train(tuple, in_time))
    yield {"label": "no communication", "rate": free, "share": 1.0}

    def row(label: str, trainee: Trainee, traces: list[np.ndarray]) -> Row:
        rate, error = fast_rate(traces), trainee.error_of_the_sum(sum(len(trace) - 1 for trace in traces))
        return {"label": label, "rate": rate, "share": rate / free, "lag": worst_lag(traces), "error": error}

    for graph in GRAPHS:
        trainee = Trainee(job, options)
        with decentsgd.AsyncGossip(trainee.model, graph) as gossip:
            traces = trainee.train(gossip.step, in_time)
        yield row(f"AsyncGossip, {graph}", trainee, traces)
    trainee, steps = Trainee(job, options), options.seconds / (SLOWNESS * options.compute_ms / 1e3)
    with decentsgd.Gossip(trainee.model, overlap=True) as in_step:
        traces = trainee.train(in_step.step, lambda taken, _: taken < steps)
    yield row("Gossip, complete, overlapped", trainee, traces)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="for each row (8)")
    parser.add_argument("--compute-ms", type=float, default=20, help="a fast rank's compute time (20)")
    parser.add_argument("--parameters", type=int, default=100_000, help="the model's size (100000)")
    options = parser.parse_args()
    if options.only or options.without:
        parser.error("this benchmark always runs all of its rows")
    rows = harness.run(measure, options, ranks=RANKS, one_host=True)
    columns = {"rate": ".1f", "share": ".1%", "lag": ".1f", "error": ".1e"}
    paragraphs = [
        f"{options.seconds:g} s for each row, on one host, with {options.parameters:,} parameters. Compute "
        f"sleeps for {options.compute_ms:g} ms, and {SLOWNESS} times as long on one rank.",
        reporting.table(
            [
                "method",
                "others' steps a second",
                "of their free rate",
                "worst lag, steps",
                "error of the sum",
            ],
            ([r["label"], *(format(r[k], f) if k in r else "" for k, f in columns.items())] for r in rows),
        ),
    ]
    reporting.publish("asynchronous", f"One slow rank among {RANKS}", paragraphs, rows)


if __name__ == "__main__":
    main()
