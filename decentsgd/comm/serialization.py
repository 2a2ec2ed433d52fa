"""Python values as bytes that another rank can read without running code, which pickle cannot promise.

A message is JSON, a zero byte, and then the raw bytes of its arrays. What JSON lacks is written as an object
with one key, which names its kind:

    (1, b"xy", {2: None})    {"tuple": [1, {"bytes": [0, 2]}, {"dict": [[2, null]]}]}\\0xy

The reader builds only the kinds that are listed here. An instance of a class is restored from its items and
attributes, without a call to its constructor or to `__setstate__`. A value is a tree: a list that occurs
twice arrives as two lists, and a defaultdict arrives as a dict.
"""

from __future__ import annotations

import dataclasses
import importlib
import json
import sys
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from enum import Enum
from fractions import Fraction
from pathlib import Path, PurePath
from types import SimpleNamespace
from typing import Any

from decentsgd.errors import InputError

#: The most that one value may take. Models travel as tensors, through a Channel.
MOST_BYTES = 2**30

_PACKAGE = "decentsgd"
_SCALARS = (type(None), bool, int, float, str)
_COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
_FROM_FIELDS: dict[str, tuple[type, tuple[str, ...]]] = {
    "complex": (complex, ("real", "imag")),
    "fraction": (Fraction, ("numerator", "denominator")),
    "range": (range, ("start", "stop", "step")),
    "slice": (slice, ("start", "stop", "step")),
}
_BASES: tuple[Any, ...] = (OrderedDict, dict, list, tuple, SimpleNamespace, object)


def encode(value: Any, tensors: list[Any] | None = None) -> bytes:
    """The bytes of plain data, arrays, tensors, graphs, errors, and this package's records and enums.

    With `tensors`, the value is a user's. It may then hold the user's classes too, and its tensors are
    appended to that list, for the caller to send. Raises InputError for what cannot travel.
    """
    writer = _Writer(tensors)
    try:
        text = json.dumps(writer.write(value), separators=(",", ":"), check_circular=False)
    except RecursionError:
        raise InputError("a value that contains itself cannot be sent to another rank") from None
    return b"".join((text.encode(), b"\0", writer.raw))


def decode(message: bytes | bytearray, tensors: list[Any] | None = None) -> Any:
    """Undo `encode`. Raises RuntimeError for bytes that it cannot have made."""
    try:
        end = message.index(b"\0")
        return json.loads(message[:end], object_hook=_Reader(memoryview(message)[end + 1 :], tensors).read)
    except Exception as error:  # foreign bytes can fail in any way
        raise RuntimeError(
            f"another rank's message cannot be read ({error}); all ranks must run the same program and "
            "version of decentsgd, and make the same calls"
        ) from error


def checked_length(length: int, rank: int) -> int:
    """Refuse the length of a rank's message before any memory is set aside for it."""
    if not 0 <= length <= MOST_BYTES:
        raise RuntimeError(f"rank {rank}'s message has {length} bytes, and the limit is {MOST_BYTES}")
    return length


class _Writer:
    def __init__(self, tensors: list[Any] | None) -> None:
        self.raw = bytearray()
        self._tensors = tensors
        self._places: dict[int, int] = {}

    def write(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is list:
            return self._all(value)
        if kind in (tuple, set, frozenset):
            return {kind.__name__: self._all(value)}
        if kind in (dict, defaultdict):
            return {"dict": [self._all(item) for item in value.items()]}
        if kind in (bytes, bytearray):
            self.raw += value
            return {kind.__name__: [len(self.raw) - len(value), len(self.raw)]}
        name, fields = self._from_libraries(value) or self._from_python(value)
        return {name: self._all(fields)}

    def _all(self, values: Any) -> list[Any]:
        return [self.write(each) for each in values]

    def _from_libraries(self, value: Any) -> tuple[str, Any] | None:
        """A library that has not been imported has made no value, so this imports none."""
        torch, np, nx = (sys.modules.get(name) for name in ("torch", "numpy", "networkx"))
        if torch and isinstance(value, torch.Tensor):
            if self._tensors is None:
                raw = value.detach().cpu().resolve_conj().reshape(-1).contiguous().view(torch.uint8)
                return "tensor", (value.dtype, value.shape, bytearray(raw.numpy().data))
            if self._places.setdefault(id(value), len(self._tensors)) == len(self._tensors):
                self._tensors.append(value)
            return "place", [self._places[id(value)]]
        if torch and isinstance(value, torch.dtype | torch.device):
            return type(value).__name__, [str(value).removeprefix("torch.")]
        if torch and type(value) is torch.Size:
            return "size", value
        if type(value).__module__ == "torch.return_types":
            return "returned", (type(value).__name__, *value)
        if np and isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
            fields = value.dtype.str, value.shape, bytearray(value.tobytes())
            return "array" if isinstance(value, np.ndarray) else "scalar", fields
        if nx and type(value) in (nx.Graph, nx.DiGraph):
            return "graph", (value.is_directed(), value.graph, [*value.nodes.data()], [*value.edges.data()])
        return None

    def _from_python(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        for name, (known, fields) in _FROM_FIELDS.items():
            if kind is known:
                return name, [getattr(value, field) for field in fields]
        if isinstance(value, PurePath):
            return "path", [str(value)]
        if kind is deque:
            return "deque", (list(value), value.maxlen)
        if isinstance(value, Exception):
            return "error", _error_fields(value)
        if not _may_travel(kind, self._tensors is not None):
            raise InputError(
                f"a {kind.__name__} cannot be sent to another rank; use tensors and plain values in tuples, "
                "lists, dicts, named tuples or dataclasses. Between stages, a library's class can pass once "
                "every rank has given it to torch.serialization.add_safe_globals"
            )
        if isinstance(value, Enum):
            return "enum", (_name_of(kind), value.value)
        base = _base_of(kind)
        try:
            _named(_name_of(kind))
            base.__new__(kind)
        except (LookupError, TypeError):
            raise InputError(
                f"a {kind.__name__} cannot be sent to another rank, because it is defined inside a function "
                "or derives from a compiled class"
            ) from None
        items = base.items(value) if isinstance(value, dict) else value if base in (list, tuple) else ()
        state = object.__getstate__(value)
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        return "object", (_name_of(kind), list(items), attributes or {}, slots or {})


class _Reader:
    def __init__(self, raw: memoryview, tensors: list[Any] | None) -> None:
        self._raw, self._tensors = raw, tensors
        self._end = 0

    def read(self, written: dict[str, Any]) -> Any:
        ((name, fields),) = written.items()
        if name in _COLLECTIONS:
            return _COLLECTIONS[name](fields)
        if name in _FROM_FIELDS:
            return _FROM_FIELDS[name][0](*fields)
        parts: list[Any] = [name, *fields]
        match parts:
            case "dict", *items:
                return dict(items)
            case "bytes" | "bytearray", start, end if self._end == start <= end <= len(self._raw):
                self._end = end
                return (bytes if name == "bytes" else bytearray)(self._raw[start:end])
            case "path", text:
                return Path(text)
            case "deque", items, longest:
                return deque(items, longest)
            case "place", index if self._tensors is not None:
                return self._tensors[index]
            case "error", kind, arguments, attributes if _is_own_error(_named(kind)):
                error = _named(kind)(*arguments)
                vars(error).update(attributes)
                return error
            case "enum", kind, value if issubclass(self._class(kind), Enum):
                return self._class(kind)(value)
            case "object", kind, items, attributes, slots:
                return _instance(self._class(kind), items, attributes, slots)
        return _from_libraries(name, fields)

    def _class(self, name: str) -> Any:
        if not _may_travel(kind := _named(name), self._tensors is not None):
            raise ValueError(f"it holds a {name}")
        return kind


def _from_libraries(name: str, fields: list[Any]) -> Any:
    if name in ("array", "scalar"):
        import numpy as np

        dtype, shape, raw = fields
        array = np.frombuffer(raw, dtype).reshape(shape) if raw else np.zeros(0, dtype).reshape(shape)
        return array if name == "array" else array[()]
    if name == "graph":
        import networkx as nx

        directed, attributes, nodes, edges = fields
        graph = nx.DiGraph() if directed else nx.Graph()
        graph.graph.update(attributes)
        graph.update(edges=edges, nodes=nodes)
        return graph
    import torch

    parts: list[Any] = [name, *fields]
    match parts:
        case "dtype", text if isinstance(vars(torch).get(text), torch.dtype):
            return vars(torch)[text]
        case "device", text:
            return torch.device(text)
        case "size", *lengths:
            return torch.Size(lengths)
        case "returned", kind, *items if issubclass(vars(torch.return_types)[kind], tuple):
            return vars(torch.return_types)[kind](items)
        case "tensor", dtype, shape, raw:
            return (torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)).view(shape)
    raise ValueError(f"it holds an unknown or damaged {name}")


def _may_travel(kind: type, from_user: bool) -> bool:
    """Only classes that hold data. A library's other classes could act on attributes that a peer has set."""
    if kind in (OrderedDict, Counter, UserDict, SimpleNamespace):
        return True
    is_named_tuple = issubclass(kind, tuple) and hasattr(kind, "_fields")
    is_record = is_named_tuple or dataclasses.is_dataclass(kind) or issubclass(kind, Enum)
    if (package := kind.__module__.partition(".")[0]) == _PACKAGE:
        return is_record
    if not from_user or hasattr(kind, "__del__") or package in sys.stdlib_module_names:
        return False
    folders = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "").parts
    is_installed = package == "torch" or not {"site-packages", "dist-packages"}.isdisjoint(folders)
    return is_record or not is_installed or kind in sys.modules["torch"].serialization.get_safe_globals()


def _base_of(kind: type) -> Any:
    return next(base for base in _BASES if issubclass(kind, base))


def _instance(kind: type, items: list[Any], attributes: dict[str, Any], slots: dict[str, Any]) -> Any:
    base = _base_of(kind)
    value = base.__new__(kind, items) if base is tuple else base.__new__(kind)
    if base is list:
        list.extend(value, items)
    for key, item in items if isinstance(value, dict) else ():
        base.__setitem__(value, key, item)
    if attributes:
        vars(value).update(attributes)
    for name, item in slots.items():
        object.__setattr__(value, name, item)
    return value


def _is_own_error(kind: type) -> bool:
    return issubclass(kind, Exception) and kind.__module__.partition(".")[0] in ("builtins", _PACKAGE)


def _error_fields(error: Exception) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """An error that cannot travel whole arrives as the nearest class that can, with the same text."""
    attributes = {name: value for name, value in vars(error).items() if _is_flat(value)}
    arguments: Any = error.__reduce__()[1]
    if _is_own_error(type(error)) and _is_flat(arguments):
        return _name_of(type(error)), arguments, attributes
    bases = (kind for kind in type(error).__mro__ if not issubclass(kind, UnicodeError | BaseExceptionGroup))
    return _name_of(next(filter(_is_own_error, bases))), (str(error),), attributes


def _is_flat(value: Any) -> bool:
    return all(type(each) in _SCALARS for each in (value if type(value) in (list, tuple) else [value]))


def _name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def _named(name: str) -> type:
    """A class of this package, or of a module that the program has imported itself."""
    module, _, path = name.partition(":")
    found: Any = importlib.import_module(module) if module.startswith(f"{_PACKAGE}.") else sys.modules[module]
    for part in path.split("."):
        found = vars(found)[part]
    if not isinstance(found, type):
        raise LookupError(f"{name} is not a class")
    return found
