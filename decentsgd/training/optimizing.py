"""One local step: gradients of a few batches, then loss scaling, clipping and the optimizer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from decentsgd.optim import QGM
from decentsgd.training.learners import Learner, Outcome
from decentsgd.training.options import Options

AMP_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

# Dynamic loss scaling, with the constants of torch.amp.GradScaler. That class is not used because it
# decides on a skip from one rank's gradients, and the stages of a pipeline must decide together.
FIRST_SCALE = 2.0**16
STEPS_BEFORE_GROWTH = 2000


def learning_rate(options: Options, epochs_done: float, horizon: int) -> float:
    """The rate of the step that starts after `epochs_done` epochs. A cosine reaches 0 at `horizon`."""
    warmup = options.warmup_epochs
    if epochs_done < warmup:
        return options.warmup_from + (options.lr - options.warmup_from) * epochs_done / warmup
    if options.lr_schedule == "step":
        return options.lr / 10 ** sum(epochs_done >= milestone for milestone in options.lr_milestones)
    if options.lr_schedule == "cosine":
        if epochs_done >= horizon:
            return 0.0
        return options.lr * (1 + math.cos(math.pi * (epochs_done - warmup) / (horizon - warmup))) / 2
    return options.lr


def _optimizer(parameters: list[torch.nn.Parameter], options: Options) -> torch.optim.Optimizer:
    kinds: dict[str, Any] = {
        "sgd": torch.optim.SGD,
        "qgm": QGM,
        "adam": torch.optim.Adam,
        "adamw": torch.optim.AdamW,
    }
    unused = options.without_effect()
    names = [name for name in ("lr", "weight_decay", "momentum", "nesterov") if name not in unused]
    return kinds[options.optimizer](parameters, **{name: getattr(options, name) for name in names})


class LocalStep:
    """All that a rank does in a step before it talks to other replicas."""

    def __init__(self, learner: Learner, options: Options) -> None:
        self._learner = learner
        self._parameters = [parameter for parameter in learner.module.parameters() if parameter.requires_grad]
        self._optimizer = _optimizer(self._parameters, options) if self._parameters else None
        self._clip_norm = options.clip_norm
        self._amp = torch.autocast(
            learner.device.type, dtype=AMP_TYPES.get(options.amp or ""), enabled=options.amp is not None
        )
        self._scaling = options.amp == "fp16"
        self._scale = FIRST_SCALE if self._scaling else 1.0
        self._good_steps = 0

    def __call__(self, batches: Iterable[tuple[Tensor, Tensor]], sizes: Sequence[int], lr: float) -> Outcome:
        """Step along the mean gradient of `batches`, which hold `sizes` examples, and total the outcomes."""
        for parameter in self._parameters:
            parameter.grad = None
        loss, correct, comm_s = 0.0, 0, 0.0
        for index, (x, y) in enumerate(batches):
            share = sizes[index] / sum(sizes)
            outcome = self._learner.backward(x, y, share * self._scale, self._amp, index == len(sizes) - 1)
            loss += share * outcome.loss
            correct += outcome.correct
            comm_s += outcome.comm_s
        if self._prepare_gradients() and self._optimizer is not None:
            for group in self._optimizer.param_groups:
                group["lr"] = lr
            self._optimizer.step()
        if self._learner.device.type == "cuda":
            # Otherwise the optimizer's kernels would be timed as communication.
            torch.cuda.current_stream(self._learner.device).synchronize()
        return Outcome(loss, correct, comm_s)

    def _prepare_gradients(self) -> bool:
        """Unscale and clip. False means that scaled gradients overflowed, so the step is to be skipped."""
        if not self._scaling:
            if self._clip_norm is not None:
                self._learner.clip(self._clip_norm)
            return True
        for parameter in self._parameters:
            if parameter.grad is not None:
                parameter.grad.div_(self._scale)
        if not math.isfinite(self._learner.clip(self._clip_norm or math.inf)):
            self._scale, self._good_steps = self._scale / 2, 0
            return False
        self._good_steps += 1
        if self._good_steps == STEPS_BEFORE_GROWTH:
            self._scale, self._good_steps = self._scale * 2, 0
        return True

    def state_dict(self) -> dict[str, Any]:
        optimizer = None if self._optimizer is None else self._optimizer.state_dict()
        return {"optimizer": optimizer, "scale": self._scale, "good_steps": self._good_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._optimizer is not None:
            self._optimizer.load_state_dict(state["optimizer"])
        self._scale, self._good_steps = state["scale"], state["good_steps"]
