"""A wire on which two partners learn the difference of their models from a few bits a value.

They first swap a few exact values, the probes, and then the codes. `codecs/lattice.py` has the arithmetic.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from decentsgd.codecs.lattice import Rotated, message_bytes
from decentsgd.errors import InputError
from decentsgd.exchange.routes import Piece
from decentsgd.exchange.wires.base import Wire

_UNIT = 2**18  # values that are encoded together, with one random key. Another size changes the results
_EAGER_BYTES = 60_000  # over TCP, Open MPI needs a handshake, and so two more trips, for 64 KiB or more
_MISS = {2: 0.43, 3: 0.185, 4: 0.064, 5: 0.021, 6: 0.007, 7: 0.002, 8: 0.001}


class Difference(Wire):
    elementwise = False
    two_way = True
    trips = 2  # the probes, and then the codes

    def __init__(self, bits: int) -> None:
        self._bits = bits
        self.miss = _MISS[bits]

    def pieces_per_trip(self, slots: int, slot_bytes: int, masked: bool) -> int:
        """A unit's codes are short, so it takes many to keep a distant link as busy as floats do."""
        if masked:
            return max(1, slots // self.trips)
        return max(1, slots * slot_bytes // message_bytes(_UNIT, self._bits))

    def cut(self, x: Tensor, slot_bytes: int, masked: bool) -> Sequence[Tensor]:
        """A piece is one unit, which fits a CPU's cache, or for a GPU a row of whole ones."""
        if not masked:
            return x.split(_UNIT)
        whole = len(x) // _UNIT * _UNIT
        rows = x[:whole].split(max(1, slot_bytes // (4 * _UNIT)) * _UNIT)
        return [part for part in (*rows, x[whole:]) if len(part)]

    def bytes_for(self, count: int, dtype: torch.dtype) -> int:
        whole, rest = divmod(count, _UNIT)
        return whole * message_bytes(_UNIT, self._bits) + (message_bytes(rest, self._bits) if rest else 0)

    def mix(self, piece: Piece) -> Iterator[None]:
        x, links, first = piece.x, piece.links, piece.start // _UNIT
        if links.weights.keys() != set(links.targets):
            raise InputError(
                f"a difference wire needs links that go both ways, but step {links.step} has a one-way link"
            )
        keys = [(*links.key, first + unit) for unit in range(max(1, len(x) // _UNIT))]
        rotated = Rotated(self._bits, x, keys)
        piece.post_each(dict.fromkeys(links.targets, rotated.probes))
        yield
        finite, encoded = piece.check(piece.rank, rotated.probes), {}
        for peer, probes in piece.hear().items():
            # Codes are sent even if either side is not finite, but a scale of zero keeps them out of x.
            codes, scale = rotated.encode(probes)
            encoded[peer] = codes, scale.masked_fill_(~(finite & piece.check(peer, probes)), 0)
        piece.post_each(
            {peer: codes for peer, (codes, _) in encoded.items()}, None if piece.masked else _EAGER_BYTES
        )
        yield
        if piece.change:
            x.zero_()
        for peer, theirs in piece.hear().items():
            codes, scale = encoded[peer]
            rotated.add_difference_(x, codes, theirs, scale, links.weights[peer])
