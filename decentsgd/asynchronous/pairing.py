"""How ranks find partners, with no schedule and no arbiter. It knows nothing of threads, clocks or networks.

A rank asks its neighbours in a shuffled order. A free one says yes. One that is exchanging, or is asking
another, says no at once, so an ordinary question never waits, and the asker is free to try the next.

That alone could leave a link unused for ever. So the lower rank of each link counts the refusals on it, and
after a few it insists: it then waits in the higher rank's line, which is served in order. Ranks wait only for
higher ranks, so they cannot wait in a circle.
"""

import enum
import random
from collections import Counter, deque
from collections.abc import Callable, Iterable

PATIENCE = 8  # refusals on one link, in either direction, before its lower rank insists


class Word(enum.IntEnum):
    """What ranks tell each other. Words from one rank to another arrive in order."""

    ASK = enum.auto()
    INSIST = enum.auto()
    YES = enum.auto()
    NO = enum.auto()
    #: The sender is in a collective call, and asks no one until all ranks are.
    WAITING = enum.auto()
    #: The sender is still taking steps.
    STEPPING = enum.auto()
    #: The sender's last word to this rank.
    FAREWELL = enum.auto()


class Pairing:
    """One rank's side. Once `partner` is set, that rank has or will have this one as its own."""

    def __init__(self, rank: int, neighbours: Iterable[int], seed: int, say: Callable[[int, Word], None]):
        self.partner: int | None = None
        #: The rank whose answer is awaited.
        self.asked: int | None = None
        #: How often this rank has been refused since its last exchange.
        self.rebuffs = 0
        #: A quiet rank still answers, but does not insist.
        self.quiet = False
        self._rank, self._neighbours, self._say = rank, sorted(neighbours), say
        self._random = random.Random(f"{seed} {rank}")
        self._deck: list[int] = []
        self._line = deque[int]()  # lower ranks that insist, and higher ones to insist on
        self._refusals = Counter[int]()

    @property
    def free(self) -> bool:
        return self.partner is None and self.asked is None

    def ask(self) -> None:
        """Ask the next neighbour, if any is left. The rank must be free."""
        self._deck = self._deck or self._random.sample(self._neighbours, len(self._neighbours))
        if self._deck:
            self.asked = self._deck.pop()
            self._say(self.asked, Word.ASK)

    def hear(self, peer: int, word: Word) -> None:
        if word is Word.FAREWELL:
            self._forget(peer)
        elif word is Word.NO:
            self.asked = None
            self.rebuffs += 1
            self._count_refusal(peer)
        elif peer == self.asked:  # a yes, or a question that has crossed this rank's and so answers it
            self._pair_with(peer)
        elif self.free:
            self._accept(peer)
        elif word is Word.INSIST:
            self._line.append(peer)
        else:
            self._say(peer, Word.NO)
            self._count_refusal(peer)
        self._serve_the_line()

    def release(self) -> None:
        """The exchange with `partner` is over."""
        self.partner = None
        self._serve_the_line()

    def _serve_the_line(self) -> None:
        while self.free and self._line:
            peer = self._line.popleft()
            if peer < self._rank:
                self._accept(peer)
            elif not self.quiet:
                self.asked = peer
                self._say(peer, Word.INSIST)

    def _accept(self, peer: int) -> None:
        self._say(peer, Word.YES)
        self._pair_with(peer)

    def _pair_with(self, peer: int) -> None:
        self.partner, self.asked, self.rebuffs = peer, None, 0
        del self._refusals[peer]
        if peer in self._line:
            self._line.remove(peer)

    def _count_refusal(self, peer: int) -> None:
        self._refusals[peer] += 1
        if peer > self._rank and self._refusals[peer] >= PATIENCE and peer not in self._line:
            self._line.append(peer)

    def _forget(self, peer: int) -> None:
        for ranks in (self._neighbours, self._deck, self._line):
            if peer in ranks:
                ranks.remove(peer)
        if self.asked == peer:
            self.asked = None
