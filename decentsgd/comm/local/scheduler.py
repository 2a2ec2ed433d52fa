"""Threads that take turns. One runs until it has to wait, so a run is deterministic and a deadlock is seen.

They are threads, and not coroutines, because torch keeps `no_grad`, autocast and the like for each thread.
"""

from __future__ import annotations

import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable

from decentsgd.comm import timing
from decentsgd.comm.group import SAME_CALLS
from decentsgd.comm.local.randomness import RandomState
from decentsgd.errors import InputError, PeerTimeout
from decentsgd.formatting import name_ranks

_SHOWN_WAITS = 8
_TRIM_S = 0.1
_UNWIND_S = 2.0  # how long an interrupted simulation waits for the rank that is computing

_libc = ctypes.CDLL(None)

#: For whom a thread is waiting, as ranks of the job, and where; None if that would explain nothing.
Reason = Callable[[], tuple[Iterable[int], str]] | None


class _Abandoned(BaseException):
    """Unwinds a rank whose simulation has ended."""


class _Task:
    """One thread of a rank: its program, or a worker."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.born = timing.now()
        self.blocked = False
        self.reason: Reason = None
        self.gate = threading.Lock()
        self.gate.acquire()


class Scheduler:
    def __init__(self, ranks: int) -> None:
        self._tasks: list[list[_Task]] = [[] for _ in range(ranks)]
        self._ready: deque[_Task] = deque()
        self._unfinished = set(range(ranks))
        self._own = threading.local()
        self._ending = False
        self._failure: BaseException | None = None
        self._over = threading.Event()
        self._threads: list[threading.Thread] = []
        self._random: list[RandomState] = []
        self._random_of: int | None = None
        self._next_trim = time.monotonic() + _TRIM_S

    def run(self, program: Callable[[int], None]) -> None:
        """Call `program(rank)` for each rank, and raise the first exception of any."""
        callers = RandomState.current()
        try:
            self._random = [RandomState.first_of(rank) for rank in range(len(self._tasks))]
            try:
                for rank in range(len(self._tasks)):
                    self.spawn(rank, lambda rank=rank: self._run_program(program, rank))  # type: ignore[misc]
            except InputError as error:
                self._end(error)
            self._switch()
            while not self._over.wait(0.02):  # only the main thread runs signal handlers, so it has to wake
                pass
            for thread in self._threads:
                thread.join()
        finally:
            self._ending = True
            self._over.wait(_UNWIND_S)
            callers.restore()
        if self._failure is not None:
            raise self._failure

    def spawn(self, rank: int, function: Callable[[], None]) -> None:
        task = _Task(rank)
        thread = threading.Thread(target=self._run, args=(task, function), name=f"rank {rank}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise InputError(
                f"each virtual rank needs a thread, and the system gave only {len(self._threads)}; "
                "use fewer ranks, or raise the limits on threads and virtual memory"
            ) from error
        self._threads.append(thread)
        self._tasks[rank].append(task)
        self._ready.append(task)

    def wait_until(self, condition: Callable[[], bool], reason: Reason = None) -> None:
        """Let others run until `condition` holds. Whoever makes it true must `wake` this rank."""
        while not condition():
            if self._ending:
                raise _Abandoned
            task: _Task | None = getattr(self._own, "task", None)
            if task is None:
                raise InputError("a virtual rank can talk only from the thread that simulate() gave it")
            task.blocked, task.reason = True, reason
            stopped = timing.now()
            self._switch()
            task.gate.acquire()
            timing.set_clock(stopped)

    def wake(self, rank: int) -> None:
        for task in self._tasks[rank]:
            if task.blocked:
                task.blocked = False
                self._ready.append(task)

    def trim_memory(self) -> None:
        """Give freed memory back to the system, now and then.

        glibc cannot reuse a freed tensor's memory for another of the same size and alignment, so each copy
        that all ranks make of their models, as for an evaluation, would add to the process for good.
        """
        if time.monotonic() > self._next_trim and hasattr(_libc, "malloc_trim"):
            _libc.malloc_trim(0)
            self._next_trim = time.monotonic() + _TRIM_S

    def _run_program(self, program: Callable[[int], None], rank: int) -> None:
        program(rank)
        self._unfinished.remove(rank)

    def _run(self, task: _Task, function: Callable[[], None]) -> None:
        self._own.task = task
        task.gate.acquire()
        timing.set_clock(task.born)
        try:
            if not self._ending:
                function()
        except BaseException as error:
            if not self._ending:
                error.add_note(f"raised on rank {task.rank} of {len(self._tasks)} virtual ranks")
                self._end(error)
        finally:
            self._tasks[task.rank].remove(task)
            self._switch()

    def _end(self, failure: BaseException | None) -> None:
        self._ending, self._failure = True, failure

    def _switch(self) -> None:
        if not self._ready:
            if not self._ending:
                self._end(PeerTimeout(self._deadlock()) if self._unfinished else None)
            for rank in range(len(self._tasks)):
                self.wake(rank)
        if not self._ready:
            self._over.set()
            return
        task = self._ready.popleft()
        if task.rank != self._random_of and not self._ending:
            if self._random_of is not None:
                self._random[self._random_of] = RandomState.current()
            self._random[task.rank].restore()
            self._random_of = task.rank
        task.gate.release()

    def _deadlock(self) -> str:
        waiting: dict[str, list[int]] = {}
        for task in (task for tasks in self._tasks for task in tasks):
            if task.reason is not None:
                awaited, what = task.reason()
                waiting.setdefault(f"for {name_ranks(awaited)} {what}", []).append(task.rank)
        lines = [f"{name_ranks(r)} {'wait' if r[1:] else 'waits'} {why}" for why, r in waiting.items()]
        if len(lines) > _SHOWN_WAITS:
            lines[_SHOWN_WAITS:] = [f"and {len(lines) - _SHOWN_WAITS} more"]
        if returned := set(range(len(self._tasks))) - self._unfinished:
            lines.append(f"{name_ranks(returned)} returned")
        return f"deadlock: {'; '.join(lines)}; {SAME_CALLS}"
