"""A rank's figures, from the engine's events. They send nothing, and never wait for a GPU."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from decentsgd.comm import devices, timing
from decentsgd.engine.events import Event, Exchanged, Landed, MembersChanged, Sent
from decentsgd.engine.slices import Slice

_FADING = 0.98  # with each exchange, of what is remembered of earlier waits
_NOTICEABLE = 0.05  # of the time. A peer that cost less is not named
_SAMPLE = 8192  # values of a slice
_SAMPLE_EVERY = 7  # steps. A prime, so that it does not always meet the same round of a schedule


class Counters:
    def __init__(self) -> None:
        self.bytes_sent = 0
        #: How long training has stood still for exchanges, and how much of that was not for their messages.
        self.wait_seconds = self.encode_seconds = 0.0
        self._disagreements: dict[int, float] = {}  # by slice, the latest
        self._blame = defaultdict[int, float](float)
        self._recent_seconds, self._last_landing = 0.0, timing.now()
        self._landings = deque[Landed]()  # that a GPU has yet to reach
        self._late = devices.LateReads()

    def figures(self) -> dict[str, float]:
        self._update()
        blame = {timing.NOBODY: _NOTICEABLE * self._recent_seconds} | self._blame
        return {
            "bytes_sent": self.bytes_sent,
            "wait_seconds": self.wait_seconds,
            "slowest_peer": max(blame, key=blame.__getitem__),
            "disagreement": math.fsum(self._disagreements.values()),
        }

    def count(self, event: Event) -> None:
        if isinstance(event, Sent | Exchanged):
            self.bytes_sent += event.bytes
        elif isinstance(event, Landed):
            self._landings.append(event)
            if (estimate := event.exchange.disagreement) is not None:
                self._late.add(estimate, partial(self._disagreements.__setitem__, event.slice))
            self._update()
        elif isinstance(event, MembersChanged):
            self._blame.clear()

    def _update(self) -> None:
        """Take in what has come from a GPU by now."""
        self._late.deliver()
        while self._landings and (isinstance(ended := self._landings[0].ended, float) or ended.query()):
            _, exchange, began, _ = self._landings.popleft()
            self._count_stall(devices.seconds_between(began, ended), exchange)

    def _count_stall(self, seconds: float, exchange: Exchanged) -> None:
        """The peers are blamed only for as much of their lateness as compute did not hide."""
        transfers = sum(wait.ended - wait.began for wait in exchange.waits)
        self.wait_seconds += seconds
        if exchange.waits:  # NCCL's cannot be seen from the host
            self.encode_seconds += max(0.0, seconds - transfers)
        before, self._last_landing = self._last_landing, timing.now()
        self._recent_seconds = _FADING * self._recent_seconds + self._last_landing - before
        for peer in self._blame:
            self._blame[peer] *= _FADING
        for began, ended, peer in exchange.waits:
            if peer != timing.NOBODY and ended > began:
                self._blame[peer] += (ended - began) * min(1.0, seconds / transfers)


def by_rank(stats: Mapping[int, Mapping[str, float]]) -> dict[str, float]:
    """The ranks' figures under names such as wait_seconds/rank_3, which loggers sort into sections."""
    return {f"{name}/rank_{rank}": value for rank, own in stats.items() for name, value in own.items()}


class Sampler:
    """Now and then, estimates the disagreement over a slice from how far an exchange moves a sample of it.

    The exact mean moves a rank by its distance from the mean, and gossip by a known share of that. An outer
    step may overshoot. But ranks are on average no farther from their mean than from any other common point,
    so the distance from the last common model is an upper limit.
    """

    def __init__(self, slices: Sequence[Slice], buffers: Sequence[Tensor]) -> None:
        # A rank of a site carries only some slices, which must stand for the others too.
        self._scale = sum(map(len, buffers)) / (sum(part.stop - part.start for part in slices) or 1)
        self._due: dict[Slice, int] = {}

    @contextmanager
    def watching(
        self, x: Tensor, part: Slice, report: Exchanged, reach: Callable[[], float], to_change: bool = False
    ) -> Iterator[None]:
        """`reach` is as in `Exchange`. With `to_change`, the block replaces x by its movement."""
        due = len(x) and not 0 < self._due.get(part, 0) - report.step <= _SAMPLE_EVERY
        if not (due and (share := reach())):
            yield
            return
        self._due[part] = report.step + _SAMPLE_EVERY
        stride = len(x) // _SAMPLE | 1  # odd, so that it does not run down a column of a matrix
        where = slice(report.step % stride, None, stride)
        before = x[where].to(torch.promote_types(x.dtype, torch.float32), copy=True)
        theta = part.state.get("theta")
        limit = (
            (before - theta[where]).norm() if isinstance(theta, Tensor) and theta.shape == x.shape else None
        )
        yield
        moved = (x[where].to(before.dtype) if to_change else before - x[where]).norm()
        moved = moved if limit is None else moved.minimum(limit)
        report.disagreement = moved.square() * (self._scale * len(x) / len(before) / share)
