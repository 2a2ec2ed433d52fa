"""A thread's clock, and its record of how long it waited for messages and whose came last.

Virtual ranks take turns on one core. Their clocks stand still while others run, and jump to the time at which
a message was sent, so they read as if each rank had a core of its own and the links took no time.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from torch.autograd import profiler

from decentsgd.comm.group import Group, Transfer

NOBODY = -1
# gloo's transfers are awaited one by one, so those after the late one seem to end a moment later still.
_A_MOMENT = 0.1  # of the whole wait


class Wait(NamedTuple):
    began: float
    ended: float
    #: The rank of the job that held it up, or NOBODY if that cannot be told.
    peer: int


class _Thread(threading.local):
    behind = 0.0
    waits: list[Wait] | None = None
    #: The peers that have only been sent to. What they answer may be late through no fault of theirs.
    asked: set[int]


_thread = _Thread()


def now() -> float:
    return time.perf_counter() - _thread.behind


def set_clock(seconds: float) -> None:
    _thread.behind = time.perf_counter() - seconds


def catch_up(seconds: float) -> None:
    _thread.behind = min(_thread.behind, time.perf_counter() - seconds)


@contextmanager
def recording() -> Iterator[list[Wait]]:
    """The waits of this thread inside the block, which is one exchange."""
    _thread.waits, _thread.asked = [], set()
    try:
        yield _thread.waits
    finally:
        _thread.waits = None


def note(wait: Wait) -> None:
    if _thread.waits is not None:
        _thread.waits.append(wait)


@contextmanager
def waiting_for_all() -> Iterator[None]:
    """The block is a collective, whose messages are relayed and so cannot tell who is late."""
    began = now()
    yield
    note(Wait(began, now(), NOBODY))


def wait_for(group: Group, transfers: Sequence[Transfer], what: str, timeout: float | None = None) -> None:
    """`group.wait`, on the record."""
    if _thread.waits is None or not transfers:
        group.wait(transfers, what, timeout)
        return
    began = now()
    with profiled("transfer"):
        group.wait(transfers, what, timeout)
    ended, last = now(), last_to_come(began, transfers)
    note(Wait(began, ended, NOBODY if last == NOBODY or last in _thread.asked else group.job_ranks[last]))
    heard = {each.peer for each in transfers if not each.message.outgoing}
    _thread.asked.update(each.peer for each in transfers if each.peer not in heard)


def last_to_come(began: float, transfers: Sequence[Transfer]) -> int:
    ends = sorted((each.ended, each.peer) for each in transfers if each.ended > began)
    return next((peer for ended, peer in ends if ends[-1][0] - ended <= _A_MOMENT * (ended - began)), NOBODY)


def profiled(phase: str) -> AbstractContextManager[object]:
    """Shows the block in torch.profiler. A label would cost ten microseconds even while that is off."""
    return profiler.record_function(f"decentsgd.{phase}") if profiler._is_profiler_enabled else nullcontext()
