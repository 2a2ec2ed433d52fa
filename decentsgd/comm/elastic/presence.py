"""A process at a meeting point, over all its attempts to take part: it applies, is dismissed, and leaves."""

import atexit
import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from decentsgd.comm.elastic import messages as m
from decentsgd.comm.elastic.access import OWN_ADDRESS, Address
from decentsgd.comm.elastic.attempt import PATIENCE_S, Attempt
from decentsgd.comm.elastic.network import Settings
from decentsgd.errors import InputError, Left, PeerTimeout
from decentsgd.formatting import counted, listed

_TERMINATED = 128 + signal.SIGTERM
_HASTE_S = 2.0
_SPARE_BYTES, _MODELS_UNREAD = 2**30, 16  # a peer may send so much that this rank has not asked for yet

_log = logging.getLogger("decentsgd")


class Presence:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._pid = settings, os.getpid()
        self._attempt: Attempt | None = None
        self._was_in = ""
        self._has_trained = self._terminated = False
        self._unreached: set[str] = set()  # the members' tokens
        #: A program that handles signals itself sets this, to tell whether one has asked it to stop.
        self.must_stop: Callable[[], object] = lambda: False

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Wrap joining the job in this. The rank then says goodbye on an error, on SIGTERM and at exit."""
        atexit.register(self.leave, m.LEFT)
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)
        try:
            yield
        except BaseException:
            self.leave(m.LEFT, in_haste=True)
            raise
        self._has_trained = True

    def apply(self, facts: dict[str, list[str]], origin: str, steps: int, model_bytes: int) -> Attempt:
        """Returns once the meeting point has put this rank in a job's view."""
        while True:
            settings = self._settings
            hello = m.Hello("", "", 0, settings.min_ranks, settings.timeout, facts, origin, self._was_in)
            self._attempt = attempt = Attempt(
                settings, hello, steps, _SPARE_BYTES + _MODELS_UNREAD * model_bytes
            )
            attempt.must_stop = lambda: self.must_stop()
            self.heed_sigterm()
            self._await_view(attempt)
            if attempt.member.view is not None:
                self._was_in = attempt.member.view.job
                return attempt
            self.settle()

    def settle(self) -> None:
        """End an attempt that has failed. It raises unless another is worth making."""
        assert self._attempt is not None
        attempt, member = self._attempt, self._attempt.member
        attempt.leave(m.LEFT)
        attempt.thread.join(_HASTE_S)
        assert member.end is not None
        self.heed_sigterm()
        if self.must_stop():
            raise Left(_TERMINATED)
        if member.end.kind == m.REFUSED:
            raise InputError(f"this rank cannot join the job at {self._settings.point}: {member.end.reason}")
        if member.end.kind == m.FINISHED:
            self.exit_too_late()
        reason = member.end.reason if member.end.kind == m.DROPPED else "the rank that served it has gone"
        with attempt.changed:
            strangers = [member.entries[rank] for rank in member.lost if not attempt.peers[rank].answered]
        if strangers and reason.endswith(m.CUT_OFF):
            places = listed(f"rank {each.rank} at {Address(each.host, each.port)}" for each in strangers)
            reason = (
                f"it cannot reach {places}, nor be reached from there; open a port on either machine, and "
                f"name it in {OWN_ADDRESS}"
            )
            # One failure proves little, since the member may have been frozen for a moment.
            if not self._has_trained and any(each.token in self._unreached for each in strangers):
                raise PeerTimeout(f"this rank cannot join the job: {reason}")
            self._unreached.update(each.token for each in strangers)
        _log.warning(f"rank {member.rank} is out of the job, since {reason}; it joins again")

    def exit_too_late(self) -> NoReturn:
        self.leave(m.LEFT, in_haste=True)
        _log.warning("the job has finished without this rank")
        raise Left(0)

    def heed_sigterm(self) -> None:
        if self._terminated:
            self._terminated = False
            _log.warning("this rank has left the job on SIGTERM")
            raise Left(_TERMINATED)

    def leave(self, cause: str, in_haste: bool = False) -> None:
        """Without haste, it waits until the others have all that was sent to them."""
        if os.getpid() != self._pid:
            return
        atexit.unregister(self.leave)
        if _is_main_thread() and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if self._attempt is not None:
            if cause == m.FINISHED and (end := self._attempt.member.end) and end.kind == m.DROPPED:
                _log.warning(f"this rank ends with a model of its own: it was dropped, since {end.reason}")
            self._attempt.leave(cause)
            self._attempt.thread.join(_HASTE_S if in_haste else PATIENCE_S)

    def _await_view(self, attempt: Attempt) -> None:
        member, point, said = attempt.member, self._settings.point, 0

        def has_news() -> bool | None:
            return member.view is not None or member.end is not None or member.waiting != said or None

        with attempt.changed:
            while member.view is None and member.end is None:
                try:
                    attempt.until(has_news, list, "to start", PATIENCE_S / 2)
                except PeerTimeout:
                    raise PeerTimeout(f"no job has started at {point} within an hour") from None
                if (missing := self._settings.min_ranks - member.waiting) > 0 and member.waiting != said:
                    _log.warning(f"waiting at {point} for {counted(missing, 'more rank')}")
                said = member.waiting

    def _on_sigterm(self, number: int, frame: object) -> None:
        """The others go on at once. This rank ends its step alone, so that its state is whole."""
        signal.signal(number, signal.SIG_DFL)
        if os.getpid() != self._pid:  # a forked child has inherited the handler
            signal.raise_signal(number)
        self._terminated = True
        if self._attempt is not None:
            self._attempt.soon(self._attempt.leave, m.LEFT)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
