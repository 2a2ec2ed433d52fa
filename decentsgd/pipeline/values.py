"""Values that hold tensors: a tensor, or tuples, lists, dicts and other picklable objects around some."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from decentsgd.errors import InputError


class _Flattener(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.found: dict[int, tuple[int, torch.Tensor]] = {}

    def persistent_id(self, obj: Any) -> int | None:
        if not isinstance(obj, torch.Tensor):
            return None
        return self.found.setdefault(id(obj), (len(self.found), obj))[0]


class _Rebuilder(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[Any]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, pid: int) -> Any:
        return self._tensors[pid]


def flatten(value: Any) -> tuple[bytes, list[torch.Tensor]]:
    """Separate a value's tensors from the rest of it. A tensor that occurs twice is listed once."""
    file = io.BytesIO()
    flattener = _Flattener(file)
    try:
        flattener.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise InputError(
            f"a {type(value).__name__} cannot pass through a pipeline ({error}); "
            "use tensors, or tuples, lists and dicts of tensors and plain values"
        ) from error
    return file.getvalue(), [tensor for _, tensor in flattener.found.values()]


def rebuild(skeleton: bytes, tensors: Sequence[Any]) -> Any:
    """Undo `flatten`, with `tensors` in the places of the original ones."""
    return _Rebuilder(skeleton, tensors).load()


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A copy of `value` with `function` applied to each tensor."""
    skeleton, tensors = flatten(value)
    return rebuild(skeleton, [function(tensor) for tensor in tensors])


def count_rows(batch: Any, name: str) -> int:
    """The length of the first dimension, which all of a batch's tensors must share."""
    shapes = [tuple(tensor.shape) for tensor in flatten(batch)[1]]
    if not shapes:
        raise InputError(
            f"{name} must be a tensor, or a tuple, list or dict of them, not {type(batch).__name__}"
        )
    if not all(shapes) or len({shape[0] for shape in shapes}) > 1:
        raise InputError(
            f"the tensors of {name} have shapes {shapes}; to be cut into micro-batches they all need the "
            "batch as their first dimension"
        )
    return shapes[0][0]


def split(batch: Any, sizes: Sequence[int]) -> list[Any]:
    """Cut a batch into micro-batches of the given sizes, as views."""
    skeleton, tensors = flatten(batch)
    pieces = [tensor.split(list(sizes)) for tensor in tensors]
    return [rebuild(skeleton, [piece[index] for piece in pieces]) for index in range(len(sizes))]


def join(outputs: Sequence[Any]) -> Any:
    """Put the outputs of micro-batches together along the first dimension; scalars are stacked."""
    skeletons, tensors = zip(*map(flatten, outputs), strict=True)
    columns = zip(*tensors, strict=True)
    return rebuild(skeletons[0], [torch.cat(torch.atleast_1d(list(column))) for column in columns])
