"""The parts of a turn that are the same whether its messages go straight to the owners or along a tree."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.mean.formats import Format
from decentsgd.algorithms.mean.layout import Seat
from decentsgd.algorithms.mean.tiles import Tile
from decentsgd.algorithms.meeting import Meeting

_HEADERS = 100  # the bytes that a network adds to a message


def memory(everyone: Meeting, seat: Seat) -> dict[str, Any]:
    """The errors and the momentum, which start anew when the tiles are dealt anew. 16 bits do for them."""
    layouts = {"error": seat.all, "owner_error": seat.own, "momentum": seat.own}
    place = [everyone.index, everyone.size]
    if everyone.state.get("seat") == place:
        return {name: everyone.state[name] for name in layouts}
    return {"seat": place} | {name: layout.empty(torch.bfloat16).zero_() for name, layout in layouts.items()}


def trip(
    everyone: Meeting,
    code: Format,
    sends: Mapping[int, Tensor],
    flags: Tensor,
    expected: Mapping[int, tuple[Sequence[Tile], int]],
) -> tuple[Sequence[Tensor], Tensor]:
    """Send messages that end with these flags. Returns the messages that came, and all their flags in a row.

    `expected` has the tiles that each sender's message is about, and the length of its flags.
    """
    if code.has_fixed_lengths:
        lengths = [code.bytes_for(tiles) or 0 for tiles, _ in expected.values()]
    else:
        told = torch.zeros(len(expected), 1, dtype=torch.int64, device="cpu")
        own = {rank: told.new_tensor([len(message)]) for rank, message in sends.items()}
        everyone.all_to_all(own, dict(zip(expected, told, strict=True)))
        if not everyone.confirm():
            return (), flags
        lengths = told.view(-1).tolist()
    pairs = [(length, count) for length, (_, count) in zip(lengths, expected.values(), strict=True)]

    leaving = torch.cat([flags[:0], *(part for message in sends.values() for part in (message, flags))])
    arriving = flags.new_empty(sum(map(sum, pairs)))
    everyone.all_to_all(
        dict(zip(sends, leaving.split([len(each) + len(flags) for each in sends.values()]), strict=True)),
        dict(zip(expected, arriving.split([sum(pair) for pair in pairs]), strict=True)),
    )
    everyone.confirm()
    parts = arriving.split(list(chain(*pairs)))
    return parts[::2], torch.cat([flags[:0], *parts[1::2]])


def message_bytes(code: Format, tiles: Sequence[Tile]) -> int:
    """What a trip puts on the network for one message, without its flags."""
    return code.usual_bytes(tiles) + _HEADERS + (0 if code.has_fixed_lengths else 8 + _HEADERS)
