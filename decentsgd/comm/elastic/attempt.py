"""One attempt to take part in a job, as the program's threads use it: they send, take what came, and wait."""

import logging
import sys
import time
from collections.abc import Callable, Iterable
from typing import TypeVar

from decentsgd.comm.elastic.messages import LEFT, STALLED
from decentsgd.comm.elastic.network import Network
from decentsgd.comm.elastic.point import TICK_S
from decentsgd.comm.group import timeout_message
from decentsgd.errors import PeerTimeout

T = TypeVar("T")

PATIENCE_S = 3600.0  # for the meeting point, for the first ranks, and for a model
_SETTLING_S = 60.0  # for those whom a stalled rank has held up

_log = logging.getLogger("decentsgd")


class Attempt(Network):
    """A view and its peers are read under the network thread's lock, or they may be half installed."""

    #: Whether the program has been told to stop. It then waits neither for the meeting point nor to join.
    must_stop: Callable[[], object]

    def reaches(self, rank: int) -> bool:
        with self.changed:
            return self.member.end is None and rank in self.member.heard

    def claim(self, rank: int, stream: int) -> int:
        """The number of the next message from this rank that nobody has asked for."""
        with self.changed:
            if (peer := self.peers.get(rank)) is None:  # it is gone and forgotten, so nothing will come
                return -1
            peer.claimed[stream] += 1
            return peer.claimed[stream] - 1

    def take(self, rank: int, stream: int, number: int) -> bytearray | None:
        """That message, if it has come. What a rank sent before it was lost still counts."""
        with self.changed:
            if (peer := self.peers.get(rank)) is None or (stream, number) not in peer.inbox:
                return None
            peer.unread_bytes -= sys.getsizeof(data := peer.inbox.pop((stream, number)))
            return data

    def forget(self, kept: Iterable[int]) -> None:
        """Free what has come from ranks that are gone, but for these."""
        with self.acting() as member:
            for rank in self.peers.keys() - member.entries.keys() - set(kept):
                if self.peers[rank].link is None:
                    del self.peers[rank]

    def drop_stalled(self, ranks: Iterable[int], timeout: float) -> None:
        """Give up on those of the ranks whose programs have not called the library for `timeout`."""
        for rank in [rank for rank in ranks if self.member.idle.get(rank, 0) > timeout]:
            with self.acting() as member:
                member.lose(rank, STALLED)

    def until(
        self, result: Callable[[], T | None], awaited: Callable[[], list[int]], what: str, timeout: float
    ) -> T:
        """Wait until `result()` is not None, and return it. After `timeout`, stalled ranks are dropped."""
        start, warned = time.monotonic(), False
        with self.changed:
            while (found := result()) is None:
                self.active = now = time.monotonic()
                member, point = self.member, self.settings.point
                needs_point = self.trouble and (member.lost or member.halted or member.view is None)
                if (needs_point or not member.training) and self.must_stop():
                    self.leave(LEFT)
                elif needs_point:
                    if now - start > PATIENCE_S:
                        raise PeerTimeout(f"the meeting point at {point} has not answered for an hour")
                    if not warned:
                        warned = True
                        _log.warning(f"waiting for the meeting point at {point} ({self.trouble})")
                elif now - start > timeout:
                    self.drop_stalled(awaited(), timeout)
                    unsettled = warned or member.lost or member.halted
                    if now - start > max(2 * timeout + _SETTLING_S, PATIENCE_S * bool(unsettled)):
                        raise PeerTimeout(timeout_message(member.rank, round(now - start), awaited(), what))
                self.changed.wait(TICK_S)
        return found
