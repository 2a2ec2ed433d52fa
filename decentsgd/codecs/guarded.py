"""A user's codec, made fit for the rules: its messages become bytes, and its mistakes clear errors."""

import math
import traceback
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs.base import ByteCodec, Codec
from decentsgd.codecs.packing import join, take
from decentsgd.comm import devices
from decentsgd.errors import InputError


class Guarded(ByteCodec):
    """A message starts with a short text that gives its tensors' dtypes and shapes, as `int32 5,float32 5,`.

    Reading that text and checking the result both wait for a GPU, which the built-in codecs never do.
    """

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def bytes_for(self, count: int, dtype: torch.dtype) -> None:
        return None

    def for_tensors(self, sizes: Sequence[int]) -> Self:
        if not isinstance(codec := self._call("for_tensors", sizes), Codec):
            raise self._mistake("for_tensors", f"returned {_kind(codec)}, not a codec")
        return type(self)(codec)

    def stable_gamma(self, length: int) -> float:
        gamma = self._call("stable_gamma", length)
        if not (isinstance(gamma, int | float) and gamma > 0):
            raise self._mistake("stable_gamma", f"returned {gamma!r}, not a number above 0")
        return gamma

    def encode(self, x: Tensor, random: np.random.Generator) -> Tensor:
        if not x.isfinite().all():  # the model's fault and not the codec's, so the rule must get to see it
            return x.new_empty(0, dtype=torch.uint8)
        message = self._call("encode", x.clone(), random)
        several = isinstance(message, tuple | list)
        parts = message if several else [message]
        for part in parts:
            if not isinstance(part, Tensor) or part.layout != torch.strided:
                raise self._mistake("encode", f"must return dense tensors, but gave {_kind(part)}")
        text = ",".join(" ".join(map(str, (part.dtype, *part.shape))) for part in parts) + "," * several
        header = text.replace("torch.", "").encode() + b"\n"
        header_bytes = torch.tensor(list(header), dtype=torch.uint8, device="cpu")
        return join(*(devices.upload(part.detach(), x.device) for part in (header_bytes, *parts)))

    def decode(self, message: Tensor, like: Tensor) -> Tensor:
        if not len(message):
            return torch.full_like(like, math.nan)
        # The codec gets copies, so that it can change neither a message yet to be sent nor the rule's state.
        values = self._call("decode", _tensors_in(message.clone()), torch.zeros_like(like))
        if not isinstance(values, Tensor) or values.shape != like.shape or not values.is_floating_point():
            raise self._mistake("decode", f"returned {_kind(values)}, but must return {_kind(like)}")
        values = values.detach().to_dense().to(like)
        if not values.isfinite().all():
            raise self._mistake(
                "decode",
                "returned NaN or infinity for a finite x; check how it copes with zeros and huge values",
            )
        return values

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return getattr(self.codec, method)(*arguments)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:2]  # the commands print no traceback
            where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames)
            raise self._mistake(method, f"raised {type(error).__name__}: {error}{where}") from error

    def _mistake(self, method: str, what: str) -> InputError:
        return InputError(f"the codec's {type(self.codec).__name__}.{method} {what}")


def _tensors_in(message: Tensor) -> Tensor | tuple[Tensor, ...]:
    header = b""
    while b"\n" not in header:
        header += bytes(message[len(header) : len(header) + 64].tolist())
    text = header.partition(b"\n")[0].decode()
    _, rest = take(message, len(text) + 1, torch.uint8)
    parts = []
    for name, *sides in (entry.split() for entry in text.split(",") if entry):
        shape = [int(side) for side in sides]
        part, rest = take(rest, math.prod(shape), getattr(torch, name))
        parts.append(part.view(shape))
    return tuple(parts) if text.endswith(",") else parts[0]


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        sparse = "" if value.layout == torch.strided else "sparse "
        return f"a {sparse}{value.dtype} tensor of shape {list(value.shape)}"
    return f"an object of type {type(value).__name__}"
