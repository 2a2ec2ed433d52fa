"""The members of a job whose hosts come and go: ours, and torchft's DiLoCo. They meet on host 0.

A step sleeps for most of its time, as if a GPU computed, so that many hosts fit on a few cores.
"""

import logging
import math
import os
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Protocol

import torch
from torch import Tensor, nn

import decentsgd
import decentsgd.gossip  # before the forks, which would each load it
import decentsgd.meet
from benchmarks.common.machines import Life
from decentsgd import algorithms

PORT = 29400
SECRET = secrets.token_hex()
PERIOD, OUTER_LR, OUTER_MOMENTUM = 25, 0.7, 0.5
BATCH, TRAINING_EXAMPLES, TEST_EXAMPLES = 32, 50_000, 20_000


class Student(nn.Module):
    """A small classifier. Its ballast gets no gradient, and gives the links a model of `megabytes`."""

    def __init__(self, megabytes: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 10))
        self.ballast = nn.Parameter(torch.randn(round(megabytes * 1e6 / 4 / 500), 500))

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(inputs), labels)


def examples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Random inputs, labelled by a random network that is the same for every seed."""
    teacher = torch.Generator().manual_seed(0)
    first, second = torch.randn(32, 32, generator=teacher), torch.randn(32, 10, generator=teacher)
    inputs = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return inputs, ((inputs @ first / 4).tanh() @ second).argmax(1)


@dataclass(frozen=True)
class Settings:
    step_s: float
    megabytes: float
    timeout: float
    #: The members that the first start waits for.
    ranks: int


class Member(Protocol):
    #: This member's place among the members, and their number.
    place: tuple[int, int]
    #: The job's steps. Those that it has thrown away do not count.
    steps: int

    def after_step(self) -> None: ...


def serve_ours(life: Life, settings: Settings | None = None) -> None:
    os.environ["DECENTSGD_SECRET"] = SECRET
    decentsgd.meet.main([f"{life.addresses[0]}:{PORT}"])


def meet(life: Life, min_ranks: int, timeout: float) -> None:
    os.environ["DECENTSGD_SECRET"] = SECRET
    decentsgd.init(meet=f"{life.addresses[0]}:{PORT}", min_ranks=min_ranks, timeout=timeout)


class Ours:
    def __init__(self, life: Life, settings: Settings, model: nn.Module, **options: Any) -> None:
        meet(life, settings.ranks, settings.timeout)
        self._gossip = decentsgd.Gossip(model, **options)
        self.after_step = self._gossip.step

    @property
    def place(self) -> tuple[int, int]:
        return self._gossip.shard

    @property
    def steps(self) -> int:
        return self._gossip.steps


def serve_torchft(life: Life, settings: Settings) -> None:
    from torchft.coordination import LighthouseServer

    # A quorum waits for live replicas for `join_timeout_ms`. Its command's default of a minute keeps them
    # together; with a second, a late replica and the others stayed apart for good.
    lighthouse = LighthouseServer(  # noqa: F841  (it serves for as long as it is referred to)
        f"{life.addresses[0]}:{PORT}",
        min_replicas=2,
        join_timeout_ms=60_000,
        quorum_tick_ms=50,
        heartbeat_timeout_ms=round(1000 * settings.timeout),
    )
    time.sleep(1e6)


class Torchft:
    def __init__(self, life: Life, settings: Settings, model: nn.Module, optimizer: Any) -> None:
        import torchft
        from torchft import local_sgd

        logging.getLogger("torchft").setLevel(logging.WARNING)
        # Its timeouts are for whole operations, which must have time to send the model.
        host, timeout = socket.gethostname(), timedelta(seconds=settings.timeout + settings.megabytes)

        def load(state: dict[str, Any]) -> None:
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])

        self._store = torch.distributed.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        self._manager = manager = torchft.Manager(
            torchft.ProcessGroupGloo(timeout),
            load,
            lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
            min_replica_size=2,
            use_async_quorum=False,
            timeout=timeout,
            rank=0,  # within its replica, which is this one process
            world_size=1,
            store_addr=host,
            store_port=self._store.port,
            lighthouse_addr=f"http://{life.addresses[0]}:{PORT}",
            replica_id=f"host{life.host}",
            hostname=host,
        )
        outer = torch.optim.SGD(model.parameters(), OUTER_LR, OUTER_MOMENTUM, nesterov=True)
        self._diloco = local_sgd.DiLoCo(manager, [model], optimizer, outer, PERIOD).__enter__()
        self._diloco._local_step = (
            PERIOD - 1
        )  # it asks to join at once, or the others would wait for its period

    @property
    def place(self) -> tuple[int, int]:
        return self._manager.participating_rank() or 0, self._manager.num_participants() or 1

    @property
    def steps(self) -> int:
        return self._manager.current_step() * PERIOD + self._diloco._local_step

    def after_step(self) -> None:
        """Its hooks in the optimizer have done the work."""


@dataclass(frozen=True)
class Contender:
    title: str
    serve: Callable[[Life, Settings], None]
    join: Callable[..., Member]


def _ours(title: str, **options: Any) -> Contender:
    return Contender(
        title, serve_ours, lambda *facts, optimizer: Ours(*facts, optimizer=optimizer, **options)
    )


CONTENDERS = {
    "mean": _ours("mean, traffic 0.01, overlapped", traffic=0.01, overlap=True),
    "diloco": _ours(
        f"DiLoCo, period {PERIOD}", algorithm=algorithms.DiLoCo(PERIOD, OUTER_LR, OUTER_MOMENTUM)
    ),
    "torchft": Contender(f"torchft DiLoCo, period {PERIOD}", serve_torchft, Torchft),
}


def train(life: Life, name: str, settings: Settings, span: tuple[float, float] = (0, math.inf)) -> None:
    """Step until killed, and record each step. The rate falls to 0 over `span`; then the loss is recorded."""
    torch.manual_seed(0)
    model, (inputs, labels) = Student(settings.megabytes), examples(TRAINING_EXAMPLES, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    member = CONTENDERS[name].join(life, settings, model, optimizer=optimizer)
    torch.manual_seed(life.number)
    start, end = span
    while (now := time.monotonic()) < end:
        index, count = member.place
        batch = torch.randint(TRAINING_EXAMPLES // count, [BATCH]) * count + index
        optimizer.zero_grad()
        model.loss(inputs[batch], labels[batch]).backward()
        time.sleep(max(0.0, now + settings.step_s - time.monotonic()))
        optimizer.param_groups[0]["lr"] = 0.005 * (1 + math.cos(math.pi * (now - start) / (end - start)))
        optimizer.step()
        member.after_step()
        life.record(step=member.steps, members=member.place[1])
    with torch.no_grad():
        life.record(loss=model.loss(*examples(TEST_EXAMPLES, 2)).item())
    while True:  # others may be in an exchange with this one
        time.sleep(settings.step_s)
        optimizer.step()
        member.after_step()
