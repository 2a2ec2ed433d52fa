"""A group of virtual ranks. A message is one copy, made when its send and its receive meet."""

from __future__ import annotations

import pickle
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from decentsgd.comm import serialization, timing
from decentsgd.comm.group import TIMEOUT_S, Group, Memory, Message, Transfer, ranks_by_colour
from decentsgd.comm.local.scheduler import Scheduler
from decentsgd.comm.worker import Worker

T = TypeVar("T")


class LocalTransfer(Transfer):
    complete = False
    fits = True

    def done(self) -> bool:
        return self.complete


class _Collective:
    """One collective call. The last rank to arrive works out its outcome."""

    def __init__(self, shared: SharedState, function: Callable[[list[Any]], Any]) -> None:
        self._shared, self._function = shared, function
        self._values: dict[int, Any] = {}
        self._outcome: Future[Any] = Future()
        self._last = 0.0, timing.NOBODY  # when the last rank came by its own clock, and which that was

    def arrive(self, rank: int, value: Any) -> bool:
        self._values[rank] = value
        self._last = max(self._last, (timing.now(), self._shared.job_ranks[rank]))
        if len(self._values) < len(self._shared.job_ranks):
            return False
        came = timing.now()
        try:
            self._outcome.set_result(self._function([value for _, value in sorted(self._values.items())]))
        except Exception as error:
            self._outcome.set_exception(error)
        self._shared.scheduler.trim_memory()
        timing.set_clock(came)  # that was work for all ranks, and must not make this one look slow
        for job_rank in self._shared.job_ranks:
            self._shared.scheduler.wake(job_rank)
        return True

    def result(self, what: str, timeout: float | None = None) -> Any:
        ranks, began = self._shared.job_ranks, timing.now()
        self._shared.scheduler.wait_until(
            self._outcome.done, lambda: ((r for k, r in enumerate(ranks) if k not in self._values), what)
        )
        came, last = self._last
        timing.catch_up(came)
        timing.note(timing.Wait(began, max(began, came), last))
        return self._outcome.result()


class SharedState:
    """What the ranks of one group share."""

    def __init__(self, scheduler: Scheduler, job_ranks: Sequence[int]) -> None:
        self.scheduler = scheduler
        self.job_ranks = job_ranks
        self.members = list(range(len(job_ranks)))
        #: By (source, target, tag): the sends that no receive has met, or else the receives.
        self.unmatched: dict[tuple[int, int, int], deque[LocalTransfer]] = {}
        self.collectives: dict[tuple[str, int], _Collective] = {}


class LocalGroup(Group):
    """It never times out: ranks that cannot go on are a deadlock, which is reported at once."""

    description = "on virtual ranks"
    in_one_process = True

    def __init__(self, shared: SharedState, rank: int, timeout: float = TIMEOUT_S) -> None:
        super().__init__(rank, shared.job_ranks, timeout)
        self._shared = shared
        self._calls: Counter[str] = Counter()

    def start(self, messages: Sequence[Message]) -> list[LocalTransfer]:
        transfers = [LocalTransfer(message) for message in messages]
        for transfer in transfers:
            transfer.ended = timing.now()
            _, peer, tag, outgoing = transfer.message
            key = (self.rank, peer, tag) if outgoing else (peer, self.rank, tag)
            queue = self._shared.unmatched.get(key)
            if queue is None or queue[0].message.outgoing == outgoing:
                self._shared.unmatched.setdefault(key, deque()).append(transfer)
                continue
            theirs = queue.popleft()
            if not queue:
                del self._shared.unmatched[key]
            send, receive = (transfer, theirs) if outgoing else (theirs, transfer)
            receive.fits = _copy(send.message.memory, receive.message.memory)
            send.complete = receive.complete = True
            send.ended = receive.ended = max(send.ended, receive.ended)
            self._shared.scheduler.wake(self.job_ranks[peer])
        return transfers

    def wait(self, transfers: Sequence[LocalTransfer], what: str, timeout: float | None = None) -> None:
        for transfer in transfers:
            if not transfer.complete:
                self._shared.scheduler.wait_until(
                    transfer.done,
                    lambda: ((self.job_ranks[t.peer] for t in transfers if not t.complete), what),
                )
            if not transfer.fits:
                raise self.size_mismatch(transfer.message)
        timing.catch_up(max((transfer.ended for transfer in transfers), default=0.0))

    def split(self, colour: int | None, key: int) -> LocalGroup | None:
        def make_groups(choices: list[tuple[int | None, int]]) -> dict[int, tuple[SharedState, int]]:
            places: dict[int, tuple[SharedState, int]] = {}
            for ranks in ranks_by_colour(choices).values():
                shared = SharedState(self._shared.scheduler, [self.job_ranks[rank] for rank in ranks])
                places |= {rank: (shared, place) for place, rank in enumerate(ranks)}
            return places

        shared, rank = self._enter("split", (colour, key), make_groups).result("at start-up")[self.rank]
        return None if colour is None else LocalGroup(shared, rank, self.timeout)

    @property
    def members(self) -> list[int]:
        return self._shared.members

    def host_ranks(self) -> list[int]:
        return self._shared.members

    def takes_cuda(self) -> bool:
        return True

    def worker(self) -> Worker:
        return _ScheduledWorker(self._shared.scheduler, self.job_ranks[self.rank])

    def vote(self, flag: bool) -> _Collective:
        return self._enter("vote", flag, any)

    def combine(self, value: Any, function: Callable[[list[Any]], T], what: str) -> T:
        return self._enter("combine", value, function).result(what)

    def gather_live(self, value: T, what: str, timeout: float | None = None) -> dict[int, T]:
        """Values are decoded once, as between real ranks. Pickle only copies the result, which is quicker."""

        def repack(messages: list[bytes]) -> bytes:
            return pickle.dumps(dict(enumerate(map(serialization.decode, messages))))

        return pickle.loads(self._enter("gather", serialization.encode(value), repack).result(what))

    def _gather_bytes(self, mine: bytes, what: str, timeout: float | None, bounded: bool) -> dict[int, bytes]:
        return self._enter("bytes", mine, lambda messages: dict(enumerate(messages))).result(what)

    def _enter(self, kind: str, value: Any, function: Callable[[list[Any]], Any]) -> _Collective:
        self._calls[kind] += 1
        collectives, key = self._shared.collectives, (kind, self._calls[kind])
        collective = collectives[key] = collectives.get(key) or _Collective(self._shared, function)
        if collective.arrive(self.rank, value):
            del collectives[key]
        return collective


class _ScheduledWorker(Worker):
    def __init__(self, scheduler: Scheduler, rank: int) -> None:
        self._scheduler, self._rank = scheduler, rank
        self._jobs: deque[tuple[Callable[[], None], Future[None], float]] = deque()
        self._ends = weakref.WeakKeyDictionary[Future[None], float]()
        self._closed = False
        scheduler.spawn(rank, self._serve)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.append((job, future, timing.now()))
        self._scheduler.wake(self._rank)
        return future

    def result(self, future: Future[None]) -> None:
        self._scheduler.wait_until(future.done)
        timing.catch_up(self._ends[future])
        future.result()

    def close(self) -> None:
        self._closed = True
        self._scheduler.wake(self._rank)

    def _serve(self) -> None:
        while True:
            self._scheduler.wait_until(lambda: bool(self._jobs) or self._closed)
            if not self._jobs:
                return
            job, future, submitted = self._jobs.popleft()
            timing.catch_up(submitted)
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            self._ends[future] = timing.now()
            self._scheduler.wake(self._rank)


def _copy(source: Memory, target: Memory) -> bool:
    """Copy the bytes, if there are as many as expected."""
    one, other = _as_bytes(source), _as_bytes(target)
    if len(one) != len(other):
        return False
    other.copy_(one)
    return True


def _as_bytes(memory: Memory) -> torch.Tensor:
    if isinstance(memory, bytearray):
        return torch.frombuffer(memory, dtype=torch.uint8)
    # `.data`, because the copy is made in either rank's thread, whatever mode autograd is in there.
    return memory.data.as_strided([memory.numel()], [1]).view(torch.uint8)
