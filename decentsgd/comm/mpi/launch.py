"""A process that mpirun or srun started, or that runs alone."""

from __future__ import annotations

import os
import sys
from functools import cache
from typing import Any

from decentsgd.comm.launch import Launch
from decentsgd.comm.mpi.exiting import ExitHandler
from decentsgd.comm.mpi.group import MpiGroup
from decentsgd.comm.mpi.library import load_mpi
from decentsgd.comm.mpi.waiting import Waiter
from decentsgd.errors import InputError

# Variables in which a launcher says how many processes it started, and the way out if MPI sees only one.
# SLURM_NTASKS is not among them: it is also set for a batch script that rightly runs a single process.
_OWN_MPIRUN = "use the mpirun of the MPI library that mpi4py loads ({library})"
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": _OWN_MPIRUN,
    "SLURM_STEP_NUM_TASKS": "use `srun --mpi=pmix` (Open MPI) or `--mpi=pmi2` (MPICH); this is {library}",
    "PMI_SIZE": _OWN_MPIRUN,
    "WORLD_SIZE": "use `mpirun -np {count}` or torchrun, or set RANK, MASTER_ADDR and MASTER_PORT too",
}


class MpiLaunch(Launch):
    def __init__(self) -> None:
        self.waiter = Waiter()
        self._exit_handler: ExitHandler | None = None

    @classmethod
    @cache
    def current(cls) -> MpiLaunch:
        return cls()

    @classmethod
    def wrap(cls, handle: Any) -> MpiGroup | None:
        MPI = sys.modules.get("mpi4py.MPI")
        if MPI is None or not isinstance(handle, MPI.Intracomm) or handle == MPI.COMM_NULL:
            return None
        return cls.current()._group_of(handle)

    def everyone(self) -> MpiGroup:
        return self._group_of(load_mpi().COMM_WORLD)

    def has_started(self) -> bool:
        MPI = sys.modules.get("mpi4py.MPI")
        return MPI is not None and MPI.Is_initialized() and not MPI.Is_finalized()

    def leave_together(self) -> None:
        if self._exit_handler is not None:
            self._exit_handler.leave_together()

    def _group_of(self, comm: Any) -> MpiGroup:
        MPI = load_mpi()
        if MPI.COMM_WORLD.size == 1:
            _refuse_wrong_launcher(MPI.get_vendor()[0])
        if self._exit_handler is None and comm.size > 1:
            self._exit_handler = ExitHandler(comm, self.waiter)
        return MpiGroup(comm, self.waiter)


def _refuse_wrong_launcher(library: str) -> None:
    for variable, advice in _LAUNCHERS.items():
        count = os.environ.get(variable, "")
        if count == "1":  # `mpirun -np 1` inside a wider allocation
            return
        if count.isdigit():
            raise InputError(
                f"the launcher started {count} separate one-rank jobs ({variable}={count}, but MPI sees one "
                f"rank); {advice.format(library=library, count=count)}"
            )
