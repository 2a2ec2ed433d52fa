"""Keeping an eye on the ranks: where the time of each goes, and from that, what bounds the run."""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from decentsgd.comm.environment import host_identity
from decentsgd.comm.group import COLLECTIVE_TAG, ByteAllgather
from decentsgd.comm.mpi.group import MpiGroup
from decentsgd.cores import usable_cores
from decentsgd.engine.events import Event, Exchanged
from decentsgd.engine.stats import by_rank
from decentsgd.training.job import bounds
from decentsgd.training.job.bounds import Bound, Usage
from decentsgd.training.job.evaluation import condensed
from decentsgd.training.job.parts import Job

FIRST_LOOK_S, LATER_LOOKS_S = 5.0, 60.0
_PINGS = 4
_EAGER_BYTES = 2**16  # MPI announces a longer message and awaits the go-ahead, which makes three trips


class _Seen(NamedTuple):
    """What a rank tells the others."""

    rank: int
    trains: bool
    usage: Usage
    #: Since the look before.
    recent: Usage
    stats: dict[str, float]


class Watch:
    """Its figures begin with this start of the run. Constructing it and `look` are collective."""

    def __init__(self, job: Job) -> None:
        self._job, self._gossip = job, job.method.gossip
        # Virtual ranks take turns, and the ranks of one site or pipeline have no other to wait for.
        nodes = self._gossip.node_count if self._gossip else job.learner.replicas
        self._judges = nodes > 1 and not job.channel.group.in_one_process
        pings = self._judges and job.channel.size > 1
        self._latency_s, self._crowded = (self._ping(), self._is_crowded()) if pings else (0.0, False)
        self._on_mpi = isinstance(job.channel.group, MpiGroup)
        self._first_step, self._earlier = job.progress.step, self._tallied()
        self._transfer_s, self._trips, self._before = 0.0, 0, Usage(0, 0, 0)
        self._next_look = time.monotonic() + FIRST_LOOK_S
        self._overall: Bound | None = None
        if self._gossip:
            self._gossip.events.listeners.append(self._count)

    @property
    def wants_a_look(self) -> bool:
        is_asked = self._judges and self._job.channel.is_first and not self._job.options.asynchronous
        return is_asked and time.monotonic() > self._next_look

    def look(self, evaluates: bool, logs: bool) -> None:
        """Hear all ranks. Their stats go to the boards, and with an evaluation their times to the folder."""
        job, what = self._job, f"after step {self._job.progress.step}"
        logs = evaluates or (logs and bool(job.options.tensorboard or job.options.wandb))
        if job.progress.step == self._first_step or not (logs or self._judges):
            return
        usage, channel = self._usage(), job.channel
        trains = job.learner.replica in job.dealer.trainers
        mine = _Seen(job.members.name, trains, usage, usage.since(self._before), self._stats(usage))
        seen = condensed(channel, mine, lambda each: list(each.values()), what)
        if self._judges:
            self._overall = self._judge(seen, "usage")
            if max(sum(each.recent[:3]) for each in seen) > FIRST_LOOK_S / 2:  # fewer steps would mislead
                job.console.bound, self._before = str(self._judge(seen, "recent")), usage
                self._next_look = time.monotonic() + LATER_LOOKS_S
        if logs:
            channel.from_first(lambda: self._log(seen, evaluates), "while writing the logs")

    def verdict(self) -> list[str]:
        """The run's last words, as of the last look."""
        if self._overall is None:
            return []
        supported = self._gossip.algorithm.supports if self._gossip else ()
        return [bounds.explain(self._overall, self._job.options, supported, self._latency_s)]

    def _judge(self, seen: list[_Seen], which: str) -> Bound:
        if self._job.channel.group.elastic:
            return bounds.judge_alone(getattr(seen[0], which), int(seen[0].stats["slowest_peer"]))
        usages = self._usages([each for each in seen if each.trains], which)
        return bounds.judge(usages, self._crowded, in_step=not self._job.options.asynchronous)

    def _usages(self, seen: list[_Seen], which: str) -> dict[int, Usage]:
        usages = {each.rank: getattr(each, which) for each in seen}
        return usages if self._job.options.asynchronous else bounds.padded(usages)

    def _log(self, seen: list[_Seen], evaluates: bool) -> None:
        job = self._job
        if evaluates:
            job.folder.write_times(
                {"rank": rank, "compute_s": compute, "encoding_s": encoding, "waiting_s": waiting}
                for rank, (compute, encoding, waiting, *_) in self._usages(seen, "usage").items()
            )
        job.boards.log(job.progress.step, by_rank({each.rank: each.stats for each in seen}))

    def _stats(self, usage: Usage) -> dict[str, float]:
        if self._gossip:
            return self._gossip.stats()
        job = self._job
        steps = job.method.asynchronous.steps if job.method.asynchronous else job.progress.step
        return {"steps": steps, "bytes_sent": job.method.combiner.bytes_sent, "wait_seconds": usage.waiting}

    def _usage(self) -> Usage:
        job = self._job
        compute, stood = (now - then for now, then in zip(self._tallied(), self._earlier, strict=True))
        if self._gossip is None:
            trips = self._trips_of_baseline() * (job.progress.step - self._first_step)
            return Usage(compute, 0, stood, stood, self._latency_s * trips)
        counters = self._gossip.counters
        if job.channel.group.in_one_process:  # the tally counts the other ranks' turns
            stood = counters.wait_seconds
        elif job.options.stages > 1:  # a stage's waits for the next are a part of its replica's compute
            compute, stood = compute + stood - counters.wait_seconds, counters.wait_seconds
        encoding = min(counters.encode_seconds, stood)
        transfer = self._transfer_s or stood  # NCCL's transfers cannot be seen
        return Usage(compute, encoding, stood - encoding, transfer, self._latency_s * self._trips)

    def _tallied(self) -> tuple[float, float]:
        """This rank's seconds of compute and of standing still, in the whole run."""
        progress = self._job.progress
        lines = [*progress.own_history, vars(progress.tally)]
        lines = [line for line in lines if not math.isnan(line["comm_s"])]
        return sum(line["compute_s"] for line in lines), sum(line["comm_s"] for line in lines)

    def _count(self, event: Event) -> None:
        if isinstance(event, Exchanged):
            self._transfer_s += sum(wait.ended - wait.began for wait in event.waits)
            is_long = event.bytes >= _EAGER_BYTES * max(1, event.peers * event.trips)
            self._trips += event.trips * (3 if is_long and self._on_mpi else 1)

    def _trips_of_baseline(self) -> int:
        """DDP goes twice round a ring in a step. gloo awaits a go-ahead at each hop, unlike MPI's ping."""
        job = self._job
        if job.options.algorithm != "ddp":
            return 2
        return 2 * (job.channel.size - 1) * (2 if self._on_mpi and job.learner.device.type == "cpu" else 1)

    def _ping(self) -> float:
        """The seconds that one byte takes to the farthest rank. The first round only waits for all."""
        times = []
        for _ in range(1 + _PINGS):
            ByteAllgather(self._job.channel.group, 0, COLLECTIVE_TAG).read("at start-up")
            times.append(time.perf_counter())
        return min(self._job.channel.gather((times[-1] - times[0]) / _PINGS, "at start-up").values())

    def _is_crowded(self) -> bool:
        places = self._job.channel.gather((host_identity(), usable_cores()), "at start-up").values()
        hosts, cores = zip(*places, strict=True)
        return len(set(hosts)) == 1 and len(hosts) > len(set().union(*cores))
