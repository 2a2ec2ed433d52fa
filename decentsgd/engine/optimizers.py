"""The optimizers that step a model. The engine reads their rates and gradients, and never sets a rate.

Those that the user did not name are found when they first step, so one that is made anew is followed too.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from decentsgd.engine.flat import FlatState
from decentsgd.engine.slices import Slice
from decentsgd.errors import InputError

Rates = list[tuple[slice, float]]
_Group = tuple[int, int]  # an optimizer's id, and the number of one of its parameter groups

_this_thread = threading.local()  # virtual ranks are threads, and each has optimizers of its own


def checked_optimizers(given: Any, model: nn.Module) -> list[Optimizer]:
    """An optimizer or several, each out of any wrapper such as accelerate's."""
    optimizers = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for index, optimizer in enumerate(optimizers):
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizers[index] = inner
        if not isinstance(optimizer, Optimizer):
            raise InputError(
                f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizer!r}"
            )
        if not _steps(optimizer, model):
            raise InputError(
                "the optimizer holds none of this model's parameters; build it on model.parameters(), or "
                "leave optimizer= out if it steps master copies of them"
            )
    return optimizers


def held_by(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


class Listener(Protocol):
    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """The gradients are ready. With a closure, this comes after it."""

    def after_optimizer_step(self, optimizer: Optimizer) -> None: ...


class Optimizers:
    """It keeps neither the optimizers nor the listener alive."""

    def __init__(self, given: Sequence[Optimizer], model: nn.Module, listener: Listener, rates: bool) -> None:
        self._model, self._listener, self._sums_rates = model, weakref.proxy(listener), rates
        self._hooks = weakref.WeakKeyDictionary[Optimizer, list[Any]]()
        #: Optimizers that have stepped in this thread, but hold none of the model's parameters.
        self.others = weakref.WeakSet[Optimizer]()
        self._located: object = None
        self._parts: dict[Slice, list[tuple[slice, _Group]]] = {}
        self._sums: dict[_Group, float] = {}
        self._depth: dict[int, int] = {}  # a step that calls its parent class's comes here twice
        for optimizer in given:
            self.follow(optimizer)
        _watch_all_optimizers()
        vars(_this_thread).setdefault("watchers", weakref.WeakSet()).add(self)

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(list(self._hooks))

    def follow(self, optimizer: Optimizer) -> None:
        if optimizer in self._hooks:
            return
        if not _steps(optimizer, self._model):
            self.others.add(optimizer)
            return
        self._hooks[optimizer] = [
            optimizer.register_step_pre_hook(_weakly(self._before)),
            optimizer.register_step_post_hook(_weakly(self._after)),
        ]

    def rates(self, flat: FlatState, part: Slice, only: Optimizer | None = None) -> Rates:
        """Each part of the slice with the sum of its rates since `reset`, or with one optimizer's rate.

        A rank whose optimizer skipped the step counts its rates all the same, as the other ranks do.
        """
        groups = {(id(each), k): group for each in self for k, group in enumerate(each.param_groups)}
        layout = id(flat), [(key, len(group["params"])) for key, group in groups.items()]
        if layout != self._located:
            self._located, self._parts = layout, {}
        if part not in self._parts:
            self._parts[part] = self._locate(flat, part, groups)
        sums = self._sums if only is None else {}
        return [
            (where, sums[key] if key in sums else _rate(groups[key]))
            for where, key in self._parts[part]
            if only is None or key[0] == id(only)
        ]

    def reset(self) -> None:
        self._sums.clear()
        self._depth.clear()

    @contextmanager
    def gradients(self, flat: FlatState, names: Collection[str] | None = None) -> Iterator[list[Tensor]]:
        """The gradients, laid out as the parameters are. What the block changes in them is kept."""
        buffers = [torch.zeros_like(x) for x in flat.parameters]
        tensors = dict(self._model.named_parameters())
        slots = (slot for slot in flat.slots if names is None or slot.name in names)
        views = [(tensors[slot.name], slot.view(buffers)) for slot in slots]
        for tensor, view in views:
            if tensor.grad is not None:
                view.copy_(tensor.grad.to_dense())
        yield buffers
        for tensor, view in views:
            if tensor.grad is not None and not tensor.grad.is_sparse:
                tensor.grad.copy_(view)
            elif tensor.grad is not None:
                tensor.grad = view.to_sparse(tensor.grad.sparse_dim())
            elif view.any():
                tensor.grad = view.clone()

    def close(self) -> None:
        getattr(_this_thread, "watchers", set()).discard(self)
        for hooks in self._hooks.values():
            for hook in hooks:
                hook.remove()

    def _locate(self, flat: FlatState, part: Slice, groups: dict[_Group, Any]) -> list[tuple[slice, _Group]]:
        """Where each group's parameters lie in the slice. Neighbours in one group are joined."""
        holders = {id(parameter): key for key, group in groups.items() for parameter in group["params"]}
        tensors, found = dict(self._model.named_parameters()), list[tuple[slice, _Group]]()
        for slot in sorted(flat.slots, key=lambda slot: slot.span):
            where, holder = part.overlap(slot), holders.get(id(tensors[slot.name]))
            if where is None or holder is None or (found and found[-1][0].stop > where.start):
                continue
            if found and found[-1][1] == holder and found[-1][0].stop == where.start:
                where = slice(found.pop()[0].start, where.stop)
            found.append((where, holder))
        return found

    def _before(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        self._depth[id(optimizer)] = self._depth.get(id(optimizer), 0) + 1
        if self._depth[id(optimizer)] > 1:
            return None
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._listener.before_optimizer_step(optimizer)
            return None

        def evaluate() -> Any:
            loss = closure()
            self._listener.before_optimizer_step(optimizer)
            return loss

        if len(args) > 1:
            return (args[0], evaluate, *args[2:]), kwargs
        return args, kwargs | {"closure": evaluate}

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        self._depth[id(optimizer)] = max(0, self._depth.get(id(optimizer), 0) - 1)
        if self._depth[id(optimizer)]:
            return
        for number, group in enumerate(optimizer.param_groups if self._sums_rates else ()):
            key = id(optimizer), number
            self._sums[key] = self._sums.get(key, 0.0) + _rate(group)
        self._listener.after_optimizer_step(optimizer)


def _steps(optimizer: Optimizer, model: nn.Module) -> bool:
    return not set(map(id, held_by(optimizer))).isdisjoint(map(id, model.parameters()))


def _rate(group: dict[str, Any]) -> float:
    """An optimizer that finds its own step size has none, and counts as constant."""
    return 1.0 if group.get("lr") is None else float(group["lr"])


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """A hook that does nothing once its owner is gone."""
    reference = weakref.WeakMethod(method)
    return _untraced(lambda *arguments: None if (alive := reference()) is None else alive(*arguments))


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile out of a hook. `disable` imports the compiler, so it is called only under it."""

    def hook(*arguments: Any) -> Any:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*arguments)

    return hook


@cache
def _watch_all_optimizers() -> None:
    def find(optimizer: Optimizer, *_: Any) -> None:
        for watcher in list(getattr(_this_thread, "watchers", ())):
            watcher.follow(optimizer)

    register_optimizer_step_pre_hook(_untraced(find))
