"""Keeping the ranks of one mind: about who speaks, and about the step at which to stop."""

from __future__ import annotations

from typing import TYPE_CHECKING

from decentsgd.training.options import Options

if TYPE_CHECKING:
    from decentsgd.transport.channel import Channel
    from decentsgd.transport.membership import Vote


def is_first(channel: Channel) -> bool:
    """Whether this rank is the one that prints and writes. Rank 0 may be dead."""
    return channel.rank == channel.members[0]


class StopVote:
    """Asks every few steps whether any rank wants to stop, and reads the answer a few steps later.

    By then the answer has arrived, so no rank waits, and all ranks read the same answer at the same step.
    """

    def __init__(self, channel: Channel, options: Options) -> None:
        self._channel = channel
        # A vote takes log2(ranks) hops, and each may queue behind an exchange. An overlapped exchange is
        # meant to last for the 1 / budget steps until the next.
        steps = max(4, 2 * (channel.size - 1).bit_length())
        self._period = min(64, round(steps / options.budget)) if options.overlap else steps
        self._open: Vote | None = None

    def after_step(self, step: int, wish: bool) -> bool:
        if step % self._period:
            if self._open is not None:
                self._open.done()  # A silent step makes no other MPI call that would advance the vote.
            return False
        if self.finish(f"in step {step}"):
            return True
        self._open = self._channel.vote(wish)
        return False

    def finish(self, what: str) -> bool:
        vote, self._open = self._open, None
        return vote is not None and vote.result(what)
