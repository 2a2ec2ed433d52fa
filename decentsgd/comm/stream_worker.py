"""Work on a GPU beside the rank's own."""

import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import ExitStack

import torch

from decentsgd.comm import devices
from decentsgd.comm.worker import Worker


class StreamWorker(Worker):
    """Queues each job's kernels on a stream of its own, after what the caller has queued so far.

    `result` puts the caller's later kernels after the job's, so neither thread waits for a GPU. Jobs run in
    `thread`, or without one inside `submit`.
    """

    def __init__(self, gpus: Iterable[torch.device], thread: Worker | None) -> None:
        self._streams = [devices.side_stream(gpu) for gpu in gpus]
        self._host = thread
        self._ends: weakref.WeakKeyDictionary[Future[None], list[torch.cuda.Event]]
        self._ends = weakref.WeakKeyDictionary()
        for stream in self._streams:  # the memory of a forgotten exchange must not be reused under it
            weakref.finalize(self, stream.synchronize).atexit = False

    def submit(self, job: Callable[[], None]) -> Future[None]:
        starts = [devices.mark(stream.device) for stream in self._streams]
        ends: list[torch.cuda.Event] = []

        def run() -> None:
            if self._host is not None:  # a new thread starts on GPU 0, and would make a context there
                torch.cuda.set_device(self._streams[0].device)
            with ExitStack() as stack:
                for stream, start in zip(self._streams, starts, strict=True):
                    stream.wait_event(start)
                    stack.enter_context(torch.cuda.stream(stream))
                job()
                ends.extend(devices.mark(stream.device) for stream in self._streams)

        if self._host is not None:
            future = self._host.submit(run)
        else:
            run()
            future = Future()
            future.set_result(None)
        self._ends[future] = ends
        return future

    def result(self, future: Future[None]) -> None:
        future.result()
        for stream, end in zip(self._streams, self._ends[future], strict=True):
            devices.follow(end, stream.device)

    def close(self) -> None:
        if self._host is not None:
            self._host.close()
