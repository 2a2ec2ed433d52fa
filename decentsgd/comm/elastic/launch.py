"""A process that `init(meet=...)` has pointed to a meeting point."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from numbers import Integral, Real
from typing import Any

from decentsgd.comm.elastic import point
from decentsgd.comm.elastic.access import own_address, parse_address, read_secret
from decentsgd.comm.elastic.group import Alone
from decentsgd.comm.elastic.network import Settings
from decentsgd.comm.launch import Launch
from decentsgd.comm.local.launch import VirtualLaunch
from decentsgd.errors import InputError

_LONGEST_TIMEOUT_S = 86_400
_MOST_RANKS = 1024  # each has a connection to every other


class MeetLaunch(Launch):
    _current: MeetLaunch | None = None

    def __init__(self, settings: Settings) -> None:
        self._group = Alone(settings)

    @classmethod
    def begin(cls, meet: Any, min_ranks: Any, timeout: Any) -> None:
        """Check the arguments, and that the meeting point answers and has the same secret."""
        if VirtualLaunch.current() is not None:
            raise InputError("virtual ranks cannot use a meeting point; start each rank as a process")
        if (
            isinstance(min_ranks, bool)
            or not isinstance(min_ranks, Integral)
            or not 1 <= int(min_ranks) <= _MOST_RANKS
        ):
            raise InputError(f"min_ranks must be a whole number from 1 to {_MOST_RANKS}, not {min_ranks!r}")
        if not isinstance(timeout, Real) or not 1 <= float(timeout) <= _LONGEST_TIMEOUT_S:
            raise InputError(f"timeout must be from 1 to {_LONGEST_TIMEOUT_S} seconds, not {timeout!r}")
        address, own = parse_address(meet, "meet"), own_address()
        settings = Settings(address, read_secret(address, own), int(min_ranks), float(timeout), own)
        thread = ThreadPoolExecutor(1)  # a notebook's own thread has an event loop already
        asked = thread.submit(asyncio.run, point.ask(address, settings.secret, settings.timeout))
        thread.shutdown(wait=False)
        asked.result()
        cls._current = cls(settings)

    @classmethod
    def current(cls) -> MeetLaunch | None:
        return cls._current

    def everyone(self) -> Alone:
        return self._group
