"""A group of virtual ranks. A message is one copy, made when its send and its receive meet."""

from __future__ import annotations

import pickle
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import torch

from decentsgd.comm import serialization
from decentsgd.comm.group import TIMEOUT_S, Group, Memory, Message, Transfer, ranks_by_colour
from decentsgd.comm.local.turns import Turns
from decentsgd.comm.worker import Worker

T = TypeVar("T")


class LocalTransfer(Transfer):
    complete = False
    fits = True

    def done(self) -> bool:
        return self.complete


class _Meeting:
    """One collective call. The last rank to arrive works out its outcome."""

    def __init__(self, room: Room, function: Callable[[list[Any]], Any]) -> None:
        self._room, self._function = room, function
        self._values: dict[int, Any] = {}
        self._outcome: Future[Any] = Future()

    def arrive(self, rank: int, value: Any) -> bool:
        self._values[rank] = value
        if len(self._values) < len(self._room.job_ranks):
            return False
        try:
            self._outcome.set_result(self._function([value for _, value in sorted(self._values.items())]))
        except Exception as error:
            self._outcome.set_exception(error)
        self._room.turns.tidy()
        for job_rank in self._room.job_ranks:
            self._room.turns.wake(job_rank)
        return True

    def advance(self) -> None:
        pass

    def result(self, what: str, timeout: float | None = None) -> Any:
        ranks = self._room.job_ranks
        self._room.turns.wait_until(
            self._outcome.done, lambda: ((r for k, r in enumerate(ranks) if k not in self._values), what)
        )
        return self._outcome.result()


class Room:
    """What the ranks of one group share."""

    def __init__(self, turns: Turns, job_ranks: Sequence[int]) -> None:
        self.turns = turns
        self.job_ranks = job_ranks
        self.members = list(range(len(job_ranks)))
        #: By (source, target, tag): the sends that no receive has met, or else the receives.
        self.unmet: dict[tuple[int, int, int], deque[LocalTransfer]] = {}
        self.meetings: dict[tuple[str, int], _Meeting] = {}


class LocalGroup(Group):
    """It never times out: ranks that cannot go on are a deadlock, which is reported at once."""

    description = "on virtual ranks"
    in_one_process = True

    def __init__(self, room: Room, rank: int, timeout: float = TIMEOUT_S) -> None:
        super().__init__(rank, room.job_ranks, timeout)
        self._room = room
        self._calls: Counter[str] = Counter()

    def start(self, messages: Sequence[Message]) -> list[LocalTransfer]:
        transfers = [LocalTransfer(message) for message in messages]
        for transfer in transfers:
            _, peer, tag, outgoing = transfer.message
            key = (self.rank, peer, tag) if outgoing else (peer, self.rank, tag)
            queue = self._room.unmet.get(key)
            if queue is None or queue[0].message.outgoing == outgoing:
                self._room.unmet.setdefault(key, deque()).append(transfer)
                continue
            theirs = queue.popleft()
            if not queue:
                del self._room.unmet[key]
            send, receive = (transfer, theirs) if outgoing else (theirs, transfer)
            receive.fits = _copy(send.message.memory, receive.message.memory)
            send.complete = receive.complete = True
            self._room.turns.wake(self.job_ranks[peer])
        return transfers

    def wait(self, transfers: Sequence[LocalTransfer], what: str, timeout: float | None = None) -> None:
        for transfer in transfers:
            if not transfer.complete:
                self._room.turns.wait_until(
                    transfer.done,
                    lambda: ((self.job_ranks[t.peer] for t in transfers if not t.complete), what),
                )
            if not transfer.fits:
                raise self.size_mismatch(transfer.message)

    def split(self, colour: int | None, key: int) -> LocalGroup | None:
        def furnish(choices: list[tuple[int | None, int]]) -> dict[int, tuple[Room, int]]:
            places: dict[int, tuple[Room, int]] = {}
            for ranks in ranks_by_colour(choices).values():
                room = Room(self._room.turns, [self.job_ranks[rank] for rank in ranks])
                places |= {rank: (room, place) for place, rank in enumerate(ranks)}
            return places

        room, rank = self._attend("split", (colour, key), furnish).result("at start-up")[self.rank]
        return None if colour is None else LocalGroup(room, rank, self.timeout)

    @property
    def members(self) -> list[int]:
        return self._room.members

    def host_ranks(self) -> list[int]:
        return self._room.members

    def takes_cuda(self) -> bool:
        return True

    def worker(self) -> Worker:
        return _TurnTakingWorker(self._room.turns, self.job_ranks[self.rank])

    def vote(self, flag: bool) -> _Meeting:
        return self._attend("vote", flag, any)

    def combine(self, value: Any, function: Callable[[list[Any]], T], what: str) -> T:
        return self._attend("combine", value, function).result(what)

    def gather_live(self, value: T, what: str, timeout: float | None = None) -> dict[int, T]:
        """Values are decoded once, as between real ranks. Pickle only copies the result, which is quicker."""

        def repack(messages: list[bytes]) -> bytes:
            return pickle.dumps(dict(enumerate(map(serialization.decode, messages))))

        return pickle.loads(self._attend("gather", serialization.encode(value), repack).result(what))

    def _gather_bytes(self, mine: bytes, what: str, timeout: float | None, bounded: bool) -> dict[int, bytes]:
        return self._attend("bytes", mine, lambda messages: dict(enumerate(messages))).result(what)

    def _attend(self, kind: str, value: Any, function: Callable[[list[Any]], Any]) -> _Meeting:
        self._calls[kind] += 1
        meetings, key = self._room.meetings, (kind, self._calls[kind])
        meeting = meetings[key] = meetings.get(key) or _Meeting(self._room, function)
        if meeting.arrive(self.rank, value):
            del meetings[key]
        return meeting


class _TurnTakingWorker(Worker):
    def __init__(self, turns: Turns, rank: int) -> None:
        self._turns, self._rank = turns, rank
        self._jobs: deque[tuple[Callable[[], None], Future[None]]] = deque()
        self._closed = False
        turns.spawn(rank, self._serve)

    def submit(self, job: Callable[[], None]) -> Future[None]:
        future: Future[None] = Future()
        self._jobs.append((job, future))
        self.notify()
        return future

    def result(self, future: Future[None]) -> None:
        self.wait_until(future.done)
        future.result()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        self._turns.wait_until(condition, None)

    def notify(self) -> None:
        self._turns.wake(self._rank)

    def close(self) -> None:
        self._closed = True
        self.notify()

    def _serve(self) -> None:
        while True:
            self.wait_until(lambda: bool(self._jobs) or self._closed)
            if not self._jobs:
                return
            job, future = self._jobs.popleft()
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)
            self.notify()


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
