"""Finds the mpirun that started this rank, and kills it if it hangs after the job has failed."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

_NAMES = ("mpirun", "mpiexec", "prterun")
_PATIENCE_S = 10

# Its input ends when the rank does. A rank that leaves in good order says so first.
_WATCHDOG = """
import select, signal, sys
launcher = int(sys.argv[1])
if not sys.stdin.read() and not select.select([launcher], [], [], int(sys.argv[2]))[0]:
    signal.pidfd_send_signal(launcher, signal.SIGKILL)
"""


def launcher_process() -> int | None:
    """Its process id, on Linux, if it runs on this host."""
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process > 1:
            name, _, rest = Path(f"/proc/{process}/stat").read_text().partition("(")[2].rpartition(")")
            if name.startswith(_NAMES):
                return process
            process = int(rest.split()[1])
    return None


class Watchdog:
    """After an abort, mpirun waits for each host to confirm, and for one that is cut off until TCP gives up.

    Once armed, this kills an mpirun that outlives the failure of this rank by more than a few seconds.
    """

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def arm(self) -> None:
        if self._process is not None or (launcher := launcher_process()) is None:
            return
        with contextlib.suppress(OSError):  # a kernel before 5.3
            handle = os.pidfd_open(launcher)  # unlike its number, this can never come to mean another process
            self._process = subprocess.Popen(
                [sys.executable, "-IS", "-c", _WATCHDOG, str(handle), str(_PATIENCE_S)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[handle],
                start_new_session=True,
            )
            os.close(handle)

    def disarm(self) -> None:
        if self._process is not None and self._process.stdin is not None:
            with contextlib.suppress(OSError):
                os.write(self._process.stdin.fileno(), b"done")
