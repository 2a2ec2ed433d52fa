"""The network profiler: a neighbour exchange as gossip does it, and an all-reduce as DDP does it."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from decentsgd.comm import devices
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.comm.environment import host_identity
from decentsgd.comm.torch_dist.process_group import NCCL_OR_GLOO, agree_on_backend, close_group, open_group
from decentsgd.errors import InputError
from decentsgd.exchange.links import Links
from decentsgd.exchange.mixer import Mixer
from decentsgd.exchange.wires import build_wire
from decentsgd.profiling.link_cost import TimeTrain, measure_link
from decentsgd.profiling.measurements import NetworkProfile

_WHAT = "while profiling the network"
_MIN_SWEEP_BYTES = 2**16


def profile_network(
    comm: Any = None,
    *,
    device: torch.device | str = "cpu",
    max_bytes: int = 2**25,
    timeout: float = 600.0,
) -> NetworkProfile | None:
    """Measure the links between the ranks of `comm` (default: all), with tensors on `device`.

    Every rank must call it, and every rank gets the same result: None when there is only one.
    All ranks send at once and the slowest sets the time, as in a training step.
    """
    comm = attach(comm)
    if not isinstance(max_bytes, int) or max_bytes < _MIN_SWEEP_BYTES:
        raise InputError(f"max_bytes must be a whole number, at least {_MIN_SWEEP_BYTES}, not {max_bytes!r}")
    if comm.size == 1:
        return None
    if comm.in_one_process:
        raise InputError("virtual ranks have no network to profile; start the job with mpirun or torchrun")
    device = torch.device(device)
    with closing(Channel(comm, timeout=timeout)) as channel:
        settings = channel.gather((max_bytes, device.type), _WHAT)
        if len(set(settings.values())) > 1:
            raise InputError(f"all ranks must give the same max_bytes and kind of device, not {settings}")
        hosts = channel.gather(host_identity(), _WHAT)
        target, source = far_neighbours(hosts, channel.rank)
        outgoing, incoming = torch.zeros(2, max_bytes // 4, dtype=torch.float32, device=device)

        def exchange(count: int) -> None:
            channel.wait(channel.start([(outgoing[:count], target)], [(incoming[:count], source)]), _WHAT)

        if device.type == "cuda":  # the route, the pieces and the kernels all set the pace there
            with closing(Mixer(channel, build_wire(None), None, in_place=False)) as mixer:
                mixer.prepare([outgoing])
                links = Links((target,), {source: 0.5}, False, 0, ())
                timer = _timer(lambda count: mixer.mix_(outgoing[:count], links), channel, device)
                exchange_link = measure_link(timer, max_bytes)
        else:
            exchange_link = measure_link(_timer(exchange, channel, device), max_bytes)
        backend = agree_on_backend(channel, NCCL_OR_GLOO, device)
        assert backend is not None
        group = open_group(comm, backend, timeout=timeout, device=device)
        try:

            def allreduce(count: int) -> None:
                group.allreduce([outgoing[:count]]).wait()

            allreduce_link = measure_link(_timer(allreduce, channel, device), max_bytes)
        finally:
            close_group(group)
    return NetworkProfile(len(hosts), len(set(hosts.values())), backend, exchange_link, allreduce_link)


def far_neighbours(hosts: dict[int, str], rank: int) -> tuple[int, int]:
    """Whom `rank` sends to and hears from: half way round the ranks sorted by host, so on another host."""
    order = sorted(hosts, key=lambda other: (hosts[other], other))
    place, half = order.index(rank), len(order) // 2
    return order[(place + half) % len(order)], order[place - half]


def _timer(transfer: Callable[[int], None], channel: Channel, device: torch.device) -> TimeTrain:
    def send(size: int, messages: int) -> None:
        for _ in range(messages):
            transfer(size // 4)
            devices.synchronize(device)

    def time_train(size: int, messages: int, head: int) -> float:
        if head:
            send(head, 1)
        start = time.perf_counter()
        send(size, messages)
        # The gather is also the barrier before the next sample.
        return max(channel.gather(time.perf_counter() - start, _WHAT).values()) / messages

    channel.barrier(_WHAT)
    send(4, 3)  # the first messages open the connections
    return time_train
