"""torch.distributed groups started from one of decentsgd's groups, for pipelines and for DDP.

They are private: none becomes the default group or needs one, so a user's own `init_process_group` and
`destroy_process_group` may come before or after.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from decentsgd.comm import devices
from decentsgd.comm.agreement import Agreement
from decentsgd.comm.environment import host_identity
from decentsgd.comm.group import Group
from decentsgd.comm.mpi.group import MpiGroup
from decentsgd.comm.torch_dist.backend import ChannelProcessGroup
from decentsgd.comm.torch_dist.rendezvous import STARTING, connect_gloo, open_store
from decentsgd.errors import InputError

BACKENDS = ("mpi", "gloo", "nccl")
NCCL_OR_GLOO = "nccl or gloo"  # as a backend: the first of the two that works on these ranks
_retired: list[dist.ProcessGroup] = []


def open_group(
    ranks: Group, backend: str | None, *, timeout: float = 600.0, device: torch.device | str = "cpu"
) -> dist.ProcessGroup:
    """Start a group on these ranks, numbered as they are. All of them call it.

    Without a backend the bytes travel as gossip's do.
    `device` is where the group's tensors live. In torch's calls, `src` and `dst` are ranks of the job
    and `group_src` and `group_dst` are numbered as `ranks`. `destroy_process_group()` makes torch forget this
    numbering; the group's own methods, and DDP, go on working.
    """
    device = torch.device(device)
    channel = Agreement(ranks, timeout=timeout)
    try:
        backend = agree_on_backend(channel, backend, device)
        if backend is None or backend == "mpi":
            group: dist.ProcessGroup = ChannelProcessGroup(ranks, timeout)
        else:
            group = connect(channel, backend)
    finally:
        channel.close()
    _world.pg_group_ranks[group] = {world_rank: rank for rank, world_rank in enumerate(channel.job_ranks)}
    return group


def agree_on_backend(channel: Agreement, backend: str | None, device: torch.device) -> str | None:
    """What `open_group` makes of `backend`. Collective."""
    heard = channel.gather((backend, devices.nccl_identity(device)), STARTING)
    backends, gpus = zip(*heard.values(), strict=True)
    return _choose(backends, gpus, channel.group)


def close_group(group: dist.ProcessGroup) -> None:
    """Release a group made by `open_group`, once all of its transfers are complete."""
    _world.pg_group_ranks.pop(group, None)
    if hasattr(group, "shutdown"):
        group.shutdown()
    else:
        # torch 2.6 collects a gloo group with the GIL held, and deadlocks if a worker thread still needs it
        # to free the last tensor. So the group stays, with its sockets, until the process ends.
        _retired.append(group)


def nccl_groups() -> list[set[int]]:
    """The ranks of each of this rank's NCCL groups: the user's, and those from `open_group`."""
    gpu = torch.device("cuda")
    groups: dict[Any, dict[int, int]] = _world.pg_group_ranks  # also marks those that this rank is not in
    return [
        set(ranks)
        for group, ranks in groups.items()
        if gpu in getattr(group, "_device_types", ()) and group._get_backend(gpu).name() == "nccl"
    ]


def _choose(backends: Sequence[str | None], gpus: Sequence[str | None], ranks: Group) -> str | None:
    """The backend for ranks that ask for `backends` and have `gpus`."""
    for rank, backend in enumerate(backends):
        if backend not in (None, *BACKENDS, NCCL_OR_GLOO):
            raise InputError(f"unknown backend {backend!r}; use one of {', '.join(BACKENDS)}")
        if backend != backends[0]:
            raise InputError(
                f"rank 0 asked for the {backends[0]} backend and rank {rank} for {backend}; "
                "give all ranks the same"
            )
    if backends[0] and (ranks.in_one_process or (backends[0] == "mpi" and not isinstance(ranks, MpiGroup))):
        raise InputError(f"the {backends[0]} backend cannot run {ranks.description}; leave the backend out")
    nccl_works = None not in gpus and len(set(gpus)) == len(gpus)
    if backends[0] == "nccl" and not nccl_works:
        raise InputError("the nccl backend needs a GPU for each rank and a PyTorch built with NCCL; use gloo")
    return backends[0] if backends[0] != NCCL_OR_GLOO else "nccl" if nccl_works else "gloo"


def connect(channel: Agreement, backend: str, urgent: bool = False) -> dist.ProcessGroup:
    """A gloo or NCCL group. The kernels of an `urgent` one go before the compute's. Collective."""
    one_host = len(set(channel.gather(host_identity(), STARTING).values())) == 1
    rank, size, timeout = channel.rank, channel.size, timedelta(seconds=channel.timeout)
    store = open_store(channel, backend, one_host)
    inner: Any
    if backend == "nccl":
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout, options.is_high_priority_stream = timeout, urgent
        inner = dist.ProcessGroupNCCL(store, rank, size, options)
    else:
        inner = connect_gloo(store, rank, size, channel.timeout, one_host)
    kind = getattr(dist.ProcessGroup.BackendType, backend.upper())
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    for device_type in ("cuda",) if backend == "nccl" else ("cpu", "cuda"):
        group._register_backend(torch.device(device_type), kind, inner)
    # The first rank serves the store, and must not drop it while another is still connecting.
    channel.barrier("while connecting a process group")
    return group
