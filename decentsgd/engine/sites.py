"""Sites: several ranks behind one slow link hold one model, and each carries its own part of it over.

    site 0, two ranks      | rank 0          | rank 1          |
    site 1, three ranks    | rank 2    | rank 3    | rank 4    |
    stripes                | 0         | 1   | 2   | 3         |

So one model crosses a link in a round, however many ranks there are on either side.
"""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from decentsgd.algorithms import Algorithm
from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging, ddp, sharding
from decentsgd.engine.flat import Allocator, FlatShards, FlatState
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.plan import OPTIMIZER_HOOKS
from decentsgd.engine.slices import Slice, stripe_edges
from decentsgd.errors import InputError
from decentsgd.formatting import counted
from decentsgd.graph_manager.graphs.labels import in_rank_order

_WHAT = "to find the sites"
_BLOCK_BYTES = 2**24  # bounds the scratch memory of a site's mean


def find_nodes(site: Any, model: nn.Module, channel: Channel) -> Nodes:
    """Collective."""
    if site is None:
        return Nodes(channel)
    label = channel.group.host_ranks()[0] if site == "host" else site
    heard = channel.gather((label, sharding.seat(model), ddp.kept_equal_with(model)), _WHAT)
    ranks: dict[Any, list[int]] = {}
    for rank, (theirs, *_) in heard.items():
        ranks.setdefault(theirs, []).append(rank)
    sites = [ranks[each] for each in in_rank_order(ranks)]
    if any(seat for _, seat, _ in heard.values()):
        seats = {rank: seat for rank, (_, seat, _) in heard.items()}
        return ShardedSites(channel, sharding.seated(sites, seats, channel.job_ranks), model)
    mates = ranks[label]
    in_job = {channel.job_ranks[rank] for rank in mates}
    return Sites(channel, sites, diverges=len(mates) > 1 and not all(in_job <= heard[r][2] for r in mates))


def describe_site(site: Any, rule: Algorithm, survive: bool) -> str:
    """Check the argument, and return what all ranks must have in common."""
    if site is not None and (isinstance(site, bool) or not isinstance(site, str | Integral)):
        raise InputError(
            f'site must be "host", or a name or whole number for this rank\'s site, not {site!r}'
        )
    if site is not None and survive:
        raise InputError("survive cannot go with site: each rank carries a part of its site's model")
    if site is not None and any(map(rule._has_own, OPTIMIZER_HOOKS)):
        raise InputError(
            f"{type(rule).__name__} cannot be combined with site: it acts on the optimizer's step, which "
            "each rank takes for itself; use exact-diffusion, or mix with drift"
        )
    return "none" if site is None else "its host" if site == "host" else "a label"


class Sites(Nodes):
    """Every rank holds the whole model. `sites` lists each site's ranks, in the order of their stripes."""

    def __init__(self, channel: Channel, sites: list[list[int]], diverges: bool) -> None:
        super().__init__(channel)
        self._sites, self.diverges = sites, diverges
        self.index = next(index for index, ranks in enumerate(sites) if channel.rank in ranks)
        self.count = len(sites)
        self._mates = sites[self.index]
        self.stripes = tuple(sorted({Fraction(k, len(ranks)) for ranks in sites for k in range(len(ranks))}))
        self._carriers = [[ranks[int(start * len(ranks))] for ranks in sites] for start in self.stripes]
        if self.count == 1 < channel.size:
            self.cautions.append(
                f"all {channel.size} ranks are in one site, so there is nobody to gossip with"
            )

    def place(self) -> dict[str, Any]:
        return {
            "node": self.index,
            "nodes": self.count,
            "index": self._mates.index(self.channel.rank),
            "size": len(self._mates),
            "sharded": self.counterparts is not None,
        }

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if "rank" not in str(error):
                raise
            raise InputError(
                f"{error} (with sites, the graph's nodes are the {counted(self.count, 'site')})"
            ) from None

    def carriers(self, stripe: int) -> Sequence[int]:
        return self._carriers[stripe]

    def carried(self, slices: list[Slice]) -> list[Slice]:
        return [part for part in slices if self.carriers(part.stripe)[self.index] == self.channel.rank]

    def broadcast_(self, model: nn.Module) -> list[str]:
        # Only one copy crosses to each site.
        heads = sorted(min(ranks) for ranks in self._sites)
        relays = [heads] * (self.channel.rank in heads) + [sorted(self._mates)]
        return averaging.broadcast_(model, self.channel, self.counterparts, relays)

    def pool_(self, buffers: Sequence[Tensor], what: str) -> None:
        for x in buffers if self.diverges else ():
            shares, blocks = self._shares(x), -(-x.nbytes // _BLOCK_BYTES)
            for block in zip(*(share.tensor_split(blocks) for share in shares.values()), strict=True):
                self.channel.reduce_scatter_(dict(zip(shares, block, strict=True)), what, mean=True)

    def spread_(self, buffers: Sequence[Tensor], what: str) -> None:
        for x in buffers:
            self.channel.all_gather_(self._shares(x), what)

    def pooled_loss(self, loss: float | Tensor, what: str) -> float:
        """The mean over the ranks that have one. A rank that has run out of data gives NaN."""
        mine = float(loss.detach() if isinstance(loss, Tensor) else loss)
        sums = torch.tensor([0, 0] if math.isnan(mine) else [mine, 1], dtype=torch.float64, device="cpu")
        self.channel.mean_(sums, what, self._mates)
        return (sums[0] / sums[1]).item()

    def _shares(self, x: Tensor) -> dict[int, Tensor]:
        """What each rank of this site carries of a buffer."""
        edges, size = stripe_edges(len(x), self.stripes), len(self._mates)
        starts = [edges[self.stripes.index(Fraction(k, size))] for k in range(1, size)]
        return dict(zip(self._mates, x.tensor_split(starts), strict=True))


class ShardedSites(Sites):
    """FSDP keeps each site's model. A rank mixes its shards with its counterparts', and gathers nothing."""

    def __init__(self, channel: Channel, sites: list[list[int]], model: nn.Module) -> None:
        super().__init__(channel, sites, diverges=False)
        seat = self._mates.index(channel.rank)
        self.stripes, self._carriers = Nodes.stripes, [self._carriers[seat]]
        line = channel.group.split(seat, self.index)
        assert line is not None
        self.counterparts = Channel(line, timeout=channel.timeout)
        line.close()
        self._model = model

    def flatten(self, model: nn.Module, allocate: Allocator, also: Container[str]) -> FlatState:
        return FlatShards(model, allocate, also)

    def reshard(self) -> None:
        sharding.reshard(self._model)

    def spread_(self, buffers: Sequence[Tensor], what: str) -> None:
        pass
