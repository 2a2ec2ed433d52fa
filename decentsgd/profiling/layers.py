"""The layer profiler: where a training step's time goes, and when each gradient is ready."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from itertools import accumulate
from statistics import median
from typing import Any

import torch
from torch import nn

from decentsgd.errors import InputError
from decentsgd.profiling.measurements import Gradient, Layer, LayerProfile
from decentsgd.profiling.plan_file import parameter_shapes
from decentsgd.profiling.preserve import preserved
from decentsgd.profiling.step import TimedStep, timed
from decentsgd.profiling.trace import LOSS, Trace, size_bytes


def profile_layers(
    model: nn.Module,
    x: Any,
    y: Any = None,
    loss_fn: Callable[..., torch.Tensor] | None = None,
    *,
    optimizer: Callable[[list[torch.Tensor]], torch.optim.Optimizer] | None = None,
    autocast: torch.dtype | None = None,
    repeats: int | None = None,
) -> LayerProfile:
    """Time training steps of `model` on one batch, and leave it and the random state as they were.

    `x` is the input; a tuple is positional arguments and a dict keyword arguments, except that an
    nn.Sequential gets either whole. The loss is `loss_fn(output, y)`, or `loss_fn(output)` without `y`;
    the default is cross-entropy. `optimizer(parameters)` builds the optimizer to time, on copies
    (default: SGD with momentum). Every time is a median over `repeats` steps (default: at least 5, more
    for a fast model). It needs no MPI.

    The layers of an nn.Sequential are its entries. Those of any other model are all its modules, where a
    parent has only the time and the parameters that belong to no child.
    """
    _check_arguments(model, y, loss_fn, repeats)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = trainable[0].device
    loss_fn = nn.functional.cross_entropy if loss_fn is None else loss_fn
    step = TimedStep(model, x, y, loss_fn, device, autocast)
    with preserved(step.modules), torch.enable_grad():
        plain, traces = step.sample(repeats)
        optimizer_s, copy_s = _time_update(trainable, optimizer, device)

    def seconds(layer: int, in_backward: bool) -> float:
        return median(trace.seconds[layer, in_backward] for trace in traces)

    last = traces[-1]
    layers = [
        Layer(
            name=name,
            kind=type(module).__name__,
            calls=last.calls[index],
            forward_s=seconds(index, False),
            backward_s=seconds(index, True),
            parameter_bytes=held,
            output_bytes=last.output_bytes[index],
        )
        for index, ((name, module), held) in enumerate(zip(step.layers, step.parameter_bytes(), strict=True))
    ]
    profile = LayerProfile(
        device=device.type,
        sequential=step.sequential,
        parameter_shapes=parameter_shapes(model),
        trainable_bytes=size_bytes(trainable),
        step_s=median(plain),
        loss_s=seconds(LOSS, False) + seconds(LOSS, True),
        optimizer_s=optimizer_s,
        copy_s=copy_s,
        layers=tuple(layer for layer in layers if layer.calls or layer.parameter_bytes),
        gradients=(),
    )
    return dataclasses.replace(profile, gradients=_gradients(model, traces, profile.layer_sum_s))


def _check_arguments(model: nn.Module, y: Any, loss_fn: Any, repeats: int | None) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}")
    if y is None and loss_fn is None:
        raise InputError("there is no loss: give the targets y (for cross-entropy), loss_fn, or both")
    if (loss_fn is not None and not callable(loss_fn)) or (loss_fn is None and callable(y)):
        raise InputError("the loss goes in loss_fn: call profile_layers(model, x, y, loss_fn)")
    if repeats is not None and repeats < 1:
        raise InputError(f"repeats must be at least 1, not {repeats}")
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        raise InputError("the model has lazy modules, which profiling would initialise; run it once first")
    devices = {parameter.device for parameter in model.parameters() if parameter.requires_grad}
    if not devices:
        raise InputError("the model has no trainable parameter, so there is no training step to profile")
    if len(devices) > 1 or not {device.type for device in devices} <= {"cpu", "cuda"}:
        raise InputError(f"the model must be on one CPU or CUDA device, not {sorted(map(str, devices))}")


def _gradients(model: nn.Module, traces: list[Trace], total_s: float) -> tuple[Gradient, ...]:
    """Ready times are medians of shares of a step, so that they lie on the same scale as the layers."""
    parameters = dict(model.named_parameters())
    names = list(traces[-1].ready_s)
    if not names:
        raise InputError("no parameter of the model got a gradient; is the output detached?")
    scaled = [(trace.ready_s, total_s / sum(trace.seconds.values())) for trace in traces]
    medians = (median(ready[name] * scale for ready, scale in scaled if name in ready) for name in names)
    return tuple(
        Gradient(name, str(parameters[name].dtype).removeprefix("torch."), size_bytes([parameters[name]]), at)
        for name, at in zip(names, accumulate(medians, max), strict=True)
    )


def _time_update(parameters: list[nn.Parameter], build: Any, on: torch.device) -> tuple[float, float]:
    """The time of an optimizer step, and of one copy of the parameters."""
    sources = [parameter.detach() for parameter in parameters]
    copies = [source.clone().requires_grad_() for source in sources]
    for copy, parameter in zip(copies, parameters, strict=True):
        copy.grad = parameter.grad
    optimizer = build(copies) if build else torch.optim.SGD(copies, lr=1e-3, momentum=0.9)

    def copy_all() -> None:
        for copy, source in zip(copies, sources, strict=True):
            copy.data.copy_(source)

    step_s, copy_s = (median(timed(work, on) for _ in range(5)) for work in (optimizer.step, copy_all))
    return step_s, copy_s
