"""The saved states of a job lie wherever its ranks ran. This brings each, once, to the rank that needs it.

A state is as large as several models, and an iterable may be good for one pass only. So the ranks read in
step, one state each, and settle who takes what before they read on.
"""

import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from decentsgd.comm.channel import Channel
from decentsgd.comm.group import COLLECTIVE_TAG
from decentsgd.errors import InputError
from decentsgd.formatting import counted, name_ranks

State = dict[str, Any]
WHAT = "to resume"


class Job(NamedTuple):
    """What all states of one checkpoint have in common."""

    size: int
    steps: int
    alive: list[int]
    options: dict[str, str]


def each_once(
    states: State | Iterable[State],
    channel: Channel,
    checked: Callable[[Any], State],
    take: Callable[[State, bool], None],
) -> Job:
    """Call `take(state, is_own)` for each old rank's state. Collective.

    If the ranks are the same as before, each takes its own. Otherwise one of those who reach it does.
    """
    source, held = _read(states, checked), list[State]()
    job, first, seen = None, 0, set[int]()

    def read_on() -> tuple[int, Job] | None:
        held.clear()
        if (state := next(source, None)) is None:
            return None
        held.append(state)
        alive = state.get("alive", list(range(state["size"])))
        return state["rank"], Job(state["size"], state["steps"], alive, state["options"])

    while heard := {r: card for r, card in channel.collect(read_on, WHAT, channel.patience).items() if card}:
        holders: dict[int, list[int]] = {}
        for holder, (rank, its_job) in heard.items():
            if job is None:
                job, first = its_job, rank
            _require_one_job(first, job, rank, its_job)
            holders.setdefault(rank, []).append(holder)
        assert job is not None
        same_ranks = job.size == channel.size and job.alive == channel.members == list(range(job.size))
        for rank in sorted(holders.keys() - seen):
            if same_ranks and rank not in holders[rank]:
                if (state := _passed(held, holders[rank][0], rank, channel)) is not None:
                    take(state, True)
            elif channel.rank == (rank if same_ranks else holders[rank][0]):
                take(held[0], same_ranks)
        seen |= holders.keys()
    if job is None:
        raise InputError("no rank has given resume() a state; give it what state_dict() returned")
    if missing := set(job.alive) - seen:
        raise InputError(
            f"the states are of {counted(job.size, 'rank')}, and none was given for {name_ranks(missing)}; "
            "give each to resume() on at least one rank"
        )
    return job


def _read(states: Any, checked: Callable[[Any], State]) -> Iterator[State]:
    """A failure to read is bad input, so that all ranks hear of it."""
    try:
        yield from map(checked, [states] if isinstance(states, dict) else states)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"resume() cannot read its states: {type(error).__name__}: {error}") from error


def _require_one_job(rank: int, job: Job, other_rank: int, other: Job) -> None:
    if job.steps != other.steps:
        raise InputError(
            f"a state of rank {rank} is from step {job.steps}, but one of rank {other_rank} from step "
            f"{other.steps}; give only states that were saved after the same step"
        )
    if job != other:
        raise InputError(
            f"the states of rank {rank} of {job.size} and of rank {other_rank} of {other.size} are from "
            "different runs, by their ranks or options; give only those of one"
        )


def _passed(held: list[State], holder: int, owner: int, channel: Channel) -> State | None:
    """Send the holder's state to its owner, and return it there. Collective."""
    content = io.BytesIO()
    if channel.rank == holder:
        torch.save(held[0], content)
    size = channel.gather(content.tell(), WHAT, channel.patience)[holder]
    if channel.rank == holder:
        message = torch.frombuffer(content.getbuffer(), dtype=torch.uint8)
        channel.wait([channel.isend(message, owner, COLLECTIVE_TAG)], WHAT, channel.patience)
    if channel.rank != owner:
        return None
    message = torch.empty(size, dtype=torch.uint8, device="cpu")
    channel.wait([channel.irecv(message, holder, COLLECTIVE_TAG)], WHAT, channel.patience)
    return torch.load(io.BytesIO(message.numpy()), map_location="cpu", weights_only=True)
