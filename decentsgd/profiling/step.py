"""One training step of a user's model, run again and again to time it."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from decentsgd.comm import devices
from decentsgd.errors import InputError
from decentsgd.profiling.trace import LOSS, Trace, size_bytes

_WARM_UP_STEPS = 2
_MIN_REPEATS, _MAX_REPEATS, _ENOUGH_S = 5, 101, 2.0


def is_sequential(model: nn.Module) -> bool:
    """Whether running the model is running its entries in turn."""
    return type(model).forward is nn.Sequential.forward


def timed(work: Callable[[], Any], device: torch.device) -> float:
    """The seconds that the device spends on this work."""
    start, _, end = devices.now(device), work(), devices.now(device)
    devices.synchronize(device)
    return devices.seconds_between(start, end)


class TimedStep:
    """Forward, loss and backward on one batch, plain or traced."""

    def __init__(
        self, model: Any, x: Any, y: Any, loss_fn: Any, device: torch.device, autocast: torch.dtype | None
    ) -> None:
        self.modules = nn.ModuleList(part for part in (model, loss_fn) if isinstance(part, nn.Module))
        self.sequential = is_sequential(model)
        self.layers: list[tuple[str, nn.Module]] = (
            list(model._modules.items())  # named_children() would drop an entry that is repeated
            if self.sequential
            else [(name or "(model)", module) for name, module in model.named_modules()]
        )
        self._model, self._batch, self._loss_fn, self._device = model, (x, y), loss_fn, device
        self._autocast = partial(torch.autocast, device.type, autocast, enabled=autocast is not None)

    def parameter_bytes(self) -> list[int]:
        """For each layer, the parameters that no earlier layer holds."""
        seen: set[torch.Tensor] = set()
        sizes = []
        for _, module in self.layers:
            own = set(module.parameters(recurse=self.sequential)) - seen
            seen |= own
            sizes.append(size_bytes(own))
        return sizes

    def sample(self, repeats: int | None) -> tuple[list[float], list[Trace]]:
        """Plain and traced steps take turns, so that a change in the machine's load reaches both."""
        for _ in range(_WARM_UP_STEPS):
            self._plain(*self._fresh_batch())
        plain: list[float] = []
        traces = []
        deadline = time.perf_counter() + _ENOUGH_S
        while len(plain) < (repeats or (_MAX_REPEATS if time.perf_counter() < deadline else _MIN_REPEATS)):
            plain.append(timed(partial(self._plain, *self._fresh_batch()), self._device))
            traces.append(self._traced())
        return plain, traces

    def _plain(self, x: Any, y: Any) -> None:
        with self._autocast():
            loss = self._loss(self._forward(x), y)
        loss.backward()

    def _traced(self) -> Trace:
        x, y = self._fresh_batch()
        trace = Trace(self._device)
        with ExitStack() as hooks:
            for name, parameter in self._model.named_parameters():
                if parameter.requires_grad:
                    ready = partial(lambda name, _: trace.gradient_ready(name), name)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(ready))
            with self._autocast():
                output = self._traced_forward(x, trace, hooks)
                trace.enter(LOSS, None)
                loss = self._loss(output, y)
                trace.leave(loss)
            trace.backward(loss)
        return trace

    def _traced_forward(self, x: Any, trace: Trace, hooks: ExitStack) -> Any:
        if self.sequential:
            for index, (_, module) in enumerate(self.layers):
                trace.enter(index, x)
                x = module(x)
                trace.leave(x)
            return x
        for index, (_, module) in enumerate(self.layers[1:], start=1):
            if not isinstance(module, torch.jit.ScriptModule):  # it takes no hooks, so its parent pays
                enter = partial(lambda index, _, *inputs: trace.enter(index, inputs), index)
                hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True))
                hooks.enter_context(module.register_forward_hook(lambda _, __, output: trace.leave(output)))
        trace.enter(0, x)
        output = self._forward(x)
        trace.leave(output)
        return output

    def _forward(self, x: Any) -> Any:
        if self.sequential or not isinstance(x, (tuple, Mapping)):
            return self._model(x)
        return self._model(*x) if isinstance(x, tuple) else self._model(**x)

    def _loss(self, output: Any, y: Any) -> torch.Tensor:
        loss = self._loss_fn(output) if y is None else self._loss_fn(output, y)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            found = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise InputError(f"loss_fn must return a tensor with one element, not {found}; take its mean")
        if not loss.requires_grad:
            raise InputError("the loss depends on no trainable parameter; is the output detached?")
        return loss

    def _fresh_batch(self) -> Any:
        self.modules.zero_grad(set_to_none=True)
        return _copied(self._batch, self._device)


def _copied(value: Any, device: torch.device) -> Any:
    """A copy on `device`, since an in-place first layer would overwrite the caller's batch."""
    if isinstance(value, torch.Tensor):
        return value.detach().to(device).requires_grad_(value.requires_grad).clone()
    if isinstance(value, Mapping):
        return {key: _copied(item, device) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return getattr(value, "_make", type(value))(_copied(item, device) for item in value)
    return value
