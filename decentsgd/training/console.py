"""What a run prints while it goes: lines from the first live rank, and a bar where one can move."""

from __future__ import annotations

import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from decentsgd.training.agreeing import is_first
from decentsgd.training.exits import print_error
from decentsgd.training.progress import Progress

if TYPE_CHECKING:
    from decentsgd.transport.channel import Channel

SECONDS_BETWEEN_LINES = 10.0
LAUNCHERS = ("mpirun", "mpiexec")


def bar_can_move() -> bool:
    """Whether output reaches a terminal as it is written.

    A rank's own stdout does not tell: MPICH gives it a pipe, and Open MPI a terminal whose output it holds
    until a newline. So ask the launcher's, on Linux.
    """
    if "OMPI_COMM_WORLD_SIZE" in os.environ:
        return False
    if sys.stdout.isatty():
        return True
    process = os.getppid()
    try:
        while process > 1:
            name, _, rest = Path(f"/proc/{process}/stat").read_text().partition("(")[2].rpartition(")")
            if name.startswith(LAUNCHERS):
                return os.readlink(f"/proc/{process}/fd/1").startswith(("/dev/pts/", "/dev/tty"))
            process = int(rest.split()[1])
    except OSError:
        pass
    return False


class Console:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._bar: tqdm | None = None
        self._moves = bar_can_move()
        self._last_line = time.monotonic()

    def say(self, text: str) -> None:
        if is_first(self._channel):
            tqdm.write(text, file=sys.stdout)
            sys.stdout.flush()
        self._last_line = time.monotonic()

    def error(self, text: str) -> None:
        self.close()
        if is_first(self._channel):
            print_error(text)

    def advance(self, progress: Progress, epochs: int, steps: int) -> None:
        """Show the step that was just taken, in a run of `epochs` with `steps` in each."""
        epoch, step, tally = progress.epoch + 1, progress.step_in_epoch, progress.tally
        if not self._moves:
            if time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
                loss = f"  loss {tally.loss / tally.examples:.4f}" if tally.examples else ""
                self.say(f"  step {step}/{steps} of epoch {epoch}{loss}")
        elif is_first(self._channel):
            done = (epoch - 1) * steps + step
            if self._bar is None:
                self._bar = tqdm(initial=done - 1, unit="step", file=sys.stdout, ncols=80, leave=False)
            self._bar.total = epochs * steps
            self._bar.set_description(f"epoch {epoch}/{epochs}", refresh=False)
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
