"""An exchange that runs in a thread while the user computes.

Over TCP a large message moves only while its sender is inside MPI, so a thread has to keep polling.
"""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack

import torch
from torch import Tensor

from decentsgd.errors import InputError
from decentsgd.transport.mixing import CACHE_BYTES
from decentsgd.transport.mpi import load_mpi

# Turns snapshots into corrections, in order, and yields how many more elements are done.
Job = Callable[[list[Tensor]], Iterator[int]]


def require_threads() -> None:
    MPI = load_mpi()
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise InputError(
            "overlap needs MPI_THREAD_MULTIPLE, which MPI did not grant; leave mpi4py.rc.thread_level at its "
            "default, use a thread-safe MPI, or turn overlap off"
        )


class Overlap:
    """Holds one copy of the parameters: first their snapshot, then the correction that a job makes of it."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self._parameters = parameters
        self._copies = [torch.empty_like(x) for x in parameters]
        self._streams = [torch.cuda.Stream(device) for device in {x.device for x in parameters if x.is_cuda}]
        self._thread = ThreadPoolExecutor(1, "decentsgd")
        self._job: Future[None] | None = None
        self._pending = False
        self._corrected: float = 0
        self._progress = threading.Condition()

    def correction(self) -> list[Tensor] | None:
        """Wait for the exchange in flight, and return what it will add to the parameters."""
        if self._job is not None:
            self._job.result()
            self._job = None
        return self._copies if self._pending else None

    def finish(self) -> None:
        if (correction := self.correction()) is not None:
            for x, change in zip(self._parameters, correction, strict=True):
                x += change
            self._pending = False

    def restart(self, job: Job) -> None:
        """Finish, take a snapshot, and let `job` turn it into the next correction.

        On the CPU this follows the exchange in flight piece by piece, so that a busy link never stands idle.
        """
        if self._streams:
            self.correction()
        passed = 0
        for x, copy in zip(self._parameters, self._copies, strict=True):
            step = CACHE_BYTES * torch.get_num_threads() // x.element_size() if x.is_cpu else len(x)
            for part, saved in zip(x.split(step), copy.split(step), strict=True):
                passed += len(part)
                self._await(passed)
                saved.copy_(part.add_(saved) if self._pending else part)
        self.correction()
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream(stream.device))
        self._pending, self._corrected = True, 0
        self._job = self._thread.submit(self._run, job)

    def restore(self, correction: list[Tensor] | None) -> None:
        self.correction()
        self._pending = correction is not None
        for copy, saved in zip(self._copies, correction or (), strict=self._pending):
            copy.copy_(saved)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _await(self, elements: int) -> None:
        if self._job is None:
            return
        if self._corrected < elements:
            with self._progress:
                self._progress.wait_for(lambda: self._corrected >= elements)
        if self._corrected == math.inf:  # the job has ended, perhaps with an error
            self.correction()

    def _advance(self, elements: float) -> None:
        with self._progress:
            self._corrected += elements
            self._progress.notify()

    def _run(self, job: Job) -> None:
        with ExitStack() as stack, torch.no_grad():
            stack.callback(self._advance, math.inf)
            if self._streams:  # a new thread starts on GPU 0, and would make a context there
                torch.cuda.set_device(self._streams[0].device)
            for stream in self._streams:
                stack.callback(stream.synchronize)
                stack.enter_context(torch.cuda.stream(stream))
            for elements in job(self._copies):
                self._advance(elements)
