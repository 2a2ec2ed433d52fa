"""What an update rule sees of a whole step, and of an exact average. Gossip makes these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from decentsgd.comm.channel import Channel


@dataclass
class Step:
    #: How often `Gossip.step` had been called before this step.
    number: int
    #: The same dict as `neighbours.state`.
    state: dict[str, Any]
    #: Parts of x, each with the learning rate that it stepped by. Parts that no optimizer holds are missing.
    rates: Sequence[tuple[slice, float]] = ()
    #: How many rounds the schedule has in this step, whether or not this rank takes part in them.
    rounds: int = 0
    #: Whether the step takes an exact average in place of rounds.
    averages: bool = False
    #: In the optimizer's hooks: x's gradient, with zeros where a parameter has none.
    gradient: Tensor | None = None
    #: In `after_rounds`: x as it was before them. Leave it unchanged.
    before: Tensor | None = None


@dataclass
class Everyone:
    """All live ranks, or with sites one of each. They must make the same calls on it."""

    #: The same dict as `neighbours.state`.
    state: dict[str, Any]
    #: Whether training goes on from the result. Inside `averaged()` it does not: leave the state alone.
    lasts: bool
    _channel: Channel
    _what: str
    _among: Sequence[int] | None = None

    def mean_(self, tensor: Tensor) -> Tensor:
        """Set the tensor to its mean over the ranks, computed in 64 bits, and return it."""
        self._channel.mean_(tensor, self._what, self._among)
        return tensor
