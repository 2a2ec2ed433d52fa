"""What the engine reports as it works. Counters and logs listen to it, and never look into the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple


class Started(NamedTuple):
    """A slice's exchange has begun."""

    step: int
    #: The slice's length, and how many steps it runs ahead of the schedule.
    values: int
    lead: int


class Sent(NamedTuple):
    """This rank has sent a payload. Under overlap, the background thread reports it."""

    bytes: int


class Landed(NamedTuple):
    """A slice's exchange has reached the model."""

    #: The step in which it began.
    step: int
    #: How long training stood still for it, and the ranks that it needed.
    wait_seconds: float
    peers: tuple[int, ...]


class MembersChanged(NamedTuple):
    step: int
    before: tuple[int, ...]
    now: tuple[int, ...]


Event = Started | Sent | Landed | MembersChanged


class Events:
    def __init__(self, *listeners: Callable[[Event], None]) -> None:
        self.listeners = list(listeners)

    def emit(self, event: Event) -> None:
        for listener in self.listeners:
            listener(event)


@dataclass
class Counters:
    bytes_sent: int = 0
    wait_seconds: float = 0.0

    def count(self, event: Event) -> None:
        if isinstance(event, Sent):
            self.bytes_sent += event.bytes
        elif isinstance(event, Landed):
            self.wait_seconds += event.wait_seconds
