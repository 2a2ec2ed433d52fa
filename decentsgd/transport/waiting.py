"""Waiting without wasting cores or hanging, and finding out whom one is really waiting for.

A rank that waits for long answers roll calls. So when a wait times out, the ranks that do not answer are
the cause, however long the chain of waiting neighbours that leads to them.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any

from decentsgd.errors import PeerTimeout
from decentsgd.transport.mpi import is_death, load_mpi, ranks_in

_CALL, _WAITING, _EXITED = range(3)  # tags of empty messages
_SPIN_S = 0.03  # waking from sleep is slow, so a wait begins by polling, while no one else needs the core
_LONG_S = 0.1  # from here on a wait answers roll calls
_ANSWER_S = 1.0  # the time that ranks get to answer
_NOTE_S = 60.0  # a wait for a peer speaks up after this, or after a tenth of a longer timeout


class RollCall:
    """Questions and answers between the ranks of the job, on a communicator of their own."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm.Dup()
        self.exited: dict[int, float] = {}  # job rank -> when it said so
        self._job_ranks = ranks_in(load_mpi().COMM_WORLD, comm.Get_group())
        self._waiting: set[int] = set()
        self._sends: list[Any] = []
        self._lock = threading.Lock()

    def listen(self, exiting: bool = False) -> None:
        """Answer the calls that have come in, and note the answers."""
        status = load_mpi().Status()
        with self._lock:
            try:
                while self.comm.Iprobe(status=status):
                    source, tag = status.source, status.tag
                    self.comm.Recv(bytearray(), source, tag)
                    if tag == _CALL:
                        self._send(source, _EXITED if exiting else _WAITING)
                    elif tag == _WAITING:
                        self._waiting.add(self._job_ranks[source])
                    else:
                        self.exited.setdefault(self._job_ranks[source], time.monotonic())
                self._sends = [request for request in self._sends if not request.Test()]
            except Exception as error:
                if not is_death(error):
                    raise

    def call(self, job_ranks: Iterable[int]) -> None:
        with self._lock:
            for rank in set(job_ranks).intersection(self._job_ranks):
                self._send(self._job_ranks.index(rank), _CALL)

    def silent(self) -> list[int]:
        """The job's ranks that are not themselves waiting for someone."""
        others = set(self._job_ranks) - {load_mpi().COMM_WORLD.rank}
        self._waiting.clear()
        self.call(others)
        deadline = time.monotonic() + _ANSWER_S
        while time.monotonic() < deadline:
            self.listen()
            time.sleep(0.005)
        return sorted(others - self._waiting)

    def _send(self, rank: int, tag: int) -> None:
        try:
            self._sends.append(self.comm.Isend(b"", rank, tag))
        except Exception as error:
            if not is_death(error):
                raise


roll_call: RollCall | None = None  # set by decentsgd.init
_noted = False


def wait_until(
    done: Callable[[], bool], timeout: float, what: str, awaited: Callable[[], Collection[int]] = tuple
) -> None:
    """Poll `done`. `awaited` gives the job ranks that are known to hold it up; `what` reads "in step 3"."""
    start = time.monotonic()
    next_call = 1.0
    core_is_free = True
    background = threading.current_thread() is not threading.main_thread()
    while not (done() or done() or done()):  # a call into MPI may handle only one fragment of a message
        waited = time.monotonic() - start
        if waited > timeout:
            raise PeerTimeout(_timeout_message(timeout, what, awaited()))
        if roll_call is not None and waited > _LONG_S:
            roll_call.listen()
            _refuse_exited(roll_call, what, awaited())
            if waited > next_call:
                roll_call.call(awaited())
                next_call = waited + min(waited, 5.0)
                if waited > max(_NOTE_S, timeout / 10):
                    _note_once(waited, timeout, what, awaited())
        if background:  # beside compute, a yield loses the core for a whole time slice, and each poll costs
            time.sleep(min(max(waited / 2, 1e-4), max(waited / 8, 5e-4), 4e-3))
        elif core_is_free and waited < _SPIN_S:
            core_is_free = _yield_core()
        else:
            time.sleep(min(max(waited / 8, 1e-4), 1e-3 if waited < 1 else 3e-3))


def _yield_core() -> bool:
    """Offer the core to others, and return whether nobody wanted it."""
    before = time.monotonic()
    os.sched_yield()
    return time.monotonic() - before < 5e-5


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = sorted(set(ranks))
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"


def _note_once(waited: float, timeout: float, what: str, awaited: Collection[int]) -> None:
    """Ranks that took different numbers of steps would otherwise sit in silence until the timeout."""
    global _noted
    if awaited and not _noted:
        _noted = True
        sys.stderr.write(
            f"note: rank {load_mpi().COMM_WORLD.rank} has waited {waited:.0f} s for {name_ranks(awaited)} "
            f"{what}, and gives up after {timeout:g} s; do all ranks take the same number of steps?\n"
        )


def _refuse_exited(roll: RollCall, what: str, awaited: Collection[int]) -> None:
    # The delay lets the last messages of a rank that ended properly arrive.
    gone = [rank for rank in awaited if time.monotonic() - roll.exited.get(rank, float("inf")) > 2]
    if gone:
        raise PeerTimeout(
            f"{name_ranks(gone)} exited while rank {load_mpi().COMM_WORLD.rank} was waiting for it {what}; "
            "all ranks must make the same calls and take the same number of steps"
        )


def _timeout_message(timeout: float, what: str, awaited: Collection[int]) -> str:
    peers = name_ranks(awaited) if awaited else "the other ranks"
    message = f"rank {load_mpi().COMM_WORLD.rank} waited {timeout:g} s for {peers} {what}"
    silent = roll_call.silent() if roll_call is not None else []
    if silent:
        message += f", and {name_ranks(silent)} did not answer a roll call"
    return (
        f"{message}; all ranks must make the same calls and take the same number of steps, "
        "and a rank that is merely slow needs a longer timeout"
    )
