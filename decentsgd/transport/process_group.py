"""torch.distributed groups started from an MPI communicator.

They are private: none becomes the default group or needs one, so a user's own `init_process_group` and
`destroy_process_group` may come before or after.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _world

from decentsgd.errors import InputError
from decentsgd.transport.channel import Channel
from decentsgd.transport.mpi_backend import MpiGroup

BACKENDS = ("mpi", "gloo", "nccl")
NCCL_OR_GLOO = "nccl or gloo"  # as a backend: the first of the two that works on these ranks
_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915  # Linux: the IPv4 address of an interface
_retired: list[dist.ProcessGroup] = []


def open_group(
    comm: Any, backend: str, *, timeout: float = 600.0, device: torch.device | str = "cpu"
) -> dist.ProcessGroup:
    """Start a group on the ranks of `comm`, numbered as there. All of them call it.

    `device` is where the group's tensors live. In torch's calls, `src` and `dst` are ranks of COMM_WORLD
    and `group_src` and `group_dst` are ranks of `comm`. `destroy_process_group()` makes torch forget this
    numbering; the group's own methods, and DDP, go on working.
    """
    device = torch.device(device)
    channel = Channel(comm, timeout=timeout)
    try:
        mine = (backend, _nccl_gpu(device), _host())
        backends, gpus, hosts = zip(
            *channel.gather(mine, "while starting a process group").values(), strict=True
        )
        backend = _choose(backends, gpus)
        if backend == "mpi":
            group: dist.ProcessGroup = MpiGroup(comm, timeout)
        else:
            group = _socket_group(channel, backend, one_host=len(set(hosts)) == 1)
    finally:
        channel.close()
    _world.pg_group_ranks[group] = {world_rank: rank for rank, world_rank in enumerate(channel.job_ranks)}
    return group


def close_group(group: dist.ProcessGroup) -> None:
    """Release a group made by `open_group`, once all of its transfers are complete."""
    _world.pg_group_ranks.pop(group, None)
    if hasattr(group, "shutdown"):
        group.shutdown()
    else:
        # torch 2.6 collects a gloo group with the GIL held, and deadlocks if a worker thread still needs it
        # to free the last tensor. So the group stays, with its sockets, until the process ends.
        _retired.append(group)


def _choose(backends: Sequence[str], gpus: Sequence[str | None]) -> str:
    """The backend for ranks that ask for `backends` and have `gpus`."""
    for rank, backend in enumerate(backends):
        if backend not in (*BACKENDS, NCCL_OR_GLOO):
            raise InputError(f"unknown backend {backend!r}; use one of {', '.join(BACKENDS)}")
        if backend != backends[0]:
            raise InputError(
                f"rank 0 asked for the {backends[0]} backend and rank {rank} for {backend}; "
                "give all ranks the same"
            )
    nccl_works = None not in gpus and len(set(gpus)) == len(gpus)
    if backends[0] == "nccl" and not nccl_works:
        raise InputError("the nccl backend needs a GPU for each rank and a PyTorch built with NCCL; use gloo")
    return backends[0] if backends[0] != NCCL_OR_GLOO else "nccl" if nccl_works else "gloo"


def _nccl_gpu(device: torch.device) -> str | None:
    """What tells this GPU from all others, if NCCL can use it."""
    usable = device.type == "cuda" and dist.is_nccl_available()
    return str(torch.cuda.get_device_properties(device).uuid) if usable else None


def _host() -> tuple[str, int]:
    """Equal on ranks that share a loopback interface; containers can share a name without sharing that."""
    namespace = "/proc/self/ns/net"
    return socket.gethostname(), os.stat(namespace).st_ino if os.path.exists(namespace) else 0


def _socket_group(channel: Channel, backend: str, one_host: bool) -> dist.ProcessGroup:
    rank, size, timeout = channel.rank, channel.size, timedelta(seconds=channel.timeout)
    store = _open_store(channel, backend, one_host)
    inner: Any
    if backend == "nccl":
        options: Any = dist.ProcessGroupNCCL.Options()
        options._timeout = timeout
        inner = dist.ProcessGroupNCCL(store, rank, size, options)
    elif one_host:
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._timeout = timeout
        options._devices = [gloo.create_device(hostname=_LOOPBACK)]
        inner = gloo(store, rank, size, options)
    else:
        inner = dist.ProcessGroupGloo(store, rank, size, timeout)
    kind = getattr(dist.ProcessGroup.BackendType, backend.upper())
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(kind)
    for device_type in ("cuda",) if backend == "nccl" else ("cpu", "cuda"):
        group._register_backend(torch.device(device_type), kind, inner)
    # The first rank serves the store, and must not drop it while another is still connecting.
    channel.barrier("while connecting a process group")
    return group


def _open_store(channel: Channel, backend: str, one_host: bool) -> dist.Store:
    """Serve a store on a free port of the first rank, and connect the others to it."""
    settings: dict[str, Any] = {"timeout": timedelta(seconds=channel.timeout), "wait_for_workers": False}
    settings["use_libuv"] = False  # in torch 2.6 the libuv server cannot take over a socket
    servers = []

    def serve() -> tuple[str, int]:
        address = _LOOPBACK if one_host else _interface_address(backend)
        # Left to itself, TCPStore listens on every interface.
        listener = socket.create_server((address or "", 0))
        host, port = address or socket.gethostname(), listener.getsockname()[1]
        servers.append(
            dist.TCPStore(host, port, is_master=True, master_listen_fd=listener.detach(), **settings)
        )
        return host, port

    host, port = channel.from_first(serve, "while starting a process group")
    return servers[0] if servers else dist.TCPStore(host, port, is_master=False, **settings)


def _interface_address(backend: str) -> str | None:
    """The address of the interface that the user chose for this backend, if any."""
    name = os.environ.get(f"{backend.upper()}_SOCKET_IFNAME", "").split(",")[0].lstrip("=")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
    except OSError:
        return None
    return socket.inet_ntoa(reply[20:24])
