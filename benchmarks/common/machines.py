"""Test hosts whose processes can be killed, frozen, cut off and started again.

    with Machines(3, "100mbit") as machines:
        machines.start(0, program)      # calls program(life) in a fork of this process, on host 0
        machines.kill(0)
        machines.lives                  # each process, with what it has recorded

A fork starts at once, since torch is loaded already. All hosts share `time.monotonic()`.
"""

import ctypes
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch._dynamo  # or each fork would load it with its first optimizer

from benchmarks.common.hosts import INTERFACE, Hosts
from benchmarks.common.reporting import Row

T = TypeVar("T")

_FORK = multiprocessing.get_context("fork")
_PR_SET_PDEATHSIG = 1


@dataclass
class Life:
    """One process, from its start to its kill. It has an empty folder of its own."""

    host: int
    number: int
    addresses: list[str]
    folder: Path
    born: float = field(default_factory=time.monotonic)
    killed: float | None = None
    _records: list[Row] = field(default_factory=list)
    _read: int = 0

    def record(self, **figures: Any) -> None:
        with (self.folder / "records").open("a") as file:
            file.write(json.dumps({"time": time.monotonic(), **figures}) + "\n")

    def records(self) -> list[Row]:
        with (self.folder / "records").open("rb") as file:
            file.seek(self._read)
            whole = file.read().rpartition(b"\n")[0]
        self._read += len(whole) + bool(whole)
        self._records += map(json.loads, whole.splitlines())
        return self._records

    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")


class Machines:
    def __init__(self, count: int, rate: str) -> None:
        self.hosts = Hosts(count, rate)
        self.lives: list[Life] = []
        self._running: dict[int, tuple[Life, BaseProcess]] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="machines-")))
            stack.enter_context(self.hosts)
            stack.callback(lambda: [self.kill(host) for host in list(self._running)])
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self, host: int, program: Callable[[Life], None]) -> Life:
        life = Life(host, len(self.lives), self.hosts.addresses, self._folder / str(len(self.lives)))
        life.folder.mkdir()
        for name in ("records", "output"):
            (life.folder / name).touch()
        process = _FORK.Process(target=self._live, args=(life, program))
        process.start()
        self.lives.append(life)
        self._running[host] = life, process
        return life

    def kill(self, host: int) -> None:
        life, process = self._running.pop(host)
        process.kill()
        life.killed = time.monotonic()
        process.join()

    def set_frozen(self, host: int, frozen: bool) -> None:
        if (process := self._running[host][1]).is_alive():
            os.kill(process.pid, signal.SIGSTOP if frozen else signal.SIGCONT)

    def running(self, host: int) -> Life:
        return self._running[host][0]

    def wait_for(self, condition: Callable[[], bool], seconds: float, what: str) -> None:
        """Raises RuntimeError once the time is up, or a process has ended by itself."""
        deadline = time.monotonic() + seconds
        while not condition():
            for life, process in self._running.values():
                if not process.is_alive():
                    last = life.output()[-2000:]
                    raise RuntimeError(f"host {life.host} ended with code {process.exitcode}:\n{last}")
            if time.monotonic() > deadline:
                raise RuntimeError(f"hung: waited {seconds:g} s for {what}")
            time.sleep(0.05)

    def wait_until(self, moment: float) -> None:
        self.wait_for(lambda: time.monotonic() >= moment, moment - time.monotonic() + 60, "the clock")

    def _live(self, life: Life, program: Callable[[Life], None]) -> None:
        _end_with_parent()
        self.hosts.enter(life.host)
        with (life.folder / "output").open("a") as output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
        torch.set_num_threads(1)
        program(life)


def side_by_side(function: Callable[[Any], T], cases: Iterable[Any], at_once: int) -> Iterator[T]:
    """Each result in turn. The calls run in processes of their own, so that they can fork."""
    with ProcessPoolExecutor(at_once, _FORK, _end_with_parent) as pool:
        yield from pool.map(function, cases)


def _end_with_parent() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
