"""How ranks find partners, with no schedule and no arbiter. It knows nothing of threads, clocks or networks.

A rank asks its neighbours in a shuffled order. A free one says yes. One that is exchanging, or is asking
another, says no at once, so an ordinary question never waits, and the asker is free to try the next.

That alone could leave a link unused for ever. So the lower rank of each link counts the refusals on it, and
after a few it insists: it then waits in the higher rank's queue, which is served in order. Ranks wait only
for higher ranks, so they cannot wait in a circle.
"""

import enum
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable

PATIENCE = 8  # refusals on one link, in either direction, before its lower rank insists


class Control(enum.IntEnum):
    """What ranks tell each other. Messages from one rank to another arrive in order."""

    ASK = enum.auto()
    INSIST = enum.auto()
    YES = enum.auto()
    NO = enum.auto()
    #: A refusal by a paused rank, on which it is no use to insist.
    LATER = enum.auto()
    #: The sender is in a collective call, and asks no one until all ranks are.
    WAITING = enum.auto()
    #: The sender is still taking steps.
    STEPPING = enum.auto()
    #: The sender's last message to this rank.
    LEAVING = enum.auto()


class Pairing:
    """One rank's side. Once `partner` is set, that rank has or will have this one as its own."""

    def __init__(self, rank: int, neighbours: Iterable[int], seed: int, send: Callable[[int, Control], None]):
        self.partner: int | None = None
        #: The rank whose answer is awaited.
        self.asked: int | None = None
        #: How often this rank has been refused since its last exchange.
        self.refused = 0
        #: A quiet rank still answers, but does not insist.
        self.quiet = False
        #: A paused rank refuses all. Set it only while the rank is free.
        self.paused = False
        self._rank, self._neighbours, self._send = rank, sorted(neighbours), send
        self._random = random.Random(f"{seed} {rank}")
        self._to_ask: list[int] = []
        self._queue = deque[int]()  # lower ranks that insist, and higher ones to insist on
        self._refusals = Counter[int]()

    @property
    def free(self) -> bool:
        return self.partner is None and self.asked is None

    def ask(self) -> None:
        """Ask the next neighbour, if any is left. The rank must be free."""
        self._to_ask = self._to_ask or self._random.sample(self._neighbours, len(self._neighbours))
        if self._to_ask:
            self.asked = self._to_ask.pop()
            self._send(self.asked, Control.ASK)

    def hear(self, peer: int, message: Control) -> None:
        if message is Control.LEAVING:
            self._forget(peer)
        elif message is Control.NO:
            self.asked = None
            self.refused += 1
            self._count_refusal(peer)
        elif message is Control.LATER:
            self.asked = None
            self.refused += 1
        elif self.paused:
            self._send(peer, Control.LATER)
        elif peer == self.asked:  # a yes, or a question that has crossed this rank's and so answers it
            self._pair_with(peer)
        elif self.free:
            self._accept(peer)
        elif message is Control.INSIST:
            self._queue.append(peer)
        else:
            self._send(peer, Control.NO)
            self._count_refusal(peer)
        self._serve_queue()

    def release(self) -> None:
        """The exchange with `partner` is over."""
        self.partner = None
        self._serve_queue()

    def _serve_queue(self) -> None:
        while self.free and self._queue:
            peer = self._queue.popleft()
            if peer < self._rank:
                self._accept(peer)
            elif not self.quiet:
                self.asked = peer
                self._send(peer, Control.INSIST)

    def _accept(self, peer: int) -> None:
        self._send(peer, Control.YES)
        self._pair_with(peer)

    def _pair_with(self, peer: int) -> None:
        self.partner, self.asked, self.refused = peer, None, 0
        del self._refusals[peer]
        if peer in self._queue:
            self._queue.remove(peer)

    def _count_refusal(self, peer: int) -> None:
        self._refusals[peer] += 1
        if peer > self._rank and self._refusals[peer] >= PATIENCE and peer not in self._queue:
            self._queue.append(peer)

    def _forget(self, peer: int) -> None:
        for ranks in (self._neighbours, self._to_ask, self._queue):
            if peer in ranks:
                ranks.remove(peer)
        if self.asked == peer:
            self.asked = None
