"""Optimizers that write the weights from a copy of their own, and so would undo what the ranks exchange.

Master weights, MADGRAD's starting point and a schedule-free optimizer's z are such copies. They are
recognised by lying close to the weights, and then get every change that an exchange makes to the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.engine.optimizers import Optimizers, held_by
from decentsgd.engine.sharding import local
from decentsgd.optim import QGM

_NEAR = 0.7  # a copy's distance from the weights, over their length; anything unrelated is at 1 or more
_MOMENTS = ("momentum", "avg", "grad")  # on a toy problem, these may lie close to the weights too


class MasterWeights:
    def __init__(self, model: nn.Module, optimizers: Optimizers) -> None:
        self._model, self._optimizers = model, optimizers
        #: The keys of the optimizers' states that hold copies.
        self.keys: set[str] = set()
        self._outside: list[tuple[Tensor, Tensor]] = []
        self._seen: tuple[int, ...] = ()
        self._looks = 0

    def look(self) -> None:
        """Call it in each step. It searches ever more rarely, until another optimizer turns up."""
        seen = tuple(map(id, (*self._optimizers, *self._optimizers.others)))
        self._seen, self._looks = seen, self._looks + 1 if seen == self._seen else 1
        if self._looks.bit_count() == 1:
            for optimizer in filter(_may_hold_copies, self._optimizers):
                self.keys |= _copies_in(optimizer)
            if not self._outside and not any(self._optimizers):
                self._outside = self._stepped_in_place_of_the_model()

    @contextmanager
    def following(self) -> Iterator[None]:
        """What the block adds to the weights is added to their copies."""
        pairs = [(weights, weights.clone(), copy) for weights, copy in self._pairs()]
        yield
        for weights, before, copy in pairs:
            copy += (weights.to(copy.dtype) - before).to(copy.device)

    def for_evaluation(self) -> list[Tensor]:
        """The copies from which an optimizer's `eval()` makes other weights. One model needs their mean."""
        return [copy for _, copy in self._pairs(lambda optimizer: hasattr(optimizer, "eval"))]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Put those copies back after the block."""
        saved = [copy.clone() for copy in self.for_evaluation()]
        try:
            yield
        finally:
            for copy, values in zip(self.for_evaluation(), saved, strict=True):
                copy.copy_(values)

    def _pairs(self, wanted: Callable[[Optimizer], bool] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        yield from () if wanted else ((weights.detach(), copy.detach()) for weights, copy in self._outside)
        if not self.keys:
            return
        ours = set(map(id, self._model.parameters()))
        for optimizer in filter(wanted, filter(_may_hold_copies, self._optimizers)):
            for key, parameter, copy in _like_the_weights(optimizer):
                if key in self.keys and id(parameter) in ours:
                    yield local(parameter).detach(), local(copy).detach()

    def _stepped_in_place_of_the_model(self) -> list[tuple[Tensor, Tensor]]:
        """Where no optimizer holds the model's parameters: those of one that has just the same values."""
        ours: list[Tensor] = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        for optimizer in self._optimizers.others:
            theirs = list(held_by(optimizer))
            pairs = [(p, q) for p in ours for q in theirs if p.shape == q.shape and torch.equal(p, q.to(p))]
            if len(pairs) == len(ours):
                return pairs
        return []


def _may_hold_copies(optimizer: Optimizer) -> bool:
    """torch's own have none. QGM's copy is there to measure what the exchange did."""
    return not (type(optimizer).__module__.startswith("torch.optim") or isinstance(optimizer, QGM))


def _like_the_weights(optimizer: Optimizer) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The entries of the state that may be copies, each with its key and its parameter."""
    for parameter in held_by(optimizer):
        for key, value in optimizer.state.get(parameter, {}).items():
            is_float = isinstance(value, Tensor) and value.is_floating_point()
            is_float &= not any(word in str(key) for word in _MOMENTS)
            if is_float and value.shape == parameter.shape and value.data_ptr() != parameter.data_ptr():
                yield key, parameter, value


def _copies_in(optimizer: Optimizer) -> set[str]:
    margins: dict[str, float] = {}
    for key, parameter, value in _like_the_weights(optimizer):
        weights, other = (local(each).detach().to(value.device, torch.float32) for each in (parameter, value))
        margin = _NEAR**2 * weights.square().sum() - (other - weights).square().sum()
        margins[key] = margins.get(key, 0.0) + margin.item()
    return {key for key, margin in margins.items() if margin > 0}
