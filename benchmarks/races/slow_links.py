"""The time to each test accuracy from 84 to 87 % on skewed images, on 8 hosts at 10 Mbit/s.

    near      all links are alike, and add no delay
    distant   the hosts are 50 ms apart
    unequal   two of the hosts have only 1 Mbit/s

Every contender trains for the same time. The ranks first measure their links and a step, as `profile` does,
and one contender takes what it suggests. The peers' rates and momenta are those of quality/settings.py.
"""

import argparse
import itertools
import math
import os
import sys
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any, TypeVar

import networkx as nx
import torch

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.contenders import DDP, Given, LocalSGD, PowerSGD, all_reduce_bytes, mlp, model_bytes
from benchmarks.common.diloco_peers import TorchftDiLoCo
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import Hosts, Link
from benchmarks.races import judging, timed_run
from benchmarks.races.judging import EVERY, SKEWED, Judge, batches
from benchmarks.races.timed_run import Runner, time_to
from decentsgd import algorithms
from decentsgd.comm.channel import Channel
from decentsgd.profiling.advice import advise, mean_options
from decentsgd.profiling.layers import profile_layers
from decentsgd.profiling.links import measure_links

T = TypeVar("T")

WIDTHS = (784, 128, 10)
GOALS = (84, 85, 86, 87)
NETWORKS = {"near": "with no delay", "distant": "50 ms apart", "unequal": "a quarter ten times slower"}
BURST = "4kb"  # a link that may save up 128 kB would send a whole meeting at once, and so overlap it for free
QUEUE = "2s"  # so that an all-reduce loses no packets where seven hosts send to one
OURS, SUGGESTED = "decentsgd", "as profile suggests"
_NETWORK = "BENCHMARK_NETWORK"  # tells the ranks which of the networks they are on


def hosts_for(network: str, count: int, mbit: float) -> Hosts:
    slow = range(count * 3 // 4, count) if network == "unequal" else ()
    far = itertools.combinations(range(count), 2) if network == "distant" else ()
    rates = [f"{mbit / 10 if host in slow else mbit}mbit" for host in range(count)]
    return Hosts(count, rates, BURST, pairs=dict.fromkeys(far, Link(delay_ms=50)), queue=QUEUE)


def entered(family: str, lr_factor: float, traffic: float, delay: int, rule: Any = None) -> Runner:
    """Streamed, unless the delay is 0."""
    streaming = {"overlap": True, "delay": delay} if delay else {}
    contender = Given(
        family, f"traffic {traffic:g}, delay {delay}", algorithm=rule, traffic=traffic, **streaming
    )
    contender.ours = rule is None
    return Runner(contender, lr_factor)


def ours(traffic: float, delay: int) -> Runner:
    return entered(OURS, 1, traffic, delay)


def diloco(traffic: float, delay: int, momentum: float = 0.85) -> Runner:
    return entered("4-bit DiLoCo", 0.3, traffic, delay, algorithms.DiLoCo(momentum=momentum, bits=4))


def sparseloco(traffic: float, delay: int, period: int) -> Runner:
    return entered("SparseLoCo", 0.5, traffic, delay, algorithms.SparseLoCo(period, lr=2, beta=0.99))


def powersgd(traffic: float, delay: int, rank: int) -> Runner:
    return entered("PowerSGD", 0.3, traffic, delay, algorithms.PowerSGD(rank, lr=0.7, momentum=0.85))


def runners(network: str, suggested: dict[str, Any], with_slow_peers: bool) -> list[Runner]:
    """decentsgd has as many settings as its closest peer."""
    listed = {
        "near": [
            *(ours(0.01, 1), ours(0.005, 3)),
            *(diloco(0.01, 2), diloco(0.0064, 2), diloco(0.004, 4)),
            *(sparseloco(0.005, 2, 8), powersgd(0.007, 2, 8)),
        ],
        "distant": [
            *(ours(0.005, 0), ours(0.005, 4)),
            *(diloco(0.004, 0), diloco(0.004, 16, 0.8), diloco(0.0025, 24, 0.8)),
            *(sparseloco(0.005, 8, 16), powersgd(0.0025, 16, 8)),
        ],
        "unequal": [
            *(ours(0.0025, 8), ours(0.001, 16)),
            *(diloco(0.002, 0), diloco(0.002, 8), diloco(0.00127, 8)),
            *(sparseloco(0.001, 8, 32), powersgd(0.001, 8, 8)),
        ],
    }[network]
    slow_peers = [
        Runner(LocalSGD(period=32), 0.55, 128),
        Runner(TorchftDiLoCo(period=32, lr=0.7, momentum=0.75), 0.357, 128),
        Runner(PowerSGD(rank=1), 0.25, 24),
        Runner(DDP(fp16=True), 1, 4),
    ]
    return [Runner(Given(OURS, SUGGESTED, **suggested)), *listed, *(slow_peers if with_slow_peers else ())]


class FarJob(Job):
    """Off the clock, gloo's rings would spend seconds on latency in every pause."""

    @cached_property
    def group(self) -> Any:
        return decentsgd.init().group

    def gather(self, value: T) -> list[T]:
        return self.group.allgather(value)

    def barrier(self) -> None:
        self.gather(None)


def suggestion(job: FarJob, batch: tuple[torch.Tensor, torch.Tensor], link_seconds: float) -> dict[str, Any]:
    """The arguments of `Gossip` that `profile` would print. All ranks compute at once, as in training."""
    complete = nx.complete_graph(job.size)
    with closing(Channel(job.group)) as channel:
        links = measure_links(channel, complete, range(job.size), link_seconds)
    model = job.gather(profile_layers(mlp(*WIDTHS), *batch))[0]
    if for_the_mean := mean_options(links, model, 0):
        return for_the_mean
    return {"graph": links, **advise(complete, links, model.compute_s, model.values)}


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    torch.set_flush_denormal(True)  # the momentum of dead units would otherwise slow every contender down
    job, network = FarJob(**vars(job)), os.environ[_NETWORK]
    dataset = judging.load(job, options)
    judge = Judge(job, dataset, WIDTHS)
    shard = judging.shard_of(job, dataset, SKEWED, options.seed)
    # Where all links are alike, the few that are always measured will do.
    suggested = suggestion(job, next(batches(*shard, job.rank)), 45 if network == "unequal" else 0)
    for runner in runners(network, suggested, options.slow_peers):
        if harness.wanted(runner.contender.label, options):
            torch.manual_seed(options.seed)
            runner.contender.start(mlp(*WIDTHS))
            stream = batches(*shard, options.seed * job.size + job.rank)
            row = timed_run.run(job, runner, judge, stream, options.seconds, options.steps)
            runner.contender.close()
            ddp = row["steps"] * all_reduce_bytes(model_bytes(judge.model), job.size)
            yield row | {"share": 1e6 * row["mb"] / ddp, "suggested": repr(suggested)}


def line(row: Row) -> list[object]:
    times = (time_to(goal, row) for goal in GOALS)
    return [
        row["label"],
        *("not reached" if seconds == math.inf else f"{seconds:.1f} s" for seconds in times),
        f"{row['accuracy']:.2f} after {row['seconds']:.1f} s",
        row["steps"],
        f"{row['share']:.3%}",
    ]


def lead(what: str, first: list[Row], second: list[Row]) -> str:
    """For each goal, the best time in `second` over the best in `first`."""
    ratios = []
    for goal in GOALS:
        a, b = (min((time_to(goal, row) for row in rows), default=math.inf) for rows in (first, second))
        ratios.append(f"{goal} %: {f'{b / a:.2f}x' if max(a, b) < math.inf else 'not reached by both'}")
    return f"- {what}: {'; '.join(ratios)}"


def report(rows: list[Row], network: str, options: argparse.Namespace) -> None:
    own, peers = ([row for row in rows if row["ours"] == side] for side in (True, False))
    suggested = [row for row in own if SUGGESTED in row["label"]]
    header = ["contender", *(f"to {goal} %" for goal in GOALS), "final accuracy, %", "steps", "bytes"]
    paragraphs = [
        f"MLP 784-128-10, Dirichlet 0.1, batch 32 a rank, SGD with momentum 0.9, seed {options.seed}. "
        f"profile suggests `{rows[0]['suggested']}`. Bytes are the interfaces' count, as a share of DDP's.",
        reporting.table(header, map(line, rows)),
        lead("The fastest peer's time over decentsgd's", own, peers),
        lead("The time with profile's suggestion over decentsgd's best", own, suggested),
    ]
    title = f"A race on {options.ranks} hosts at {options.mbit:g} Mbit/s, {NETWORKS[network]}"
    reporting.publish(f"race_{network}", title, paragraphs, rows, judging.plot(rows, GOALS[-1]))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=["near", "distant"])
    parser.add_argument("--seconds", type=float, default=20, help="that a contender trains (20)")
    parser.add_argument("--steps", type=int, default=sys.maxsize, help="at most so many, for a quick check")
    parser.add_argument("--mbit", type=float, default=10, help="the rate of a fast host's link (10)")
    parser.add_argument("--slow-peers", action="store_true", help="also DDP, torchft and others on gloo")
    options = judging.parse(parser)
    if options.steps < EVERY:
        parser.error(f"--steps must be at least {EVERY}")
    for network in options.networks:
        harness.check_contenders(
            [each.contender for each in runners(network, {}, options.slow_peers)], options
        )
    for network in options.networks:
        hosts = hosts_for(network, options.ranks, options.mbit)
        rows = harness.run(measure, options, ranks=options.ranks, network=hosts, env={_NETWORK: network})
        report(rows, network, options)


if __name__ == "__main__":
    main()
