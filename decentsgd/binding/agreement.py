"""Checks that all ranks were given the same thing. Where they were not, all raise the same error."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import zip_longest

from torch import nn

from decentsgd.errors import InputError
from decentsgd.transport.channel import Channel
from decentsgd.transport.flat import lay_out


def require_same(channel: Channel, facts: Mapping[str, list[str]], what: str) -> None:
    """Compare each named list of lines between the ranks, and report the first line that differs."""
    digests = channel.gather(digest(facts.items()), what)
    first = next(iter(digests))
    other = next((rank for rank in digests if digests[rank] != digests[first]), None)
    if other is None:
        return
    both = channel.gather(facts if channel.rank in (first, other) else {}, what)
    for name in facts:
        for one, another in zip_longest(both[first][name], both[other][name], fillvalue="nothing more"):
            if one != another:
                raise InputError(
                    f"the ranks differ in their {name}: rank {channel.job_ranks[first]} has {one}, but rank "
                    f"{channel.job_ranks[other]} has {another}; give all ranks the same"
                )


def describe_model(model: nn.Module) -> dict[str, list[str]]:
    slots = lay_out(model)
    frozen = [(name, tensor) for name, tensor in model.named_parameters() if not tensor.requires_grad]
    others = [*frozen, *model.named_buffers()]
    return {
        "model": [str(slot) for slot in slots],
        "model's frozen parameters or buffers": [f"{name} {t.dtype} {list(t.shape)}" for name, t in others],
        "model's ties or devices": [
            f"{slot.name} in buffer {slot.buffer} at {slot.offset}" for slot in slots
        ],
    }


def digest(items: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(items)).encode()).hexdigest()[:12]
