"""Saying what is going on during long work. Quick work says nothing."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

#: Seconds before the first message, and between the later ones.
PATIENCE, INTERVAL = 4.0, 10.0

T = TypeVar("T")

_stages: ContextVar[list[str]] = ContextVar("stages")


@contextmanager
def working(doing: str) -> Iterator[None]:
    """Names the work inside the block. Blocks nest, and a message names all that are open."""
    stages, done = _stages.get([]), threading.Event()
    token = _stages.set(stages)
    stages.append(doing)
    if len(stages) == 1:  # a thread speaks for the outermost block: one call of LAPACK can take a minute
        threading.Thread(target=_report, args=(stages, done), daemon=True).start()
    try:
        yield
    finally:
        done.set()
        stages.pop()
        _stages.reset(token)


def counting(items: Collection[T], noun: str) -> Iterator[T]:
    """The items. Inside `working`, messages say how many of them have been reached."""
    stages = _stages.get([""])
    place, doing = len(stages) - 1, stages[-1]
    for index, item in enumerate(items, 1):
        stages[place] = f"{doing}, {noun} {index:,} of {len(items):,}"
        yield item
    stages[place] = doing


def _report(stages: list[str], done: threading.Event) -> None:
    start, wait = time.monotonic(), PATIENCE
    while not done.wait(wait):
        # A warning, because that is what reaches stderr in a program that has not set logging up.
        logging.getLogger("decentsgd").warning("%s (%.0f s)", ": ".join(stages), time.monotonic() - start)
        wait = INTERVAL
