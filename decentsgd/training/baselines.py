"""The centralized baselines, with the methods through which the training loop drives `Gossip`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from decentsgd import averaging
from decentsgd.transport.channel import Channel
from decentsgd.transport.flat import FlatState, trainable


class Centralized:
    """After each step all ranks hold the same parameters. A subclass says how, in `_exchange`."""

    # Ranks below this one do not train.
    first_trainer = 0

    def __init__(self, module: nn.Module, comm: Any, timeout: float, survive: bool) -> None:
        self._module = module
        self._channel = Channel(comm, timeout=timeout, survive=survive)
        self._steps = 0
        self.bytes_sent = 0
        averaging.broadcast_(module, self._channel)

    def step(self, loss: float | None = None) -> None:
        self._exchange(f"in step {self._steps}")
        self._steps += 1

    def _exchange(self, what: str) -> None:
        raise NotImplementedError

    def averaged(self) -> AbstractContextManager[Any]:
        return averaging.averaged(self._module, self._channel)

    def disagreement(self) -> float:
        parts = [parameter.detach().reshape(-1) for _, parameter in trainable(self._module)]
        return averaging.disagreement([torch.cat(parts)] if parts else [], self._channel)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "bytes_sent": self.bytes_sent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self.bytes_sent = state["steps"], state["bytes_sent"]

    def close(self) -> None:
        self._channel.close()


class Ddp(Centralized):
    """DistributedDataParallel has averaged the gradients during backward; only its traffic is counted."""

    def _exchange(self, what: str) -> None:
        # DDP has no counter. This is what each rank sends in a bandwidth-optimal all-reduce.
        self.bytes_sent += 2 * (self._channel.size - 1) * self._gradient_bytes // self._channel.size

    @cached_property
    def _gradient_bytes(self) -> int:
        return sum(parameter.nbytes for _, parameter in trainable(self._module))


class ParameterMean(Centralized):
    """Sets the parameters to their exact mean, one flat tensor at a time, in a way given by `_mean_`."""

    def __init__(self, module: nn.Module, comm: Any, timeout: float, survive: bool) -> None:
        super().__init__(module, comm, timeout, survive)
        self._flat = FlatState(module)
        self._scratch: dict[tuple[Any, ...], Tensor] = {}

    def _exchange(self, what: str) -> None:
        self._flat.refresh()
        before = self._channel.bytes_sent
        for flat in self._flat.parameters:
            self._mean_(flat, what)
        self.bytes_sent += self._channel.bytes_sent - before

    def _mean_(self, x: Tensor, what: str) -> None:
        raise NotImplementedError

    def _inbox(self, like: Tensor) -> Tensor:
        key = like.shape, like.dtype, like.device
        if key not in self._scratch:
            self._scratch[key] = torch.empty_like(like)
        return self._scratch[key]


class AllReduce(ParameterMean):
    def _mean_(self, x: Tensor, what: str) -> None:
        self._channel.mean_(x, what)


class RingAllReduce(ParameterMean):
    """Reduce-scatter, then all-gather, with each rank sending only to the next."""

    def _mean_(self, x: Tensor, what: str) -> None:
        rank, n = self._channel.rank, self._channel.size
        chunks = x.tensor_split(n)
        for hop in range(n - 1):
            total = chunks[(rank - hop - 1) % n]
            partial = self._inbox(chunks[0])[: len(total)]
            self._pass_on(chunks[(rank - hop) % n], partial, what)
            total += partial
        chunks[(rank + 1) % n].div_(n)
        for hop in range(n - 1):
            self._pass_on(chunks[(rank + 1 - hop) % n], chunks[(rank - hop) % n], what)

    def _pass_on(self, outgoing: Tensor, incoming: Tensor, what: str) -> None:
        channel = self._channel
        before, after = (channel.rank - 1) % channel.size, (channel.rank + 1) % channel.size
        channel.wait([channel.isend(outgoing, after), channel.irecv(incoming, before)], what)


class ParameterServer(ParameterMean):
    """Rank 0 holds the model and does not train. The others send it theirs, and get the mean back."""

    first_trainer = 1

    def _mean_(self, x: Tensor, what: str) -> None:
        channel = self._channel
        self._collect_(x, what)
        if channel.rank == 0:
            channel.wait([channel.isend(x, worker) for worker in range(1, channel.size)], what)
        else:
            channel.wait([channel.irecv(x, 0)], what)

    def _collect_(self, x: Tensor, what: str) -> None:
        """Set the server's x to the mean of the workers', or to the first worker's if it is no float."""
        channel = self._channel
        if channel.rank > 0:
            channel.wait([channel.isend(x, 0)], what)
            return
        channel.wait([channel.irecv(x, 1)], what)
        for worker in range(2, channel.size):
            channel.wait([channel.irecv(inbox := self._inbox(x), worker)], what)
            if x.is_floating_point():
                x += inbox
        if x.is_floating_point():
            x /= channel.size - 1

    def averaged(self) -> AbstractContextManager[Any]:
        # The server has seen no data, so its own BatchNorm statistics must not enter the mean.
        for buffer in self._module.buffers():
            self._collect_(buffer, "while averaging the buffers")
        return super().averaged()


BASELINES: dict[str, type[Centralized]] = {
    "allreduce": AllReduce,
    "ring-allreduce": RingAllReduce,
    "ps": ParameterServer,
    "ddp": Ddp,
}
