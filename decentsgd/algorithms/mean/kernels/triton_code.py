"""Triton kernels for the rotated code. ../formats.py says what they compute.

Each program takes GROUP blocks of 256 values. Levels and their sums have at most 11 significant bits, so
turning them back is exact in TF32, and a GPU decodes the same bits as a CPU.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

GROUP = constexpr(8)


@triton.jit
def to_bfloat16(x: tensor) -> tensor:
    """The nearest bfloat16, as a float32. The interpreter's own conversion would cut the digits off."""
    bits = x.to(tl.uint32, bitcast=True)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16).to(tl.float32, bitcast=True)


@triton.jit
def _as_stored_in(values: tensor, x: tensor) -> tensor:
    if x.dtype.element_ty == tl.bfloat16:
        values = to_bfloat16(values)
    return values


@triton.jit
def _blocks(count: tensor) -> tuple[tensor, tensor, tensor]:
    """A column of this program's blocks, which of them exist, and where their values lie in the blocks."""
    block = (tl.program_id(0).to(tl.int64) * GROUP + tl.arange(0, GROUP))[:, None]
    return block, block < count, block * 256 + tl.arange(0, 256)[None, :]


@triton.jit
def _places(table: tensor, tile: tensor, block: tensor, exists: tensor) -> tuple[tensor, tensor]:
    """Where the blocks' values lie in the slice, and which of them are no padding."""
    row = table + tile * 7
    index = (block - tl.load(row)).to(tl.int32) * 256 + tl.arange(0, 256)[None, :]
    columns = tl.load(row + 2).to(tl.int32)
    down, across = index // columns, index % columns
    places = tl.load(row + 5) + down * tl.load(row + 3) + across * tl.load(row + 4)
    return places, exists & (down < tl.load(row + 1))


@triton.jit
def _turn(values: tensor, matrix: tensor) -> tensor:
    """H Xᵀ H for each block."""
    hadamard = tl.load(matrix + tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :])
    half = tl.reshape(tl.dot(tl.reshape(values, (GROUP * 16, 16)), hadamard), (GROUP, 16, 16))
    turned = tl.dot(tl.reshape(tl.permute(half, (0, 2, 1)), (GROUP * 16, 16)), hadamard)
    return tl.reshape(turned, (GROUP, 256))


@triton.jit
def _norm(values: tensor) -> tensor:
    return tl.sqrt(tl.sum(values * values, 1, keep_dims=True))


@triton.jit
def _pack(rows: tensor, exists: tensor, codes: tensor, scale: tensor, BITS: constexpr) -> None:
    """Down each of 32 columns, eight codes make one little-endian number of BITS bytes."""
    shifts = (tl.arange(0, 8) * BITS).to(tl.int64)[None, :, None]
    numbers = tl.sum(tl.reshape(codes, (GROUP, 8, 32)).to(tl.int64) << shifts, 1)
    for byte in tl.static_range(BITS):
        tl.store(rows + byte * 32 + tl.arange(0, 32)[None, :], (numbers >> 8 * byte).to(tl.uint8), exists)
    digits = scale.to(tl.uint32, bitcast=True)
    tl.store(rows + BITS * 32, (digits >> 16).to(tl.uint8), exists)
    tl.store(rows + BITS * 32 + 1, (digits >> 24).to(tl.uint8), exists)


@triton.jit
def _unpack(rows: tensor, exists: tensor, BITS: constexpr) -> tuple[tensor, tensor]:
    """The odd levels, and a column of their scales."""
    index = tl.arange(0, 256)[None, :]
    bit = index // 32 * BITS
    first = rows + bit // 8 * 32 + index % 32
    pair = tl.load(first, exists, 0).to(tl.int32)
    if 8 % BITS != 0:  # a code may straddle two bytes
        pair |= tl.load(first + 32, exists & (bit % 8 + BITS > 8), 0).to(tl.int32) << 8
    top: constexpr = (1 << BITS) - 1
    low = tl.load(rows + BITS * 32, exists, 0).to(tl.uint32)
    high = tl.load(rows + BITS * 32 + 1, exists, 0).to(tl.uint32)
    scale = ((high << 24) | (low << 16)).to(tl.float32, bitcast=True)
    return (2 * ((pair >> bit % 8) & top) - top).to(tl.float32), scale


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["x"])
def encode(
    x: tensor, theta: tensor, error: tensor, table: tensor, tiles: tensor, matrix: tensor, signs: tensor,
    left: tensor, rows: tensor, norms: tensor, count: tensor, spacing: tensor, BITS: constexpr,
    MOVEMENT: constexpr,
) -> None:  # fmt: skip
    block, exists, flat = _blocks(count)
    if MOVEMENT:
        places, inside = _places(table, tl.load(tiles + block, exists, 0), block, exists)
        d = tl.load(x + places, inside, 0).to(tl.float32) - _as_stored_in(
            tl.load(theta + places, inside, 0), x
        )
    else:
        d = tl.load(x + flat, exists, 0)
    e, sign, norm = tl.load(error + flat, exists, 0).to(tl.float32), tl.load(signs + flat % 256), _norm(d)
    tl.store(norms + block, norm, exists)

    values = d + tl.minimum(norm / (_norm(e) + 1e-30), 1.0) * e
    turned = _turn(values * sign, matrix)
    top: constexpr = (1 << BITS) - 1
    steps = turned / tl.maximum(_norm(values) * spacing, 1e-30) + (top + 1) // 2
    codes = tl.minimum(tl.maximum(steps, 0.0), top).to(tl.int32)
    levels = (2 * codes - top).to(tl.float32)
    best = tl.sum(turned * levels, 1, keep_dims=True) / (tl.sum(levels * levels, 1, keep_dims=True) * 256)
    scale = to_bfloat16(tl.where(best < 1e-30, 0.0, best))
    _pack(rows + block * (BITS * 32 + 2), exists, codes, scale, BITS)
    tl.store(left + flat, to_bfloat16(e + (d - _turn(levels, matrix) * sign * scale)), exists)


@triton.jit(do_not_specialize=["count", "senders"])
def reduce(
    rows: tensor, matrix: tensor, signs: tensor, mean: tensor, energies: tensor, count: tensor,
    senders: tensor, BITS: constexpr,
) -> None:  # fmt: skip
    block, exists, flat = _blocks(count)
    total, squares = tl.zeros((GROUP, 256), tl.float32), tl.zeros((GROUP, 256), tl.float32)
    for sender in range(senders):
        levels, scale = _unpack(rows + (block + sender * count) * (BITS * 32 + 2), exists, BITS)
        total += levels * scale
        squares += (levels * scale) * (levels * scale)
    tl.store(mean + flat, _turn(total, matrix) * tl.load(signs + flat % 256) / senders, exists)
    tl.store(energies + block, tl.sum(squares, 1, keep_dims=True) / senders * 256, exists)


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["x"])
def land(
    x: tensor, theta: tensor, error: tensor, table: tensor, tiles: tensor, matrix: tensor, signs: tensor,
    rows: tensor, stays: tensor, count: tensor, BITS: constexpr, AS_CHANGE: constexpr,
) -> None:  # fmt: skip
    block, exists, flat = _blocks(count)
    tile = tl.load(tiles + block, exists, 0)
    places, inside = _places(table, tile, block, exists)
    levels, scale = _unpack(rows + block * (BITS * 32 + 2), exists, BITS)
    common = tl.load(theta + places, inside, 0) + _turn(levels, matrix) * tl.load(signs + flat % 256) * scale
    tl.store(theta + places, common, inside)

    stay, common = tl.load(stays + tile) != 0, _as_stored_in(common, x)
    if AS_CHANGE:
        change = _as_stored_in(common - tl.load(x + places, inside, 0).to(tl.float32), x)
        tl.store(x + places, tl.where(stay, 0.0, change), inside)
    else:
        tl.store(x + places, common, inside & ~stay)
    tl.store(error + flat, tl.zeros((GROUP, 256), tl.float32), exists & stay)
