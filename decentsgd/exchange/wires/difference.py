"""A few bits a value, from which two partners learn their difference. `lattice.py` has the arithmetic."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from decentsgd.codecs.lattice import Lattice, Rotated
from decentsgd.errors import InputError
from decentsgd.exchange.arithmetic import finite_mask, is_finite
from decentsgd.exchange.routes import Piece
from decentsgd.exchange.wires.base import Wire

_UNIT = 2**18  # values. The blocks and the randomness follow the units, so this is part of the format
_EAGER_BYTES = 60_000  # over TCP, Open MPI asks leave to send 64 KiB or more, which takes two more trips
_MISS = {2: 0.43, 3: 0.185, 4: 0.064, 5: 0.021, 6: 0.007, 7: 0.002, 8: 0.001}


class Difference(Wire):
    elementwise = False
    two_way = True
    trips = 2  # the probes, and then the codes

    def __init__(self, bits: int) -> None:
        self._lattice = Lattice(bits)
        self.miss = _MISS[bits]

    def pieces_per_trip(self, slots: int, slot_bytes: int, masked: bool) -> int:
        """A unit's codes are short, so it takes many to keep a distant link as busy as floats do."""
        if masked:
            return max(1, slots // self.trips)
        return max(1, slots * slot_bytes // self._lattice.bytes_for([_UNIT]))

    def cut(self, x: Tensor, slot_bytes: int, masked: bool) -> Sequence[Tensor]:
        """A piece is one unit, which fits a CPU's cache, or for a GPU a row of whole ones."""
        if not masked:
            return x.split(_UNIT)
        whole = len(x) // _UNIT * _UNIT
        rows = x[:whole].split(max(1, slot_bytes // (4 * _UNIT)) * _UNIT)
        return [part for part in (*rows, x[whole:]) if len(part)]

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        whole, rest = divmod(count, _UNIT)
        return whole * self._lattice.bytes_for([_UNIT]) + (self._lattice.bytes_for([rest]) if rest else 0)

    def mix(self, piece: Piece) -> Iterator[None]:
        x, links, rotated = piece.x, piece.links, self._post_probes(piece)
        yield
        probes = {piece.rank: rotated.probes, **piece.hear()}
        spoilt = {rank for rank, values in probes.items() if not is_finite(values)}
        for rank in spoilt:
            piece.refuse(rank)
        # Both ends of a link see both sets of probes, so they agree on whether codes follow.
        partners = [peer for peer in probes if peer != piece.rank and not spoilt & {peer, piece.rank}]
        encoded = {peer: rotated.encode(probes[peer]) for peer in partners}
        piece.post_each({peer: codes for peer, (codes, _) in encoded.items()}, _EAGER_BYTES)
        yield
        if piece.change:
            x.zero_()
        for peer, theirs in piece.hear().items():
            codes, scale = encoded[peer]
            rotated.add_difference_(x, codes, theirs, scale, links.weights[peer])

    def mix_masked(self, piece: Piece) -> Iterator[None]:
        rotated, note_finite = self._post_probes(piece), piece.checks.note_finite
        yield
        sound, encoded = note_finite(piece.rank, finite_mask(rotated.probes)), {}
        for peer, probes in piece.hear().items():
            codes, scale = rotated.encode(probes)  # spoilt codes travel too, but are worth nothing
            encoded[peer] = codes, scale.masked_fill_(~(sound & note_finite(peer, finite_mask(probes))), 0)
        piece.post_each({peer: codes for peer, (codes, _) in encoded.items()})
        yield
        if piece.change:
            piece.x.zero_()
        for peer, theirs in piece.hear().items():
            codes, scale = encoded[peer]
            rotated.add_difference_(piece.x, codes, theirs, scale, piece.links.weights[peer])

    def _post_probes(self, piece: Piece) -> Rotated:
        links, first = piece.links, piece.start // _UNIT
        if links.weights.keys() != set(links.targets):
            raise InputError(
                f"a difference wire needs links that go both ways, but step {links.step} has a one-way link"
            )
        keys = [(*links.key, first + unit) for unit in range(max(1, len(piece.x) // _UNIT))]
        rotated = Rotated(self._lattice.bits, piece.x, keys)
        piece.post_each(dict.fromkeys(links.targets, rotated.probes))
        return rotated
