"""What ranks and the meeting point tell each other. Each message is JSON, and is checked field by field."""

import json
from functools import cache
from types import UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

#: Why a rank is gone. Each completes a sentence that begins "rank 3".
DIED, SILENT, STALLED, DAMAGED = "died", "fell silent", "stopped taking steps", "sent a damaged message"
LEFT, FINISHED, CUT_OFF = "left", "finished", "lost its link to another rank"


class Entry(NamedTuple):
    """A rank of a job. Its number is never used again, and its token names one attempt to take part."""

    rank: int
    token: str
    host: str
    port: int
    #: The rank that brings it up to date. The one that starts the job is its own.
    giver: int


class Loss(NamedTuple):
    rank: int
    cause: str


class Vote(NamedTuple):
    """The votes of a lane, which is one group's sequence of them, are numbered from 0."""

    lane: int
    number: int
    flag: bool
    #: Only in a census: the steps until the next one, and the newcomers that the voter has made ready.
    interval: int
    ready: list[int]


class Outcome(NamedTuple):
    """A vote's result, which is the same on all ranks that stay: any flag, the least interval, all ready."""

    vote: Vote
    members: list[int]


class View(NamedTuple):
    """The ranks of a job, newcomers included. Adding a rank keeps the epoch, and removing one raises it."""

    job: str
    epoch: int
    next_rank: int
    entries: list[Entry]
    #: The ranks that this epoch removed, and each lane's last outcome before it.
    losses: list[Loss]
    outcomes: list[Outcome]

    @property
    def origin(self) -> str:
        """Names the job and the epoch. A rank's state, also a saved one, keeps that of its last view."""
        return f"{self.job} {self.epoch}"


class Hello(NamedTuple):
    """A rank's first message to the meeting point. Without a host, it is the one that the message is from."""

    token: str
    host: str
    port: int
    min_ranks: int
    timeout: float
    #: What must be equal on all ranks.
    facts: dict[str, list[str]]
    #: The `View.origin` of this rank's state, and the job that this process was last in.
    origin: str
    was_in: str


class Report(NamedTuple):
    """A rank's state, which it sends the meeting point whenever that changes."""

    view: View | None
    steps: int
    training: bool
    #: Whether it has stopped deciding votes. Its `outcomes` are then final for this epoch.
    halted: bool
    outcomes: list[Outcome]
    lost: list[Loss]
    #: Why it has gone, if it has.
    goodbye: str


class Beat(NamedTuple):
    """A sign of life. `idle` is the time since the sender's program last called the library."""

    steps: int
    idle: float


class Halt(NamedTuple):
    """The meeting point is about to end this epoch."""

    epoch: int


class Waiting(NamedTuple):
    """How many ranks have come for a job that has not started."""

    ranks: int


class Dismissal(NamedTuple):
    """The end of an attempt to take part. `kind` is DROPPED, REFUSED, FINISHED or LEFT."""

    kind: str
    reason: str


DROPPED, REFUSED = "dropped", "refused"


class Greeting(NamedTuple):
    """The first message between two ranks: the sender's token, and that of the rank that it expects."""

    token: str
    to: str


class Goodbye(NamedTuple):
    cause: str


class Seat(NamedTuple):
    """What each member tells a newcomer as they begin the step that it joins."""

    members: list[int]
    #: The members before, as the engine and as each lane had them.
    before: list[int]
    lanes: list[list[int]]
    #: How many votes each lane has held, and the steps between two censuses.
    votes: list[int]
    interval: int


class Row(NamedTuple):
    rank: int | None
    state: str
    steps: int
    silent: float
    address: str


class Listing(NamedTuple):
    """An empty one asks the meeting point for its own."""

    rows: list[Row]


_ALL = (Vote, View, Hello, Report, Beat, Halt, Waiting, Dismissal, Greeting, Goodbye, Seat, Listing)
_BY_NAME = {kind.__name__: kind for kind in _ALL}
_fields = cache(get_type_hints)


class BadMessage(ConnectionError):
    """What came is not what a rank sends. The connection is of no more use."""


def pack(message: Any) -> bytes:
    return json.dumps([type(message).__name__, message], separators=(",", ":")).encode()


def unpack(data: bytes | bytearray) -> Any:
    try:
        name, fields = json.loads(data)
        return _checked(_BY_NAME[name], fields)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise BadMessage(f"a message cannot be read ({error})") from None


def _checked(kind: Any, value: Any) -> Any:
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _checked(inner[0], value)
    if origin is list and type(value) is list:
        return [_checked(inner[0], each) for each in value]
    if origin is dict and type(value) is dict:
        return {key: _checked(inner[1], each) for key, each in value.items()}
    if hasattr(kind, "_fields") and type(value) is list:
        return kind(*(_checked(*pair) for pair in zip(_fields(kind).values(), value, strict=True)))
    if kind in (int, float):
        if type(value) in (int, kind) and 0 <= value < 2**63:
            return value
    elif type(value) is kind:
        return value
    raise TypeError(f"a field is not a valid {kind.__name__}")
