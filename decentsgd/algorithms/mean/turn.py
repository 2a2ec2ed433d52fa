"""One meeting over one slice. The host reads no value, so on a GPU it only queues work.

first trip, to each owner      its tiles' movement, and whether this rank's slice is finite
second trip, from each owner   its tiles' step, which of them only catch up, and which ranks were finite
"""

import torch
from torch import Tensor

from decentsgd.algorithms.mean.formats import Format
from decentsgd.algorithms.mean.layout import Seat
from decentsgd.algorithms.mean.owner import outer_step
from decentsgd.algorithms.mean.parts import memory, message_bytes, trip
from decentsgd.algorithms.mean.tiles import deal
from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.codecs.packing import pack_bits, packed_bytes, unpack_bits


def seat_in(everyone: Meeting, device: torch.device) -> Seat:
    return Seat(deal(tuple(everyone.tensors), everyone.size), everyone.index, device)


def take_turn(x: Tensor, everyone: Meeting, seat: Seat, code: Format, mu: float) -> None:
    theta, ranks, own = everyone.state["theta"], everyone.size, seat.own.tiles
    served, kept = range(ranks if own else 0), memory(everyone, seat)
    there, back = 2 * everyone.step, 2 * everyone.step + 1  # the seeds of the two trips

    sent, kept["error"], finite = code.encode_movement(x, theta, kept["error"], seat.all, there)
    heard, flags = trip(
        everyone, code, dict(enumerate(sent)), finite.byte()[None], dict.fromkeys(served, (own, 1))
    )
    if everyone.cut_short:
        return

    answers = {}
    if own:
        step, energy = code.mean(heard, own, there)
        kept["momentum"], agreed = outer_step(
            step, seat.own.per_tile(energy), kept["momentum"], seat.own, ranks, mu
        )
        (answer,), left = code.encode(step, kept["owner_error"], seat.own, back)
        kept["owner_error"] = left.masked_fill_(seat.own.per_block(agreed), 0)
        answers, flags = dict.fromkeys(served, answer), torch.cat([agreed.byte(), pack_bits(flags, 1)])
        del step
    on_ranks = packed_bytes(ranks, 1)
    expected = {owner: (its, len(its) + on_ranks) for owner, its in enumerate(seat.all.deal)}
    heard, flags = trip(everyone, code, answers, flags, expected)
    if everyone.cut_short:
        return

    by_owner = flags.split([length for its in seat.all.deal for length in (len(its), on_ranks)])
    for rank, was_finite in enumerate(unpack_bits(by_owner[1], 1, ranks).bool()):
        everyone.report(rank, was_finite)
    stays = torch.cat(by_owner[::2]).logical_or(~finite)
    everyone.state.update(kept)
    code.land(x, theta, kept["error"], seat.all, back, heard, stays, everyone.as_change)


def bytes_by_rank(code: Format, tensors: tuple[Part, ...], ranks: int) -> list[int]:
    """What each rank sends in a turn."""
    there, as_owner = [0] * ranks, [0] * ranks
    for owner, tiles in enumerate(deal(tensors, ranks)):
        message = message_bytes(code, tiles)
        there[owner], as_owner[owner] = message + 1, message + len(tiles) + packed_bytes(ranks, 1)
    return [sum(there) - own + (ranks - 1) * answer for own, answer in zip(there, as_owner, strict=True)]
