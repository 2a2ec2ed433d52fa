"""How ranks find each other through a store, which listens only on the address that the job uses."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import time
import uuid
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from decentsgd.comm.agreement import Agreement
from decentsgd.comm.environment import host_identity
from decentsgd.errors import InputError, PeerTimeout
from decentsgd.formatting import name_ranks

STARTING = "while starting a process group"
_LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915  # Linux: the IPv4 address of an interface


def connect_gloo(store: dist.Store, rank: int, size: int, timeout: float, one_host: bool) -> Any:
    """A gloo context. It listens on loopback for `one_host`, and else on GLOO_SOCKET_IFNAME or its name."""
    gloo: Any = dist.ProcessGroupGloo
    if not one_host:
        return gloo(store, rank, size, timedelta(seconds=timeout))
    options = gloo._Options()
    options._timeout = timedelta(seconds=timeout)
    options._devices = [gloo.create_device(hostname=_LOOPBACK)]
    return gloo(store, rank, size, options)


def open_store(ranks: Agreement, backend: str, one_host: bool) -> dist.Store:
    """Serve a store on a free port of the first rank, and connect the others to it. Collective."""
    addresses = [_LOOPBACK] if one_host else _addresses_of_first(ranks, backend)
    servers = []

    def serve() -> tuple[str, int]:
        for address in addresses:
            with contextlib.suppress(OSError):  # it is not an address of this host
                servers.append(server := _serve(address, 0, ranks.timeout))
                return address, server.port
        raise InputError(
            f"the other hosts have no address for {socket.gethostname()}; set "
            f"{backend.upper()}_SOCKET_IFNAME to the interface that joins the hosts"
        )

    host, port = ranks.from_first(serve, STARTING)
    return servers[0] if servers else dist.TCPStore(host, port, **_settings(ranks.timeout))


def store_from_environment(timeout: float) -> tuple[dist.Store, int, int]:
    """The store at MASTER_ADDR and MASTER_PORT, this rank, and the number of ranks."""
    name, port, server = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"], None
    if os.environ["RANK"] == "0" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        # Debian resolves a host's own name to loopback, which says nothing of what the others resolve it to.
        addresses = [_LOOPBACK] if name == "localhost" else _resolve(name)
        own = [each for each in addresses if name in ("localhost", each) or not _is_loopback(each)]
        # If the program serves a store there itself, or the address is a router's, torch's own rules apply.
        with contextlib.suppress(OSError):
            server = _serve(own[0], int(port), timeout) if own else None
    found = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout)))
    del server  # the store that was found shares it
    return found


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> tuple[dist.Store, list[str]]:
    """A part of the store that no one has used before, and each rank's host. Collective.

    torchrun's store outlives a restart, so any key may be left from an earlier attempt, and the agents do not
    count the attempts alike. Therefore each rank posts a new random token, and rank 0 answers with its own
    under that name, until every rank has appeared in the part of the store that rank 0's token names.
    """
    store, token = dist.PrefixStore("decentsgd", store), uuid.uuid4().hex
    if rank:
        store.set(f"token of {rank}", token)
        token = store.get(f"answer to {token}").decode()
    fresh = dist.PrefixStore(token, store)
    fresh.set(f"host {rank}", host_identity())
    deadline, missing = time.monotonic() + timeout, list(range(1, size)) if rank == 0 else []
    while missing := [peer for peer in missing if not fresh.check([f"host {peer}"])]:
        if time.monotonic() > deadline:
            raise PeerTimeout(f"rank 0 waited {timeout:g} s for {name_ranks(missing)} at start-up")
        for key in (f"token of {peer}" for peer in missing):
            if store.check([key]):
                store.set(f"answer to {store.get(key).decode()}", token)
        time.sleep(0.01)
    return fresh, [fresh.get(f"host {peer}").decode() for peer in range(size)]


def _settings(timeout: float) -> dict[str, Any]:
    # In torch 2.6 the libuv server cannot take over a socket.
    return {"timeout": timedelta(seconds=timeout), "wait_for_workers": False, "use_libuv": False}


def _serve(address: str, port: int, timeout: float) -> dist.TCPStore:
    """TCPStore itself would listen on every interface. torch's rendezvous at this port shares the server."""
    listener = socket.create_server(
        (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )
    port = listener.getsockname()[1]
    return dist.TCPStore(
        address,
        port,
        is_master=True,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
        **_settings(timeout),
    )


def _addresses_of_first(ranks: Agreement, backend: str) -> list[str]:
    """That of the interface which the user chose, or else those that the ranks know its host's name by."""
    chosen, name = ranks.from_first(lambda: (_interface_address(backend), socket.gethostname()), STARTING)
    if chosen:
        return [chosen]
    known = reversed(ranks.gather(_resolve(name), STARTING).values())  # the other hosts' view first
    return list(dict.fromkeys(each for found in known for each in found if not _is_loopback(each)))


def _resolve(name: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except socket.gaierror:
        return []


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_address(backend: str) -> str | None:
    name = os.environ.get(f"{backend.upper()}_SOCKET_IFNAME", "").split(",")[0].lstrip("=")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
    except OSError:
        return None
    return socket.inet_ntoa(reply[20:24])
