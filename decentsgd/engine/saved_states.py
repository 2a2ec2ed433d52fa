"""The saved states of a job lie wherever its ranks ran. This brings each to the rank that needs it.

A state is as large as several models, and an iterable may be good for one pass only. So the ranks read in
step, one state each, and settle who takes what before they read on. Only the newest step counts.
"""

import io
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from decentsgd.comm.channel import Channel
from decentsgd.comm.group import COLLECTIVE_TAG
from decentsgd.errors import InputError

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
    #: The names of the parameters that were exchanged.
    trained: list[str]


class _Card(NamedTuple):
    """What the other ranks hear of a state."""

    rank: int
    shard: int | None
    job: Job


class Found(NamedTuple):
    job: Job
    #: The old ranks whose states were taken.
    ranks: set[int]
    #: The old ranks that had only a state of an earlier step.
    outdated: set[int]

    @property
    def missing(self) -> set[int]:
        return set(range(self.job.size)) - set(self.job.dead) - self.ranks


def distribute(
    states: State | Iterable[State],
    channel: Channel,
    site: dict[str, Any] | None,
    checked: Callable[[Any], State],
    take: Callable[[State, bool], None],
    begin: Callable[[Job], None],
) -> Found:
    """Call `take(state, is_own)` on one rank for each old rank's state. Collective.

    Where the job is as large as before, that is the rank of the same number. Otherwise it is one that holds
    the same shard, if possible one that has read the state. `site` is this rank's place in its site. All
    ranks call `begin` before the first state, and again when a later step turns up.
    """
    shards = channel.gather(_shard(site), WHAT)
    source, held, refusals = _read(states, checked), list[State](), list[InputError]()
    newest, taken, given = None, dict[int, int | None](), set[int]()

    def read_on() -> _Card | None:
        if refusals:
            raise refusals[0]
        held.clear()
        held.extend(itertools.islice(source, 1))
        return _card(held[0]) if held else None

    while heard := {r: card for r, card in channel.collect(read_on, WHAT, channel.patience).items() if card}:
        given |= {card.rank for card in heard.values()}
        latest = max(heard.values(), key=lambda card: card.job.steps)
        if newest is None or latest.job.steps > newest.job.steps:
            newest, taken = latest, {}
            begin(newest.job)
        readers: dict[int, list[int]] = {}
        for reader, card in heard.items():
            if card.job.steps == newest.job.steps:
                _require_one_job(newest, card)
                readers.setdefault(card.rank, []).append(reader)
        as_large = newest.job.size == channel.size == len(shards) and not newest.job.dead
        for rank in sorted(readers.keys() - taken.keys()):
            shard = taken[rank] = heard[readers[rank][0]].shard
            is_own = as_large and shards[rank] == shard
            taker = rank if is_own else next(r for r in (*readers[rank], *shards) if shards[r] == shard)
            state = held if taker in readers[rank] else _passed(held, readers[rank][0], taker, channel)
            try:
                if channel.rank == taker:
                    take(state[0], is_own)
            except InputError as error:  # all hear of it when they read on
                refusals.append(error)
            del state
    if newest is None:
        raise InputError("no rank has given resume() a state; give it what state_dict() returned")
    for shard in set(shards.values()) - set(taken.values()):
        raise InputError(
            f"none of the states of step {newest.job.steps} holds shard {shard} of the model; give resume() "
            "that shard's state from at least one site"
        )
    return Found(newest.job, set(taken), given - taken.keys())


def _card(state: State) -> _Card:
    site = state.get("site")
    job = Job(
        state["size"],
        state["steps"],
        state.get("dead", []),
        site["nodes"] if site else None,
        state["options"],
        [] if _shard(site) is not None else list(state["parameters"]),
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
