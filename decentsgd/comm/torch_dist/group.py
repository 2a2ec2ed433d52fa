"""A group of ranks on gloo, for jobs that MPI did not start.

The ranks connect once, in a gloo context of decentsgd's own, so a user's process group may use any backend
and may end at any time. Sub-groups and duplicates share that connection and differ in their tags.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _get_process_group_store

from decentsgd.comm import group as protocol
from decentsgd.comm.group import TAGS, TIMEOUT_S, Group, Message, Transfer
from decentsgd.comm.torch_dist.backend import ChannelProcessGroup
from decentsgd.comm.torch_dist.rendezvous import connect_gloo, meet, store_from_environment
from decentsgd.errors import PeerTimeout

_CONTEXTS = 2**31 // TAGS
_LONGEST_WAIT_S = 10**8  # gloo takes no infinite one


@dataclass
class _Connection:
    gloo: Any
    hosts: list[str]
    job_ranks: list[int]
    next_context: int = 1
    abandoned: list[object] = field(default_factory=list)


class TorchTransfer(Transfer):
    def __init__(self, connection: _Connection, message: Message, peer: int, tag: int) -> None:
        super().__init__(message)
        self._connection = connection
        memory = message.memory
        tensor = torch.frombuffer(memory, dtype=torch.uint8) if isinstance(memory, bytearray) else memory
        self.broken = False
        try:
            self.work = (connection.gloo.send if message.outgoing else connection.gloo.recv)(
                [tensor], peer, tag
            )
        except RuntimeError:  # the peer has closed its socket, which `wait` reports
            self.work, self.broken = None, True

    def done(self) -> bool:
        return self.work is None and not self.broken

    def abandon(self) -> None:
        if self.work is not None:
            self._connection.abandoned.append((self.work, self.message))


class TorchGroup(Group):
    description = "on torch.distributed"

    def __init__(
        self, connection: _Connection, peers: list[int], context: int = 0, timeout: float = TIMEOUT_S
    ) -> None:
        """`peers` gives each rank's number in the connection."""
        job_ranks = [connection.job_ranks[peer] for peer in peers]
        super().__init__(peers.index(connection.gloo.rank()), job_ranks, timeout)
        self._connection, self._peers, self._context = connection, peers, context

    def start(self, messages: Sequence[Message]) -> list[TorchTransfer]:
        first_tag = self._context % _CONTEXTS * TAGS
        return [
            TorchTransfer(self._connection, message, self._peers[message.peer], first_tag + message.tag)
            for message in messages
        ]

    def wait(self, transfers: Sequence[TorchTransfer], what: str, timeout: float | None = None) -> None:
        timeout = timeout or self.timeout
        deadline = time.monotonic() + min(timeout, _LONGEST_WAIT_S)
        for transfer in transfers:
            cause = None
            if transfer.work is not None:
                try:
                    transfer.work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
                    transfer.work, transfer.ended = None, time.perf_counter()
                except RuntimeError as error:  # gloo has no exception of its own for either cause
                    cause = error
            if not transfer.done():
                for each in transfers:
                    each.abandon()
                me, peer = self.job_ranks[self.rank], [self.job_ranks[transfer.peer]]
                if time.monotonic() > deadline - 0.01:
                    raise PeerTimeout(protocol.timeout_message(me, timeout, peer, what)) from None
                raise PeerTimeout(protocol.exit_message(me, peer, what)) from cause

    def listen(self, memory: bytearray, tag: int, cancelled: Callable[[], bool]) -> bool:
        """It cannot wait in instalments: a wait that times out closes the whole connection."""
        tensor, first_tag = torch.frombuffer(memory, dtype=torch.uint8), self._context % _CONTEXTS * TAGS
        work = self._connection.gloo.recv_anysource([tensor], first_tag + tag)
        work.wait(timedelta(seconds=_LONGEST_WAIT_S))
        return not cancelled()

    def split(self, colour: int | None, key: int) -> TorchGroup | None:
        heard = self.gather_live(((colour, key), self._connection.next_context), "at start-up").values()
        context = max(unused for _, unused in heard)
        self._connection.next_context = context + 1
        if colour is None:
            return None
        ranks = protocol.ranks_by_colour([choice for choice, _ in heard])[colour]
        return TorchGroup(self._connection, [self._peers[rank] for rank in ranks], context, self.timeout)

    def host_ranks(self) -> list[int]:
        hosts = [self._connection.hosts[peer] for peer in self._peers]
        return [rank for rank, host in enumerate(hosts) if host == hosts[self.rank]]


def from_environment() -> TorchGroup:
    """The whole job, found through the variables that torchrun sets. It starts no default group."""
    store, rank, size = store_from_environment(TIMEOUT_S)
    return _connect(store, rank, list(range(size)))


@cache
def from_process_group(process_group: dist.ProcessGroup) -> Group:
    """The ranks of a user's process group. The first call for it is collective."""
    if isinstance(process_group, ChannelProcessGroup):
        return process_group.channel.group
    store = _get_process_group_store(process_group)
    return _connect(store, process_group.rank(), dist.get_process_group_ranks(process_group))


def _connect(store: dist.Store, rank: int, job_ranks: list[int]) -> TorchGroup:
    size = len(job_ranks)
    store, hosts = meet(store, rank, size, TIMEOUT_S)
    gloo = connect_gloo(store, rank, size, TIMEOUT_S, one_host=len(set(hosts)) == 1)
    group = TorchGroup(_Connection(gloo, hosts, job_ranks), list(range(size)))
    group.barrier()  # the rank that serves the store must not leave while another still reads it
    return group
