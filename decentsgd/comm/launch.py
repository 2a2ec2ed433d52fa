"""The interface of a launcher, and what launchers tell a process through its environment."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from decentsgd.comm.group import Group

if TYPE_CHECKING:
    import torch

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS")
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "RANK", "SLURM_PROCID")
# Slurm's comes last, because an mpirun inside an allocation inherits it.
_LOCAL_RANK_VARIABLES = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "PALS_LOCAL_RANKID",
    "LOCAL_RANK",
    "SLURM_LOCALID",
)


class Launch(ABC):
    """One rank's place in its job. There is a subclass for each kind of group."""

    #: The device that the first `init` chose. A later call on fewer ranks must not change GPU.
    device: torch.device | None = None

    @classmethod
    @abstractmethod
    def current(cls) -> Launch | None:
        """The caller's launch, if it is of this kind."""

    @classmethod
    def wrap(cls, handle: Any) -> Group | None:
        """The group for a user's communicator or process group, if it is of this kind. Collective."""
        return None

    @abstractmethod
    def everyone(self) -> Group:
        """All ranks of the job. The first call is collective."""

    def has_started(self) -> bool:
        """Whether the program has looked for the other ranks yet."""
        return True

    def leave_together(self) -> None:  # noqa: B027
        """Return once it is safe to exit: launchers kill all ranks at the first non-zero exit."""


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launched_count() -> int:
    """How many processes a launcher says that it started, without starting anything."""
    values = (os.environ.get(name, "") for name in (("WORLD_SIZE",) if under_torchrun() else _SIZE_VARIABLES))
    return next((int(value) for value in values if value.isdigit()), 1)


def launcher_local_rank(default: int) -> int:
    """This process's place among all of the job's on its host, if its launcher says."""
    names = ("LOCAL_RANK",) if under_torchrun() else _LOCAL_RANK_VARIABLES
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), default)


def launcher_rank() -> int:
    """This process's rank according to its launcher, without starting anything."""
    values = (os.environ.get(name, "") for name in (("RANK",) if under_torchrun() else _RANK_VARIABLES))
    return next((int(value) for value in values if value.isdigit()), 0)
