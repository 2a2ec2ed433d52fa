"""A rank's side of the protocol. It knows nothing of threads or networks, and is told the time.

Ranks agree by votes, which they send straight to each other. A vote is decided once it has come from all its
members that are still in the view. So the meeting point is needed only to take a rank out of the view.

A rank that dies may have sent its vote to some and not to others. The meeting point therefore first halts all
deciding, and asks each rank for its last outcomes. These come with the new view, and whoever still waits for
one of them takes it. No rank can be further behind, since nothing is decided without its vote.
"""

from collections.abc import Callable, Sequence
from typing import Any

from decentsgd.comm.elastic.messages import (
    DAMAGED,
    LEFT,
    SILENT,
    Beat,
    Dismissal,
    Entry,
    Goodbye,
    Halt,
    Hello,
    Loss,
    Outcome,
    Report,
    Seat,
    View,
    Vote,
    Waiting,
)


class Member:
    """One attempt to take part. Call `advance` before each other method, and `beat` a few times a second."""

    def __init__(
        self, hello: Hello, steps: int, to_point: Callable[[Any], None], to_peer: Callable[[int, Any], None]
    ) -> None:
        self.hello, self.steps = hello, steps
        self.view: View | None = None
        self.entries: dict[int, Entry] = {}
        self.rank = -1
        #: How many ranks wait for the job to start.
        self.waiting = 0
        #: Once this is set, the rank is alone.
        self.end: Dismissal | None = None
        #: The peers that this rank has given up on, until they or it leave the view.
        self.lost: dict[int, str] = {}
        #: Why each rank that has left the view did so.
        self.causes: dict[int, str] = {}
        #: The peers that it has not given up on, each with the time when it was last heard.
        self.heard: dict[int, float] = {}
        self.idle: dict[int, float] = {}
        self.halted = self.training = False
        self._to_point, self._to_peer = to_point, to_peer
        self._now, self._goodbye = 0.0, ""
        self._open: dict[int, tuple[int, Sequence[int]]] = {}  # by lane: a vote's number and members
        self._votes: dict[tuple[int, int], dict[int, Vote]] = {}
        self._outcomes: dict[int, Outcome] = {}
        self._seats: dict[int, Seat] = {}

    def advance(self, now: float) -> None:
        self._now = now
        self._lose_silent(self.hello.timeout)

    def beat(self, idle: float) -> None:
        self._to_point(Beat(self.steps, idle))
        for peer in self.heard:
            self._to_peer(peer, Beat(self.steps, idle))

    def introduce(self) -> None:
        """The meeting point has been reached, and may know nothing."""
        self._to_point(self.hello)
        self._report()

    def begin_training(self) -> None:
        self.training = True
        self._report()

    def leave(self, cause: str) -> None:
        if self.end is None:
            self.end, self._goodbye = Dismissal(LEFT, cause), cause
            self._report()
            for peer in self.heard:
                self._to_peer(peer, Goodbye(cause))

    def hear_point(self, message: Any) -> None:
        if self.end is not None:
            return
        if isinstance(message, View):
            self._install(message)
        elif isinstance(message, Halt) and self.view is not None and message.epoch == self.view.epoch:
            self.halted = True
            # A rank that is cut off from all must name them all at once, or they would go in its place.
            self._lose_silent(self.hello.timeout / 2)
            self._report()
        elif isinstance(message, Waiting):
            self.waiting = message.ranks
        elif isinstance(message, Dismissal):
            self.end = message
            self.heard.clear()

    def hear_peer(self, peer: int, message: Any = None) -> None:
        """Without a message, some data has come."""
        if peer not in self.heard:
            return
        self.heard[peer] = self._now
        if isinstance(message, Vote):
            self._votes.setdefault((message.lane, message.number), {})[peer] = message
            self._decide(message.lane)
        elif isinstance(message, Beat):
            self.idle[peer] = message.idle
        elif isinstance(message, Seat):
            self._seats[peer] = message
        elif isinstance(message, Goodbye):
            self.lose(peer, message.cause)
        elif message is not None:
            self.lose(peer, DAMAGED)

    def lose(self, peer: int, cause: str) -> None:
        """Give up on a peer for good. One of the two will leave the view."""
        if self.heard.pop(peer, None) is not None:
            self.lost[peer] = cause
            self._report()

    def vote(self, vote: Vote, members: Sequence[int]) -> None:
        """The lane's last vote must have its outcome."""
        self._open[vote.lane] = vote.number, members
        self._votes.setdefault((vote.lane, vote.number), {})[self.rank] = vote
        for peer in members:
            if peer in self.heard and self.end is None:
                self._to_peer(peer, vote)
        self._decide(vote.lane)

    def awaited(self, lane: int) -> list[int]:
        """The ranks whose votes are missing."""
        number, members = self._open.get(lane, (0, ()))
        return [rank for rank in members if rank in self.entries and rank not in self._votes[lane, number]]

    def outcome(self, lane: int) -> Outcome | None:
        """Of the lane's last vote, once there is one."""
        if lane not in self._open:
            return self._outcomes[lane]
        if self.end is not None:
            return Outcome(self._votes[lane, self._open[lane][0]][self.rank]._replace(ready=[]), [self.rank])
        return None

    def offer(self, seat: Seat) -> None:
        for newcomer in set(seat.members) - set(seat.lanes[0]):
            if newcomer in self.heard:
                self._to_peer(newcomer, seat)

    def seat(self) -> Seat | bool | None:
        """A newcomer's seat once all members have offered the same, or False if it must begin again.

        Its giver's word is not enough. A giver that is being dropped may have applied an exchange that the
        others went on to repeat, and have passed that on.
        """
        giver = self.entries[self.rank].giver
        if self.end is not None or giver not in self.entries:
            return False
        if (seat := self._seats.get(giver)) is None:
            return None
        offers = [self._seats.get(rank) for rank in seat.lanes[0] if rank in self.entries]
        return None if None in offers else all(offer == seat for offer in offers) and seat

    def _install(self, view: View) -> None:
        if self.view is not None and view.epoch != self.view.epoch:
            self.halted = False
            self.causes.update(view.losses)
            for outcome in view.outcomes:
                if self._open.get(outcome.vote.lane, (None,))[0] == outcome.vote.number:
                    self._close(outcome)
        before, self.view, self.entries = self.entries, view, {each.rank: each for each in view.entries}
        self.rank = next(each.rank for each in view.entries if each.token == self.hello.token)
        self.heard |= dict.fromkeys(self.entries.keys() - before.keys() - {self.rank}, self._now)
        for gone in before.keys() - self.entries.keys():
            for known in (self.heard, self.lost, self.idle):
                known.pop(gone, None)
        for lane in list(self._open):
            self._decide(lane)
        self._report()

    def _decide(self, lane: int) -> None:
        if lane not in self._open or self.halted or self.end is not None or self.awaited(lane):
            return
        number, asked = self._open[lane]
        members = [rank for rank in asked if rank in self.entries]
        votes = [self._votes[lane, number][rank] for rank in members]
        ready = sorted({rank for vote in votes for rank in vote.ready if rank in self.entries})
        flag, interval = any(vote.flag for vote in votes), min(vote.interval for vote in votes)
        self._close(Outcome(Vote(lane, number, flag, interval, ready), members))

    def _close(self, outcome: Outcome) -> None:
        lane, number = outcome.vote.lane, outcome.vote.number
        self._outcomes[lane] = outcome
        del self._open[lane]
        self._votes = {key: votes for key, votes in self._votes.items() if key[0] != lane or key[1] > number}

    def _lose_silent(self, seconds: float) -> None:
        for peer in [peer for peer, when in self.heard.items() if self._now - when > seconds]:
            self.lose(peer, SILENT)

    def _report(self) -> None:
        lost, outcomes = [Loss(*each) for each in self.lost.items()], list(self._outcomes.values())
        self._to_point(
            Report(self.view, self.steps, self.training, self.halted, outcomes, lost, self._goodbye)
        )
