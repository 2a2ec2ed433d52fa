"""Starts whole jobs as a user would, with the mpirun that belongs to this Python."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SEARCH_PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
MPIRUN = shutil.which("mpirun", path=SEARCH_PATH) or "mpirun"


@functools.cache
def is_open_mpi():
    return (
        "Open MPI" in subprocess.run([MPIRUN, "--version"], capture_output=True, text=True, timeout=60).stdout
    )


@contextlib.contextmanager
def start(ranks, *arguments, ulfm=False, env=None, **popen):
    """Run `python ARGUMENTS` on that many ranks. Yields the launcher, and ends it on the way out."""
    flags = ["--oversubscribe", "--allow-run-as-root", "--bind-to", "none"] if is_open_mpi() else []
    flags += ["--with-ft", "ulfm"] if ulfm else []
    command = [MPIRUN, *flags, "-np", str(ranks), sys.executable, *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    env = {**os.environ, "PATH": SEARCH_PATH, **(env or {})}
    with subprocess.Popen(command, env=env, text=True, **(streams | popen)) as job:
        try:
            yield job
        finally:
            job.terminate()
            try:
                job.wait(20)
            except subprocess.TimeoutExpired:
                job.kill()


def mpirun(ranks, *arguments, timeout=240, **options):
    """Open MPI 5.0 now and then crashes in its own handling of a death. Such a job gets a second try."""
    for _ in range(2):
        with start(ranks, *arguments, **options) as job:
            stdout, stderr = job.communicate(timeout=timeout)
        if "libmpi.so.40(ompi_errhandler_proc_failed_internal" not in (stderr or ""):
            break
    return subprocess.CompletedProcess(job.args, job.returncode, stdout, stderr)
