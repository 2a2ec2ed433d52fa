"""Finding out whom a rank is really waiting for.

A rank that waits for long answers roll calls. So when a wait times out, the ranks that do not answer are
the cause, however long the chain of waiting neighbours that leads to them.
"""

import threading
import time
from collections.abc import Iterable
from typing import Any

from decentsgd.comm.mpi.library import is_death, load_mpi, ranks_in

_CALL, _WAITING, _EXITED = range(3)  # tags of empty messages
_ANSWER_S = 1.0  # the time that ranks get to answer


class RollCall:
    """Questions and answers between the ranks of the job, on a communicator of their own."""

    def __init__(self, comm: Any) -> None:
        self.comm = comm.Dup()
        self.exited: dict[int, float] = {}  # job rank -> when it said so
        self._job_ranks = ranks_in(load_mpi().COMM_WORLD, comm.Get_group())
        self._waiting: set[int] = set()
        self._sends: list[Any] = []
        self._lock = threading.RLock()  # a signal handler may exit while it is held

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
            time.sleep(0.005)
            self.listen()
        return sorted(others - self._waiting)

    def _send(self, rank: int, tag: int) -> None:
        try:
            self._sends.append(self.comm.Isend(b"", rank, tag))
        except Exception as error:
            if not is_death(error):
                raise
