"""DDP and a parameter server, with the methods through which the training loop drives `Gossip`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging
from decentsgd.engine.flat import FlatState
from decentsgd.engine.layout import trainable, untrained
from decentsgd.exchange.arithmetic import is_finite
from decentsgd.exchange.scratch import Scratch


class Centralized:
    """A subclass says in `_exchange` what happens after each optimizer step, and returns the bytes sent."""

    def __init__(self, module: nn.Module, channel: Channel) -> None:
        self._module, self._channel = module, channel
        self._steps = 0
        self.bytes_sent = 0
        averaging.broadcast_(module, channel)

    def step(self, loss: float | None = None) -> None:
        self._steps += 1
        self.bytes_sent += self._exchange(f"in step {self._steps - 1}")

    def _exchange(self, what: str) -> int:
        raise NotImplementedError

    def averaged(self) -> AbstractContextManager[Any]:
        module, channel = self._module, self._channel
        return averaging.averaged(module, channel, lambda: averaging.average_parameters_(module, channel))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "bytes_sent": self.bytes_sent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps, self.bytes_sent = state["steps"], state["bytes_sent"]

    def close(self) -> None:
        self._channel.close()


class Ddp(Centralized):
    """DistributedDataParallel has averaged the gradients during backward; only its traffic is counted."""

    def _exchange(self, what: str) -> int:
        # DDP has no counter. This is what each rank sends in a bandwidth-optimal all-reduce.
        return 2 * (self._channel.size - 1) * self._gradient_bytes // self._channel.size

    @cached_property
    def _gradient_bytes(self) -> int:
        return sum(parameter.nbytes for _, parameter in trainable(self._module))


class ParameterServer(Centralized):
    """Rank 0 holds the model and does not train. The others send it theirs, and get the mean back."""

    def __init__(self, module: nn.Module, channel: Channel) -> None:
        super().__init__(module, channel)
        self._flat, self._scratch = FlatState(module), Scratch()

    def averaged(self) -> AbstractContextManager[Any]:
        # The server has seen no data, so its own BatchNorm statistics must not enter the mean.
        for buffer in (t for t in untrained(self._module).values() if not isinstance(t, nn.Parameter)):
            self._collect_(buffer, "while averaging the buffers")
        return super().averaged()

    def _exchange(self, what: str) -> int:
        channel, before = self._channel, self._channel.bytes_sent
        if not self._flat.fits():
            self._flat = FlatState(self._module)
        with self._flat.current():
            finite = all(map(is_finite, self._flat.parameters))  # after the mean, no one could tell who began
            for x in self._flat.parameters:
                self._collect_(x, what)
                if channel.rank == 0:
                    channel.wait(channel.start([(x, worker) for worker in range(1, channel.size)]), what)
                else:
                    channel.wait([channel.irecv(x, 0)], what)
        if not finite:
            raise averaging.not_finite((channel.job_ranks[channel.rank],), "parameters", what)
        return channel.bytes_sent - before

    def _collect_(self, x: Tensor, what: str) -> None:
        """Set the server's x to the mean of the workers', or to the first worker's if it is no float."""
        channel = self._channel
        if channel.rank > 0:
            channel.wait([channel.isend(x, 0)], what)
            return
        channel.wait([channel.irecv(x, 1)], what)
        for worker in range(2, channel.size):
            channel.wait([channel.irecv(inbox := self._scratch.get("inbox", x).view(x.shape), worker)], what)
            if x.is_floating_point():
                x += inbox
        if x.is_floating_point():
            x /= channel.size - 1
