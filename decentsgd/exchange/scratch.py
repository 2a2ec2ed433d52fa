"""Working memory that is made once, so that a step allocates nothing."""

import torch
from torch import Tensor

CACHE_BYTES = 2**18


class Scratch:
    def __init__(self) -> None:
        self._memory: dict[tuple[object, torch.dtype, torch.device], Tensor] = {}

    def get(self, name: object, like: Tensor) -> Tensor:
        """A flat tensor as long as `like`, which stays valid until this name is asked for again."""
        key, count = (name, like.dtype, like.device), like.numel()
        memory = self._memory.get(key)
        if memory is None or len(memory) < count:
            memory = self._memory[key] = like.new_empty(count)
        return memory if len(memory) == count else memory[:count]


def cache_length(x: Tensor) -> int:
    """How many of x's elements to work on at a time, so that they stay in the cores' caches."""
    return CACHE_BYTES * torch.get_num_threads() // x.element_size() if x.is_cpu else max(len(x), 1)
