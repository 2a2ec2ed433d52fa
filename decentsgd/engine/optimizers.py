"""The user's optimizer, as rules see it: its learning rates and gradients, by their place in a slice."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.engine.flat import FlatState
from decentsgd.engine.slices import Slice
from decentsgd.errors import InputError

Rates = list[tuple[slice, float]]


def checked_optimizers(given: Any, model: nn.Module) -> list[Optimizer]:
    """An optimizer or several, each out of any wrapper such as accelerate's."""
    optimizers = list(given) if isinstance(given, list | tuple) else [] if given is None else [given]
    for index, optimizer in enumerate(optimizers):
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = optimizers[index] = inner
        if not isinstance(optimizer, Optimizer) or not isinstance(optimizers[index], Optimizer):
            raise InputError(
                f"optimizer must be a torch.optim.Optimizer or a list of them, not {optimizer!r}"
            )
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        if held.isdisjoint(map(id, model.parameters())):
            raise InputError(
                "the optimizer holds none of this model's parameters; build it on model.parameters()"
            )
    return optimizers


class OptimizerWatch:
    """Hooks around each optimizer's step, in which the model's learning rates are multiplied by `factor`."""

    def __init__(
        self, optimizers: Sequence[Optimizer], model: nn.Module, factor: float, tell: Callable[[bool], None]
    ) -> None:
        """`tell(True)` is called before a step, and `tell(False)` after it."""
        self._optimizers, self._model, self._factor, self._tell = optimizers, model, factor, tell
        self._parts: dict[Slice, list[tuple[slice, Optimizer, int]]] = {}
        self._stepped: dict[tuple[Optimizer, int], float] = {}
        self._users: dict[tuple[Optimizer, int], Any] = {}  # the rates to put back
        self._stepping: Optimizer | None = None
        self._hooks = [
            hook
            for each in optimizers
            for hook in (each.register_step_pre_hook(self._before), each.register_step_post_hook(self._after))
        ]

    def locate(self, flat: FlatState, slices: Sequence[Slice]) -> None:
        """Find each group's parameters in the slices. Neighbours in one group become one part."""
        self._flat, self._slices, self._sizes = flat, slices, self._group_sizes()
        holders = {
            id(parameter): (optimizer, index)
            for optimizer in self._optimizers
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        tensors = dict(self._model.named_parameters())
        self._ours = {holders[id(tensor)] for tensor in tensors.values() if id(tensor) in holders}
        self._parts = {part: [] for part in slices}
        for slot in sorted(flat.slots, key=lambda slot: slot.span):
            for part, found in self._parts.items():
                where, holder = part.overlap(slot), holders.get(id(tensors[slot.name]))
                if where is None or holder is None or (found and found[-1][0].stop > where.start):
                    continue
                if found and found[-1][1:] == holder and found[-1][0].stop == where.start:
                    where = slice(found.pop()[0].start, where.stop)
                found.append((where, *holder))

    def rates(self, part: Slice, so_far: bool) -> Rates:
        """The rates of the step at hand or, with `so_far`, their sums since `reset`.

        A rank whose optimizer skipped the step counts its rates all the same, as the other ranks do.
        """
        if self._sizes != self._group_sizes():
            self.locate(self._flat, self._slices)
        sums = self._stepped if so_far else {}
        return [
            (where, sums[optimizer, index] if (optimizer, index) in sums else self._rate(optimizer, index))
            for where, optimizer, index in self._parts[part]
            if so_far or optimizer is self._stepping
        ]

    def highest_rate(self) -> float:
        return max((self._rate(*key) for key in self._ours), default=0.0)

    def reset(self) -> None:
        self._stepped.clear()

    @contextmanager
    def gradients(self) -> Iterator[list[Tensor]]:
        """The gradients, laid out as the parameters are. What the block changes in them is kept."""
        buffers = [torch.zeros_like(x) for x in self._flat.parameters]
        tensors = dict(self._model.named_parameters())
        views = [(tensors[slot.name], slot.view(buffers)) for slot in self._flat.slots]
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
        for hook in self._hooks:
            hook.remove()

    def _group_sizes(self) -> list[int]:
        return [len(group["params"]) for each in self._optimizers for group in each.param_groups]

    def _rate(self, optimizer: Optimizer, index: int) -> float:
        lr = self._users.get((optimizer, index), optimizer.param_groups[index].get("lr"))
        if lr is None:
            raise InputError(
                f"{type(optimizer).__name__} has no lr, which this kind of gossip needs; give it one"
            )
        return float(lr) * self._factor

    def _before(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> tuple[tuple, dict] | None:
        self._stepping = optimizer
        if self._sizes != self._group_sizes():
            self.locate(self._flat, self._slices)
        self._put_back(optimizer)  # after a step that raised, or one whose class calls its parent's
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._tell(True)
        for key in (key for key in self._ours if key[0] is optimizer):
            group = optimizer.param_groups[key[1]]
            self._users[key] = group.get("lr")
            if self._factor != 1:
                self._rate(*key)
                group["lr"] = group["lr"] * self._factor
        if not callable(closure):
            return None

        def evaluate() -> Any:  # there are no gradients to see before it has run
            loss = closure()
            self._tell(True)
            return loss

        return (
            ((args[0], evaluate, *args[2:]), kwargs)
            if len(args) > 1
            else (args, kwargs | {"closure": evaluate})
        )

    def _after(self, optimizer: Optimizer, *_: Any) -> None:
        for key, lr in self._users.items():
            if key[0] is optimizer and lr is not None:
                self._stepped[key] = self._stepped.get(key, 0.0) + self._rate(*key)
        self._put_back(optimizer)
        self._tell(False)

    def _put_back(self, optimizer: Optimizer) -> None:
        for key in [key for key in self._users if key[0] is optimizer]:
            if (lr := self._users.pop(key)) is not None:
                optimizer.param_groups[key[1]]["lr"] = lr
