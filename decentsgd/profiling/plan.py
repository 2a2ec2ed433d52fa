"""A plan: the measurements, and the settings chosen from them."""

from __future__ import annotations

import dataclasses
import inspect
import json
import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decentsgd.cuts import best_cuts
from decentsgd.errors import Failure, InputError
from decentsgd.profiling.measurements import LayerProfile, LinkCost, NetworkProfile
from decentsgd.profiling.meetings import BUSY, advise_mean, ddp_bytes
from decentsgd.storage import Format, write_text

FORMAT = Format("plan")
_MIB = 2**20
_LEAST_TRAFFIC = 0.001


@dataclass(frozen=True)
class Bucket:
    """Gradients that travel as one message. It starts after the last of them is ready."""

    gradients: tuple[str, ...]
    size_bytes: int
    start_after: str
    wait_before: str
    start_s: float
    done_s: float


@dataclass(frozen=True)
class DdpPlan:
    """DDP's buckets, and the best single size for a torch that takes only one."""

    buckets: tuple[Bucket, ...]
    single_cap_bytes: int
    step_s: float


@dataclass(frozen=True)
class GossipPlan:
    """Gossip's settings and predicted mean step times. They hold for this graph and schedule."""

    graph: str
    schedule: str
    piece_bytes: int
    budget: float
    matchings_per_step: float
    exchange_s: float
    blocking_step_s: float
    overlapped_step_s: float
    budget_step_s: float


@dataclass(frozen=True)
class Plan:
    """The result of `partition`. Without a measured network, `ddp` and `gossip` are None."""

    network: NetworkProfile | None
    model: LayerProfile
    ddp: DdpPlan | None
    gossip: GossipPlan | None
    stage_balance: tuple[int, ...] | None

    @property
    def piece_bytes(self) -> int | None:
        """The value for `Gossip(piece_bytes=...)`."""
        return self.gossip.piece_bytes if self.gossip else None

    @property
    def budget(self) -> float | None:
        """The largest budget whose traffic overlapped gossip hides behind the compute."""
        return self.gossip.budget if self.gossip else None

    @property
    def options(self) -> dict[str, Any]:
        """Arguments for `Gossip` on the profiled ranks: `traffic`, and perhaps `overlap` and `delay`."""
        return self.options_for(self.network.ranks) if self.network else {}

    def options_for(self, ranks: int) -> dict[str, Any]:
        """Those with which the method `mean` should reach a given quality soonest on so many ranks."""
        return advise_mean(self.model, ranks, self._link.latency_s, self._link.cost_s_per_byte).options

    @property
    def traffic(self) -> float | None:
        """`traffic_for` the profiled ranks."""
        return self.traffic_for(self.network.ranks) if self.network else None

    def traffic_for(self, ranks: int) -> float:
        """The largest share of DDP's bytes, to two digits, that the link carries during the compute."""
        ddp_s = self._link.cost_s_per_byte * ddp_bytes(self.model.values, ranks)
        return traffic_share(BUSY * self.model.compute_s / ddp_s) if ddp_s else 1.0

    @property
    def _link(self) -> LinkCost:
        if self.network is None:
            raise InputError(
                "this profile has no network; make one with mpirun -np 2 python -m decentsgd.profile"
            )
        return self.network.exchange

    def balance(self, stages: int) -> list[int]:
        """The layer counts that make the slowest of `stages` stages fastest, for `Pipeline(balance=...)`."""
        layers = self.model.layers
        if not self.model.sequential:
            raise InputError(
                "only an nn.Sequential can be cut into stages, and the profiled model is not one"
            )
        if not 1 <= stages <= len(layers):
            raise InputError(
                f"cannot cut {len(layers)} layers into {stages} stages; use 1 to {len(layers)} stages"
            )
        if self.stage_balance and len(self.stage_balance) == stages:
            return list(self.stage_balance)
        costs = [layer.forward_s + layer.backward_s for layer in layers]
        costs[-1] += self.model.loss_s
        if self.network is None:
            return best_cuts(costs, stages)
        # Activations and their gradients cross a cut in opposite directions at once, like an exchange.
        transfers = [self.network.exchange.seconds(layer.output_bytes) for layer in layers[:-1]]
        return best_cuts(costs, stages, transfers)

    def ddp_options(self) -> dict[str, Any]:
        """Keyword arguments that give `DistributedDataParallel` the planned buckets from its second step."""
        from torch.nn.parallel import DistributedDataParallel

        if self.ddp is None:
            return {}
        # DDP closes a bucket as soon as it reaches its cap, so the exact sizes reproduce the plan.
        if "bucket_cap_mb_list" in inspect.signature(DistributedDataParallel.__init__).parameters:
            return {"bucket_cap_mb_list": [bucket.size_bytes / _MIB for bucket in self.ddp.buckets]}
        cap_mb = self.ddp.single_cap_bytes / _MIB
        warnings.warn(
            f"this torch takes one size for all of DDP's buckets, so it gets the best single size "
            f"({cap_mb:.3g} MiB) instead of the plan's buckets; upgrade torch to use those",
            stacklevel=2,
        )
        return {"bucket_cap_mb": cap_mb}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan as JSON, all or nothing. One rank is enough; several do no harm."""
        try:
            write_text(
                Path(path), json.dumps(FORMAT.stamp(dataclasses.asdict(self)), indent=1) + "\n", alone=False
            )
        except Failure as error:
            raise InputError(f"{error}; choose another path") from error


def traffic_share(share: float) -> float:
    """Rounded down to two digits, within the range of `traffic`."""
    share = min(max(share, _LEAST_TRAFFIC), 1.0)
    places = 1 - math.floor(math.log10(share))
    return math.floor(round(share * 10**places, 6)) / 10**places
