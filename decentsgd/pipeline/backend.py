"""Registers the "decentsgd" backend, so that `init_process_group` and `new_group` can run on MPI."""

from typing import Any

import torch.distributed as dist

from decentsgd.comm.attaching import attach
from decentsgd.comm.mpi.library import load_mpi
from decentsgd.comm.torch_dist.backend import NAME, ChannelProcessGroup
from decentsgd.errors import InputError


def _create(options: Any, comm: Any) -> ChannelProcessGroup:
    """Serve `init_process_group` and `new_group`; `comm` is what the caller gave as `pg_options`."""
    subset = options.global_ranks_in_group
    if comm is None:
        default = dist.group.WORLD
        comm = (
            default.channel.group.handle
            if isinstance(default, ChannelProcessGroup)
            else load_mpi().COMM_WORLD
        )
        if subset:
            members = comm.group.Incl(subset)
            comm = comm.Create_group(members)
            try:
                return _create(options, comm)
            finally:
                members.Free()
                comm.Free()
    if (options.group_rank, options.group_size) != (comm.rank, comm.size):
        raise InputError(
            f"torch.distributed was told rank {options.group_rank} of {options.group_size}, but this is rank "
            f"{comm.rank} of {comm.size} in the communicator; pass rank=comm.rank and world_size=comm.size"
        )
    return ChannelProcessGroup(attach(comm), options.timeout.total_seconds())


dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
