"""Finds the Group for a communicator or process group that a user gives, or for the whole job."""

from typing import Any

from decentsgd.comm.elastic.launch import MeetLaunch
from decentsgd.comm.group import Group
from decentsgd.comm.launch import Launch
from decentsgd.comm.local.launch import VirtualLaunch
from decentsgd.comm.mpi.launch import MpiLaunch
from decentsgd.comm.torch_dist.launch import TorchLaunch
from decentsgd.errors import InputError

#: In the order in which they are tried. MPI is last, because it also serves a process that runs alone.
LAUNCHES: tuple[type[Launch], ...] = (VirtualLaunch, MeetLaunch, TorchLaunch, MpiLaunch)


def current_launch() -> Launch:
    return next(launch for kind in LAUNCHES if (launch := kind.current()) is not None)


def attach(handle: Any = None) -> Group:
    """The ranks of a group, an mpi4py communicator or a torch process group; by default the whole job.

    It checks the launch and guards against hangs. The result may be the user's own, so `duplicate` it
    before sending anything.
    """
    if handle is None:
        return current_launch().everyone()
    if isinstance(handle, Group):
        return handle
    for kind in LAUNCHES:
        if (group := kind.wrap(handle)) is not None:
            return group
    raise InputError(
        "comm must be an mpi4py communicator that this rank belongs to, world.group or a torch.distributed "
        f"group, not {handle!r}"
    )
