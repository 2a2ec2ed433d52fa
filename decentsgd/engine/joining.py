"""Ranks that run out of data at different steps.

Before each step the ranks vote on whether any still trains. A rank that does knows the answer, and reads it
much later. One that has finished waits for it, and then takes the step with the others or leaves. So all end
on the step of the longest, and ranks that end together take no step more.
"""

import math
from collections import deque
from collections.abc import Callable

from decentsgd.comm.agreement import Agreement
from decentsgd.comm.group import Vote

_UNREAD = 64  # votes; a rank this far ahead of the slowest waits for it


class Join:
    """One block. If the rule `uses_loss`, a second vote tells finished ranks which steps have a loss."""

    def __init__(self, channel: Agreement, uses_loss: bool) -> None:
        self._channel, self._uses_loss = channel, uses_loss
        self._votes: deque[Vote] = deque()

    def announce(self, has_loss: bool) -> None:
        """This rank is about to take a step of its own."""
        self._votes.extend(map(self._channel.vote, [True] + [has_loss] * self._uses_loss))
        # A vote also tells of deaths, and all ranks must hear of those in the same step.
        self._read(0 if self._channel.survive else _UNREAD)

    def keep_company(self, step: Callable[[float | None], None]) -> None:
        """Call `step` with its loss, for each step that another rank still takes."""
        self._read(0)
        while self._channel.vote(False).result("to take a step or to leave join()"):
            has_loss = self._uses_loss and self._channel.vote(False).result("to take a step in join()")
            step(math.nan if has_loss else None)

    def _read(self, unread: int) -> None:
        while len(self._votes) > unread:
            self._votes.popleft().result("to take a step in join()")
