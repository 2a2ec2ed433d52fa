"""The engine's unit of work: a slice of one flat buffer, with a rule's state of its own."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from typing import Any

from torch import Tensor

from decentsgd.algorithms.meeting import Part
from decentsgd.engine.layout import Slot, buffer_lengths

_ALIGNMENT = 64  # values
_SHORTEST = 4096  # below this, a message's overhead would outweigh its values
WHOLE = (Fraction(0),)  # one stripe


@dataclass(eq=False)
class Slice:
    index: int
    buffer: int
    start: int
    stop: int
    #: The lengths of the tensors, or parts of tensors, in it.
    sizes: tuple[int, ...]
    #: How many steps ahead of the schedule it runs. Streamed slices differ in this, and so take turns.
    lead: int
    #: Which ranks of a site carry it.
    stripe: int = 0
    state: dict[str, Any] = field(default_factory=dict)

    def of(self, buffers: Sequence[Tensor]) -> Tensor:
        x = buffers[self.buffer]
        return x if self.stop - self.start == len(x) else x[self.start : self.stop]

    def overlap(self, slot: Slot) -> slice | None:
        """Where a parameter lies in this slice, if it does."""
        start, stop = max(slot.span[0], self.start), min(slot.span[1], self.stop)
        return (
            slice(start - self.start, stop - self.start)
            if slot.buffer == self.buffer and start < stop
            else None
        )


def cut(
    slots: Sequence[Slot],
    longest: int | None,
    turns: int,
    stripes: Sequence[Fraction] = WHOLE,
    delay: int | None = None,
    starts: Callable[[int, int], list[int]] | None = None,
) -> list[Slice]:
    """Cut the buffers into slices of at most `longest` values and one stripe, spread over `turns` steps.

    Slices travel one after another and each pays the latency, so one leaves only every `delay` steps.
    `starts(buffer, count)` says where a buffer's slices begin, if they are not to be equally long.
    """
    lengths = buffer_lengths(slots)
    total, slices, passed = sum(lengths), list[Slice](), 0
    for buffer, length in enumerate(lengths):
        count = max(1, min(round(turns // (delay or 1) * length / total), length // _SHORTEST))
        if longest is not None:
            count *= -(-length // (count * longest))
        even = [length * k // count // _ALIGNMENT * _ALIGNMENT for k in range(count)]
        edges = [*(starts(buffer, count) if starts else even), length]
        ends = {slot.span[1] for slot in slots if slot.buffer == buffer}
        borders = stripe_edges(length, stripes)
        for start, stop in pairwise(sorted({*edges, *borders})):
            inside = sorted({start, stop} | {end for end in ends if start < end < stop})
            sizes = tuple(b - a for a, b in pairwise(inside))
            lead = (passed + (start + stop) // 2) * turns // total
            slices.append(
                Slice(len(slices), buffer, start, stop, sizes, lead, bisect_right(borders, start) - 1)
            )
        passed += length
    return slices


def parts_in(slots: Sequence[Slot], buffer: int, start: int, stop: int) -> list[Part]:
    """The parameters in this range of a buffer, in their order. A row that the range cuts is a vector."""
    parts = []
    for (first, last), slot in sorted({slot.span: slot for slot in slots if slot.buffer == buffer}.items()):
        rows = slot.shape[slot.stride.index(max(slot.stride))] if slot.shape else 1  # as they lie in memory
        columns, begin, end = (last - first) // rows, max(first, start), min(last, stop)
        head = min(end, begin + (first - begin) % columns)
        tail = max(head, end - (end - first) % columns)
        for a, b, width in ((begin, head, 1), (head, tail, columns), (tail, end, 1)) if begin < end else ():
            if a < b:
                dtype = slot.dtype.to_real()
                parts.append(Part(slot.name, a - start, (b - a) // width, width, dtype, slot.is_embedding))
    return parts


def stripe_edges(length: int, stripes: Sequence[Fraction]) -> list[int]:
    """Where each stripe begins in a buffer of this length."""
    unit = _ALIGNMENT if length >= _SHORTEST * len(stripes) else 1
    return [int(length * start) // unit * unit for start in stripes]
