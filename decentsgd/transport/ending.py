"""Ending the whole job when one rank fails, where plain MPI would leave the others waiting for ever."""

import atexit
import builtins
import os
import signal
import sys
import time
from array import array
from types import TracebackType
from typing import Any, NoReturn

from decentsgd.errors import InputError
from decentsgd.transport import waiting
from decentsgd.transport.membership import open_votes
from decentsgd.transport.mpi import fault_tolerant, is_death, is_revoked, load_mpi

_GRACE_S = 3.0  # how long a failing rank waits to see whether all ranks are leaving anyway
_LAST_CALL_S = 20.0  # and how long for the others to notice that a fault-tolerant job has failed
_exit_code: object = None
_last_comm: Any = None  # kept for that alone, so that no earlier agreement can be open on it


class _Exit(SystemExit):
    """Notes its code when the interpreter reads it: that is, only when nobody caught the exit."""

    @property
    def code(self) -> Any:  # type: ignore[override]
        global _exit_code
        code = self.args[0]
        if sys._getframe().f_back is None:
            _exit_code = code
        return code


def install(comm: Any) -> None:
    """Make an uncaught exception or a non-zero exit end all ranks. Collective; the first call counts."""
    global _last_comm
    if waiting.roll_call is not None or comm.size == 1:
        return
    waiting.roll_call = waiting.RollCall(comm)
    _last_comm = comm.Dup() if fault_tolerant() else None
    report, pid = sys.excepthook, os.getpid()

    def on_exception(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if os.getpid() != pid or load_mpi().Is_finalized():
            report(kind, error, trace)
        elif is_revoked(error):  # another rank has failed, and has said why
            _end_job(1)
        elif isinstance(error, InputError):
            if comm_rank > 0:  # all ranks raise these: leave the telling to the first
                _linger(_GRACE_S)
            report(kind, error, trace)
            _end_job(2, "was given bad input")
        else:
            report(kind, error, trace)
            _end_job(1, f"failed with {kind.__name__}")

    def exit(code: object = None) -> NoReturn:
        raise _Exit(code)

    comm_rank = comm.rank
    sys.excepthook = on_exception
    sys.exit = builtins.exit = builtins.quit = exit  # type: ignore[assignment]
    atexit.register(_at_exit, pid)


def leave_together() -> None:
    """Return once all live ranks have called this. Meanwhile, ranks that wait for this one are told so."""
    if not _all_leave(float("inf")):
        _end_job(1)


def _at_exit(pid: int) -> None:
    if os.getpid() != pid or load_mpi().Is_finalized():  # a forked data loader is no rank
        return
    if not _exit_code:
        leave_together()
    elif not _all_leave(_GRACE_S):
        code = _exit_code if isinstance(_exit_code, int) else 1
        _end_job(code, f"exited with code {code}")


def _all_leave(patience: float) -> bool:
    roll = waiting.roll_call
    if roll is None:
        return True
    _flush()
    deadline = time.monotonic() + patience
    try:
        flag = array("i", [0])
        request = roll.comm.Iagree(flag) if fault_tolerant() else roll.comm.Ibarrier()
        while not request.Test():
            if time.monotonic() > deadline:
                return False
            roll.listen(exiting=True)
            time.sleep(0.005)
    except Exception as error:
        if is_revoked(error):
            _end_job(1)
        if not is_death(error):
            raise
    _close_votes()
    return True


def _close_votes() -> None:
    deadline = time.monotonic() + _GRACE_S
    while [vote for vote in list(open_votes) if not vote.done()] and time.monotonic() < deadline:
        time.sleep(0.005)


def _linger(seconds: float) -> None:
    """Sleep, but join in at once if another rank ends a fault-tolerant job."""
    assert waiting.roll_call is not None
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            waiting.roll_call.listen()
        except Exception as error:
            if is_revoked(error):
                _end_job(2)
            raise
        time.sleep(0.01)


def _end_job(code: int, reason: str | None = None) -> NoReturn:
    MPI = load_mpi()
    if reason is not None:
        sys.stderr.write(f"decentsgd: rank {MPI.COMM_WORLD.rank} {reason}; ending the job\n")
    _flush()
    if not fault_tolerant():
        time.sleep(0.2)  # the launcher drops output that it has not forwarded by the time of an abort
        MPI.COMM_WORLD.Abort(code)
        time.sleep(10)  # MPICH's Abort can return before the launcher has acted on it
        os._exit(code)
    # Under ULFM, Abort ends only its caller. A revoked communicator brings each rank here from its next wait,
    # and all exit together. They do not finalize: that hangs while any of them has an agreement open.
    assert waiting.roll_call is not None
    waiting.roll_call.comm.Revoke()
    MPI.COMM_WORLD.Revoke()
    deadline, flag = time.monotonic() + _LAST_CALL_S, array("i", [0])
    try:
        request = _last_comm.Iagree(flag)
        while not request.Test():
            if time.monotonic() > deadline:  # death by a signal is the only exit that the others notice
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.005)
    finally:  # an agreement that notices a dead rank ends in an error
        os._exit(code)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None and not stream.closed:
            stream.flush()
