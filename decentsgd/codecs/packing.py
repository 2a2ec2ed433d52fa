"""Putting tensors and small integers into the bytes of a message, and taking them out again."""

import torch
from torch import Tensor
from torch.nn.functional import pad

_ALIGNMENT = 8


def join(*parts: Tensor) -> Tensor:
    """The bytes of these tensors in a row, each starting at a multiple of eight bytes."""
    pieces: list[Tensor] = []
    for part in parts:
        if pieces:
            pieces.append(part.new_zeros(-len(pieces[-1]) % _ALIGNMENT, dtype=torch.uint8))
        flat = part.reshape(-1)
        if flat.stride() != (1,):  # even a tensor of one element may have a stride that a view refuses
            flat = flat.new_empty(len(flat)).copy_(flat)
        pieces.append(flat.view(torch.uint8))
    return torch.cat(pieces)


def take(message: Tensor, count: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The first tensor that `join` put into the message, and the bytes of the others."""
    if message.storage_offset() % max(_ALIGNMENT, dtype.itemsize):
        message = message.clone()
    end = count * dtype.itemsize
    return message[:end].view(dtype), message[aligned(end) :]


def aligned(nbytes: int) -> int:
    """The room that `join` gives a tensor that another follows."""
    return nbytes + -nbytes % _ALIGNMENT


def in_rows(x: Tensor, length: int) -> Tensor:
    """A float32 copy of the flat x with rows of this length, padded with zeros."""
    return pad(x.float(), (0, -len(x) % length)).view(-1, length)


def packed_bytes(count: int, bits: int) -> int:
    """The length of what `pack_bits` makes of so many codes."""
    return count if bits == 8 else -(-count // 8) * bits


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Flat codes from 0 to below 2**bits as bytes. They are uint8 up to 8 bits, and int32 up to 16."""
    if bits == 8:
        return codes
    if len(codes) % 8:
        codes = pad(codes, (0, -len(codes) % 8))
    if bits > 8:
        return torch.cat([codes.byte(), pack_bits((codes >> 8).byte(), bits - 8)])
    # Eight rows of codes become `bits` rows of bytes: down each column runs one little-endian number.
    if 8 % bits == 0 and not codes.is_cpu:  # three launches in place of nine
        shifted = codes.view(bits, 8 // bits, len(codes) // 8) << _shifts(bits, codes.device)
        return shifted.sum(1, dtype=torch.uint8).view(-1)
    packed = codes.new_zeros(bits, len(codes) // 8)
    rows = packed.unbind()
    for index, row in enumerate(codes.view(8, len(codes) // 8).unbind()):
        byte, shift = divmod(index * bits, 8)
        rows[byte].add_(row, alpha=1 << shift)
        if shift + bits > 8:
            rows[byte + 1].add_(row >> (8 - shift))
    return packed.view(-1)


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes that `pack_bits` was given. At 8 bits they share the memory of `packed`."""
    if bits == 8:
        return packed[:count]
    columns = len(packed) // bits
    if bits > 8:
        return unpack_bits(packed[8 * columns :], bits - 8, count).int().mul_(256).add_(packed[:count])
    if 8 % bits == 0:  # no code straddles two bytes, so one shift serves all rows
        shifted = packed.view(bits, 1, columns) >> _shifts(bits, packed.device)
        return shifted.view(-1)[:count].bitwise_and_((1 << bits) - 1)
    rows = packed.view(bits, columns).unbind()
    codes = packed.new_empty(8, columns)
    for index, row in enumerate(codes.unbind()):
        byte, shift = divmod(index * bits, 8)
        torch.bitwise_right_shift(rows[byte], shift, out=row)
        if shift + bits > 8:
            row.add_(rows[byte + 1], alpha=1 << (8 - shift))
    return codes.view(-1)[:count].bitwise_and_((1 << bits) - 1)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)[:, None]
