"""What a run prints while it goes: lines from the first live rank, and a bar where one can move."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterable
from functools import cached_property

from tqdm import tqdm

from decentsgd.comm.agreement import Agreement
from decentsgd.comm.mpi.launcher import launcher_process
from decentsgd.commands import print_error
from decentsgd.training.job.progress import Progress

SECONDS_BETWEEN_LINES = 10.0


def bar_can_move() -> bool:
    """Whether output reaches a terminal as it is written.

    A rank's own stdout does not tell: MPICH gives it a pipe, and Open MPI a terminal whose output it holds
    until a newline. So ask the launcher's, on Linux.
    """
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return False
    if sys.stdout.isatty():
        return True
    try:
        return os.readlink(f"/proc/{launcher_process()}/fd/1").startswith(("/dev/pts/", "/dev/tty"))
    except OSError:
        return False


class Console:
    def __init__(self, channel: Agreement) -> None:
        self._channel = channel
        self._bar: tqdm | None = None
        #: What bounds the run, once that is known.
        self.bound: str | None = None
        self._dead: set[int] = set()
        self._last_line = time.monotonic()

    @cached_property
    def _moves(self) -> bool:
        return bar_can_move()

    def say(self, text: str) -> None:
        if self._channel.is_first:
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()
        self._last_line = time.monotonic()

    def error(self, text: str) -> None:
        self.close()
        if self._channel.is_first:
            print_error(text)

    def advance(self, progress: Progress, last_step: int, notes: Iterable[str]) -> None:
        """Show the step that was just taken."""
        self.report_deaths(progress.step)
        if not self._channel.is_first:
            return
        for note in notes:
            self.say(f"note: {note}")
        bound = f"  bound by {self.bound}" if self.bound else ""
        if not self._moves:
            if time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
                tally = progress.tally
                loss = f"  loss {tally.loss / tally.examples:.4f}" if tally.examples else ""
                self.say(f"  step {progress.step}/{last_step}{loss}{bound}")
            return
        if self._bar is None:
            self._bar = tqdm(initial=progress.step - 1, unit="step", file=sys.stdout, ncols=80, leave=False)
        self._bar.total = last_step
        self._bar.set_postfix_str(bound.strip(), refresh=False)
        self._bar.update(progress.step - self._bar.n)

    def report_deaths(self, step: int) -> None:
        if self._channel.survive:
            alive = self._channel.members
            for rank in sorted(set(range(self._channel.size)) - set(alive) - self._dead):
                self._dead.add(rank)
                self.say(
                    f"rank {rank} died before step {step + 1}; {len(alive)} ranks go on, and share its data "
                    "from the next epoch"
                )

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
