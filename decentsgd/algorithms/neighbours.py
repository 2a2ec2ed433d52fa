"""What an update rule sees of one round."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from decentsgd.errors import InputError
from decentsgd.transport.mixing import Mixer


@dataclass
class Neighbours:
    """One rank's share of one round. Gossip makes these."""

    rank: int
    step: int
    #: The weight of each rank that this one hears, in the order of the matchings.
    weights: Mapping[int, float]
    #: The ranks that hear this one.
    targets: tuple[int, ...]
    #: What was given to `Gossip.step`.
    loss: float | None
    #: The rule's memory, which Gossip saves and restores: tensors and Python's builtin types.
    state: dict[str, Any]
    #: The lengths of the parameter tensors that make up x.
    sizes: tuple[int, ...]
    _mixer: Mixer
    _paired: bool
    _seed: tuple[int, ...]

    @cached_property
    def random(self) -> np.random.Generator:
        """Randomness of this rank and round alone, which a resumed run draws again."""
        return np.random.default_rng(self._seed)

    def mix_(self, x: Tensor, weights: Mapping[int, float] | None = None) -> None:
        """x += Σ w (x_source − x) on the fast path, with the round's weights or with those given."""
        if x.dim() != 1:
            raise InputError(f"mix_ takes a flat tensor, not one of shape {list(x.shape)}; use view(-1)")
        if weights is None and self._paired:
            ((partner, weight),) = self.weights.items()
            self._mixer.mix_pair_(x, partner, weight, self._what)
            return
        weights = self.weights if weights is None else weights
        if strangers := weights.keys() - self.weights.keys():
            raise InputError(
                f"mix_ got a weight for {sorted(strangers)}, whom rank {self.rank} does not hear"
            )
        self._mixer.mix_(x, self.targets, {peer: weights.get(peer, 0.0) for peer in self.weights}, self._what)

    def exchange(self, message: Tensor | Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Send one tensor to all targets, or each its own, and return the sources' tensors by rank.

        All have the same shape and dtype. The result is overwritten by the next exchange of that dtype.
        """
        if isinstance(message, Tensor):
            return self._mixer.exchange(
                dict.fromkeys(self.targets, message), list(self.weights), message, self._what
            )
        if set(message) != set(self.targets) or (self.weights and not message):
            raise InputError(
                f"exchange needs a message for each of {list(self.targets)}, not {list(message)}"
            )
        like = next(iter(message.values()), None)
        return {} if like is None else self._mixer.exchange(message, list(self.weights), like, self._what)

    @property
    def _what(self) -> str:
        return f"in step {self.step}"
