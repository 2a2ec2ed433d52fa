"""Ending the whole job when one rank fails, where plain MPI would leave the others waiting for ever."""

import atexit
import builtins
import io
import os
import signal
import sys
import time
from array import array
from types import TracebackType
from typing import Any, NoReturn

from decentsgd.comm.mpi.launcher import Watchdog
from decentsgd.comm.mpi.library import fault_tolerant, is_death, is_revoked, load_mpi, ranks_in
from decentsgd.comm.mpi.roll_call import RollCall
from decentsgd.comm.mpi.waiting import Waiter
from decentsgd.errors import InputError
from decentsgd.formatting import name_ranks

_GRACE_S = 3.0  # how long a failing rank waits to see whether all ranks are leaving anyway
_LAST_CALL_S = 20.0  # and how long for the others to notice that a fault-tolerant job has failed
_INTERRUPTED = 128 + signal.SIGINT
_UNSURVIVABLE = "during start-up, or in a call that does not survive deaths"


class _Exit(SystemExit):
    """Notes its code when the interpreter reads it: that is, only when nobody caught the exit."""

    uncaught: object = None

    @property
    def code(self) -> Any:  # type: ignore[override]
        code = self.args[0]
        if sys._getframe().f_back is None:
            _Exit.uncaught = code
        return code


def _exit(code: object = None) -> NoReturn:
    raise _Exit(code)


class ExitHandler:
    """From now on an uncaught exception, a non-zero exit or a lone `os._exit` ends all ranks. Collective."""

    def __init__(self, comm: Any, waiter: Waiter) -> None:
        self._waiter = waiter
        self._roll_call = waiter.roll_call = RollCall(comm)
        # Kept for the end alone, so that no earlier agreement can be open on it.
        self._last_comm: Any = comm.Dup() if fault_tolerant() else None
        self._watchdog = Watchdog()
        if not fault_tolerant():  # another rank's abort may kill this one first; under ULFM, all end here
            waiter.on_long_wait = self._watchdog.arm
        self._rank, self._pid = comm.rank, os.getpid()
        self._report, sys.excepthook = sys.excepthook, self._on_exception
        sys.exit = builtins.exit = builtins.quit = _exit  # type: ignore[assignment]
        self._exit_now, os._exit = os._exit, self._on_os_exit  # type: ignore[assignment]
        atexit.register(self._at_exit)

    def leave_together(self) -> None:
        """Return once all live ranks have called this. Meanwhile, ranks that wait for this one are told."""
        if not self._all_leave(float("inf")):
            self._end_job(1)

    def _is_rank(self) -> bool:
        return os.getpid() == self._pid and not load_mpi().Is_finalized()  # a forked data loader is none

    def _on_exception(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if not self._is_rank():
            self._report(kind, error, trace)
            return
        if isinstance(sys.stderr, io.StringIO):  # torch's hook holds the text back until this one returns
            sys.stderr = sys.__stderr__
        if is_revoked(error):  # another rank has failed, and has said why
            self._end_job(1)
        if is_death(error):
            dead = ranks_in(load_mpi().COMM_WORLD, load_mpi().COMM_WORLD.Get_failed())
            self._wait_for_rank_0()
            self._end_job(1, f"cannot go on: {name_ranks(dead) if dead else 'a rank'} died {_UNSURVIVABLE}")
        if isinstance(error, KeyboardInterrupt):
            self._wait_for_rank_0()
            self._end_job(_INTERRUPTED, "was interrupted")
        if isinstance(error, InputError):
            self._wait_for_rank_0()
            self._report(kind, error, trace)
            self._end_job(2, "was given bad input")
        self._report(kind, error, trace)
        self._end_job(1, f"failed with {kind.__name__}")

    def _at_exit(self) -> None:
        if not self._is_rank():
            if os.getpid() == self._pid:  # the program has finalized MPI itself
                self._watchdog.disarm()
            return
        if not _Exit.uncaught:
            self.leave_together()
        elif not self._all_leave(_GRACE_S):
            code = _Exit.uncaught if isinstance(_Exit.uncaught, int) else 1
            self._end_job(code, f"exited with code {code}")

    def _on_os_exit(self, status: int) -> NoReturn:
        """After `os._exit(0)` on one rank, MPICH would kill the others and report success."""
        if self._is_rank():
            if status == 0 and self._all_leave(_GRACE_S):
                load_mpi().Finalize()
            elif fault_tolerant():  # death by a signal is the only exit that the others notice
                os.kill(os.getpid(), signal.SIGKILL)
            elif status == 0:
                self._end_job(1, "called os._exit(0) while other ranks were still running")
        self._exit_now(status)

    def _all_leave(self, patience: float) -> bool:
        roll = self._roll_call
        _flush()
        deadline = time.monotonic() + patience
        try:
            flag = array("i", [0])
            request = roll.comm.Iagree(flag) if fault_tolerant() else roll.comm.Ibarrier()
            while not request.Test():
                if time.monotonic() > deadline:
                    return False
                # A rank that will soon end the job itself must not make its peers end it as well.
                roll.listen(exiting=patience == float("inf"))
                time.sleep(0.005)
        except Exception as error:
            if is_revoked(error):
                self._end_job(1)
            if not is_death(error):
                raise
        self._close_votes()
        self._watchdog.disarm()
        return True

    def _close_votes(self) -> None:
        deadline, votes = time.monotonic() + _GRACE_S, self._waiter.open_votes
        while [vote for vote in list(votes) if not vote.advance()] and time.monotonic() < deadline:
            time.sleep(0.005)

    def _wait_for_rank_0(self) -> None:
        """Give rank 0 time to report an error that all ranks have, so that it is printed once."""
        deadline = time.monotonic() + _GRACE_S * (self._rank > 0)
        while time.monotonic() < deadline:
            try:
                self._roll_call.listen()
            except Exception as error:
                if is_revoked(error):
                    self._end_job(2)
                raise
            time.sleep(0.01)

    def _end_job(self, code: int, reason: str | None = None) -> NoReturn:
        MPI = load_mpi()
        self._watchdog.arm()
        if reason is not None:
            sys.stderr.write(f"decentsgd: rank {MPI.COMM_WORLD.rank} {reason}; ending the job\n")
        _flush()
        if not fault_tolerant():
            time.sleep(0.2)  # the launcher drops output that it has not forwarded by the time of an abort
            MPI.COMM_WORLD.Abort(code)
            time.sleep(10)  # MPICH's Abort can return before the launcher has acted on it
            self._exit_now(code)
        # Under ULFM, Abort ends only its caller. A revoked communicator brings each rank here from its next
        # wait, and all exit together. They do not finalize: that hangs while any has an agreement open.
        self._roll_call.comm.Revoke()
        MPI.COMM_WORLD.Revoke()
        deadline, flag = time.monotonic() + _LAST_CALL_S, array("i", [0])
        try:
            request = self._last_comm.Iagree(flag)
            while not request.Test():
                if time.monotonic() > deadline:  # death by a signal is the only exit that the others notice
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.005)
        finally:  # an agreement that notices a dead rank ends in an error
            self._exit_now(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
