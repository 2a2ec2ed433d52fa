"""One contender's run in a race: it trains for a given time, with a cosine rate that is fitted to that time.

Accuracy is taken off the clock, as in judging.py.
"""

import itertools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.common import harness
from benchmarks.common.contenders import Contender
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import interface_bytes
from benchmarks.quality.settings import WORKS
from benchmarks.races.judging import EVERY, SLOTS, Judge

_GUESS = 1500  # steps in the cosine, until the pace is known


class Runner(NamedTuple):
    contender: Contender
    lr_factor: float = 1  # on DDP's best rate
    stretch: int = SLOTS * EVERY  # the most steps between two pauses; few for a very slow contender


def run(job: Job, runner: Runner, judge: Judge, stream: Iterator, allowed: float, most_steps: int) -> Row:
    """Train for `allowed` seconds or `most_steps`. The curve holds (step, seconds, accuracy)."""
    contender, curve = runner.contender, list[tuple[int, float, float]]()
    steps, elapsed, sent, angle, left = 0, 0.0, 0.0, 0.0, float(min(most_steps, _GUESS))
    every = min(EVERY, runner.stretch)
    stretch = max(every, runner.stretch // 4)  # the first is short, since it finds the pace
    while left > every / 2:
        slots = round(min(left, stretch) / every)
        turn = (math.pi - angle) / max(left, slots * every)
        job.barrier()
        counter, start, marks = interface_bytes(), time.perf_counter(), []
        for slot in range(slots):
            for x, y in itertools.islice(stream, every):
                rate = WORKS["images"].lr * runner.lr_factor * (1 + math.cos(angle)) / 2
                contender.optimizer.param_groups[0]["lr"], angle = rate, angle + turn
                contender.step(x, y)
            judge.keep(slot, contender.model)
            marks.append(time.perf_counter() - start)
        contender.settle()
        seconds = max(job.gather(time.perf_counter() - start))
        sent += job.traffic_since(counter)
        for mark, accuracy in zip(np.max(job.gather(marks), axis=0), judge.accuracies(slots), strict=True):
            steps += every
            curve.append((steps, elapsed + float(mark), accuracy))
        elapsed += seconds
        left = min(most_steps - steps, (allowed - elapsed) * steps / elapsed) if left > stretch else 0
        stretch = runner.stretch
    job.check_traffic(contender, steps, sent)
    figures = {"steps": steps, "seconds": elapsed, "accuracy": curve[-1][2], "mb": sent / 1e6}
    return {**harness.describe(contender), **figures, "curve": curve}


def time_to(accuracy: float, row: Row) -> float:
    """Infinite if it was never reached."""
    return next((seconds for _, seconds, reached in row["curve"] if reached >= accuracy), math.inf)
