"""Run training steps on a model and leave no trace of them."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Restore parameters, buffers, gradients and the global random generators when the block ends."""
    tensors = [*model.parameters(), *model.buffers()]
    values = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    # A forward pass may replace a buffer instead of writing into it.
    buffers = [(module, dict(module._buffers.items())) for module in model.modules()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices={tensor.device.index for tensor in tensors if tensor.is_cuda}):
            for parameter, _ in gradients:
                parameter.grad = None
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, named in buffers:
            for name, buffer in named.items():
                module._buffers[name] = buffer
        for tensor, value in zip(tensors, values, strict=True):
            # Through .data, autograd sees no change, so a backward pass that the caller has pending works.
            if tensor.shape != value.shape or tensor.is_sparse:
                tensor.data = value.to(tensor.device)
            elif not torch.equal(tensor.detach().cpu(), value):
                tensor.data.copy_(value)
        for parameter, gradient in gradients:
            parameter.grad = gradient
