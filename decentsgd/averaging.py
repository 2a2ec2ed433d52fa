"""Whole-model collectives: copying one rank's tensors to all, and the exact mean. All ranks call them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from decentsgd.transport.channel import Channel
from decentsgd.transport.flat import trainable

_BUNDLE_BYTES = 2**24


def broadcast_(model: nn.Module, channel: Channel) -> None:
    """Give every rank the first rank's parameters and buffers."""
    tensors = [*model.parameters(), *model.buffers()]
    _in_bundles(tensors, lambda flat: channel.broadcast_(flat, channel.members[0], "for the initial model"))


def average_(model: nn.Module, channel: Channel) -> None:
    """Set the trainable parameters and the float buffers to their mean over the ranks."""
    _in_bundles(_averaged_tensors(model), lambda flat: channel.mean_(flat, "to average the model"))


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Put the trainable parameters and all buffers back as they were. Local."""
    saved = {name: tensor.detach().clone() for name, tensor in (*trainable(model), *model.named_buffers())}
    try:
        yield
    finally:
        # All parameters, because the block may have frozen some.
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if name in saved and saved[name].shape == tensor.shape and tensor.layout == torch.strided:
                _assign(tensor, saved[name])


@contextmanager
def averaged(model: nn.Module, channel: Channel) -> Iterator[None]:
    """The mean model inside the block, and this rank's own afterwards."""
    with preserved(model):
        average_(model, channel)
        yield


def disagreement(buffers: Iterable[Tensor], channel: Channel) -> float:
    """The mean over ranks of the squared distance to the mean."""
    what, total = "to measure disagreement", 0.0
    for buffer in buffers:
        for block in buffer.split(_BUNDLE_BYTES // 8):
            mean = block.to(torch.promote_types(block.dtype, torch.float32), copy=True)
            channel.mean_(mean, what)
            total += mean.sub_(block).double().square_().sum().item()
    totals = channel.gather(total, what)
    return sum(totals.values()) / len(totals)


def _averaged_tensors(model: nn.Module) -> list[Tensor]:
    buffers = [buffer for buffer in model.buffers() if buffer.is_floating_point() or buffer.is_complex()]
    return [tensor for _, tensor in trainable(model)] + buffers


def _in_bundles(tensors: Iterable[Tensor], collective: Callable[[Tensor], None]) -> None:
    """Run an in-place collective on many tensors, joining small ones to save latency."""
    bundles: dict[torch.dtype, list[Tensor]] = {}
    filled: dict[torch.dtype, int] = {}

    def run(bundle: list[Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1).to(bundle[0].device) for tensor in bundle])
        collective(flat)
        for tensor, values in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
            _assign(tensor, values.view(tensor.shape))

    for tensor in tensors:
        if tensor.layout == torch.strided:
            bundles.setdefault(tensor.dtype, []).append(tensor.detach())
            filled[tensor.dtype] = filled.get(tensor.dtype, 0) + tensor.nbytes
            if filled[tensor.dtype] >= _BUNDLE_BYTES:
                run(bundles.pop(tensor.dtype))
                del filled[tensor.dtype]
    for bundle in bundles.values():
        run(bundle)


def _assign(tensor: Tensor, values: Tensor) -> None:
    # An expanded tensor holds each value once, and torch refuses to write it several times.
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    tensor.detach()[once].copy_(values[once])
