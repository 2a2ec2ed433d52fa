"""SIGUSR1 and SIGTERM, turned into a request that the training loop reads between steps."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)

# A signal belongs to the process, so this does too.
_received: list[str] = []
_waits: list[None] = []


def _note(number: int, frame: FrameType | None) -> None:
    _received.append(signal.Signals(number).name)
    if _waits:
        raise Stopped(_received[0])


def listen() -> None:
    """From now on a stop signal is noted, and no longer ends the process."""
    for number in STOP_SIGNALS:
        signal.signal(number, _note)


def received() -> str | None:
    """The name of the stop signal that has arrived, if one has."""
    return _received[0] if _received else None


class Stopped(BaseException):
    """A stop signal has come while there was nothing to save. No `except Exception` swallows it."""


@contextlib.contextmanager
def ending_the_wait() -> Iterator[None]:
    """Inside, a stop signal raises Stopped."""
    _waits.append(None)
    try:
        if name := received():
            raise Stopped(name)
        yield
    finally:
        _waits.pop()


@contextlib.contextmanager
def listening() -> Iterator[None]:
    """Listen during one run, then forget its signals and put the caller's handlers back."""
    if threading.current_thread() is not threading.main_thread():
        yield  # Python lets only the main thread set a handler.
        return
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    listen()
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.clear()
