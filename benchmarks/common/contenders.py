"""The ways to train that the speed benchmarks compare, behind one interface.

A contender is one setting of one `family`. All use the same optimizer, unless the label says otherwise.
"""

import warnings
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.functional import cross_entropy

import decentsgd

LR = 0.03
MOMENTUM = 0.9

# Its successor does not exist in older versions of torch.
warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")


def sgd(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=LR, momentum=MOMENTUM)


def mlp(*widths: int) -> nn.Module:
    layers = [part for a, b in pairwise(widths) for part in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def model_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def all_reduce_bytes(size: float, ranks: int) -> float:
    """The least that a rank sends, on average, in an all-reduce of `size` bytes."""
    return 2 * size * (ranks - 1) / ranks


class Contender:
    """Trains without communicating. Subclasses add a way to communicate; all ranks call every method."""

    family = "compute alone"
    setting = ""
    ours = False
    needs: str | None = None  # a module that the project does not depend on

    @property
    def label(self) -> str:
        return f"{self.family}, {self.setting}" if self.setting else self.family

    def start(self, model: nn.Module) -> None:
        """Take a model that is the same on every rank."""
        self.model = model
        self.optimizer = sgd(model.parameters())

    def step(self, x: Tensor, y: Tensor) -> None:
        cross_entropy(self.model(x), y).backward()
        self.optimizer.step()
        self.communicate()
        self.optimizer.zero_grad()

    def communicate(self) -> None:
        """What follows the optimizer's step."""

    def settle(self) -> None:
        """Wait for transfers in flight, without changing how training goes on."""

    def payload(self, steps: int) -> float:
        """The bytes this rank must have sent in its first `steps` steps, to hold against the interface."""
        return 0

    def close(self) -> None:
        self.settle()
        del self.model, self.optimizer


class Gossip(Contender):
    """This project, with its default one-peer schedule."""

    ours = True

    def __init__(
        self,
        *,
        every: int = 1,
        overlap: bool = False,
        bf16: bool = False,
        piece_kb: int | None = None,
    ) -> None:
        self.family = "gossip" + " bf16" * bf16 + " overlapped" * overlap
        details = [f"budget 1/{every}" * (every > 1), f"{piece_kb} kB pieces" * bool(piece_kb)]
        self.setting = ", ".join(filter(None, details))
        self.options = {
            "budget": 1 / every,
            "overlap": overlap,
            "wire": "bf16" if bf16 else None,
            "piece_bytes": piece_kb and piece_kb * 1024,
        }

    def start(self, model: nn.Module) -> None:
        super().start(model)
        self.gossip = decentsgd.Gossip(model, **self.options)

    def communicate(self) -> None:
        self.gossip.step()

    def settle(self) -> None:
        if self.options["overlap"]:
            self.gossip.state_dict()  # waits for the exchange; finish() would also apply it early

    def payload(self, steps: int) -> float:
        return self.gossip.bytes_sent

    def close(self) -> None:
        self.gossip.close()
        del self.gossip, self.model, self.optimizer


class Given(Gossip):
    """This project, with any arguments of `Gossip`."""

    def __init__(self, family: str, setting: str = "", **options: Any) -> None:
        self.family, self.setting, self.options = family, setting, {"overlap": False} | options

    def start(self, model: nn.Module) -> None:
        Contender.start(self, model)
        self.gossip = decentsgd.Gossip(model, optimizer=self.optimizer, **self.options)


class Traffic(Given):
    """This project, with every setting chosen by `traffic`."""

    def __init__(self, traffic: float, *, overlap: bool = False) -> None:
        super().__init__(f"traffic {traffic:g}" + " overlapped" * overlap, traffic=traffic, overlap=overlap)


class DDP(Contender):
    """PyTorch's DistributedDataParallel on gloo, with the options its manual suggests for speed."""

    def __init__(self, *, bucket_mb: float = 25, fp16: bool = False) -> None:
        self.family = "DDP fp16" if fp16 else "DDP"
        self.setting = f"{bucket_mb:g} MB buckets"
        self.bucket_mb = bucket_mb
        self.fp16 = fp16

    def start(self, model: nn.Module) -> None:
        super().start(model)
        self.model = nn.parallel.DistributedDataParallel(
            model, bucket_cap_mb=self.bucket_mb, gradient_as_bucket_view=True, broadcast_buffers=False
        )
        if self.fp16:
            self.model.register_comm_hook(None, default_hooks.fp16_compress_hook)

    def payload(self, steps: int) -> float:
        size = model_bytes(self.model) / (2 if self.fp16 else 1)
        return steps * all_reduce_bytes(size, dist.get_world_size())


class PowerSGD(DDP):
    """DDP with low-rank gradients, error feedback and the shortest uncompressed start that it allows."""

    def __init__(self, *, rank: int) -> None:
        # One bucket: on gloo the hook's collectives for several buckets can start in different orders.
        super().__init__(bucket_mb=1024)
        self.family = "PowerSGD"
        self.setting = f"rank {rank}"
        self.rank = rank

    def start(self, model: nn.Module) -> None:
        super().start(model)
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=self.rank, start_powerSGD_iter=2)
        self.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    def payload(self, steps: int) -> float:
        factors = sum(
            min(p.numel(), (len(p) + p.numel() // len(p)) * self.rank) * p.element_size()
            for p in self.model.parameters()
        )
        whole = min(steps, 2)
        return super().payload(whole) + (steps - whole) * all_reduce_bytes(factors, dist.get_world_size())


class LocalSGD(Contender):
    """PyTorch's PeriodicModelAverager on gloo."""

    family = "local SGD"

    def __init__(self, *, period: int) -> None:
        self.setting = f"period {period}"
        self.period = period

    def start(self, model: nn.Module) -> None:
        super().start(model)
        # Without the warm-up it would spend an all-reduce on the very first step.
        self.averager = PeriodicModelAverager(self.period, warmup_steps=self.period - 1)

    def communicate(self) -> None:
        self.averager.average_parameters(self.model.parameters())

    def payload(self, steps: int) -> float:
        return steps // self.period * all_reduce_bytes(model_bytes(self.model), dist.get_world_size())


class DecentDP(Contender):
    """The `decent-dp` package on gloo. Both topologies used here have one partner a step."""

    family = "Decent-DP"
    needs = "decent_dp"

    def __init__(self, *, topology: str = "one-peer-exp", bucket_mb: int = 25) -> None:
        self.setting = f"{topology}, {bucket_mb} MB buckets"
        self.options = {"topology": topology, "bucket_size_in_mb": bucket_mb}

    def start(self, model: nn.Module) -> None:
        from decent_dp.ddp import DecentralizedDataParallel
        from loguru import logger

        logger.disable("decent_dp")
        self.model = DecentralizedDataParallel(model, lambda named: sgd(p for _, p in named), **self.options)

    def step(self, x: Tensor, y: Tensor) -> None:
        cross_entropy(self.model(x), y).backward()  # its hooks run the optimizer

    def settle(self) -> None:
        for transfer in self.model._comm_ops:  # its only public way to wait also averages the models
            transfer.wait()

    def payload(self, steps: int) -> float:
        return steps * model_bytes(self.model) if steps > 1 else 0

    def close(self) -> None:
        self.settle()
        del self.model
