"""A model's trainable parameters in flat buffers, so that sending them copies nothing.

Each parameter gets a storage of its own that covers just its part of the buffer. To whatever saves, copies or
sends tensors by their storage, the model then looks like any other.

On a GPU, two kinds of weights stay where they are, and are copied in and out when they are mixed. cuDNN wants
an RNN's together in a storage and an order of its own, and would otherwise gather them in every call. And a
CUDA graph that was captured before would go on training the memory that they had left.
"""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from decentsgd.comm import devices
from decentsgd.engine.layout import Slot, buffer_lengths, lay_out, trainable
from decentsgd.engine.sharding import local

Allocator = Callable[[int, torch.dtype, torch.device], Tensor]
_Place = tuple[int, int]  # a buffer and an offset; parameters that share their memory have the same


def private(numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(numel, dtype=dtype, device=device)


class FlatState:
    """`parameters` holds one real, flat tensor for each dtype and device of the trainable parameters.

    The parameter objects stay the same, as do their dtypes, strides and ties. Use the buffers only inside
    `current()`. They also hold the frozen parameters that are named in `also`, which may grow.
    """

    def __init__(self, model: nn.Module, allocate: Allocator = private, also: Container[str] = ()) -> None:
        self._model, self._also = model, also
        self.slots = lay_out(model, also)
        tensors = dict(trainable(model, also))
        likes = {slot.buffer: tensors[slot.name] for slot in self.slots}
        self.parameters = [
            allocate(length, likes[buffer].dtype.to_real(), likes[buffer].device)
            for buffer, length in enumerate(buffer_lengths(self.slots))
        ]
        self._places: dict[_Place, list[Slot]] = {}
        for slot in self.slots:
            self._places.setdefault((slot.buffer, slot.offset), []).append(slot)
        self._storages: dict[_Place, StorageWeakRef] = {}
        self._homes = [slot.view(self.parameters).data_ptr() for slot in self.slots]
        self._addresses = self._homes  # where the parameters are expected
        self._captured = devices.has_graphs(self.parameters)
        #: The parameters that `in_place` last found. A walk over the model is the dearest part of a step.
        self.found: list[Tensor] = []
        self._apart: list[Tensor] = []
        self._their_places: list[Tensor] = []
        with self.current():
            pass

    def fits(self) -> bool:
        """Whether the model's parameters, which the user may have replaced, still fit these buffers."""
        if self.in_place():
            return True
        tensors = dict(trainable(self._model, self._also))
        return lay_out(self._model, self._also) == self.slots and all(
            tensors[slot.name].device == self.parameters[slot.buffer].device for slot in self.slots
        )

    @contextmanager
    def current(self, in_place: bool = False) -> Iterator[None]:
        """Inside, the buffers are the model's parameters. The model must fit.

        A parameter that lies elsewhere moves back in. But its place may still be in use, as when `.data`
        points at EMA weights for a while, or its new memory may be shared with another process. Then it only
        visits: the place gets its old content back afterwards. A caller that has just found the parameters
        `in_place` spares a second walk over the model.
        """
        visits = [] if in_place or self.in_place() else self._gather()
        if self._apart:
            torch._foreach_copy_(self._their_places, self._apart)
        try:
            yield
        finally:
            if self._apart:
                torch._foreach_copy_(self._apart, self._their_places)
            for tensor, view, before in visits:
                tensor.copy_(view)
                view.copy_(before)

    def add_to_model(self, changes: list[Tensor]) -> None:
        """Add what is laid out like the buffers to the parameters that are still there, wherever they lie."""
        tensors = {name: local(parameter) for name, parameter in self._model.named_parameters()}
        for slots in self._places.values():
            slot = next((slot for slot in reversed(slots) if slot.name in tensors), None)
            if slot is not None and (tensor := tensors[slot.name]).shape == slot.shape:
                tensor.add_(slot.view(changes).to(tensor))

    def release(self) -> None:
        """Give each parameter that lies in the buffers ordinary memory, unless a CUDA graph may hold it."""
        if not devices.has_graphs(self.parameters):
            self._move_out(list(self._model.parameters()))

    def in_place(self) -> bool:
        self.found = [
            p for name, p in self._model.named_parameters() if p.requires_grad or name in self._also
        ]
        return [p.data_ptr() for p in self.found if p.numel()] == self._addresses

    def slots_in_buffers(self) -> list[Slot]:
        """Those of the parameters that live in the buffers, and are not only copied in and out."""
        return [s for s, at, home in zip(self.slots, self._addresses, self._homes, strict=True) if at == home]

    def _gather(self) -> list[tuple[Tensor, Tensor, Tensor]]:
        tensors, visits = dict(trainable(self._model, self._also)), []
        apart = self._keep_apart(tensors)
        astray = {
            place: [tensors[slot.name] for slot in slots]
            for place, slots in self._places.items()
            if place not in apart
            and tensors[slots[0].name].data_ptr() != slots[0].view(self.parameters).data_ptr()
        }
        self._move_out([tensor for tied in astray.values() for tensor in tied])  # from each other's places
        for place, tied in astray.items():
            values, view = tied[0].data, self._places[place][0].view(self.parameters)
            in_use = place in self._storages and not self._storages[place].expired()
            if in_use or (values.is_cpu and values.is_shared()):
                visits.append((values, view, view.clone()))
                view.copy_(values)
                continue
            start = view.storage_offset() * view.element_size()
            storage = view.copy_(values).untyped_storage()[start : start + view.nbytes]
            self._storages[place] = StorageWeakRef(storage)
            for tensor, slot in zip(tied, self._places[place], strict=True):
                tensor.data = tensor.new_empty(0).set_(storage, 0, slot.shape, slot.stride)
        return visits

    def _keep_apart(self, tensors: dict[str, Tensor]) -> dict[_Place, Slot]:
        if not (names := self._immovable(tensors)):
            return {}
        apart = {(slot.buffer, slot.offset): slot for slot in self.slots if slot.name in names}
        self._apart = [tensors[slot.name].data for slot in apart.values()]
        self._their_places = [slot.view(self.parameters) for slot in apart.values()]
        self._addresses = [
            tensors[slot.name].data_ptr() if (slot.buffer, slot.offset) in apart else home
            for slot, home in zip(self.slots, self._homes, strict=True)
        ]
        return apart

    def _immovable(self, tensors: dict[str, Tensor]) -> set[str]:
        """The weights that stay with cuDNN, or with a CUDA graph."""
        if self._captured or all(x.is_cpu for x in self.parameters):
            return {name for name, tensor in tensors.items() if tensor.is_cuda}
        networks = (module for module in self._model.modules() if isinstance(module, nn.RNNBase))
        weights = {id(weight) for network in networks for weight in network.parameters() if weight.is_cuda}
        return {name for name, tensor in tensors.items() if id(tensor) in weights}

    def _move_out(self, tensors: list[Tensor]) -> None:
        ours, copies = set(self._homes), {}
        for tensor in tensors:
            if tensor.layout == torch.strided and (address := tensor.data_ptr()) in ours:
                if address not in copies:
                    copies[address] = tensor.untyped_storage().clone()
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = tensor.new_empty(0).set_(copies[address], *layout)


class FlatShards(FlatState):
    """FSDP gathers from memory of its own, so this rank's shards stay there, and are copied in and out."""

    def release(self) -> None:
        pass

    def in_place(self) -> bool:
        return [shard.data_ptr() for _, shard in trainable(self._model, self._also)] == self._addresses

    def _immovable(self, tensors: dict[str, Tensor]) -> set[str]:
        return set(tensors)
