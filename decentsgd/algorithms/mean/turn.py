"""One meeting over one slice. The host reads no value, so on a GPU it only queues work.

first trip, to each owner      its tiles' movement, and whether this rank's slice is finite
second trip, from each owner   its tiles' step, which of them only catch up, and which ranks were finite
"""

from itertools import chain

import torch
from torch import Tensor

from decentsgd.algorithms.mean.formats import Format
from decentsgd.algorithms.mean.owner import outer_step
from decentsgd.algorithms.mean.parts import land, memory, message_bytes, movement, trip
from decentsgd.algorithms.mean.tiles import deal, per_block, per_tile
from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.codecs.packing import pack_bits, packed_bytes, unpack_bits


def take_turn(x: Tensor, everyone: Meeting, code: Format, mu: float) -> None:
    theta, ranks = everyone.state["theta"], everyone.size
    dealt = deal(tuple(everyone.tensors), ranks)
    tiles, own = list(chain(*dealt)), dealt[everyone.index] if everyone.index < len(dealt) else ()
    served, kept = range(ranks if own else 0), memory(everyone, x, tiles, own)
    there, back = 2 * everyone.step, 2 * everyone.step + 1  # the seeds of the two trips

    d, finite = movement(x, theta, tiles)
    sent = dict(enumerate(code.encode(d, kept["error"], dealt, there)))
    del d  # it is found again below, so that it never takes memory beside the owner's work
    heard, flags = trip(everyone, code, sent, finite.byte()[None], dict.fromkeys(served, (own, 1)))
    if everyone.cut_short:
        return

    answers = {}
    if own:
        mean, energy = code.mean(heard, own, there)
        step, momentum, agreed = outer_step(mean, per_tile(energy, own), kept["momentum"], own, ranks, mu)
        answers = dict.fromkeys(served, code.encode(step, kept["owner_error"], (own,), back)[0])
        flags = torch.cat([agreed.byte(), pack_bits(flags, 1)])
    on_ranks = packed_bytes(ranks, 1)
    expected = {owner: (its, len(its) + on_ranks) for owner, its in enumerate(dealt)}
    heard, flags = trip(everyone, code, answers, flags, expected)
    if everyone.cut_short:
        return

    by_owner = flags.split([length for its in dealt for length in (len(its), on_ranks)])
    for rank, was_finite in enumerate(unpack_bits(by_owner[1], 1, ranks).bool()):
        everyone.report(rank, was_finite)
    stays = torch.cat(by_owner[::2]).bool() | ~finite
    # Where x stays, x − θ holds what the code has missed, so no error is kept.
    if own:
        code.add_(step, [answers[0]], (own,), back, -1)
        kept["owner_error"].add_(step).masked_fill_(per_block(agreed, own), 0)
        kept["momentum"] = momentum
        del mean, step
    d, _ = movement(x, theta, tiles)
    code.add_(d, list(sent.values()), dealt, there, -1)
    kept["error"].add_(d).masked_fill_(per_block(stays, tiles), 0)
    everyone.state.update(kept)
    code.add_(u := d.zero_(), heard, dealt, back, 1)
    land(x, theta, u, tiles, stays)


def bytes_by_rank(code: Format, tensors: tuple[Part, ...], ranks: int) -> list[int]:
    """What each rank sends in a turn."""
    there, as_owner = [0] * ranks, [0] * ranks
    for owner, tiles in enumerate(deal(tensors, ranks)):
        message = message_bytes(code, tiles)
        there[owner], as_owner[owner] = message + 1, message + len(tiles) + packed_bytes(ranks, 1)
    return [sum(there) - own + (ranks - 1) * answer for own, answer in zip(there, as_owner, strict=True)]
