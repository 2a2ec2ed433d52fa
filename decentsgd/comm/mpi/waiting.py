"""Waiting for MPI without wasting cores or hanging."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection
from typing import Protocol

from decentsgd.comm.group import exit_message, timeout_message
from decentsgd.comm.mpi.library import load_mpi
from decentsgd.comm.mpi.roll_call import RollCall
from decentsgd.errors import PeerTimeout
from decentsgd.formatting import name_ranks

_SPIN_S = 0.03  # waking from sleep is slow, so a wait begins by polling, while no one else needs the core
_LONG_S = 0.1  # from here on a wait answers roll calls
_POLL_S = 0.005  # between two looks at the open votes
_NOTE_S = 60.0  # a wait for a peer speaks up after this, or after a tenth of a longer timeout

_log = logging.getLogger("decentsgd")


class _Request(Protocol):
    def advance(self) -> bool:
        """Poll once, and return whether it is over."""


class Waiter:
    """Does all of one rank's waiting. Once it has a roll call, a timeout names the rank at fault."""

    def __init__(self) -> None:
        self.roll_call: RollCall | None = None
        #: MPI still writes to a vote that nobody reads, and under ULFM Finalize hangs while one is open.
        self.open_votes: set[_Request] = set()
        #: Requests that MPI never completed, with the memory that it may still use.
        self.abandoned: list[object] = []
        #: Called while a wait is past half its timeout.
        self.on_long_wait: Callable[[], None] = lambda: None
        self._noted = False
        self._votes_opened = threading.Event()
        self._poller = threading.Thread(target=self._poll, name="decentsgd votes", daemon=True)

    def poll_votes(self) -> None:
        """Have a thread advance `open_votes` until none is left."""
        if self._poller.ident is None:
            self._poller.start()
        self._votes_opened.set()

    def until(
        self,
        done: Callable[[], bool],
        timeout: float,
        what: str,
        awaited: Callable[[], Collection[int]] = tuple,
    ) -> None:
        """Poll `done`. `awaited` gives the job ranks that are known to hold it up."""
        start = time.monotonic()
        next_call = 1.0
        core_is_free = True
        background = threading.current_thread() is not threading.main_thread()
        while not (done() or done() or done()):  # a call into MPI may handle only one fragment of a message
            waited = time.monotonic() - start
            if waited > timeout:
                raise PeerTimeout(self._timeout_message(timeout, what, awaited()))
            if self.roll_call is not None and waited > _LONG_S:
                self.roll_call.listen()
                if waited > timeout / 2:
                    self.on_long_wait()
                _refuse_exited(self.roll_call, what, awaited())
                if waited > next_call:
                    self.roll_call.call(awaited())
                    next_call = waited + min(waited, 5.0)
                    if waited > max(_NOTE_S, timeout / 10):
                        self._note_once(waited, timeout, what, awaited())
            if background:  # beside compute, a yield loses the core for a time slice, and each poll costs
                time.sleep(min(max(waited / 2, 1e-4), max(waited / 8, 5e-4), 4e-3))
            elif core_is_free and waited < _SPIN_S:
                core_is_free = _yield_core()
            else:
                time.sleep(min(max(waited / 8, 1e-4), 1e-3 if waited < 1 else 3e-3))

    def _poll(self) -> None:
        while self._votes_opened.wait():
            self._votes_opened.clear()
            while self.open_votes:
                time.sleep(_POLL_S)
                for vote in self.open_votes.copy():
                    if load_mpi().Is_finalized():
                        return
                    vote.advance()

    def _note_once(self, waited: float, timeout: float, what: str, awaited: Collection[int]) -> None:
        """Ranks that took different numbers of steps would otherwise sit in silence until the timeout."""
        if awaited and not self._noted:
            self._noted = True
            _log.warning(
                f"note: rank {load_mpi().COMM_WORLD.rank} has waited {waited:.0f} s for "
                f"{name_ranks(awaited)} {what}, and gives up after {timeout:g} s; do all ranks take the same "
                "number of steps?"
            )

    def _timeout_message(self, timeout: float, what: str, awaited: Collection[int]) -> str:
        silent = self.roll_call.silent() if self.roll_call is not None else []
        also = f", and {name_ranks(silent)} did not answer a roll call" if silent else ""
        return timeout_message(load_mpi().COMM_WORLD.rank, timeout, awaited, what + also)


def _yield_core() -> bool:
    """Offer the core to others, and return whether nobody wanted it."""
    before = time.monotonic()
    os.sched_yield()
    return time.monotonic() - before < 5e-5


def _refuse_exited(roll: RollCall, what: str, awaited: Collection[int]) -> None:
    # The delay lets the last messages of a rank that ended properly arrive.
    gone = [rank for rank in awaited if time.monotonic() - roll.exited.get(rank, float("inf")) > 2]
    if gone:
        raise PeerTimeout(exit_message(load_mpi().COMM_WORLD.rank, gone, what))
