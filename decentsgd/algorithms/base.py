"""The interface of an update rule."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from decentsgd.algorithms.neighbours import Neighbours


class Algorithm(ABC):
    """An update rule. A subclass supplies `update`, and `initial_state` if it remembers anything."""

    #: The options of Gossip that the rule is right under; the others are refused. Add "wire_dtype" if the
    #: model travels by `mix_`, and "survive" if the rule copes with a source missing from `exchange`.
    supports: frozenset[str] = frozenset({"overlap"})
    #: Whether the rule reads `neighbours.loss`. `train` then passes the loss to `Gossip.step`.
    uses_loss: bool = False
    #: Whether each element's result depends on that element alone, so that tied copies stay equal.
    elementwise: bool = False

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        """The first `neighbours.state`. `x` is the same on all ranks; copy it to keep it.

        `constant` says whether every round has the same weights.
        """
        return {}

    @abstractmethod
    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        """Carry out one round on the flat parameters `x`, in place.

        It is called on every rank, once for each dtype and device in the model; under overlap, from another
        thread. All ranks must make the same sequence of calls on `neighbours`.
        """
