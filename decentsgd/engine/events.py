"""What the engine reports as it works. Counters and logs listen to it, and never look into the engine.

Times are readings of `comm.timing.now`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from decentsgd.comm import devices, timing

COMPUTE, ENCODING, WAITING = "compute", "encoding", "waiting"
_HOST = torch.device("cpu")


class Started(NamedTuple):
    """A slice's exchange has begun."""

    step: int
    #: The slice's length, and how many steps it runs ahead of the schedule.
    values: int
    lead: int


class Sent(NamedTuple):
    """This rank has sent a payload outside any exchange."""

    bytes: int


@dataclass
class Exchanged:
    """A slice's exchange has run. Under overlap, the background thread reports it."""

    step: int
    #: The ranks that it needed, and how many of its messages had to wait for the one before.
    peers: int = 0
    trips: int = 0
    bytes: int = 0
    began: float = 0.0
    ended: float = 0.0
    #: Its transfers. The rest of its time went into encoding, decoding and mixing.
    waits: list[timing.Wait] = field(default_factory=list)
    #: Now and then, an estimate of the ranks' disagreement over the slice, on the slice's device.
    disagreement: Tensor | None = None


class Landed(NamedTuple):
    """A slice's exchange has reached the model."""

    slice: int
    exchange: Exchanged
    #: From when to when the slice's device stood still for it.
    began: devices.Moment
    ended: devices.Moment


class Phase(NamedTuple):
    """The thread that trains has turned to something else."""

    name: str
    at: float
    #: Whether an exception has ended the phase before.
    failed: bool = False


class MembersChanged(NamedTuple):
    step: int
    before: tuple[int, ...]
    now: tuple[int, ...]


Event = Started | Sent | Exchanged | Landed | Phase | MembersChanged


class Events:
    def __init__(self, *listeners: Callable[[Event], None]) -> None:
        self.listeners = list(listeners)
        #: The latest step that this engine has begun, if any.
        self.step: int | None = None
        self._phase = COMPUTE

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        outer, self._phase, failed = self._phase, name, True
        self.emit(Phase(name, timing.now()))
        try:
            with timing.profiled(name):
                yield
            failed = False
        finally:
            self._phase = outer
            self.emit(Phase(outer, timing.now(), failed))

    @contextmanager
    def exchanging(self, exchange: Exchanged) -> Iterator[None]:
        """The block carries the exchange out, and sets its bytes."""
        exchange.began = timing.now()
        with timing.profiled("exchange"), timing.recording() as exchange.waits:
            yield
        exchange.ended = timing.now()
        self.emit(exchange)

    @contextmanager
    def landing(self, index: int, exchange: Exchanged, device: torch.device) -> Iterator[None]:
        """In the block, training stands still for this exchange of the slice with that index."""
        moment = (lambda: devices.now(device)) if device.type == "cuda" else timing.now
        began = moment()
        with self.phase(WAITING):
            yield
        self.emit(Landed(index, exchange, began, moment()))

    @contextmanager
    def blocking(self, exchange: Exchanged, device: torch.device = _HOST) -> Iterator[None]:
        """The block is a whole exchange of something other than a slice's values."""
        with self.landing(-1, exchange, device), self.exchanging(exchange):
            yield
