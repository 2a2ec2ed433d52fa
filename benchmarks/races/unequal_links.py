"""Races to a test accuracy on skewed images, over links that are unequal or far apart.

    unequal   8 hosts at 10 Mbit/s, but two of them at 1 Mbit/s
    distant   8 hosts at 10 Mbit/s, 50 ms apart

The ranks first measure their links and a step, as `profile` does, and one contender takes what it suggests.
All other settings were chosen for each network beforehand, on seeds from 100 up. A run's cosine is as long
as its steps, or is fitted to the cap where they would take longer. Accuracy is taken off the clock.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import networkx as nx
import torch

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.contenders import DDP, Contender, Given, mlp, model_bytes
from benchmarks.common.diloco_peers import DiLoCo
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import Hosts, Link
from benchmarks.races import equal_time, time_to_accuracy
from benchmarks.races.equal_time import WIDTHS, Entry
from benchmarks.races.time_to_accuracy import EVERY, SKEWED, SLOTS, Judge, batches
from decentsgd.algorithms import Outer
from decentsgd.comm.channel import Channel
from decentsgd.profiling.advice import advise
from decentsgd.profiling.links import measure_links

T = TypeVar("T")

GOALS = (84, 85)
STRETCH = SLOTS * EVERY
QUEUE = "2s"  # so that an all-reduce loses no packets where seven hosts send to one
SUGGESTED = "as profile suggests"


class Runner(NamedTuple):
    contender: Contender
    lr_factor: float
    steps: int
    stretch: int = STRETCH


class Course(NamedTuple):
    title: str
    hosts: Callable[[int, float], Hosts]
    #: From the measured graph and the suggested arguments.
    runners: Callable[[nx.Graph, dict[str, Any]], list[Runner]]
    link_seconds: float


def unequal_hosts(count: int, mbit: float) -> Hosts:
    rates = [f"{mbit / 10 if host >= 0.75 * count else mbit}mbit" for host in range(count)]
    return Hosts(count, rates, equal_time.BURST, queue=QUEUE)


def distant_hosts(count: int, mbit: float) -> Hosts:
    pairs = dict.fromkeys(itertools.combinations(range(count), 2), Link(delay_ms=50))
    return Hosts(count, f"{mbit}mbit", equal_time.BURST, pairs=pairs, queue=QUEUE)


def unequal_runners(graph: nx.Graph, suggested: dict[str, Any]) -> list[Runner]:
    narrow = {"wire": "diff2", "overlap": True}
    aware = {"graph": graph, "comm_seconds": 0.012, "outer": Outer(0.7, 0.8, every=60), "drift": 0.02}
    even = {"traffic": 0.0025, "budget": 1 / 26, "outer": Outer(0.7, 0.8), "drift": 0.2}
    return [
        Runner(Given("link-aware", SUGGESTED, graph=graph, **suggested), 1, 2600),
        Runner(Given("link-aware", "tuned", delay=8, **narrow, **aware), 0.3, 1300),
        Runner(Given("one-peer", "tuned", delay=4, **narrow, **even), 1, 1500),
        Runner(DiLoCo(period=64, lr=0.7, momentum=0.85, bits=4), 0.3, 1400),
        Runner(DiLoCo(period=100, lr=0.7, momentum=0.85, bits=4), 0.3, 1800),
        Runner(DiLoCo(period=100, lr=0.9, momentum=0.7), 0.45, 1400, 200),
        Runner(DDP(fp16=True), 1, 600, 3),
    ]


def distant_runners(graph: nx.Graph, suggested: dict[str, Any]) -> list[Runner]:
    settings = {"traffic": 0.02, "wire": "diff2", "overlap": True, "outer": Outer(0.7, 0.8)}
    local = DiLoCo(period=32, lr=1, momentum=0)  # two trips, where gloo's ring would take fourteen
    local.family = "local SGD"
    return [
        Runner(Given("one-peer", SUGGESTED, **suggested), 1, 1100),
        Runner(Given("one-peer", "tuned", budget=1 / 16, delay=16, drift=0.1, **settings), 1, 1400),
        Runner(DiLoCo(period=32, lr=0.7, momentum=0.85, bits=4), 0.3, 900),
        Runner(DiLoCo(period=40, lr=0.7, momentum=0.85, bits=4), 0.3, 1100),
        Runner(DiLoCo(period=64, lr=0.7, momentum=0.85), 0.3, 1500),
        Runner(local, 0.55, 1500),
        Runner(DDP(fp16=True), 1, 600, 6),
    ]


COURSES = {
    "unequal": Course("a quarter of them ten times slower", unequal_hosts, unequal_runners, 45),
    "distant": Course("50 ms apart", distant_hosts, distant_runners, 15),
}


class FarJob(Job):
    """Off the clock, gloo's rings would spend seconds on latency in every pause."""

    @cached_property
    def group(self) -> Any:
        return decentsgd.init().group

    def gather(self, value: T) -> list[T]:
        return self.group.allgather(value)

    def barrier(self) -> None:
        self.gather(None)


def step_seconds(job: Job, stream: Iterator) -> float:
    """While all ranks compute, since they may share cores."""
    (alone := Contender()).start(mlp(*WIDTHS))
    for steps in 10, 200:
        job.barrier()
        start = time.perf_counter()
        for x, y in itertools.islice(stream, steps):
            alone.step(x, y)
    return max(job.gather(time.perf_counter() - start)) / steps


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    torch.set_flush_denormal(True)  # the momentum of dead units would otherwise slow every contender down
    job, course = FarJob(**vars(job)), COURSES[options.network]
    dataset = time_to_accuracy.load(job, options)
    judge = Judge(job, dataset, WIDTHS)
    shard = time_to_accuracy.shard_of(job, dataset, SKEWED, options.seed)
    complete = nx.complete_graph(job.size)
    with closing(Channel(job.group)) as channel:
        graph = measure_links(channel, complete, range(job.size), course.link_seconds)
    step_s = step_seconds(job, batches(*shard, job.rank))
    suggested = advise(complete, graph, step_s, model_bytes(judge.model) // 4)
    found = {"step_ms": 1000 * step_s, "suggested": suggested, "links": list(graph.edges(data=True))}
    for contender, lr_factor, steps, stretch in course.runners(graph, suggested):
        if harness.wanted(contender.label, options):
            torch.manual_seed(options.seed)
            contender.start(mlp(*WIDTHS))
            stream, steps = batches(*shard, options.seed * job.size + job.rank), min(steps, options.steps)
            entry = Entry(contender, lr_factor, stretch=stretch)
            row = equal_time.run(job, entry, judge, stream, options.cap, steps, steps)
            contender.close()
            yield row | found


def line(row: Row) -> list[object]:
    times = (equal_time.time_to(goal, row) for goal in GOALS)
    return [
        row["label"],
        *("not reached" if seconds is None else f"{seconds:.1f} s" for seconds in times),
        f"{row['accuracy']:.2f} after {row['seconds']:.1f} s",
        row["steps"],
        f"{row['mb']:.1f}",
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("network", choices=list(COURSES))
    parser.add_argument("--cap", type=float, default=35, help="seconds that a contender may train (35)")
    parser.add_argument("--steps", type=int, default=sys.maxsize, help="at most so many, for a quick check")
    parser.add_argument("--mbit", type=float, default=10, help="the rate of a fast host's link (10)")
    options = time_to_accuracy.parse(parser)
    if options.steps < EVERY or options.ranks < 4:
        parser.error(f"a race needs at least {EVERY} --steps and 4 --ranks")
    course = COURSES[options.network]
    harness.check_contenders([each.contender for each in course.runners(nx.path_graph(2), {})], options)
    rows = harness.run(
        measure, options, ranks=options.ranks, network=course.hosts(options.ranks, options.mbit)
    )
    header = ["contender", *(f"time to {goal} %" for goal in GOALS), "final accuracy, %", "steps"]
    paragraphs = [
        f"MLP 784-128-10, Dirichlet 0.1, batch 32 a rank, SGD with momentum 0.9, seed {options.seed}. "
        f"A step's compute took {rows[0]['step_ms']:.1f} ms, and profile suggests `{rows[0]['suggested']}`.",
        reporting.table([*header, "MB sent by a rank"], map(line, rows)),
    ]
    title = f"A race on {options.ranks} hosts at {options.mbit:g} Mbit/s, {course.title}"
    reporting.publish(f"race_{options.network}", title, paragraphs, rows)


if __name__ == "__main__":
    main()
