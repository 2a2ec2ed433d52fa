"""Values that hold tensors: a tensor, or tuples, lists, dicts and other objects around some.

Pickle copies them here, within one rank. Between ranks they travel through `comm.serialization`.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial, reduce
from itertools import accumulate, pairwise
from operator import add, itemgetter
from typing import Any

import numpy as np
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
    """Cut a batch into micro-batches of the given sizes: its tensors as views, and its per-row lists."""
    skeleton, tensors = flatten(batch)
    pieces = [tensor.split(list(sizes)) for tensor in tensors]
    microbatches = []
    for index, (start, stop) in enumerate(pairwise(accumulate(sizes, initial=0))):
        microbatch = rebuild(skeleton, [piece[index] for piece in pieces])
        microbatches.append(_map_rows(itemgetter(slice(start, stop)), microbatch, sum(sizes)))
    return microbatches


def join(outputs: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Put the outputs of micro-batches together along the first dimension; scalars are stacked."""
    skeletons, tensors = zip(*map(flatten, outputs), strict=True)
    columns = zip(*tensors, strict=True)
    whole = rebuild(skeletons[0], [torch.cat(torch.atleast_1d(list(column))) for column in columns])
    lists: list[list[Any]] = [[] for _ in outputs]
    for skeleton, found, parts, rows in zip(skeletons, lists, tensors, sizes, strict=True):
        _map_rows(found.append, rebuild(skeleton, parts), rows)
    if len(set(skeletons)) == 1 or len(set(map(len, lists))) > 1:  # the same in each, or not one for each row
        return whole
    joined = (
        np.concatenate(c) if isinstance(c[0], np.ndarray) else reduce(add, c)
        for c in zip(*lists, strict=True)
    )
    return _map_rows(lambda _: next(joined), whole, sizes[0])


def _map_rows(function: Callable[[Any], Any], value: Any, rows: int, seen: tuple[int, ...] = ()) -> Any:
    """Apply `function` to each list, tuple or array that has an item for each row and holds no tensor.

    It changes `value`, which must be a private copy.
    """
    if isinstance(value, torch.Tensor | type) or callable(value) or id(value) in seen:
        return value
    is_sequence = type(value) in (list, tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    if is_sequence and len(value) == rows and not flatten(value)[1]:
        return function(value)
    inner = partial(_map_rows, function, rows=rows, seen=(*seen, id(value)))
    if type(value) in (list, tuple):
        return type(value)(map(inner, value))
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(map(inner, value))
    if isinstance(value, dict):
        for key, item in list(value.items()):
            value[key] = inner(item)
    elif not isinstance(value, Enum) and isinstance(getattr(value, "__dict__", None), dict):
        inner(vars(value))
    return value
