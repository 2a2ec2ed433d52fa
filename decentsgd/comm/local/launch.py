"""A virtual rank, known by the thread that it runs in."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from decentsgd.comm.group import Group
from decentsgd.comm.launch import Launch

T = TypeVar("T")

_thread = threading.local()


class VirtualLaunch(Launch):
    def __init__(self, group: Group) -> None:
        self._group = group

    @classmethod
    def current(cls) -> VirtualLaunch | None:
        return getattr(_thread, "launch", None)

    def everyone(self) -> Group:
        return self._group


def run_virtual(program: Callable[[], T], ranks: int) -> list[T | None]:
    """Each rank's result. One that exits with code 0 gives None."""
    from decentsgd.comm.local.group import LocalGroup, SharedState
    from decentsgd.comm.local.scheduler import Scheduler

    scheduler = Scheduler(ranks)
    shared = SharedState(scheduler, range(ranks))
    results: list[T | None] = [None] * ranks

    def as_rank(rank: int) -> None:
        _thread.launch = VirtualLaunch(LocalGroup(shared, rank))
        try:
            results[rank] = program()
        except SystemExit as leaving:
            if leaving.code:
                raise

    scheduler.run(as_rank)
    return results
