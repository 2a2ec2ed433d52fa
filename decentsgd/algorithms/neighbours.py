"""What an update rule sees of one round."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, cast

import numpy as np
from torch import Tensor

from decentsgd.errors import InputError
from decentsgd.exchange.arithmetic import finite_mask, is_finite
from decentsgd.exchange.links import Links
from decentsgd.exchange.mixer import Mixer


class Targets(tuple[int, ...]):
    """The ranks that hear one rank. Few rules need the weights that they give it, so those come on demand."""

    weights: Callable[[], tuple[float, ...]]


class Neighbours:
    """One rank's share of one round. Gossip makes these."""

    def __init__(
        self,
        rank: int,
        links: Links,
        x: Tensor,
        loss: float | None,
        state: dict[str, Any],
        sizes: tuple[int, ...],
        mixer: Mixer,
        size: int,
    ) -> None:
        self.rank = rank
        #: The number of live ranks, or of sites.
        self.size = size
        self.step = links.step
        #: The weight of each rank that this one hears, in the order of the matchings.
        self.weights = links.weights
        #: The ranks that hear this one.
        self.targets = tuple(links.targets)
        #: What was given to `Gossip.step`.
        self.loss = loss
        #: The rule's memory, which Gossip saves and restores: tensors and Python's builtin types.
        self.state = state
        #: The lengths of the parameter tensors that make up x.
        self.sizes = sizes
        self._links, self._x, self._mixer = links, x, mixer
        self._mixes = 0

    @property
    def shares(self) -> dict[int, float]:
        """The weight with which each of the `targets` hears this rank."""
        return dict(zip(self.targets, cast(Targets, self._links.targets).weights(), strict=True))

    @cached_property
    def random(self) -> np.random.Generator:
        """Randomness of this rank and round alone, which a resumed run draws again."""
        return np.random.default_rng((*self._links.key, self.rank))

    def mix_(self, x: Tensor, weights: Mapping[int, float] | None = None) -> None:
        """x += Σ w (x_source − x) on the fast path, with the round's weights or with those given."""
        if x.dim() != 1:
            raise InputError(f"mix_ takes a flat tensor, not one of shape {list(x.shape)}; use view(-1)")
        links = self._links._replace(key=(*self._links.key, self._mixes))
        self._mixes += 1
        if weights is not None:
            if strangers := weights.keys() - self.weights.keys():
                raise InputError(
                    f"mix_ got a weight for {sorted(strangers)}, whom rank {self.rank} does not hear"
                )
            links = links._replace(
                weights={peer: weights.get(peer, 0.0) for peer in self.weights}, paired=False
            )
        self._mixer.mix_(x, links)

    def exchange(self, message: Tensor | Mapping[int, Tensor], *, varying: bool = False) -> dict[int, Tensor]:
        """Send one tensor to all targets, or each its own, and return the sources' tensors by rank.

        All have the same shape and dtype. The result is overwritten by the next exchange of that dtype.
        If all ranks pass `varying`, the tensors are flat and may differ in length, which costs one more trip.
        """
        messages: Mapping[int, Tensor]
        if isinstance(message, Tensor):
            messages, like = dict.fromkeys(self.targets, message), message
        elif set(message) != set(self.targets) or (self.weights and not message):
            raise InputError(
                f"exchange needs a message for each of {list(self.targets)}, not {list(message)}"
            )
        elif not message:
            return {}
        else:
            messages, like = message, next(iter(message.values()))
        if not varying:
            return self._mixer.exchange(messages, like, self._finite, self._links)
        if any(each.dim() != 1 or each.dtype != like.dtype for each in (like, *messages.values())):
            raise InputError("exchange with varying=True takes flat tensors of one dtype; use view(-1)")
        return self._mixer.exchange_varying(messages, like, bool(self._finite), self._links)

    @cached_property
    def _finite(self) -> bool | Tensor:
        return is_finite(self._x) if self._x.is_cpu else finite_mask(self._x)
