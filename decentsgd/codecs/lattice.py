"""The difference wire's arithmetic: two ranks learn how their values differ from a few bits a value.

Partners' models are close, so each rounds its values to a common grid and sends only the low bits of the
grid positions; the receiver's own values supply the rest (as in Moniqua, Lu and De Sa, arXiv 2002.11787).
A random rotation first makes all differences in a block alike in size, so that a few exact values, the
probes, tell how fine the grid may be. The error is then a fixed share of the disagreement, however small.

Both partners run the same lines, with the same key:

    rotated = Rotated(3, x, [key])
    codes, scale = rotated.encode(swap(rotated.probes))
    rotated.add_difference_(x, codes, swap(codes), scale, weight=0.5)
"""

import math
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs.packing import pack_bits, unpack_bits
from decentsgd.comm import devices

# For each number of bits, how many standard deviations of the difference fit before a code wraps around.
# These minimise the decoded error of Gaussian differences, given that the probes misjudge the deviation.
_REACH = {2: 3.4, 3: 4.0, 4: 4.6, 5: 5.2, 6: 6.0, 7: 6.4, 8: 7.0}
_BLOCK = 4096
_PROBES = 16
_TABLE = 1 << 16
# Values shrink by this before they are rotated, so that no finite float32 can overflow.
_HEADROOM = 2.0**-10
# The grid is never finer than float32 resolves: neither beside the values nor near zero.
_FINEST_SHARE = 2.0**-22
_FINEST = 1e-30

_thread = threading.local()


def message_bytes(count: int, bits: int) -> int:
    """The bytes of probes and codes that one partner sends for so many values."""
    blocks, *sides = _shape(count)
    return blocks * (4 * _PROBES + math.prod(sides) // 8 * bits)


class Rotated:
    """A rotated float32 copy of the flat x, from which any number of partners are sent 2 to 8 bits a value.

    A key is a sequence of integers from 0 up, which partners share and which differs from round to round.
    With several keys, x is a row of equal parts that fill their blocks, and each is treated as if alone.
    """

    #: Flat float32, to be sent to each partner. Some are not finite if and only if some value was not.
    probes: Tensor

    def __init__(self, bits: int, x: Tensor, keys: Sequence[Sequence[int]]) -> None:
        blocks, a, b, c = _shape(len(x) // len(keys))
        length = a * b * c
        self._bits, self._count = bits, len(x)
        self._shape, self._by_key = (len(keys) * blocks, a, b, c), (len(keys), blocks, length)
        self._signs, self._dither, draws = _windows(keys, length, x.device)
        places = (draws * length).long()

        self._values = x.new_empty(len(keys) * blocks, length, dtype=torch.float32)
        padded, _ = _scratch(self._values)
        padded.view(-1)[: len(x)] = x
        padded.view(-1)[len(x) :].zero_()
        padded.view(self._by_key).mul_(self._signs)
        _transform(padded, self._shape, out=self._values)
        self.probes = self._values.view(self._by_key).gather(2, places.expand(len(keys), blocks, -1)).view(-1)

    def encode(self, their_probes: Tensor) -> tuple[Tensor, Tensor]:
        """The flat uint8 codes to send to this partner, and the scale to keep for `add_difference_`.

        `their_probes` must be finite. The partner's codes are as many, and its scale is exactly the negative.
        """
        step, side, scale = _grid(self.probes.view(-1, _PROBES), their_probes.view(-1, _PROBES), self._bits)
        # One partner counts down where the other counts up, so the sum of their codes holds the difference.
        # The offset centres that sum between two codes, so that no code is wasted on a tie.
        levels = 1 << self._bits
        position, spare = _scratch(self._values)
        shape = self._by_key
        inverse = step.reciprocal().view(*shape[:2], 1)
        torch.addcmul(self._dither, self._values.view(shape), inverse, out=position.view(shape))
        position.mul_(side).add_((levels + 1) / 4).floor_()
        # Only a cast between integer types is sure to keep the low bits.
        codes = spare.view(torch.int32).copy_(position).byte().bitwise_and_(levels - 1)
        return pack_bits(codes.view(-1), self._bits), scale

    def add_difference_(
        self, out: Tensor, codes: Tensor, their_codes: Tensor, scale: Tensor, weight: float
    ) -> None:
        """Add `weight` times an estimate of (their values - ours) to the flat `out`.

        The partner's estimate is the negative of ours even where a code wrapped, so their sum is kept.
        """
        top = (1 << self._bits) - 1
        ours, theirs = (unpack_bits(each, self._bits, self._values.numel()) for each in (codes, their_codes))
        total = (ours + theirs).bitwise_and_(top)
        steps, difference = _scratch(self._values)
        _transform(steps.copy_(total.view_as(steps)).sub_(top / 2), self._shape, out=difference)
        difference.mul_(scale).view(self._by_key).mul_(self._signs)
        out.add_(difference.view(-1)[: self._count], alpha=weight / _HEADROOM**2)


def _windows(keys: Sequence[Sequence[int]], length: int, device: torch.device) -> tuple[Tensor, ...]:
    """Each key's signs, dither, and uniform numbers for the probes. They broadcast over (key, block)."""
    signs, uniform = _tables(device)
    starts = [np.random.default_rng(key).integers(_TABLE - length, size=3) for key in keys]
    if len(keys) == 1:
        a, b, c = starts[0].tolist()
        return signs[a : a + length], uniform[b : b + length], uniform[c : c + _PROBES]
    a, b, c = devices.upload(torch.from_numpy(np.stack(starts, 1)), device).unsqueeze(2)
    return signs.unfold(0, length, 1)[a], uniform.unfold(0, length, 1)[b], uniform.unfold(0, _PROBES, 1)[c]


def _grid(ours: Tensor, theirs: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each block, as columns: the grid's step, this rank's side (1 or -1), and what a code is worth.

    A position can be millions of steps, so partners must agree on the step to the last bit. Hence only
    elementwise operations that every processor rounds alike: no library sum, root or fused product.
    """
    gaps = ours - theirs
    size, widest = gaps.abs(), gaps.abs().argmax(1, keepdim=True)
    side = gaps.gather(1, widest).sign()
    while size.shape[1] > 1:
        size = torch.add(*size.chunk(2, 1))
    deviation = size * (math.sqrt(math.pi / 2) / _PROBES)
    finest = torch.maximum(ours.abs(), theirs.abs()).amax(1, keepdim=True) * _FINEST_SHARE
    step = torch.maximum(deviation * (_REACH[bits] / 2 ** (bits - 1)), finest).clamp_(min=_FINEST)
    # Rounding on both sides adds noise of step**2 / 6. Trust the codes by the signal's share of the total.
    ratio = deviation / step
    signal = ratio * ratio
    return step, side, signal / (signal + 1 / 6) * step * -side


@lru_cache(maxsize=1024)
def _shape(count: int) -> tuple[int, int, int, int]:
    """(blocks, a, b, c): equal blocks of a * b * c values that hold `count` in the fewest bytes.

    Only b need not be a power of two. It lets a piece of any length do without a short last block.
    """
    fewest = -(-count // _BLOCK)
    shapes = [
        (blocks, a, b, c)
        for blocks, a, c in product(range(fewest, fewest + 3), (1, 2, 4, 8, 16), (8, 16))
        if (b := -(-count // (blocks * a * c))) <= 32
    ]
    # A probe weighs about as much as ten codes. Among equals, short sides are the fastest.
    return min(shapes, key=lambda shape: (math.prod(shape) + shape[0] * _PROBES * 10, sum(shape[1:])))


def _scratch(like: Tensor) -> tuple[Tensor, ...]:
    """Two float32 tensors shaped `like`, which are this thread's until it asks again."""
    if not like.is_cpu:
        return like.new_empty(2, *like.shape).unbind()
    # Fresh memory on a CPU costs more in page faults than the arithmetic that is done in it.
    if len(getattr(_thread, "memory", ())) < 2 * like.numel():
        with torch.inference_mode(False):
            _thread.memory = like.new_empty(2 * like.numel())
    memory: Tensor = _thread.memory
    return memory[: 2 * like.numel()].view(2, *like.shape).unbind()


def _transform(values: Tensor, shape: tuple[int, int, int, int], out: Tensor) -> None:
    """Mix each block along its three sides, overwriting `values`. This is orthogonal, and its own inverse.

    Three small matrix products cost far less than one large one, and spread an outlier as widely.
    """
    blocks, a, b, c = shape
    # TF32 would drown the differences. float64 is slow on most GPUs, so it serves only then.
    wide = devices.rounds_products(values.device)
    first, second = (values.double(), out.double()) if wide else (values, out)
    along_a, along_b, along_c = (_mixer(side, first.dtype, first.device) for side in (a, b, c))
    # With `out`, the products are also exempt from autocast.
    torch.mm(first.view(-1, c), along_c, out=second.view(-1, c))
    torch.bmm(along_b.expand(blocks * a, b, b), second.view(-1, b, c), out=first.view(-1, b, c))
    torch.bmm(along_a.expand(blocks, a, a), first.view(blocks, a, -1), out=second.view(blocks, a, -1))
    out.copy_(second)


@cache
def _mixer(side: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A symmetric orthogonal matrix of even entries: Hadamard's for a power of two, or else Hartley's."""
    if side.bit_count() == 1:
        matrix: np.ndarray = np.ones((1, 1))
        while len(matrix) < side:
            matrix = np.kron(matrix, [[1, 1], [1, -1]])
    else:
        angles = 2 * np.pi / side * np.outer(np.arange(side), np.arange(side))
        matrix = np.cos(angles) + np.sin(angles)
    return torch.tensor(matrix / math.sqrt(side), dtype=dtype, device=device)


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """Random signs, and uniform numbers in [0, 1). A round reads windows of them, which costs no drawing."""
    uniform = np.random.default_rng(0).integers(_TABLE, size=(2, _TABLE)) / _TABLE
    signs = np.where(uniform[0] < 0.5, _HEADROOM, -_HEADROOM)
    first, second = torch.tensor(np.stack([signs, uniform[1]]), dtype=torch.float32, device=device)
    return first, second
