"""The groups of a job at a meeting point.

A process sets itself up `Alone`, since the others may be anywhere in their work. Its `Gossip` then opens
lanes, which are groups with messages and votes of their own. They hold only this rank until it has a seat,
that is, until the members have added it to their own lanes.
"""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

from decentsgd.comm.elastic.attempt import Attempt
from decentsgd.comm.elastic.messages import DAMAGED, Outcome, Vote
from decentsgd.comm.elastic.network import Settings
from decentsgd.comm.group import TAGS, TIMEOUT_S, Group, Memory, Message, Transfer


class Lane(Group):
    """`lanes` are this one and its duplicates, which every rank must make in the same order."""

    description = "at a meeting point"
    elastic = survive = True

    def __init__(self, lanes: list[Lane], timeout: float = TIMEOUT_S) -> None:
        super().__init__(0, [0], timeout)
        self.lanes, self.index = lanes, len(lanes)
        lanes.append(self)
        #: How many votes there have been.
        self.votes = 0
        self.attempt: Attempt | None = None
        self._members = [0]
        self._latest: Ballot | None = None

    @property
    def members(self) -> list[int]:
        return self._members

    def seat(self, attempt: Attempt | None, members: Sequence[int], votes: int) -> None:
        """Go on among these ranks. Nothing may be in flight."""
        self.attempt, self.votes, self._latest = attempt, votes, None
        self.rank = attempt.member.rank if attempt else members[0]
        known = attempt.member.view.next_rank if attempt and attempt.member.view else 0
        self.job_ranks = range(max(known, len(self.job_ranks), max(members) + 1))  # the dead are named too
        self.keep(members)

    def keep(self, members: Sequence[int]) -> None:
        self._members, self.size = list(members), max(members) + 1

    def start(self, messages: Sequence[Message]) -> list[_Transfer]:
        return [
            _Transfer(self.attempt, message, (self.index + 1) * TAGS + message.tag) for message in messages
        ]

    def wait(self, transfers: Sequence[_Transfer], what: str, timeout: float | None = None) -> None:
        def awaited() -> list[int]:
            return [each.peer for each in transfers if not each.has_ended()]

        if self.attempt is not None:
            self.attempt.until(lambda: not awaited() or None, awaited, what, timeout or self.timeout)
        for each in transfers:
            each.done()

    def vote(self, flag: bool, interval: int = 0, ready: Sequence[int] = ()) -> Ballot:
        if self._latest is not None:
            self._latest.read("to agree on who is alive")
        self._latest = Ballot(self, Vote(self.index, self.votes, bool(flag), interval, list(ready)))
        self.votes += 1
        return self._latest

    def confirm(self, complete: bool, what: str, timeout: float | None = None) -> bool:
        ballot, asked = self.vote(not complete), self.members
        outcome = ballot.read(what, timeout)
        return not outcome.vote.flag and outcome.members == asked

    def duplicate(self, timeout: float = TIMEOUT_S, survive: bool = False) -> Lane:
        return Lane(self.lanes, timeout)

    def split(self, colour: int | None, key: int) -> Group | None:
        raise NotImplementedError("ranks that come and go cannot be split")

    def host_ranks(self) -> list[int]:
        return [self.rank]


class Ballot:
    """A vote under way. The dead leave the lane when it is read, which all ranks do at the same point."""

    def __init__(self, lane: Lane, vote: Vote) -> None:
        self._lane, self._outcome = (
            lane,
            None if len(lane.members) > 1 or vote.ready else Outcome(vote, lane.members),
        )
        if self._outcome is None:
            assert lane.attempt is not None
            with lane.attempt.acting() as member:
                member.vote(vote, lane.members)

    def read(self, what: str, timeout: float | None = None) -> Outcome:
        if self._outcome is None:
            lane, attempt = self._lane, self._lane.attempt
            assert attempt is not None
            member, timeout = attempt.member, timeout or lane.timeout
            self._outcome = attempt.until(
                lambda: member.outcome(lane.index), lambda: member.awaited(lane.index), what, timeout
            )
            lane.keep(self._outcome.members)
        return self._outcome

    def result(self, what: str, timeout: float | None = None) -> bool:
        return self.read(what, timeout).vote.flag


class _Transfer(Transfer):
    """A send copies its memory, and so is done at once."""

    def __init__(self, attempt: Attempt | None, message: Message, stream: int) -> None:
        super().__init__(message)
        self._data: bytearray | None = None
        self._attempt, self._stream, self._open = attempt, stream, not message.outgoing
        if attempt is None:
            self.lost, self._open = True, False
        elif message.outgoing:
            attempt.send(message.peer, stream, memoryview(bytes(_view(message.memory))))
        else:
            self._number = attempt.claim(message.peer, stream)

    def has_ended(self) -> bool:
        if self._open:
            assert self._attempt is not None
            may_come = self._attempt.reaches(self.peer)
            self._data = self._attempt.take(self.peer, self._stream, self._number)
            self.lost = self._data is None and not may_come
            self._open, self.ended = self._data is None and may_come, time.perf_counter()
        return not self._open

    def done(self) -> bool:
        if self.has_ended() and self._data is not None:
            assert self._attempt is not None
            data, self._data, memory = self._data, None, _view(self.message.memory)
            if len(data) != len(memory):
                self.lost = True
                with self._attempt.acting() as member:
                    member.lose(self.peer, DAMAGED)
            elif data:
                memory[:] = data
        return not self._open


def _view(memory: Memory) -> memoryview:
    if isinstance(memory, bytearray):
        return memoryview(memory)
    if not memory.nbytes:
        return memoryview(b"")
    return memoryview((ctypes.c_char * memory.nbytes).from_address(memory.data_ptr())).cast("B")


class Alone(Group):
    """This process as a job of one rank."""

    description = Lane.description
    elastic = True

    def __init__(self, settings: Settings, timeout: float = TIMEOUT_S) -> None:
        super().__init__(0, [0], timeout)
        self.settings = settings
        #: This rank's place among the job's members, and their number.
        self.shard: Callable[[], tuple[int, int]] = _not_joined

    def start(self, messages: Sequence[Message]) -> Sequence[Transfer]:
        if messages:
            raise RuntimeError("at a meeting point only Gossip reaches the other ranks")
        return []

    def wait(self, transfers: Sequence[Any], what: str, timeout: float | None = None) -> None:
        pass

    def split(self, colour: int | None, key: int) -> Alone | None:
        return None if colour is None else self.duplicate(self.timeout)

    def duplicate(self, timeout: float = TIMEOUT_S, survive: bool = False) -> Alone:
        return Alone(self.settings, timeout)


def _not_joined() -> tuple[int, int]:
    raise RuntimeError(
        "at a meeting point a process has no rank or size until its Gossip has joined, and both change as "
        "machines come and go; read gossip.shard in each step"
    )
