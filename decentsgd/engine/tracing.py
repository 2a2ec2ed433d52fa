"""A timeline of all ranks, in the Trace Event Format that Perfetto opens.

Each rank keeps its latest events as text, and has one line of the file. Every few seconds a thread replaces
the lines of this process's ranks and keeps the others. So the file is always whole, and holds all ranks that
share its disk, dead ones too. `Trace.collect` fetches the lines of ranks on other disks.
"""

from __future__ import annotations

import atexit
import json
import logging
import os
import threading
import time
import zlib
from collections import deque
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from filelock import FileLock

from decentsgd import storage
from decentsgd.comm import timing
from decentsgd.comm.agreement import Agreement
from decentsgd.engine.events import COMPUTE, ENCODING, Event, Events, Exchanged, MembersChanged, Phase
from decentsgd.errors import Failure, InputError

MOST_BYTES = 2**25
_MOST_EVENTS, _MOST_EVENTS_A_RANK = 150_000, 20_000  # these leave room for ranks that have gone
_WRITE_EVERY_S = 5.0
_FIRST_PROCESS = 10_000
_TRAINING, _EXCHANGES = range(2)  # a rank's tracks
_HEAD, _TAIL = '{"otherData":{"writer":"decentsgd"},"traceEvents":[\n', "\n]}\n"
_WALL = time.time() - time.perf_counter()

_log = logging.getLogger("decentsgd")


def check_path(path: object) -> None:
    """A trace replaces only an earlier trace."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InputError(f"trace must be the name of a file, such as trace.json, not {path!r}")
    file = _resolved(path)
    try:
        if file.exists() and not (file.is_file() and _HEAD.encode().startswith(_start_of(file))):
            raise InputError(f"{path} is there already and is not a trace of decentsgd; name another file")
        with _lock_of(file):  # which also makes the folder
            pass
    except OSError as error:
        raise InputError(f"cannot write the trace {path}: {error.strerror or error}") from None


class Trace:
    """One rank's listener. All ranks construct it together. `afresh` drops what the file holds."""

    def __init__(
        self, path: str | os.PathLike[str], channel: Agreement, events: Events, afresh: bool
    ) -> None:
        self._channel, self._file = channel, _file_at(_resolved(path))
        self._source = events
        if afresh and (channel.is_first or not channel.group.in_one_process):
            self._file.outdate()
        self._offset = _WALL + _clock_correction(channel)
        self._events = deque[str](maxlen=_room(channel.members))
        self._changes = deque[str](maxlen=100)  # of members, which outlast the other events
        self._phase = Phase(COMPUTE, timing.now())
        self._take_name()
        events.listeners.append(self._note)

    @property
    def has_begun(self) -> bool:
        """Until the first step an earlier trace stays, since this run may fail or have nothing left to do."""
        return self._source.step is not None

    def _note(self, event: Event) -> None:
        if isinstance(event, Phase):
            step = f'"step":{self._source.step}' if self.has_begun else ""
            self._span(_TRAINING, self._phase.name, self._phase.at, event.at, step)
            self._phase = event
        elif isinstance(event, Exchanged):
            self._exchange(event)
        elif isinstance(event, MembersChanged):
            self._members(event)
        else:
            return
        if self.has_begun:  # by now a newcomer has its number
            self._file.touch(self._rank, self)
        if isinstance(event, Phase) and event.failed:  # the launcher may be about to kill this process
            self._file.refresh()

    def collect(self) -> None:
        """Write all live ranks' lines on the first rank's disk. Collective."""
        channel = self._channel
        self._note(Phase(self._phase.name, timing.now()))  # ends the span that is open
        mine = zlib.compress(self.line().encode(), 1)
        lines = channel.gather(mine, "to write the trace", channel.patience)
        if channel.is_first and self.has_begun:
            self._file.write([zlib.decompress(line).decode() for line in lines.values()])
        channel.barrier("to write the trace", channel.patience)
        self._file.is_stale = False

    def close(self) -> None:
        self._file.leave(self._rank, self)

    def line(self) -> str:
        (phase, since, _), (training, exchanges) = self._phase, self._tracks
        names = [(training, "process_name", f"rank {self._rank}")]
        names += [(training, "thread_name", "training"), (exchanges, "thread_name", "exchanges")]
        texts = [
            f'{{{track},"ph":"M","name":"{kind}","args":{{"name":"{name}"}}}}' for track, kind, name in names
        ]
        texts += [*self._changes.copy(), *self._events.copy()]
        if phase != COMPUTE:  # it has no end yet, and a rank that hangs is found here
            texts.append(f'{{{training},"ph":"B","name":"{phase}","ts":{self._us(since)}}}')
        return ",".join(texts)

    def _take_name(self) -> None:
        """Perfetto takes the numbers for Linux's, where 0 is special and no two threads have the same."""
        self._rank = self._channel.job_ranks[self._channel.rank]
        process = _FIRST_PROCESS + self._rank
        self._tracks = [f'"pid":{process},"tid":{10 * process + track}' for track in (_TRAINING, _EXCHANGES)]

    def _exchange(self, exchange: Exchanged) -> None:
        since, step = exchange.began, f'"step":{exchange.step}'
        for began, ended, peer in exchange.waits:
            self._span(_EXCHANGES, ENCODING, since, began, step)
            late = "" if peer == timing.NOBODY else f',"last to come":{peer}'
            self._span(_EXCHANGES, "transfer", began, ended, step + late)
            since = ended
        self._span(_EXCHANGES, ENCODING, since, exchange.ended, f'{step},"bytes sent":{exchange.bytes}')

    def _members(self, change: MembersChanged) -> None:
        names = self._channel.job_ranks
        if names[self._channel.rank] != self._rank:  # a newcomer, or a rank that was dropped and is back
            self._file.leave(self._rank, self)
            self._events.clear()
            self._changes.clear()
            self._take_name()
        self._events = deque(self._events, _room(change.now))
        facts = {
            "step": change.step,
            "left": str([names[rank] for rank in change.before if rank not in change.now]),
            "joined": str([names[rank] for rank in change.now if rank not in change.before]),
        }
        self._changes.append(
            f'{{{self._tracks[_TRAINING]},"ph":"i","s":"p","name":"members changed",'
            f'"ts":{self._us(timing.now())},"args":{json.dumps(facts)}}}'
        )

    def _span(self, track: int, name: str, began: float, ended: float, facts: str = "") -> None:
        if (length := self._us(ended) - (start := self._us(began))) > 0:
            self._events.append(
                f'{{{self._tracks[track]},"ph":"X","name":"{name}","ts":{start},"dur":{length},'
                f'"args":{{{facts}}}}}'
            )

    def _us(self, seconds: float) -> int:
        return round((seconds + self._offset) * 1e6)


def _room(members: Sequence[int]) -> int:
    return min(_MOST_EVENTS_A_RANK, _MOST_EVENTS // len(members))


def _clock_correction(channel: Agreement) -> float:
    """What to add to this host's clock to get the first rank's. A clock that may be right is left alone."""
    earliest = _WALL + timing.now()
    channel.barrier("at start-up")
    own = _WALL + timing.now()
    first = next(iter(channel.gather(own, "at start-up").values()))
    return 0.0 if earliest <= first <= _WALL + timing.now() else first - own


class _File:
    """The file, as the ranks of one process share it."""

    def __init__(self, path: Path) -> None:
        self._path, self._traces, self._writing = path, dict[int, Trace](), threading.Lock()
        self.is_stale = self._has_warned = False
        self._outdated: set[int] = set()
        self._writer: threading.Thread | None = None
        atexit.register(self.refresh)

    def outdate(self) -> None:
        """The next write drops what is there now, and any Gossip that has run here and was never closed."""
        self._traces = {}
        self._outdated = set(map(hash, self._read()))

    def touch(self, rank: int, trace: Trace) -> None:
        """That rank has news."""
        self._traces[rank], self.is_stale = trace, True
        if self._writer is None:
            self._writer = threading.Thread(target=self._keep_fresh, name="decentsgd trace", daemon=True)
            self._writer.start()

    def leave(self, rank: int, trace: Trace) -> None:
        self.refresh()
        if self._traces.get(rank) is trace:
            del self._traces[rank]
        if not self._traces:
            self._writer = None

    def write(self, fetched: Sequence[str] = ()) -> None:
        """A trace is not worth a run, so a failure only warns."""
        try:
            with self._writing, _lock_of(self._path):
                self.is_stale = False
                own = [trace.line() for trace in list(self._traces.values())]
                others = [line for line in self._read() if hash(line) not in self._outdated]
                storage.write_text(self._path, _merged([*others, *fetched, *own]))
        except (OSError, Failure) as error:
            if not self._has_warned:
                _log.warning(f"note: the trace {self._path} could not be written, and may be old: {error}")
            self._has_warned = True

    def _read(self) -> list[str]:
        text = self._path.read_text(errors="replace") if self._path.exists() else ""
        if not _HEAD.startswith(text[: len(_HEAD)]):
            raise Failure("another program has written to it")
        return text[len(_HEAD) : -len(_TAIL)].split(",\n") if text.endswith(_TAIL) else []

    def refresh(self) -> None:
        if self.is_stale:
            self.write()

    def _keep_fresh(self) -> None:
        """It takes at most a hundredth of a core, and slows down where many ranks queue for the file."""
        while self._writer is threading.current_thread():
            began, worked = time.monotonic(), time.thread_time()
            self.refresh()
            time.sleep(
                max(_WRITE_EVERY_S, 100 * (time.thread_time() - worked), 10 * (time.monotonic() - began))
            )


_file_at = cache(_File)


def _merged(written: Sequence[str]) -> str:
    """Each rank's newest line. Those that have been silent the longest make room."""
    lines: dict[str, str] = {}
    room = MOST_BYTES - len(_HEAD + _TAIL)
    for line in filter(None, reversed(written)):  # a file without ranks has one empty line
        if (rank := line[: line.find(",")]) not in lines and (room := room - len(line) - 2) >= 0:
            lines[rank] = line
    return _HEAD + ",\n".join(reversed(lines.values())) + _TAIL


def _resolved(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        return opened.read(len(_HEAD))


def _lock_of(file: Path) -> FileLock:
    return FileLock(file.with_name(f".{file.name}.lock"), timeout=30)
