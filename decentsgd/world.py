"""A rank's place in the job: its number, its device and its share of the cores."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from decentsgd import cores
from decentsgd.comm.attaching import attach, current_launch
from decentsgd.comm.elastic.group import Alone
from decentsgd.comm.elastic.launch import MeetLaunch
from decentsgd.comm.group import Group
from decentsgd.comm.launch import launched_count, launcher_local_rank
from decentsgd.comm.local.launch import run_virtual
from decentsgd.errors import InputError

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

MOST_VIRTUAL_RANKS = 4096


@dataclass(frozen=True)
class World:
    """What `init` found. `local_rank` counts the ranks on this host.

    `group` has `barrier`, `bcast` and `allgather` under any launcher. `comm` is an mpi4py communicator, or
    None without MPI.
    """

    rank: int
    size: int
    local_rank: int
    device: torch.device
    comm: Any
    group: Group = field(default=None, compare=False)  # type: ignore[assignment]


class _ElasticWorld(World):
    """`rank` and `size` follow the job's members. `group` is this process alone."""

    def __init__(self, local_rank: int, device: torch.device, group: Alone) -> None:
        vars(self).update(local_rank=local_rank, device=device, comm=None, group=group)

    rank = property(lambda self: self.group.shard()[0])  # type: ignore[assignment]
    size = property(lambda self: self.group.shard()[1])  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"World({self.group.description}, device={self.device})"


def init(
    comm: Any = None,
    device: str | torch.device | None = None,
    *,
    meet: str | None = None,
    min_ranks: int | None = None,
    timeout: float | None = None,
) -> World:
    """Find the other ranks, choose this rank's device and share the host's cores out. All ranks call it.

    `comm` names some of the ranks: an mpi4py communicator, a `world.group` or a torch.distributed group.
    `device` defaults to that of this rank's first call, and there to a GPU chosen by local rank, or the CPU
    where there is none. From here on, an uncaught exception or a non-zero exit on one rank ends the job.

    With `meet`, the "HOST:PORT" of a meeting point, there is no launcher, and ranks come and go. `Gossip`
    then joins the job there, whose first start waits for `min_ranks`, by default 2. A rank that is silent for
    `timeout` seconds, by default 30, is dropped.
    """
    if meet is not None:
        if comm is not None:
            raise InputError("comm and meet both name the ranks; give only one")
        MeetLaunch.begin(meet, 2 if min_ranks is None else min_ranks, 30 if timeout is None else timeout)
    elif min_ranks is not None or timeout is not None:
        raise InputError("min_ranks and timeout have no effect without meet; leave them out")
    ranks, launch = attach(comm), current_launch()
    if isinstance(ranks, Alone):
        chosen = _choose_device(device, launch.device, place := launcher_local_rank(0))
        launch.device = launch.device or chosen
        return _ElasticWorld(place, chosen, ranks)
    group = ranks.duplicate()
    neighbours = group.host_ranks()
    local_rank = neighbours.index(group.rank)
    if not group.in_one_process:
        usable = group.gather_live(cores.usable_cores(), "at start-up")
        on_host = [usable[rank] for rank in neighbours]
        cores.share_cores(usable[group.rank], on_host)
        if comm is None and launch.device is None and local_rank == 0:
            cores.note_pinning(on_host)
    place = 0 if group.in_one_process else local_rank
    if comm is not None and not group.in_one_process and group.size != launched_count():
        place = launcher_local_rank(group.job_ranks[group.rank])  # other groups use this host's GPUs too
    chosen = _choose_device(device, launch.device, place)
    launch.device = launch.device or chosen
    return World(
        group.rank, group.size, local_rank, chosen, None if ranks.handle is ranks else ranks.handle, group
    )


def simulate(program: Callable[[World], T], ranks: int) -> list[T]:
    """Call `program(world)` for each of `ranks` virtual ranks in this process; return their results by rank.

    The ranks take turns, so a run is deterministic, and each has its own state of the global random
    generators. A rank's exception is raised here, with a note that names the rank. A deadlock raises
    PeerTimeout at once, and says who waits for whom.
    """
    if not callable(program):
        raise InputError(f"program must be a function that takes the world, not {program!r}")
    if isinstance(ranks, bool) or not isinstance(ranks, Integral) or not 1 <= ranks <= MOST_VIRTUAL_RANKS:
        raise InputError(f"ranks must be a whole number from 1 to {MOST_VIRTUAL_RANKS}, not {ranks!r}")
    with cores.shared_between(int(ranks)):
        return run_virtual(lambda: program(init()), int(ranks))  # type: ignore[return-value]


def leave(code: int) -> NoReturn:
    """Exit with `code` once all ranks have called this."""
    current_launch().leave_together()
    raise SystemExit(code)


def _choose_device(
    wanted: str | torch.device | None, first: torch.device | None, local_rank: int
) -> torch.device:
    import torch

    if wanted is None:
        wanted = first or ("cuda" if torch.cuda.is_available() else "cpu")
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
            device = first if first and first.type == "cuda" else torch.device("cuda", local_rank % count)
        torch.cuda.set_device(device)
    return device
