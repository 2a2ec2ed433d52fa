"""One local step: gradients of a few batches, then loss scaling, clipping and the optimizer."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from decentsgd.comm import devices
from decentsgd.errors import InputError
from decentsgd.muon import Muon, hidden_matrices
from decentsgd.optim import QGM
from decentsgd.training.job.learners import Batch, Learner, Outcome
from decentsgd.training.options.resolved import Options

AMP_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Dynamic loss scaling, with the constants of torch.amp.GradScaler. That class is not used because it
# decides on a skip from one rank's gradients, and the stages of a pipeline must decide together.
FIRST_SCALE = 2.0**16
STEPS_BEFORE_GROWTH = 2000


def learning_rate(options: Options, epochs_done: float, horizon: float, warmup: float | None = None) -> float:
    """The rate of the step that starts after `epochs_done` epochs. A cosine and wsd reach 0 at `horizon`."""
    warmup = options.warmup_epochs if warmup is None else warmup
    if epochs_done < warmup:
        return options.warmup_from + (options.lr - options.warmup_from) * epochs_done / warmup
    if options.lr_schedule == "step":
        return options.lr / 10 ** sum(epochs_done >= milestone for milestone in options.lr_milestones)
    if options.lr_schedule == "cosine":
        if epochs_done >= horizon:
            return 0.0
        return options.lr * (1 + math.cos(math.pi * (epochs_done - warmup) / (horizon - warmup))) / 2
    if options.lr_schedule == "wsd" and options.decay_share:
        left = horizon - epochs_done
        return (
            options.lr * min(1, left / min(options.decay_share * horizon, horizon - warmup))
            if left > 0
            else 0.0
        )
    return options.lr


def moved_schedule(options: Options, horizon: float, now: float, end: float) -> str | None:
    """What to tell the user if the schedule must follow a resumed run's new `end`. All are in epochs."""
    if options.lr_schedule == "cosine" and end > horizon + 1e-9:
        return "the cosine is stretched to the new length, so the learning rate rises before it falls"
    if options.lr_schedule == "wsd" and end > now and abs(end - horizon) > 1e-9:
        rises = end > horizon and now > (1 - options.decay_share) * horizon
        return "the decay moves to the new end of the run" + ", so the learning rate rises again" * rises
    return None


def muon_matrices(model: torch.nn.Module, options: Options, name: str) -> set[str]:
    """The names of the parameters that Muon steps."""
    if options.optimizer != "muon":
        return set()
    if not (hidden := hidden_matrices(model)):
        raise InputError(
            f"--optimizer muon steps the matrices between the first and the last layer, and {name} has none "
            "to train; use adamw"
        )
    return hidden


def _optimizer(
    parameters: list[torch.nn.Parameter], hidden: list[torch.nn.Parameter], options: Options
) -> torch.optim.Optimizer:
    kinds: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "qgm": QGM,
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
        "muon": Muon,
    }
    unused = options.without_effect()
    names = [name for name in ("lr", "weight_decay", "momentum", "nesterov") if name not in unused]
    settings = {name: getattr(options, name) for name in names} | (
        {"hidden": hidden} if options.optimizer == "muon" else {}
    )
    return _eager(kinds[options.optimizer])(parameters, **settings)


@functools.cache
def _eager(kind: Any) -> Any:
    """The optimizer without its wrappers for torch.compile, which never sees it here.

    They import the compiler, which takes as long as importing torch, and a third of a short run.
    """
    names = ("add_param_group", "state_dict", "load_state_dict")
    methods = {name: inspect.unwrap(getattr(kind, name)) for name in names}
    return type(kind.__name__, (kind,), methods | {"step": torch.no_grad()(inspect.unwrap(kind.step))})


class LocalStep:
    """All that a rank does in a step before it talks to other replicas."""

    def __init__(self, learner: Learner, options: Options, hidden: Collection[str] = ()) -> None:
        self._learner = learner
        self._parameters = [parameter for parameter in learner.module.parameters() if parameter.requires_grad]
        matrices = [parameter for name, parameter in learner.module.named_parameters() if name in hidden]
        self.optimizer = _optimizer(self._parameters, matrices, options) if self._parameters else None
        self._clip_norm = options.clip_norm
        self._amp = torch.autocast(
            learner.device.type, dtype=AMP_TYPES.get(options.amp or ""), enabled=options.amp is not None
        )
        self._scaling = options.amp == "fp16"
        self._scale = FIRST_SCALE if self._scaling else 1.0
        self._good_steps = 0
        # Plain SGD alone takes sparse gradients; everything else gets them as dense ones.
        plain = options.optimizer == "sgd" and not (
            options.weight_decay or options.clip_norm or self._scaling
        )
        self._densify = not plain

    def __call__(
        self, batches: Sequence[Batch], sizes: Sequence[int], lr: float, after_backward: Callable[[], None]
    ) -> Outcome:
        """Step along the mean gradient of `batches`, which hold `sizes` examples, and total the outcomes."""
        loss: float | torch.Tensor = 0.0
        sums: dict[str, float | torch.Tensor] = {}
        waits: list[tuple[devices.Moment, devices.Moment]] = []
        for index, (batch, rows) in enumerate(zip(batches, sizes, strict=True)):
            share = rows / sum(sizes)
            outcome = self._learner.backward(
                batch, rows, share * self._scale, self._amp, index == len(sizes) - 1
            )
            loss += share * outcome.loss
            for name, total in outcome.sums.items():
                sums[name] = sums[name] + total if name in sums else total
            waits += outcome.waits
        for parameter in self._parameters if self._densify else ():
            if parameter.grad is not None and parameter.grad.is_sparse:
                parameter.grad = parameter.grad.to_dense()
        began = devices.now(self._learner.device)
        after_backward()
        waits.append((began, devices.now(self._learner.device)))
        if self.optimizer is not None:
            for group in self.optimizer.param_groups:
                group["lr"] = lr
        if self._prepare_gradients() and self.optimizer is not None:
            self.optimizer.step()
        for parameter in self._parameters:  # now, so that virtual ranks hold one gradient between them
            parameter.grad = None
        return Outcome(loss, sums, waits)

    def _prepare_gradients(self) -> bool:
        """Unscale and clip. False means that scaled gradients overflowed, so the step is to be skipped."""
        if not self._scaling:
            if self._clip_norm is not None:
                self._learner.clip(self._clip_norm)
            return True
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.div_(self._scale)
        # Only the host can skip an optimizer, so fp16 reads one number a step.
        if not math.isfinite(self._learner.clip(self._clip_norm or math.inf)):
            self._scale, self._good_steps = self._scale / 2, 0
            return False
        self._good_steps += 1
        if self._good_steps == STEPS_BEFORE_GROWTH:
            self._scale, self._good_steps = self._scale * 2, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        optimizer = None if self.optimizer is None else self.optimizer.state_dict()
        return {"optimizer": optimizer, "scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state["optimizer"])
        self._scale, self._good_steps = state["scale"], state["good_steps"]
