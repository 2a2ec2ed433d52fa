"""One file of token numbers: nanoGPT's bare `.bin`, llm.c's `.bin` with a header, or NumPy's `.npy`."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from decentsgd.errors import InputError

SUFFIXES = (".bin", ".npy")
WIDTHS = (1, 2, 4, 8)
GPT2_VOCABULARY = 50_257
#: No tokenizer has this many tokens, so a larger number was read with the wrong width.
LARGEST_VOCABULARY = 2**21

# An llm.c header is 256 int32: a magic number, a version and the count of tokens, and then zeros.
_HEADER_BYTES = 1024
#: By magic number and version, the bytes of a token and the tokenizer's vocabulary: GPT-2's and Llama 3's.
_LLM_C = {(20240520, 1): (2, GPT2_VOCABULARY), (20240801, 7): (4, 128_256)}
_LOOKED_AT = 2**14  # bytes


@dataclass(frozen=True)
class TokenFile:
    path: str
    dtype: np.dtype
    offset: int
    count: int
    #: That of the tokenizer which the header names, or 0.
    vocabulary: int = 0

    def read(self, start: int, count: int, vocabulary: int = LARGEST_VOCABULARY) -> NDArray[np.int64]:
        """Only these tokens are mapped, and only while they are copied, so no pages or open files pile up."""
        try:
            where = self.offset + start * self.dtype.itemsize
            tokens = np.array(np.memmap(self.path, self.dtype, "r", where, (count,)), np.int64)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {self.path} any more ({error}); restore it") from None
        if len(outside := np.flatnonzero((tokens < 0) | (tokens >= vocabulary))):
            token, place = tokens[outside[0]], start + outside[0]
            found = f"{self.path} has the token {token} at position {place:,}"
            if not 0 <= token < LARGEST_VOCABULARY:
                raise InputError(f"{found}, which no tokenizer has; the file is damaged, or holds no tokens")
            raise InputError(
                f"{found}, beyond the vocabulary of {vocabulary:,}; give the size of the tokenizer that "
                "wrote it as --task-option vocab=N, or use that tokenizer's model"
            )
        return tokens


def open_tokens(path: str, width: int | None = None) -> TokenFile:
    """Reads only the beginning. `width` is a token's bytes, by default 2 where no header tells."""
    if not os.path.isfile(path):
        raise InputError(f"{path} is a pipe, a device or a broken link; token files must be real files")
    try:
        with open(path, "rb") as stream:
            head, size = stream.read(_LOOKED_AT), os.path.getsize(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if not size:
        raise InputError(f"{path} is empty; write it again, or move it away")
    if head.startswith((b"PK\3\4", b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"version https://git-lfs")):
        raise InputError(f"{path} is an archive, a torch.save file or a Git LFS pointer, and not bare tokens")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        file = _npy(path)
    elif len(head) >= _HEADER_BYTES and _has_llm_c_header(header := np.frombuffer(head, "<i4", 256)):
        file = _llm_c(path, header, size)
    else:
        return _bare(path, head, size, width)
    if width not in (None, file.dtype.itemsize):
        raise InputError(
            f"{path} says its tokens have {file.dtype.itemsize} bytes, not {width}; leave out token_bytes"
        )
    return file


def _npy(path: str) -> TokenFile:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is cut short, or holds no plain array ({error}); save it again") from None
    if array.dtype.kind not in "iu" or not array.flags.c_contiguous:
        raise InputError(f"{path} holds {array.dtype} or is transposed; save tokens as one row of integers")
    return TokenFile(path, array.dtype, array.offset, array.size)


def _has_llm_c_header(header: NDArray[Any]) -> bool:
    """All of llm.c's files, its models and tokenizers too, begin with a date."""
    return bool(20_240_000 < header[0] < 20_300_000 and not header[32:].any())


def _llm_c(path: str, header: NDArray[Any], size: int) -> TokenFile:
    magic, version, count = header[:3].tolist()
    if (magic, version) not in _LLM_C:
        raise InputError(
            f"{path} has an llm.c header with the magic number {magic} and version {version}, which is not "
            "that of a shard of tokens; move it away"
        )
    width, vocabulary = _LLM_C[magic, version]
    if size != _HEADER_BYTES + count * width:
        raise InputError(
            f"{path} promises {count:,} tokens of {width} bytes, but {size - _HEADER_BYTES:,} bytes follow "
            "its header; it is cut short or has another token width, so write or copy it again"
        )
    return TokenFile(path, np.dtype(f"<u{width}"), _HEADER_BYTES, count, vocabulary)


def _bare(path: str, head: bytes, size: int, given: int | None) -> TokenFile:
    width, apparent = given or 2, _apparent_width(head)
    # Narrow tokens may be a wrong guess, which the user can overrule. Wide ones leave no doubt.
    if apparent and apparent != width and (apparent > width or width > 2 or not given):
        raise InputError(
            f"{path} has no header, so it is read as {width}-byte tokens, but they seem to have {apparent}; "
            f"give --task-option token_bytes={apparent}"
        )
    if size % width:
        raise InputError(
            f"{path} has {size:,} bytes, which is no whole number of {width}-byte tokens; it is cut short, "
            "or needs another --task-option token_bytes=N"
        )
    return TokenFile(path, np.dtype(f"<u{width}"), 0, size // width)


def _apparent_width(head: bytes) -> int | None:
    """Read as 16-bit numbers, wide tokens alternate with tiny ones, and 2-byte ones have small high bytes.

    Only 1-byte tokens can go on for long without a zero byte, or have large high bytes in a small alphabet.
    """
    if len(head) < 256 or not any(head):
        return None
    halves = np.frombuffer(head, "<u2", len(head) // 8 * 4)
    if not halves[1::4].any() or (halves[1::2].max() < LARGEST_VOCABULARY >> 16 and halves.max() > 255):
        return 4 if halves[2::4].any() else 8
    small_high_bytes = (halves >> 8).mean() < 0.8 * (halves & 255).mean()
    if len(head) >= 4096 and (0 not in head or (len(set(head)) < 224 and not small_high_bytes)):
        return 1
    return 2 if small_high_bytes else None
