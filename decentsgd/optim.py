"""Optimizers for decentralized training."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from decentsgd.errors import InputError

__all__ = ["QGM"]


class QGM(torch.optim.Optimizer):
    """SGD with quasi-global momentum (Lin et al., arXiv 2102.04761), for ranks whose data differ.

    The momentum follows how the parameters really moved, gossip included, instead of the local gradients:

        m ← μ m + (1 − μ) (x_previous − x) / lr_previous
        x ← x − lr (β m + g)

    β is `momentum`, and μ is `mu` (by default the same). It sends nothing, and keeps two copies of the model.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        mu: float | None = None,
    ) -> None:
        mu = momentum if mu is None else mu
        if not (lr >= 0 and weight_decay >= 0):
            raise InputError(f"lr and weight_decay must not be negative; they are {lr} and {weight_decay}")
        if not (0 <= momentum < 1 and 0 <= mu < 1):
            raise InputError(f"momentum and mu must be at least 0 and below 1; they are {momentum} and {mu}")
        settings = {
            "lr": lr,
            "momentum": momentum,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "mu": mu,
        }
        super().__init__(params, settings)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for x in group["params"]:
                if x.grad is not None or x in self.state:
                    self._update(x, group)
        return loss

    def _update(self, x: torch.Tensor, group: dict[str, Any]) -> None:
        state, lr, beta, mu = self.state[x], float(group["lr"]), group["momentum"], group["mu"]
        if not state:
            state.update(momentum_buffer=torch.zeros_like(x), previous=torch.empty_like(x), previous_lr=0.0)
        m, previous = state["momentum_buffer"], state["previous"]
        if state["previous_lr"]:  # zero when there was no step to learn from
            m.mul_(mu).add_(previous.sub_(x), alpha=(1 - mu) / state["previous_lr"])
        state["previous_lr"] = 0.0 if x.grad is None else lr
        if x.grad is None:
            return
        previous.copy_(x)
        # Nesterov's direction is g + β (β m + g).
        on_gradient, on_momentum = (1 + beta, beta * beta) if group["nesterov"] else (1.0, beta)
        if group["weight_decay"]:
            x.mul_(1 - lr * on_gradient * group["weight_decay"])
        x.add_(x.grad, alpha=-lr * on_gradient).add_(m, alpha=-lr * on_momentum)
