"""The saved states of a job lie wherever its ranks ran. This brings each, once, to the rank that needs it.

A state is as large as several models, and an iterable may be good for one pass only. So the ranks read in
step, one state each, and settle who takes what before they read on.
"""

import io
import itertools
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
    dead: list[int]
    #: The number of its sites, if it had any.
    sites: int | None
    options: dict[str, str]


class _Card(NamedTuple):
    """What the other ranks hear of a state."""

    rank: int
    shard: int | None
    job: Job


def each_once(
    states: State | Iterable[State],
    channel: Channel,
    site: dict[str, Any] | None,
    checked: Callable[[Any], State],
    take: Callable[[State, bool], None],
) -> Job:
    """Call `take(state, is_own)` on one rank for each old rank's state. Collective.

    Where the job is as large as before, that is the rank of the same number. Otherwise it is one that holds
    the same shard, if possible one that has read the state. `site` is this rank's place in its site.
    """
    shards = channel.gather(_shard(site), WHAT)
    source, held, refusals = _read(states, checked), list[State](), list[InputError]()
    first, seen = None, set[int]()

    def read_on() -> _Card | None:
        if refusals:
            raise refusals[0]
        held.clear()
        held.extend(itertools.islice(source, 1))
        return _card(held[0]) if held else None

    while heard := {r: card for r, card in channel.collect(read_on, WHAT, channel.patience).items() if card}:
        first = first or next(iter(heard.values()))
        readers: dict[int, list[int]] = {}
        for reader, card in heard.items():
            _require_one_job(first, card)
            readers.setdefault(card.rank, []).append(reader)
        as_large = first.job.size == channel.size == len(shards) and not first.job.dead
        for rank in sorted(readers.keys() - seen):
            shard = heard[readers[rank][0]].shard
            is_own = as_large and shards[rank] == shard
            taker = rank if is_own else next(r for r in (*readers[rank], *shards) if shards[r] == shard)
            state = held if taker in readers[rank] else _passed(held, readers[rank][0], taker, channel)
            try:
                if channel.rank == taker:
                    take(state[0], is_own)
            except InputError as error:  # all hear of it when they read on
                refusals.append(error)
            del state
        seen |= readers.keys()
    if first is None:
        raise InputError("no rank has given resume() a state; give it what state_dict() returned")
    if missing := set(range(first.job.size)) - set(first.job.dead) - seen:
        raise InputError(
            f"the states are of {counted(first.job.size, 'rank')}, and none was given for "
            f"{name_ranks(missing)}; give each to resume() on at least one rank"
        )
    return first.job


def _card(state: State) -> _Card:
    site = state.get("site")
    job = Job(
        state["size"],
        state["steps"],
        state.get("dead", []),
        site["nodes"] if site else None,
        state["options"],
    )
    return _Card(state["rank"], _shard(site), job)


def _shard(site: dict[str, Any] | None) -> int | None:
    return site["index"] if site and site["sharded"] else None


def _read(states: Any, checked: Callable[[Any], State]) -> Iterator[State]:
    """A failure to read is bad input, so that all ranks hear of it."""
    try:
        yield from map(checked, [states] if isinstance(states, dict) else states)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"resume() cannot read its states: {type(error).__name__}: {error}") from error


def _require_one_job(one: _Card, other: _Card) -> None:
    if one.job.steps != other.job.steps:
        raise InputError(
            f"a state of rank {one.rank} is from step {one.job.steps}, but one of rank {other.rank} from "
            f"step {other.job.steps}; give only states that were saved after the same step"
        )
    if one.job != other.job:
        raise InputError(
            f"the states of rank {one.rank} of {one.job.size} and of rank {other.rank} of {other.job.size} "
            "are from different runs, by their ranks or options; give only those of one"
        )


def _passed(held: list[State], reader: int, taker: int, channel: Channel) -> list[State]:
    """Send what the reader holds to the taker, and return it there. Collective."""
    content = io.BytesIO()
    if channel.rank == reader:
        torch.save(held, content)
    size = channel.gather(content.tell(), WHAT, channel.patience)[reader]
    if channel.rank == reader:
        message = torch.frombuffer(content.getbuffer(), dtype=torch.uint8)
        channel.wait([channel.isend(message, taker, COLLECTIVE_TAG)], WHAT, channel.patience)
    if channel.rank != taker:
        return []
    message = torch.empty(size, dtype=torch.uint8, device="cpu")
    channel.wait([channel.irecv(message, reader, COLLECTIVE_TAG)], WHAT, channel.patience)
    return torch.load(io.BytesIO(message.numpy().data), map_location="cpu", weights_only=True)
