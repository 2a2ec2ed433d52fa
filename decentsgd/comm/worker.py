"""Work that goes on beside a rank's own, such as an exchange during compute."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Worker:
    """Runs jobs one after another, in a thread."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "decentsgd")

    def submit(self, job: Callable[[], None]) -> Future[None]:
        return self._thread.submit(job)

    def result(self, future: Future[None]) -> None:
        """Wait for a job, and raise what it raised."""
        future.result()

    def close(self) -> None:
        self._thread.shutdown(wait=False)
