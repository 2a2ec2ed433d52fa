"""Agreeing on the step at which to stop."""

from decentsgd.comm.agreement import Agreement
from decentsgd.comm.group import Vote


class StopVote:
    """Asks every few steps whether any rank wants to stop, and reads the answer a few steps later.

    By then the answer has arrived, so no rank waits, and all ranks read the same answer at the same step.
    """

    def __init__(self, channel: Agreement, exchange_steps: float) -> None:
        """`exchange_steps` is how long an exchange may be in flight."""
        self._channel = channel
        # A vote takes log2(ranks) hops, and each may queue behind an exchange.
        steps = max(4, 2 * (channel.size - 1).bit_length())
        self._period = max(steps, min(64, round(steps * exchange_steps)))
        self._open: Vote | None = None

    def after_step(self, step: int, wish: bool) -> bool:
        if self._channel.size == 1:
            return wish
        if step % self._period:
            return False
        if self.finish(f"in step {step}"):
            return True
        self._open = self._channel.vote(wish)
        return False

    def finish(self, what: str) -> bool:
        vote, self._open = self._open, None
        return vote is not None and vote.result(what)
