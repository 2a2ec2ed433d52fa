"""Makes a job that mpirun or srun started look to the frameworks like one of torchrun's."""

import os
from typing import Any

import torch

from decentsgd.comm.agreement import Agreement
from decentsgd.comm.environment import host_identity
from decentsgd.comm.launch import launched_count
from decentsgd.comm.torch_dist.rendezvous import open_store
from decentsgd.world import init

_stores: list[Any] = []  # a store serves for as long as it is referred to


def pose_as_torchrun() -> None:
    """Set torchrun's variables, unless a launcher or a parent process has. Collective.

    This serves only the rendezvous. The framework starts its process group itself, with the backend and the
    timeout that the user gave it.
    """
    if launched_count() == 1 or {"WORLD_SIZE", "LOCAL_RANK"} <= os.environ.keys():
        return
    world = init()
    ranks = Agreement(world.group)
    hosts = list(ranks.gather(host_identity(), "at start-up").values())
    distinct = list(dict.fromkeys(hosts))
    _stores.append(open_store(ranks, "gloo", one_host=len(distinct) == 1))
    ranks.close()
    variables = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "LOCAL_RANK": world.local_rank,
        "LOCAL_WORLD_SIZE": len(world.group.host_ranks()),
        "GROUP_RANK": distinct.index(hosts[world.rank]),
        "MASTER_ADDR": _stores[-1].host,
        "MASTER_PORT": _stores[-1].port,
    }
    os.environ.update({name: str(value) for name, value in variables.items()})
    if len(distinct) == 1:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def spread_over_cpus() -> None:
    """Without a GPU, accelerate takes each rank for a job of its own unless it is told to use CPUs."""
    if launched_count() > 1 and not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "cpu")  # torch cannot load to older ones' "cpu:0"
