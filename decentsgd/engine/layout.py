"""Where each of a model's trainable parameters lies in its flat buffers."""

import math
from collections.abc import Container, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from decentsgd.engine.sharding import local
from decentsgd.errors import InputError


class Slot(NamedTuple):
    """Where one parameter lies. Ranks can mix their buffers only if all their slots are equal."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    buffer: int
    offset: int
    is_embedding: bool

    def view(self, buffers: list[Tensor]) -> Tensor:
        flat = buffers[self.buffer]
        if self.dtype.is_complex:
            flat = torch.view_as_complex(flat.view(-1, 2))
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)

    @property
    def span(self) -> tuple[int, int]:
        """Its start and its end in the buffer, which is real also where the parameter is complex."""
        width = 2 if self.dtype.is_complex else 1
        return self.offset * width, (self.offset + math.prod(self.shape)) * width

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {list(self.shape)} with strides {list(self.stride)}"


def trainable(model: nn.Module, also: Container[str] = ()) -> Iterator[tuple[str, Tensor]]:
    """And the frozen parameters named in `also`. Of a sharded parameter, this rank's shard."""
    for name, parameter in model.named_parameters():
        _require_values(f"parameter {name}", parameter)
        if (parameter.requires_grad or name in also) and (tensor := local(parameter)).numel():
            if tensor.layout != torch.strided:
                raise InputError(f"parameter {name} is sparse; only dense parameters can be mixed")
            yield name, tensor


def lay_out(model: nn.Module, also: Container[str] = ()) -> list[Slot]:
    tensors = dict(trainable(model, also))
    tables = {
        id(p)
        for m in model.modules()
        if isinstance(m, nn.Embedding | nn.EmbeddingBag)
        for p in m.parameters()
    }
    embeddings = {name for name, parameter in model.named_parameters() if id(parameter) in tables}
    _refuse_partial_overlap(tensors)
    buffers = list(dict.fromkeys((tensor.dtype, tensor.device) for tensor in tensors.values()))
    ends = [0] * len(buffers)
    offsets: dict[tuple[int, int], int] = {}  # by address: parameters that share memory share a place
    slots = {}
    # Sizes that are multiples of 16 go first, which keeps the large tensors aligned without any padding.
    for name, tensor in sorted(tensors.items(), key=lambda item: -math.gcd(item[1].numel(), 16)):
        buffer = buffers.index((tensor.dtype, tensor.device))
        place = (buffer, tensor.data_ptr())
        if place not in offsets:
            offsets[place] = ends[buffer]
            ends[buffer] += tensor.numel()
        shape, stride = tuple(tensor.shape), _dense_stride(tensor)
        slots[name] = Slot(name, tensor.dtype, shape, stride, buffer, offsets[place], name in embeddings)
    return [slots[name] for name in tensors]


def buffer_lengths(slots: Sequence[Slot]) -> list[int]:
    buffers = sorted({slot.buffer for slot in slots})
    return [max(slot.span[1] for slot in slots if slot.buffer == buffer) for buffer in buffers]


def describe_model(model: nn.Module, also: Container[str] = ()) -> dict[str, list[str]]:
    """What must be equal on all ranks. Buffers that the model does not save are caches, and may differ."""
    slots = lay_out(model, also)
    for name, buffer in model.named_buffers():
        _require_values(f"buffer {name}", buffer)
    return {
        "model": [str(slot) for slot in slots],
        "model's frozen parameters or buffers": [
            f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in untrained(model, also).items()
        ],
        "model's ties or devices": [
            f"{slot.name} in buffer {slot.buffer} at {slot.offset}" for slot in slots
        ],
    }


def untrained(model: nn.Module, trained: Container[str] = ()) -> dict[str, Tensor]:
    """The rest of the model's state: frozen parameters, and the buffers that its state_dict holds."""
    tensors: dict[str, Tensor] = {
        name: p for name, p in model.named_parameters() if not (p.requires_grad or name in trained)
    }
    for name, buffer in model.named_buffers():
        owner, _, own_name = name.rpartition(".")
        module = model
        for child in filter(None, owner.split(".")):
            module = getattr(module, child)
        if own_name not in getattr(module, "_non_persistent_buffers_set", ()):
            tensors[name] = buffer
    return tensors


def _require_values(name: str, tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(f"{name} has no values yet; initialise the model or run one batch first")


def _dense_stride(tensor: Tensor) -> tuple[int, ...]:
    """The tensor's strides, with any gaps closed."""
    strides, covered = list(tensor.stride()), 1
    for dim in sorted(range(tensor.dim()), key=tensor.stride):
        if tensor.shape[dim] > 1:
            strides[dim] = covered
            covered *= tensor.shape[dim]
    return tuple(strides)


def _refuse_partial_overlap(tensors: dict[str, Tensor]) -> None:
    spans = sorted(
        (str(tensor.device), tensor.data_ptr(), tensor.nbytes, name)
        for name, tensor in tensors.items()
        if tensor.stride() == _dense_stride(tensor)
    )
    for first, second in pairwise(spans):
        if first[0] == second[0] and second[1] < first[1] + first[2] and first[:3] != second[:3]:
            raise InputError(
                f"parameters {first[3]} and {second[3]} share part of their memory; "
                "make them one parameter, and slice it in forward()"
            )
