"""The outer step of ../owner.py as one Triton kernel, with a program for each tile.

A tile's short side is at most 128, so its Gram matrix stays on the chip while its columns stream by. The
matrix that is being evened has entries of at most about 1, and is kept in float16.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from decentsgd.algorithms.mean.kernels.triton_code import to_bfloat16
from decentsgd.algorithms.mean.tiles import SHORT_SIDE

_SIDE, _COLUMNS, _CHUNK = constexpr(SHORT_SIDE), constexpr(64), constexpr(4096)


@triton.jit
def _dot(a: tensor, b: tensor, length: tensor) -> tensor:
    total = tl.zeros((_CHUNK,), tl.float32)
    for start in range(0, length, _CHUNK):
        at = start + tl.arange(0, _CHUNK)
        total += tl.load(a + at, at < length, 0).to(tl.float32) * tl.load(b + at, at < length, 0).to(
            tl.float32
        )
    return tl.sum(total)


@triton.jit
def _even(x: tensor, rows: tensor, columns: tensor, A: constexpr, B: constexpr, C: constexpr) -> None:
    short, long, wide = tl.minimum(rows, columns), tl.maximum(rows, columns), rows <= columns
    down, across = tl.arange(0, _SIDE)[:, None], tl.arange(0, _COLUMNS)[None, :]
    first, stride = x + down * tl.where(wide, columns, 1), tl.where(wide, 1, columns)
    for _ in range(5):
        gram = tl.zeros((_SIDE, _SIDE), tl.float32)
        for start in range(0, long, _COLUMNS):
            piece = tl.load(first + (start + across) * stride, (down < short) & (start + across < long), 0)
            gram = tl.dot(piece, tl.trans(piece), gram)
        narrow = gram.to(tl.float16)
        factor = (B * gram + C * tl.dot(narrow, narrow)).to(tl.float16)
        for start in range(0, long, _COLUMNS):
            where, inside = first + (start + across) * stride, (down < short) & (start + across < long)
            piece = tl.load(where, inside, 0)
            tl.store(where, A * piece.to(tl.float32) + tl.dot(factor, piece), inside)
        tl.debug_barrier()  # other threads read what this one has stored


@triton.jit(do_not_specialize=["ranks"])
def outer_step(
    mean: tensor, energies: tensor, old: tensor, new: tensor, scratch: tensor, agreements: tensor,
    table: tensor, ranks: tensor, mu: tensor, AGREED: constexpr, LEAST_PROGRESS: constexpr, A: constexpr,
    B: constexpr, C: constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    row = table + tile * 7
    begin, rows, columns = tl.load(row) * 256, tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    s, evened, padded = mean + begin, scratch + begin, tl.cdiv(rows * columns, 256) * 256

    square = _dot(s, s, padded)
    r = tl.sqrt(tl.minimum(tl.maximum((tl.load(energies + tile) + 1e-30) / (square + 1e-30), 1.0), ranks))
    rho = tl.maximum((ranks / (r * r) - 1) / (ranks - 1), 0.0)
    agreed = rho > AGREED
    tl.store(agreements + tile, agreed)
    r, a = tl.where(agreed, 1.0, r), tl.where(agreed, 1.0, rho * rho * rho)

    tl.debug_barrier()
    for start in range(0, padded, _CHUNK):
        at = start + tl.arange(0, _CHUNK)
        q = tl.load(s + at, at < padded, 0)
        m = tl.where(agreed, 0.0, q + mu * tl.load(old + begin + at, at < padded, 0).to(tl.float32))
        tl.store(new + begin + at, to_bfloat16(m), at < padded)
        tl.store(s + at, q + mu * m, at < padded)
    tl.debug_barrier()
    norm = tl.maximum(tl.sqrt(_dot(s, s, padded)), 1e-15)

    on_s, on_evened, length = tl.sqrt(r) / norm, norm * 0, tl.where(tl.load(row + 6) != 0, rows * columns, 0)
    if length > 0:
        for start in range(0, length, _CHUNK):
            at = start + tl.arange(0, _CHUNK)
            tl.store(evened + at, tl.load(s + at, at < length, 0) / norm, at < length)
        tl.debug_barrier()
        _even(evened, rows, columns, A, B, C)
        size = tl.sqrt(_dot(evened, evened, length)) + 1e-15
        cosine = _dot(evened, s, length) / (size * norm)
        a = tl.maximum(a, (LEAST_PROGRESS - r * cosine) / tl.maximum(1 - cosine, 1e-3))
        on_s, on_evened = a / norm, (r - a) / size
    tl.debug_barrier()
    for start in range(0, padded, _CHUNK):
        at = start + tl.arange(0, _CHUNK)
        step = on_s * tl.load(s + at, at < padded, 0) + on_evened * tl.load(evened + at, at < length, 0)
        tl.store(s + at, tl.sqrt(square) * step, at < padded)
