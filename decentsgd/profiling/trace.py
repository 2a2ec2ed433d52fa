"""Split the time of one training step among its layers.

The step is a row of marks, each saying who owns the time until the next. In the backward pass the marks
come from the autograd nodes that each layer made: a module's own backward hooks would fail on in-place ops.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch

from decentsgd.comm import devices

LOSS = -1


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    """The tensors in a nest of tuples, lists and mappings."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def size_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Trace:
    """The marks of one step. Layers are numbers; `enter` and `leave` calls nest."""

    def __init__(self, device: torch.device) -> None:
        self.calls: Counter[int] = Counter()
        self.output_bytes: Counter[int] = Counter()
        self.seconds: defaultdict[tuple[int, bool], float] = defaultdict(float)  # by (layer, in backward)
        self.ready_s: dict[str, float] = {}
        self._device = device
        self._marks: list[tuple[Any, int | None, bool, str | None]] = []
        self._stack: list[int] = []
        self._nodes: set[Any] = set()
        self._hooks: list[Any] = []
        self._owner: int | None = None
        self._in_backward = False

    def enter(self, layer: int, inputs: Any) -> None:
        if self._in_backward:  # a checkpoint is recomputing, which is backward time
            return
        self._mark(None)
        if self._stack:
            self._claim(self._stack[-1], inputs)
        self._stack.append(layer)
        self.calls[layer] += 1
        self._mark(layer)

    def leave(self, output: Any) -> None:
        if self._in_backward:
            return
        self._mark(None)
        layer = self._stack.pop()
        self._claim(layer, output)
        self.output_bytes[layer] += size_bytes(tensors_in(output))
        if self._stack:
            self._mark(self._stack[-1])

    def gradient_ready(self, name: str) -> None:
        self._mark(self._owner, name)

    def backward(self, loss: torch.Tensor) -> None:
        """Run the backward pass, then fill in `seconds` and `ready_s`."""
        self._in_backward = True
        self._mark(LOSS)
        try:
            loss.backward()
            self._mark(None)
        finally:
            # Hooks and nodes refer to each other through C++, where the garbage collector cannot see.
            for hook in self._hooks:
                hook.remove()
            self._nodes.clear()
        devices.synchronize(self._device)
        elapsed = 0.0
        for (start, owner, in_backward, gradient), (end, *_) in pairwise(self._marks):
            if gradient is not None:
                self.ready_s.pop(gradient, None)  # the order is that of the last accumulation
                self.ready_s[gradient] = elapsed
            if owner is not None:  # the rest is this class's own work
                seconds = devices.seconds_between(start, end)
                self.seconds[owner, in_backward] += seconds
                elapsed += seconds

    def _mark(self, owner: int | None, gradient: str | None = None) -> None:
        self._owner = owner
        self._marks.append((devices.now(self._device), owner, self._in_backward, gradient))

    def _node_starts(self, layer: int, _gradients: Any) -> None:
        if layer != self._owner:
            self._mark(layer)

    def _claim(self, layer: int, value: Any) -> None:
        """Give `layer` the autograd nodes behind `value` that have no owner yet."""
        pending: list[Any] = [tensor.grad_fn for tensor in tensors_in(value)]
        while pending:
            node = pending.pop()
            # A leaf's node (it has `variable`) runs straight after the last node that feeds it.
            if node is not None and node not in self._nodes and not hasattr(node, "variable"):
                self._nodes.add(node)
                self._hooks.append(node.register_prehook(partial(self._node_starts, layer)))
                pending.extend(earlier for earlier, _ in node.next_functions)
