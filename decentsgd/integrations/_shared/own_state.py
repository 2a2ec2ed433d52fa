"""What a framework's checkpoint leaves out: each rank's own model, optimizer and gossip."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from decentsgd.engine import averaging
from decentsgd.engine.layout import trainable, untrained
from decentsgd.formatting import name_ranks
from decentsgd.integrations._shared import disks, rank_files
from decentsgd.integrations._shared.disks import RESUMING
from decentsgd.integrations._shared.rank_files import RankFiles
from decentsgd.integrations._shared.replica import Replica, sums

Content = dict[str, Any]

_log = logging.getLogger("decentsgd")


def save(replica: Replica, files: RankFiles, mark: str) -> None:
    """Write this rank's file. Call it on all ranks, while the model is the one that the framework saves."""
    channel, mean = replica.channel, sums(trainable(replica.model))

    def write() -> None:
        state, others = replica.gossip.state_dict(), untrained(replica.model)
        content = {
            "mark": mark,
            "mean": mean,
            "gossip": state,
            "rest": {name: others[name].detach() for name in unequal if name not in state["parameters"]},
            "parts": {name: part.state_dict() for name, part in replica.parts.items()},
            "request_bytes": replica.requests.bytes_sent,
        }
        files.write(channel.rank, channel.size, content)

    with replica.own():
        unequal = averaging.Rest(replica.model, channel).names
        disks.write_together(channel, files.folder, write)


def saved_with(model: nn.Module) -> Callable[[Content], bool]:
    """A test of whether a rank's file was saved with these weights, or is left from a checkpoint before them.

    Most tensors must agree, since a framework may leave some out of its file.
    """

    def belongs(content: Content) -> bool:
        saved = content.get("mean", {})
        loaded = sums((name, each) for name, each in model.named_parameters() if name in saved)
        return 2 * sum(math.isclose(saved[name], loaded[name], rel_tol=1e-7) for name in loaded) >= len(
            loaded
        )

    return belongs


def resume(replica: Replica, files: RankFiles, belongs: Callable[[Content], bool]) -> None:
    """Call it on all ranks, once the framework has given them the mean model and one rank's optimizer."""
    channel = replica.channel

    def usable() -> dict[str, str]:
        return {name: each["mark"] or "" for name, each in files.readable() if belongs(each)}

    seen = channel.collect(usable, RESUMING, channel.patience)
    newest = max((mark for each in seen.values() for mark in each.values()), default=None)
    held = {rank: [name for name in each if each[name] == newest] for rank, each in seen.items()}
    if newest is None:
        _note(replica, "the checkpoint has no usable files of the ranks' own, so gossip starts afresh")
        return

    own, lacking = _fetch_own(replica, files, held)
    if lacking:  # the framework's mean holds the work of all ranks, also of those whose files are lost
        found = [rank_files.read(files.folder / name, lazily=True) for name in held[channel.rank]]
        with _trainable_as(replica, found[0]["gossip"]["parameters"] if found else ()):
            weights = replica.copy_weights()
            replica.gossip.resume(each["gossip"] for each in found)
            replica.assign(weights)
        missing = files.name(lacking[0], channel.size)
        _note(replica, f"there is no usable file for {name_ranks(lacking)}, such as {missing}")
    else:
        with _trainable_as(replica, own["gossip"]["parameters"]):
            replica.gossip.resume(own["gossip"])
        replica.assign(own["rest"])
    replica.requests.bytes_sent = max(channel.gather(own.get("request_bytes", 0), RESUMING).values())
    for name, part in replica.parts.items():
        if name in own.get("parts", ()):
            part.load_state_dict(own["parts"][name])


def _fetch_own(replica: Replica, files: RankFiles, held: dict[int, list[str]]) -> tuple[Content, list[int]]:
    """This rank's file, from whichever host has it, and the ranks whose files no host has."""
    channel, own, lacking = replica.channel, {}, []
    for rank in held:
        name = files.name(rank, channel.size)
        if not (holders := [each for each in held if name in held[each]]):
            lacking.append(rank)
            continue
        with disks.copied(channel, holders[0], [] if rank in holders else [rank], files.folder, [name]) as at:
            if rank == channel.rank:
                own = rank_files.read(at / name)
    return own, lacking


@contextmanager
def _trainable_as(replica: Replica, saved: Collection[str]) -> Iterator[None]:
    """A script that unfreezes layers as it goes has yet to do so when the framework resumes."""
    names = set().union(*replica.channel.gather(list(saved), RESUMING, replica.channel.patience).values())
    changed = [p for name, p in replica.model.named_parameters() if p.requires_grad != (name in names)]
    for parameter in changed:
        parameter.requires_grad ^= True
    try:
        yield
    finally:
        for parameter in changed:
            parameter.requires_grad ^= True


def _note(replica: Replica, what: str) -> None:
    if replica.channel.is_first:
        _log.warning(f"note: {what}; all ranks go on from the checkpoint's one model")
