from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentsgd.algorithms.diloco import OuterStep, checked_outer
from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.algorithms.periodic import Fit, check_number, fit_period, report_not_finite
from decentsgd.errors import InputError
from decentsgd.exchange.arithmetic import is_finite


@dataclass
class PowerSGD(OuterStep):
    """PowerSGD (Vogels et al., arXiv 1905.13727): one power iteration finds a low-rank mean of each matrix M.

        P = orthonormal(mean M Q);   Q = mean Mᵀ P;   the mean of M is taken to be P Qᵀ

    What that misses is added to the next M. With a period of 1, which is the default, M is the gradient, as
    published. A longer period gets down to fewer bytes than any rank does: M is then DiLoCo's Δ, with its
    outer step.
    """

    rank: int = 1
    period: float | None = None
    lr: float = 1.0
    momentum: float = 0.0
    warmup: int = 0

    supports = frozenset({"overlap", "traffic"})

    def __post_init__(self) -> None:
        if isinstance(self.rank, bool) or not isinstance(self.rank, int) or self.rank < 1:
            raise InputError(f"the option rank must be a whole number of at least 1, not {self.rank!r}")
        check_number("period", self.period, 1, optional=True)
        self._outer = checked_outer(self.lr, self.momentum, self.warmup)

    def fit(self, tensors: Sequence[Part], ranks: int, traffic: float | None, wire: str | None) -> Fit:
        sent = sum(min(self.rank * (p.rows + p.columns), p.size) * p.dtype.itemsize for p in tensors)
        fit = fit_period(self, sent / (4 * sum(p.size for p in tensors) or 1), traffic, self.period, 1)
        if fit.period == 1 and (self.lr, self.momentum) != (1, 0):
            raise InputError(
                "powersgd takes no outer step at a period of 1; leave the options lr and momentum out"
            )
        return fit._replace(on_gradients=fit.period == 1)

    def trips(self, ranks: int) -> int:
        return 4

    def cut(self, tensors: Sequence[Part], count: int) -> list[int]:
        """Only between tensors: each piece of a divided matrix would send a whole Q of its own."""
        edges = [part.offset for part in tensors] or [0]
        return [min(edges, key=lambda edge: abs(edge - start)) for start in super().cut(tensors, count)]

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        return super().initial_state(x, constant) | {"error": torch.zeros_like(x), "q": {}}

    def average_gradients(self, gradient: Tensor, everyone: Meeting) -> None:
        mean = self.mean_movement(gradient.clone(), everyone)
        if all(is_finite(part.of(mean)) for part in everyone.tensors):
            gradient.copy_(mean)
        else:
            report_not_finite(gradient, everyone)
            everyone.state.update(error=torch.zeros_like(gradient), q={})

    def mean_movement(self, delta: Tensor, everyone: Meeting) -> Tensor:
        error, q, random = everyone.state["error"], everyone.state["q"], np.random.default_rng(0)
        matrices = {part: part.of(error).add_(part.of(delta)) for part in everyone.tensors}
        factored = [part for part in matrices if self.rank * (part.rows + part.columns) < part.size]
        for part in (part for part in factored if part.name not in q):
            q[part.name] = torch.from_numpy(random.normal(size=(part.columns, self.rank))).to(error)

        means = _means(matrices | {part: matrices[part] @ q[part.name] for part in factored}, everyone)
        bases = {part: torch.linalg.qr(means[part].float()).Q.to(error) for part in factored}
        for part, mean in _means(
            {part: matrices[part].T @ bases[part] for part in factored}, everyone
        ).items():
            means[part] = bases[part] @ q[part.name].copy_(mean).T
        for part, mean in means.items():
            part.of(delta).copy_(mean)
            matrices[part].sub_(mean if part in bases else matrices[part])
        return delta


def _means(tensors: dict[Part, Tensor], everyone: Meeting) -> dict[Part, Tensor]:
    """All in one all-reduce."""
    if not tensors:
        return {}
    joined = everyone.mean_(torch.cat([tensor.reshape(-1) for tensor in tensors.values()]))
    pieces = joined.split([tensor.numel() for tensor in tensors.values()])
    return {part: piece.view(tensors[part].shape) for part, piece in zip(tensors, pieces, strict=True)}
