"""This process's place in the job: its rank, its device and its share of the cores."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from decentsgd.errors import InputError
from decentsgd.transport import ending
from decentsgd.transport.mpi import host_ranks, load_mpi

if TYPE_CHECKING:
    import torch

# Variables in which a launcher says how many processes it started, and the way out if MPI sees only one.
# SLURM_NTASKS is not among them: it is also set for a batch script that rightly runs a single process.
_OWN_MPIRUN = "use the mpirun of the MPI library that mpi4py loads ({library})"
_LAUNCHERS = {
    "OMPI_COMM_WORLD_SIZE": _OWN_MPIRUN,
    "SLURM_STEP_NUM_TASKS": "use `srun --mpi=pmix` (Open MPI) or `--mpi=pmi2` (MPICH); this is {library}",
    "PMI_SIZE": _OWN_MPIRUN,
    "WORLD_SIZE": "start it with `mpirun -np {count} python ...`, not with torchrun",
}
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "RANK", "SLURM_PROCID")
_first_device: torch.device | None = None  # a later call on a sub-communicator must not change GPU


@dataclass(frozen=True)
class World:
    """What `init` found. `local_rank` counts the ranks on this host; `comm` is an mpi4py communicator."""

    rank: int
    size: int
    local_rank: int
    device: torch.device
    comm: Any


def init(comm: Any = None, device: str | torch.device | None = None) -> World:
    """Start MPI, choose this rank's device and share the host's cores out. All ranks of `comm` call it.

    `device` defaults to that of this process's first call, and there to a GPU chosen by local rank, or the
    CPU where there is none. From here on, an uncaught exception or a non-zero exit on one rank ends the job.
    """
    global _first_device
    comm = attach(comm)
    neighbours = host_ranks(comm)
    local_rank = neighbours.index(comm.rank)
    cores = comm.allgather(usable_cores())
    _share_cores(cores[comm.rank], [cores[rank] for rank in neighbours])
    chosen = _choose_device(_first_device if device is None else device, local_rank)
    _first_device = _first_device or chosen
    return World(comm.rank, comm.size, local_rank, chosen, comm)


def attach(comm: Any = None) -> Any:
    """The part of `init` that no job can do without: check the launch, and guard against hangs."""
    MPI = load_mpi()
    if MPI.COMM_WORLD.size == 1:
        _refuse_wrong_launcher(MPI.get_vendor()[0])
    comm = MPI.COMM_WORLD if comm is None else comm
    if not isinstance(comm, MPI.Intracomm) or comm == MPI.COMM_NULL:
        raise InputError(f"comm must be an mpi4py communicator that this rank belongs to, not {comm!r}")
    ending.install(comm)
    return comm


def leave(code: int) -> NoReturn:
    """Exit with `code` once all ranks have called this: Open MPI kills the rest at the first such exit."""
    ending.leave_together()
    raise SystemExit(code)


def launcher_rank() -> int:
    """This process's rank according to its launcher, without starting MPI."""
    values = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return next((int(value) for value in values if value.isdigit()), 0)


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


def usable_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _share_cores(mine: set[int], on_host: list[set[int]]) -> None:
    import torch

    if os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"):
        return
    # Under mpirun MKL starts with one thread. torch.set_num_threads switches MKL's dynamic mode off,
    # which is the only way to tell a user's choice from that default.
    untouched = getattr(ctypes.CDLL(torch._C.__file__), "mkl_serv_get_dynamic", None)
    if untouched is not None and not untouched():
        return
    share = len(mine) // sum(1 for cores in on_host if cores & mine)
    try:  # a container may see many more cores than it may use
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        share = min(share, quota // period // len(on_host))
    except (OSError, ValueError):
        pass
    if untouched is None:  # without MKL the default is every core, so a smaller count is the user's
        share = min(share, torch.get_num_threads())
    torch.set_num_threads(max(1, share))


def _choose_device(wanted: str | torch.device | None, local_rank: int) -> torch.device:
    import torch

    if wanted is None:
        wanted = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(wanted)
    except RuntimeError:
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise InputError(f"unknown device {wanted!r}; use cpu, cuda or cuda:N")
    if device.type == "cuda":
        count = torch.cuda.device_count()
        if (device.index or 0) >= count:
            raise InputError(f"device {device} was asked for, but this host shows {count} GPUs; use cpu")
        if device.index is None:
            taken = _first_device is not None and _first_device.type == "cuda"
            device = _first_device if taken and _first_device else torch.device("cuda", local_rank % count)
        torch.cuda.set_device(device)
    return device
