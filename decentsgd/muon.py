"""What `--optimizer muon` means: Muon on a model's hidden matrices, and AdamW on the rest.

torch.optim.Muon is not used, because it needs torch 2.9, takes no convolutions, and computes in bfloat16,
which most CPUs only emulate.
"""

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from decentsgd.algorithms.mean.owner import even

#: The root mean square of a typical AdamW step, as a share of the rate.
_ADAMW_STEP = 0.2
_ADAMW = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}


def hidden_matrices(model: nn.Module) -> set[str]:
    """The names of the matrices and kernels outside the embeddings, the first layer and the last."""
    layers = [layer for layer in model.modules() if _matrices(layer)]
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    outer = {id(matrix) for layer in (*layers[:1], *layers[-1:], *tables) for matrix in _matrices(layer)}
    named = model.named_parameters(remove_duplicate=False)
    return {name for name, p in named if p.ndim >= 2 and p.requires_grad and id(p) not in outer}


def _matrices(layer: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in layer.parameters(recurse=False) if parameter.ndim >= 2]


def _unit(x: Tensor) -> Tensor:
    x = x.float()
    return x / x.norm().clamp(min=1e-12)


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al. 2024) for `hidden`, by default all matrices, and AdamW for the other parameters.

        m ← μ m + (1 − μ) g
        u = even(μ m + (1 − μ) g)                 the same matrix with equal singular values
        x ← (1 − lr · decay) x − 0.2 lr · u / rms(u)

    The step is as long as AdamW's (Liu et al., arXiv 2502.16982), so one rate serves all parameters.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        hidden: Collection[Tensor] | None = None,
    ) -> None:
        params = list(params)
        chosen = {id(p) for p in (params if hidden is None else hidden) if p.ndim >= 2}
        groups = [
            {"params": [p for p in params if (id(p) in chosen) == is_hidden], "hidden": is_hidden}
            for is_hidden in (True, False)
        ]
        super().__init__(groups, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            moving = [x for x in group["params"] if x.grad is not None]
            (self._muon if group["hidden"] else self._adamw)(moving, group)

    def _muon(self, matrices: list[Any], group: dict[str, Any]) -> None:
        lr, mu = group["lr"], group["momentum"]
        for x in matrices:
            if not self.state[x]:
                self.state[x]["momentum_buffer"] = torch.zeros_like(x)
            m = self.state[x]["momentum_buffer"].lerp_(x.grad, 1 - mu)
            u = _unit(even(_unit(x.grad.lerp(m, mu)).reshape(1, len(x), -1))).reshape(x.shape)
            x.mul_(1 - lr * group["weight_decay"]).add_(u, alpha=-lr * _ADAMW_STEP * x.numel() ** 0.5)

    def _adamw(self, others: list[Any], group: dict[str, Any]) -> None:
        for x in others:
            if not self.state[x]:
                zeros = {"exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
                self.state[x] = {"step": torch.tensor(0.0), **zeros}
        first, second, steps = ([self.state[x][k] for x in others] for k in ("exp_avg", "exp_avg_sq", "step"))
        settings: dict[str, Any] = _ADAMW | {name: group[name] for name in ("lr", "weight_decay")}
        adamw(others, [x.grad for x in others], first, second, [], steps, **settings)
