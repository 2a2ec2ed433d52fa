"""The values themselves, rounded to a floating-point type if that is narrower than their own."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from decentsgd.exchange.arithmetic import both_finite, finite_mask, is_finite, meet_halfway, pull
from decentsgd.exchange.routes import Piece
from decentsgd.exchange.wires.base import Wire

_HALF_MAX = 65504


class Rounded(Wire):
    """x_i += Σ w_ij (r(x_j) − r(x_i)), where r rounds. Rounding x_i too keeps the mean of the ranks."""

    def __init__(self, dtype: str | None) -> None:
        self._dtype: torch.dtype | None = None if dtype is None else getattr(torch, dtype)

    def is_exact(self, dtype: torch.dtype) -> bool:
        return self._travels_as(dtype) == dtype

    def cut(self, x: Tensor, slot_bytes: int, masked: bool) -> Sequence[Tensor]:
        return x.split(slot_bytes // self._travels_as(x.dtype).itemsize)

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        return count * self._travels_as(dtype).itemsize

    def mix(self, piece: Piece) -> Iterator[None]:
        x, weights, scratch = piece.x, piece.links.weights, piece.scratch
        if not len(x):
            yield
            return
        dtype = self._travels_as(x.dtype)
        sent = piece.offer(dtype)
        if dtype == torch.float16 != x.dtype:
            _saturate_(sent, piece)
        piece.post(sent)
        yield
        heard, usable = piece.hear(), None
        if piece.masked:
            finite = piece.check(piece.rank, sent)
            usable = {peer: finite & piece.check(peer, theirs) for peer, theirs in heard.items()}

        if dtype == x.dtype and not piece.change and [weights[peer] for peer in heard] == [0.5]:
            ((peer, theirs),) = heard.items()
            pair = (x, theirs) if piece.rank < peer else (theirs, x)
            if usable is not None:
                meet_halfway(*pair, out=(middle := scratch.get("sum", x)))
                torch.where(usable[peer], middle, x, out=x)
                return
            if both_finite(*pair):
                meet_halfway(*pair, out=x)
                return
        mine = x if dtype == x.dtype else scratch.get("mine", x).copy_(sent)
        if mine is not x and heard:
            _weigh_rounding(piece, mine, heard)
        total = pull(mine, heard, weights, scratch, usable)
        if usable is None and not is_finite(total if heard else mine):
            total = pull(mine, _finite_only(piece, mine, heard), weights, scratch)
        if piece.change:
            x.copy_(total)
        else:
            x += total

    def _travels_as(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype if self._dtype is not None and self._dtype.itemsize < dtype.itemsize else dtype


def _saturate_(sent: Tensor, piece: Piece) -> None:
    """Send the largest float16 for a value that overflowed it. A real infinity stays, to be noticed."""
    if piece.masked:
        torch.where(finite_mask(piece.x), sent.clamp(-_HALF_MAX, _HALF_MAX), sent, out=sent)
    elif is_finite(piece.x):
        sent.clamp_(-_HALF_MAX, _HALF_MAX)


def _weigh_rounding(piece: Piece, mine: Tensor, heard: dict[int, Tensor]) -> None:
    """Now and then, measure whether rounding has come to outweigh the difference from a neighbour."""
    if piece.checks.samples(piece.links.step):
        first = {peer: heard[peer] for peer in list(heard)[:1]}
        difference = pull(mine, first, dict.fromkeys(first, 1.0), piece.scratch)
        piece.checks.weigh(torch.sub(piece.x, mine, out=piece.scratch.get("term", mine)), difference)


def _finite_only(piece: Piece, mine: Tensor, heard: dict[int, Tensor]) -> dict[int, Tensor]:
    spoilt = [rank for rank, values in {piece.rank: mine, **heard}.items() if not is_finite(values)]
    for rank in spoilt:
        piece.refuse(rank)
    return {} if piece.rank in spoilt else {peer: heard[peer] for peer in heard if peer not in spoilt}
