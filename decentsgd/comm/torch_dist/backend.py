"""A torch.distributed backend whose bytes travel on one of decentsgd's groups, such as an MPI communicator.

PyTorch's wheels are built without MPI. This backend needs no port and no MASTER_ADDR, and it inherits the
timeout and the GPU staging of `Channel`. It carries point-to-point calls and the few collectives that
DistributedDataParallel makes; those block, so gloo or NCCL is the faster home for DDP.
"""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from decentsgd.comm.channel import Channel
from decentsgd.comm.group import Group, Transfer
from decentsgd.errors import InputError

NAME = "decentsgd"


class _Message(dist.Work):
    """A send or a receive in flight."""

    def __init__(self, channel: Channel, transfers: list[Transfer]) -> None:
        super().__init__()
        self._channel = channel
        self._transfers = transfers

    def is_completed(self) -> bool:
        return all(transfer.done() for transfer in self._transfers) and self.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Wait for at most the group's timeout."""
        self._channel.wait(self._transfers, "in a torch.distributed transfer")
        return True

    def __del__(self) -> None:
        for transfer in self._transfers:
            transfer.abandon()  # if it is unfinished, its memory is still needed


def _finished(result: Any) -> dist.Work:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return _create_work_from_future(future)


class ChannelProcessGroup(dist.ProcessGroup):
    """A process group over a duplicate of `group`. All of its ranks construct it together."""

    def __init__(self, group: Group, timeout: float) -> None:
        super().__init__(group.rank, group.size)  # type: ignore[call-arg]
        self.channel = Channel(group, timeout=timeout)
        self._name = self._description = NAME

    def send(self, tensors: list[torch.Tensor], peer: int, tag: int = 0) -> dist.Work:  # type: ignore[override]
        return _Message(self.channel, [self.channel.isend(each, peer, tag) for each in tensors])

    def recv(self, tensors: list[torch.Tensor], peer: int, tag: int = 0) -> dist.Work:  # type: ignore[override]
        return _Message(self.channel, [self.channel.irecv(each, peer, tag) for each in tensors])

    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> dist.Work:  # type: ignore[override]
        operation = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
        if operation == dist.ReduceOp.SUM:
            reduce_ = self.channel.sum_
        elif operation == dist.ReduceOp.AVG:
            reduce_ = self.channel.mean_
        else:
            raise InputError(
                f"the {NAME} backend reduces by SUM or AVG only; use gloo or NCCL for the others"
            )
        for tensor in tensors:
            reduce_(tensor, "in all_reduce")
        return _finished(tensors)

    def broadcast(self, tensors: list[torch.Tensor], opts: Any) -> dist.Work:  # type: ignore[override]
        for tensor in tensors:
            self.channel.broadcast_(tensor, opts.rootRank, "in broadcast")
        return _finished(tensors)

    def allgather(  # type: ignore[override]
        self, outputs: list[list[torch.Tensor]], inputs: list[torch.Tensor], opts: Any = None
    ) -> dist.Work:
        for slots, mine in zip(outputs, inputs, strict=True):
            slots[self.rank()].detach().copy_(mine.detach())
            for root, slot in enumerate(slots):
                self.channel.broadcast_(slot, root, "in all_gather")
        return _finished(outputs)

    def barrier(self, opts: Any = None) -> dist.Work:  # type: ignore[override]
        self.channel.barrier("in barrier")
        return _finished([])

    def shutdown(self) -> None:
        self.channel.close()

    # What follows is bookkeeping that torch expects of a C++ backend, which this group does not have.

    def getBackendName(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def _set_group_name(self, name: str) -> None:
        self._name = name

    def _set_group_desc(self, desc: str) -> None:
        self._description = desc

    @property
    def group_name(self) -> Any:
        return self._name

    @property
    def group_desc(self) -> str:
        return self._description
