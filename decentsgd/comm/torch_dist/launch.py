"""A process that torchrun started, or that has joined a torch process group of its own accord."""

from __future__ import annotations

import os
import sys
from typing import Any, ClassVar

from decentsgd.comm.group import Group
from decentsgd.comm.launch import Launch, under_torchrun
from decentsgd.comm.mpi.library import load_mpi
from decentsgd.errors import InputError

_RENDEZVOUS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_MPI_LAUNCHERS = ("OMPI_COMM_WORLD_SIZE", "PMI_RANK", "PMIX_RANK", "PALS_RANKID", "SLURM_STEP_NUM_TASKS")


class TorchLaunch(Launch):
    """Importing torch is left to the first call that needs it."""

    _of_process: ClassVar[TorchLaunch | None] = None

    def __init__(self) -> None:
        self._everyone: Group | None = None

    @classmethod
    def current(cls) -> TorchLaunch | None:
        if cls._of_process is None and _torch_is_chosen():
            cls._of_process = cls()
        return cls._of_process

    @classmethod
    def wrap(cls, handle: Any) -> Group | None:
        dist = sys.modules.get("torch.distributed")
        if dist is None or not isinstance(handle, dist.ProcessGroup):
            return None
        from decentsgd.comm.torch_dist.group import from_process_group

        return from_process_group(handle)

    def everyone(self) -> Group:
        if (default := _default_group()) is not None:
            if self._everyone is None or self._everyone.size != default.size():
                self._everyone = self.wrap(default)
        elif self._everyone is None:
            from decentsgd.comm.torch_dist.group import from_environment

            self._everyone = from_environment()
        assert self._everyone is not None
        return self._everyone

    def has_started(self) -> bool:
        return self._everyone is not None

    def leave_together(self) -> None:
        if self._everyone is not None:
            self._everyone.barrier()


def _default_group() -> Any:
    dist = sys.modules.get("torch.distributed")
    return dist.group.WORLD if dist is not None and dist.is_available() and dist.is_initialized() else None


def _torch_is_chosen() -> bool:
    """MPI is the default, also for one rank. torchrun wins inside srun, as the launcher nearest the ranks."""
    if (default := _default_group()) is not None:
        size = default.size()
    elif all(name in os.environ for name in _RENDEZVOUS) and os.environ["WORLD_SIZE"].isdigit():
        size = int(os.environ["WORLD_SIZE"])
    else:
        return False
    if size > 1 and (under_torchrun() or not any(name in os.environ for name in _MPI_LAUNCHERS)):
        return True
    try:
        load_mpi()
    except InputError:
        return True
    return False
