"""Which ranks stand for which node of the graph. Here each rank is a node; `sites.py` has the other cases."""

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, nullcontext
from fractions import Fraction
from typing import Any

from torch import Tensor, nn

from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging
from decentsgd.engine.flat import Allocator, FlatState
from decentsgd.engine.layout import describe_model
from decentsgd.engine.slices import WHOLE, Slice
from decentsgd.formatting import name_ranks


class Nodes:
    """Also the interface of sites. A rank has nobody to share its node with, so most of it does nothing."""

    #: Where each stripe of a buffer begins. In every node, one rank carries all of a stripe.
    stripes: tuple[Fraction, ...] = WHOLE
    #: Whether the ranks of a node have drifted apart by the time of a step.
    diverges = False
    #: The ranks that hold the same shards as this one, if the model is sharded.
    counterparts: Channel | None = None

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.index, self.count = channel.rank, channel.size
        self._mates = [channel.rank]
        self.cautions: list[str] = []

    @property
    def holders(self) -> Channel:
        """The ranks that hold the same parameters as this one."""
        return self.counterparts or self.channel

    def place(self) -> dict[str, Any] | None:
        """This rank's place in its site, as a saved state records it."""
        return None

    def explaining(self) -> AbstractContextManager[None]:
        """Inside, a message on the size of a graph also says what its nodes are."""
        return nullcontext()

    def caution_of_ddp(self, equal: set[int]) -> list[str]:
        """A warning if these ranks of the job, whom DDP keeps equal, are of several nodes."""
        others = [r for k, r in enumerate(self.channel.job_ranks) if r in equal and k not in self._mates]
        if not others:
            return []
        return [
            f"DistributedDataParallel already keeps this model equal with that of {name_ranks(others)}, by "
            "an all-reduce in every step, so gossip saves no bytes there; leave DDP out, or give it only the "
            "ranks of one site and pass site="
        ]

    def carriers(self, stripe: int) -> Sequence[int] | None:
        """The rank that carries this stripe in each node. None stands for all live ranks."""
        return None

    def carried(self, slices: list[Slice]) -> list[Slice]:
        """Those that this rank exchanges, and keeps the rule's state for."""
        return slices

    def require_same_model(self, model: nn.Module, what: str, also: Container[str] = ()) -> None:
        facts = self.channel.together(lambda: describe_model(model, also), what)
        self.channel.together(lambda: self.holders.require_same(facts, what), what)

    def flatten(self, model: nn.Module, allocate: Allocator, also: Container[str]) -> FlatState:
        return FlatState(model, allocate, also)

    def broadcast_(self, model: nn.Module) -> list[str]:
        """Give every node the first one's model. Returns the names of the tensors that differed."""
        return averaging.broadcast_(model, self.channel)

    def reshard(self) -> None:
        """Undo what a forward pass has left gathered."""

    def pool_(self, buffers: Sequence[Tensor], what: str) -> None:
        """Set the stripes that this rank carries to their mean over its node."""

    def spread_(self, buffers: Sequence[Tensor], what: str) -> None:
        """Give the rest of the node the stripes that this rank carries, and take theirs."""

    def pooled_loss(self, loss: float | Tensor, what: str) -> float | Tensor:
        return loss

    def close(self) -> None:
        if self.counterparts is not None:
            self.counterparts.close()
