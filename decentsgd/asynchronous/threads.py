"""The two threads that talk for a rank while it computes.

gloo cannot poll a receive, so one thread does nothing but wait for control messages and answer them. The
other asks for partners and exchanges with them. Each message carries the step counts that its sender knows.
"""

import atexit
import math
import random
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from decentsgd.asynchronous.pairing import Control, Pairing
from decentsgd.comm.group import Group, Message, Transfer
from decentsgd.errors import PeerTimeout
from decentsgd.formatting import name_ranks

_TAG = 100  # the exchange has the lowest ones
_FIRST_PAUSE_S, _MOST_DOUBLINGS = 0.0005, 7  # between a refusal and the next question
_CANCEL_S = 0.2  # a listener that polls has stopped by then


class GossipThreads:
    """After each step it seeks one partner, and calls `exchange(partner)` in a thread, as does the partner.

    From the start, and after each `meet`, the rank takes part in no exchange until it steps or meets again.
    Those are the moments at which ranks load weights, and one that has loaded them must not be averaged with
    one that is about to. What fails in a thread is raised by the rank's next call.
    """

    def __init__(self, group: Group, neighbours: Iterable[int], seed: int, exchange: Callable[[int], None]):
        #: Each rank's steps, as far as this one has heard. Set it only between `meet` and a barrier.
        self.steps = np.zeros(group.size, np.int64)
        #: The ranks that are in a collective call which this one has yet to complete.
        self.waiting: set[int] = set()
        #: The ranks that have left.
        self.gone: set[int] = set()
        self._group, self._exchange = group, exchange
        self._others = set(range(group.size)) - {group.rank}
        self._changed = threading.Condition()
        self._pairing = Pairing(group.rank, neighbours, seed, self._send)
        self._pairing.paused = True
        self._jitter = random.Random()
        self._sends: list[Transfer] = []
        self._has_stepped = self._leaving = self._has_left = False
        self._asked_at = self._next_question = self._next_sign_of_life = 0.0
        self._failure: Exception | None = None
        self._threads = [
            threading.Thread(target=self._guarded, args=(job,), name="decentsgd", daemon=True)
            for job in (self._work, self._listen)
        ]
        for thread in self._threads:
            thread.start()
        atexit.register(self.leave)  # MPI must not end, nor the interpreter, while the threads are inside

    def count_step(self) -> None:
        with self._changed:
            self._raise_failure()
            self.steps[self._group.rank] += 1
            self._has_stepped, self._pairing.quiet, self._pairing.paused = True, False, False
            if self.waiting and time.monotonic() > self._next_sign_of_life:
                self._next_sign_of_life = time.monotonic() + self._group.timeout / 4
                self._tell(self.waiting, Control.STEPPING)
            self._changed.notify_all()

    def meet(self, what: str) -> list[int]:
        """Return each rank's steps, once all ranks have called this and this one's last exchange is over.

        Meanwhile the threads serve the ranks that still step, and those get any time that they need. Follow
        it with a barrier, before which no rank steps.
        """
        pairing = self._pairing
        with self._changed:
            self._has_stepped, pairing.quiet, pairing.paused = False, True, False
            self._await(lambda: pairing.asked is None)
            self._tell(self._others, Control.WAITING)
            while missing := self._others - self.waiting:
                before = self.steps.copy()
                if gone := missing & self.gone:
                    raise PeerTimeout(
                        f"{self._name(gone)} left while {self._name([self._group.rank])} was waiting {what}; "
                        "all ranks must make that call"
                    )
                if not self._await(self._meeting_is_decided, self._group.timeout):
                    missing -= self.waiting
                    if silent := [rank for rank in missing if self.steps[rank] == before[rank]]:
                        self._fail(error := self._silence(silent, f"to take a step, or to join it {what}"))
                        raise error
            self._await(lambda: pairing.free)  # each question was answered before its asker came
            pairing.paused = True
            self.waiting.clear()
            return self.steps.tolist()

    def start_leaving(self) -> None:
        """Start to leave, without waiting. The other ranks go on without this one."""
        with self._changed:
            self._has_stepped, self._leaving, self._pairing.quiet = False, True, True
            self._changed.notify_all()

    def leave(self) -> None:
        """End the threads. It needs the other ranks' threads, but no call of theirs."""
        atexit.unregister(self.leave)
        self.start_leaving()
        for thread in self._threads:  # the worker first: it times out, which the listener cannot
            thread.join(_CANCEL_S if self._has_failed() else None)

    # The threads.

    def _guarded(self, job: Callable[[], None]) -> None:
        try:
            job()
        except Exception as error:
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _listen(self) -> None:
        memory = bytearray(8 * (2 + self._group.size))
        fields = np.frombuffer(memory, np.int64)
        while self.gone != self._others and self._group.listen(memory, _TAG, self._has_failed):
            with self._changed:
                if self._failure is None:
                    np.maximum(self.steps, fields[2:], out=self.steps)
                    self._hear(int(fields[0]), Control(fields[1]))
                    self._changed.notify_all()

    def _hear(self, peer: int, message: Control) -> None:
        if message is Control.LEAVING:
            if not self._has_left:
                self._send(peer, message)
            self.gone.add(peer)
        if message is Control.WAITING:
            self.waiting.add(peer)
        elif message is not Control.STEPPING and not self._has_left:
            self._pairing.hear(peer, message)
        if message in (Control.NO, Control.LATER):
            # The pause is random, or neighbours that ask each other in a circle would do so again.
            longest = _FIRST_PAUSE_S * 2 ** min(self._pairing.refused, _MOST_DOUBLINGS)
            self._next_question = time.monotonic() + self._jitter.uniform(0, longest)

    def _work(self) -> None:
        while self._failure is None and not self._has_left:
            with self._changed:
                self._seek()
                sends, self._sends, partner = self._sends, [], self._pairing.partner
                if partner is not None:  # the exchange takes all steps so far with it
                    self._has_stepped = False
            self._complete(sends)
            if partner is not None:
                try:
                    self._exchange(partner)
                except PeerTimeout:  # its own text is about ranks that step together
                    raise self._silence([partner], "in an exchange") from None
                with self._changed:
                    if self._leaving:  # this also answers those in the queue
                        self._announce_leaving()
                    else:
                        self._pairing.release()
                    self._changed.notify_all()
        del self._exchange  # atexit may hold on to this object, which must not hold on to a model's copies
        self._raise_failure()
        self._complete(self._sends)
        with self._changed:
            if not self._await(lambda: self.gone == self._others, self._group.timeout):
                raise self._silence(self._others - self.gone, "to confirm that it leaves")

    def _seek(self) -> None:
        """Do what is due, or else sleep until something may be."""
        pairing, now, pause = self._pairing, time.monotonic(), math.inf
        if pairing.asked is not None:
            if (pause := self._asked_at + self._group.timeout - now) < 0:
                raise self._silence([pairing.asked], "to answer")
        elif pairing.free and self._leaving:
            self._announce_leaving()
        elif pairing.free and self._has_stepped and (pause := self._next_question - now) <= 0:
            pairing.ask()
            self._has_stepped = not pairing.free  # it has no neighbour left
        if pairing.partner is None and not (self._sends or self._has_left or self._failure):
            self._changed.wait(_finite(pause))

    def _complete(self, sends: Sequence[Transfer]) -> None:
        for send in sends:
            try:
                self._group.wait([send], "to take a message")
            except PeerTimeout:
                raise self._silence([send.peer], "to take a message") from None

    # From here on, the caller holds the lock.

    def _send(self, peer: int, message: Control) -> None:
        """It only starts the message: two listeners that waited for each other would never listen again."""
        if message in (Control.ASK, Control.INSIST):
            self._asked_at = time.monotonic()
        memory = bytearray(np.concatenate(([self._group.rank, message], self.steps), dtype=np.int64))
        self._sends += self._group.start([Message(memory, peer, _TAG, True)])

    def _tell(self, peers: set[int], message: Control) -> None:
        for peer in peers - self.gone:
            self._send(peer, message)
        self._changed.notify_all()

    def _announce_leaving(self) -> None:
        self._tell(self._others, Control.LEAVING)
        self._has_left = True

    def _meeting_is_decided(self) -> bool:
        return self.waiting == self._others or not self.gone <= self.waiting

    def _await(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        """Without `seconds` it relies on the threads, whose own waits time out."""
        came = self._changed.wait_for(lambda: self._has_failed() or condition(), _finite(seconds))
        self._raise_failure()
        return came

    # These need none.

    def _has_failed(self) -> bool:
        return self._failure is not None

    def _raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _silence(self, ranks: Collection[int], what: str) -> PeerTimeout:
        return PeerTimeout(
            f"{self._name([self._group.rank])} waited in vain for {self._name(ranks)} {what}: it has died, "
            f"or been silent for {self._group.timeout:g} s; a rank that is merely slow needs a longer timeout"
        )

    def _name(self, ranks: Iterable[int]) -> str:
        return name_ranks(sorted(self._group.job_ranks[rank] for rank in ranks))


def _finite(seconds: float) -> float:
    return min(seconds, threading.TIMEOUT_MAX / 2)
