"""Decisions that all ranks reach alike: a vote, and under ULFM who is still alive."""

from __future__ import annotations

import threading
from array import array
from typing import Any

from decentsgd.comm.mpi import library
from decentsgd.comm.mpi.library import is_death, load_mpi, ranks_in
from decentsgd.comm.mpi.waiting import Waiter


class MpiVote:
    """A Vote as an MPI all-reduce, or as an agreement in a group that survives deaths."""

    def __init__(self, owner: Membership, flag: bool, timeout: float) -> None:
        MPI = load_mpi()
        self.saw_death = False
        self._read = False
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._owner = owner
        self._timeout = timeout
        self._nobody = array("i", [not flag])
        self._request = (
            owner.comm.Iagree(self._nobody)
            if owner.survive
            else owner.comm.Iallreduce(MPI.IN_PLACE, self._nobody, MPI.MIN)
        )
        owner.waiter.open_votes.add(self)

    def advance(self) -> bool:
        """Poll once, from any thread, and return whether the vote is over."""
        with self._lock:
            try:
                if self._request and not self._request.Test():
                    return False
            except Exception as error:
                self.saw_death, self._request = self._owner.survive and is_death(error), None
                self._error = None if self.saw_death else error
        self._owner.waiter.open_votes.discard(self)
        return True

    def result(self, what: str, timeout: float | None = None) -> bool:
        """Wait for the answer. Ranks found dead on the way leave `members`, on all ranks alike."""
        if not self._read:
            self._owner.waiter.until(self.advance, timeout or self._timeout, what)
            if self._error is not None:
                raise self._error
            self._read = True
            if self.saw_death:
                self._owner.drop_the_dead()
        return not self._nobody[0]


class Membership:
    """The live ranks of a communicator. They keep their numbers; only votes run on a shrunk copy."""

    def __init__(self, comm: Any, waiter: Waiter, survive: bool) -> None:
        self.comm = self._whole = comm
        self.waiter = waiter
        self.survive = survive
        self.members = list(range(comm.size))
        self._latest: MpiVote | None = None

    def vote(self, flag: bool, timeout: float) -> MpiVote:
        """A vote advances only while all ranks call MPI, so a thread polls it, or else it is settled at once.

        Otherwise a rank that waits for its GPU could hold up the vote that its partner is waiting for. Ranks
        that survive deaths all read a vote in the same step, and so need neither.
        """
        if self.survive and self._latest is not None:  # it may yet replace the communicator
            self._latest.result("to agree on who is alive")
        self._latest = MpiVote(self, flag, timeout)
        if not self.survive and library.allows_threads():
            self.waiter.poll_votes()
        elif not self.survive:
            self._latest.result("to take the same step")
        return self._latest

    def confirm(self, complete: bool, what: str, timeout: float) -> bool:
        """Whether a collective was complete on every live rank. If not, the dead are dropped."""
        if not self.survive:
            return True
        vote = self.vote(not complete, timeout)
        incomplete = vote.result(what)
        if incomplete and not vote.saw_death:
            self.drop_the_dead()
        return not (incomplete or vote.saw_death)

    def drop_the_dead(self) -> None:
        self.comm = self.comm.Shrink()
        self.members = ranks_in(self._whole, self.comm.Get_group())
