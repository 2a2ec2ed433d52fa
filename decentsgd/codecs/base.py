"""The interface of a codec."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor


class Codec(ABC):
    """A compressor. A subclass supplies `encode` and `decode`:

        @dataclass
        class Largest(Codec):
            count: int = 100

            def encode(self, x, random):
                places = x.abs().topk(min(self.count, len(x))).indices
                return places.int(), x[places]

            def decode(self, message, like):
                places, values = message
                return torch.zeros_like(like).index_put_((places,), values)

    Make it a dataclass: ranks compare its fields at the start, and so does a resumed run. It must keep no
    memory between calls, because one object serves every slice and neighbour, and is not saved.
    """

    @abstractmethod
    def encode(self, x: Tensor, random: np.random.Generator) -> Any:
        """The message for the flat tensor `x`: a tensor or a tuple of tensors, of any shapes and dtypes.

        Its size may differ from call to call. Leave x unchanged. Draw any random numbers from `random`, so
        that a resumed run draws them again.
        """

    @abstractmethod
    def decode(self, message: Any, like: Tensor) -> Tensor:
        """What the message says of x, as a tensor with the shape, dtype and device of `like`.

        Sender and receivers must all get the same result, so use neither random numbers nor `like`'s values.
        """

    def for_tensors(self, sizes: Sequence[int]) -> Self:
        """The codec for an x that is made of parameter tensors of these lengths, one after another.

        Only a codec that treats each tensor apart, as `sign` does, needs to override this.
        """
        return self

    def stable_gamma(self, length: int) -> float:
        """CHOCO's step size when none is given, up to 0.1: about the share of x that one message carries."""
        return 0.1


class ByteCodec(Codec):
    """A codec as the rules use it, and as `build` returns it: every message is one flat uint8 tensor."""

    @abstractmethod
    def bytes_for(self, count: int, dtype: torch.dtype) -> int | None:
        """The length of the message for so many values, or None if it depends on the values."""

    def add_(self, target: Tensor, message: Tensor, weight: float = 1.0) -> None:
        """target += weight · decode(message). A codec overrides this where it can save a pass."""
        target.add_(self.decode(message, target), alpha=weight)


class AddingCodec(ByteCodec):
    """A codec that implements `add_`, and so decodes by adding to zeros."""

    @abstractmethod
    def add_(self, target: Tensor, message: Tensor, weight: float = 1.0) -> None: ...

    def decode(self, message: Tensor, like: Tensor) -> Tensor:
        self.add_(values := torch.zeros_like(like), message)
        return values
