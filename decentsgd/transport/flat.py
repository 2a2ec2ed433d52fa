"""A model's trainable parameters as views of flat buffers, so that sending them copies nothing."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from decentsgd.errors import InputError

Allocator = Callable[[int, torch.dtype, torch.device], Tensor]


class Slot(NamedTuple):
    """Where one parameter lies. Ranks can mix their buffers only if all their slots are equal."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    buffer: int
    offset: int

    def view(self, buffers: list[Tensor]) -> Tensor:
        flat = buffers[self.buffer]
        if self.dtype.is_complex:
            flat = torch.view_as_complex(flat.view(-1, 2))
        return flat.as_strided(self.shape, self.stride, flat.storage_offset() + self.offset)

    def __str__(self) -> str:
        return f"{self.name} {self.dtype} {list(self.shape)} with strides {list(self.stride)}"


def private(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=device)


class FlatState:
    """`parameters` holds one real, flat tensor for each dtype and device of the trainable parameters.

    The parameter objects stay the same, as do their dtypes, strides and ties.
    """

    def __init__(self, model: nn.Module, allocate: Allocator = private) -> None:
        self._model = model
        self._allocate = allocate
        self._build()

    def refresh(self) -> None:
        """Take in parameters that were replaced, cast, frozen or unfrozen."""
        if not self.adopt():
            self._build()

    def adopt(self) -> bool:
        """Take in replaced parameters if they fit the present buffers, and return whether they do."""
        if self._addresses() == self._bound:
            return True
        if lay_out(self._model) != self.slots:
            return False
        tensors = dict(trainable(self._model))
        if any(tensors[slot.name].device != self.parameters[slot.buffer].device for slot in self.slots):
            return False
        self._bind()
        return True

    def _build(self) -> None:
        self.slots = lay_out(self._model)
        tensors = dict(trainable(self._model))
        self.parameters: list[Tensor] = []
        self.sizes: list[tuple[int, ...]] = []  # of the tensors in each buffer, in order
        for buffer in range(len({slot.buffer for slot in self.slots})):
            places = {(s.offset, math.prod(s.shape)): s.name for s in self.slots if s.buffer == buffer}
            like = tensors[next(iter(places.values()))]
            self.sizes.append(tuple(count * (2 if like.is_complex() else 1) for _, count in sorted(places)))
            self.parameters.append(self._allocate(sum(self.sizes[-1]), like.dtype.to_real(), like.device))
        self._bind()

    def _bind(self) -> None:
        tensors = dict(trainable(self._model))
        ours = {flat.untyped_storage().data_ptr() for flat in self.parameters}
        moves = []
        for slot in self.slots:
            tensor, view = tensors[slot.name], slot.view(self.parameters)
            if tensor.data_ptr() != view.data_ptr():
                if tensor.untyped_storage().data_ptr() in ours:  # it lies in another slot, due to be filled
                    tensor.data = tensor.data.clone()
                moves.append((tensor, view))
        for tensor, view in moves:
            tensor.data = view.copy_(tensor.data)
        self._bound = self._addresses()

    def _addresses(self) -> list[int]:
        return [tensor.data_ptr() for tensor in self._model.parameters() if tensor.requires_grad]


def trainable(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in model.named_parameters():
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise InputError(
                f"parameter {name} has no values yet; initialise the model or run one batch first"
            )
        if tensor.requires_grad and tensor.numel():
            if tensor.layout != torch.strided:
                raise InputError(f"parameter {name} is sparse; only dense parameters can be mixed")
            yield name, tensor


def lay_out(model: nn.Module) -> list[Slot]:
    tensors = dict(trainable(model))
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
        slots[name] = Slot(
            name, tensor.dtype, tuple(tensor.shape), _dense_stride(tensor), buffer, offsets[place]
        )
    return [slots[name] for name in tensors]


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
