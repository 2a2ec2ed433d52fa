"""Messages between neighbouring stages, for writing a schedule of your own.

A value is a tensor, or tuples, lists, dicts and objects that hold tensors and plain data. Shapes and dtypes
travel with it. Every stage may make the same calls: a send off either end of the pipeline does nothing, and a
receive from there returns None. A send may block until the neighbour receives, so two stages that send to
each other at the same time use the combined functions.
"""

from __future__ import annotations

from typing import Any

import torch

from decentsgd.pipeline.link import Link


def send_forward(output: Any, link: Link) -> None:
    """Send this stage's output to the next stage."""
    if not link.is_last:
        link.send(output, link.stage + 1)


def recv_forward(link: Link) -> Any:
    """The previous stage's output, as leaf tensors that require a gradient if the sent ones did."""
    return None if link.is_first else link.receive(link.stage - 1)


def send_backward(gradient: Any, link: Link) -> None:
    """Send the gradient of this stage's input to the previous stage."""
    if not link.is_first:
        link.send(gradient, link.stage - 1)


def recv_backward(link: Link) -> Any:
    """The gradient of this stage's output, from the next stage."""
    return None if link.is_last else link.receive(link.stage + 1)


def send_forward_recv_backward(output: Any, link: Link) -> Any:
    """`send_forward` and `recv_backward` at once; returns the gradient."""
    return None if link.is_last else link.exchange(output, link.stage + 1)


def send_backward_recv_forward(gradient: Any, link: Link) -> Any:
    """`send_backward` and `recv_forward` at once; returns the next input."""
    return None if link.is_first else link.exchange(gradient, link.stage - 1)


def send_tensor_meta(tensor: torch.Tensor, link: Link) -> None:
    """Tell the next stage a tensor's shape and dtype without sending its values."""
    if not link.is_last:
        send_forward((tensor.shape, tensor.dtype), link)


def recv_tensor_meta(link: Link) -> tuple[torch.Size, torch.dtype] | None:
    """The shape and dtype that the previous stage announced with `send_tensor_meta`."""
    return recv_forward(link)
