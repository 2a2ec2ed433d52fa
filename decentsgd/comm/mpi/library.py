"""Loading the MPI library, and asking what it can do."""

import contextlib
import ctypes
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from decentsgd.errors import InputError

_on_this_host: dict[tuple[int, ...], list[int]] = {}


@cache
def load_mpi() -> Any:
    """Return `mpi4py.MPI`. The first call starts MPI."""
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise InputError(
            "no MPI library was found; load your site's MPI module, or run `pip install mpich`. "
            "torchrun and virtual ranks need none"
        ) from error
    _unlink_mpich_memory()
    if fault_tolerant() and MPI.get_vendor()[0] == "Open MPI":
        # After a death, the fence in Finalize now and then waits for ever. The ranks need none: they agree to
        # leave before they get there. Its environment variable would come too late if MPI has started.
        ctypes.c_bool.in_dll(ctypes.CDLL(MPI.__file__), "ompi_async_mpi_finalize").value = True
    return MPI


def _unlink_mpich_memory() -> None:
    """MPICH 5 names a host's shared memory after the job and step, and removes it only in Finalize.

    Slurm gives a requeued job the same numbers, so after a kill its MPI_Init would meet the old queues
    and fail. Every rank of the host has mapped the file once MPI has started, and needs the name no more.
    """
    with contextlib.suppress(OSError):  # no /proc, or another rank was first
        for path in set(re.findall(rb"/dev/shm/mpich_shm_\w+", Path("/proc/self/maps").read_bytes())):
            os.unlink(path)


def cuda_aware() -> bool:
    """Whether the library says that it takes device pointers."""
    # Cray MPICH has no query function. Some sites set its variable whichever library is loaded.
    if "CRAY" in load_mpi().Get_library_version().upper():
        return os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1"
    query = getattr(ctypes.CDLL(load_mpi().__file__), "MPIX_Query_cuda_support", None)
    return query is not None and query() == 1


def allows_threads() -> bool:
    """Whether several threads may call MPI at once."""
    return load_mpi().Query_thread() == load_mpi().THREAD_MULTIPLE


def fault_tolerant() -> bool:
    """Whether the job runs under ULFM. Agree and Shrink succeed without it, so trying them proves nothing."""
    return os.environ.get("OMPI_MCA_mpi_ft_enable", "").lower() in ("1", "true")  # noqa: SIM112


def is_death(error: BaseException) -> bool:
    """Whether MPI raised this error because a rank has died."""
    MPI = load_mpi()
    deaths = (MPI.ERR_PROC_FAILED, MPI.ERR_PROC_FAILED_PENDING)
    return isinstance(error, MPI.Exception) and error.Get_error_class() in deaths


def is_revoked(error: BaseException | None) -> bool:
    MPI = load_mpi()
    return isinstance(error, MPI.Exception) and error.Get_error_class() == MPI.ERR_REVOKED


def ranks_in(target: Any, group: Any) -> list[int]:
    """The members of `group` as ranks of the communicator `target`. Frees the group."""
    target_group = target.Get_group()
    ranks = group.Translate_ranks(None, target_group)
    target_group.Free()
    group.Free()
    return list(ranks)


def host_ranks(comm: Any) -> list[int]:
    """The ranks of `comm` on this rank's host. Collective.

    MPI is asked once for each set of ranks, because it spins meanwhile, on cores that they may share.
    """
    members = tuple(ranks_in(load_mpi().COMM_WORLD, comm.Get_group()))
    if members not in _on_this_host:
        host = comm.Split_type(load_mpi().COMM_TYPE_SHARED, key=comm.rank)
        _on_this_host[members] = ranks_in(comm, host.Get_group())
        host.Free()
    return list(_on_this_host[members])
