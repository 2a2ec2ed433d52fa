from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.diloco import OuterStep, checked_outer
from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.algorithms.periodic import Fit, check_number, fit_period
from decentsgd.codecs.sparse import CHUNK, ENTRY_BITS, SIZES_BITS, ChunkedTopK
from decentsgd.errors import InputError


@dataclass
class SparseLoCo(OuterStep):
    """SparseLoCo (Sarfi et al., arXiv 2508.15706). Every rank sends its q to every other:

        e ← β e + Δ;   q = the largest entries of each chunk of e, in two bits
        e ← e − q;     θ ← θ − lr mean q

    The period is 15 and the density 1/32 by default. `traffic` sets the density if only the period is given,
    and else the period.
    """

    period: float | None = None
    density: float | None = None
    lr: float = 1.0
    beta: float = 0.95

    supports = frozenset({"overlap", "traffic"})

    def __post_init__(self) -> None:
        check_number("period", self.period, 1, optional=True)
        check_number("beta", self.beta, 0, 1)
        self._outer = checked_outer(self.lr, 0.0)
        self._codec = ChunkedTopK(1 / 32 if self.density is None else self.density)

    def fit(self, tensors: Sequence[Part], ranks: int, traffic: float | None, wire: str | None) -> Fit:
        values, kept = sum(part.size for part in tensors) or 1, self._codec.kept
        # For each chunk, the bits that DDP sends for one that a rank sends to each of the others.
        ddp_bits = 64 * values / (-(-values // CHUNK) * max(2, ranks))
        if traffic and self.period and self.density is None:
            kept, traffic = (
                min(int((ddp_bits * traffic * self.period - SIZES_BITS) / ENTRY_BITS), CHUNK),
                None,
            )
            if kept < 1:
                raise InputError(
                    f"traffic cannot pay for one entry a chunk every {self.period} steps; raise the period"
                )
        share = (kept * ENTRY_BITS + SIZES_BITS) / ddp_bits
        fit = fit_period(replace(self, density=kept / CHUNK), share, traffic, self.period, 15)
        return fit._replace(words=f"density {kept / CHUNK:.3g}, {fit.words}")

    def trips(self, ranks: int) -> int:
        return 1

    def cut(self, tensors: Sequence[Part], count: int) -> list[int]:
        """Only between chunks, since a part of a chunk costs as many bytes as a whole one."""
        return [start - start % CHUNK for start in super().cut(tensors, count)]

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        error = x.new_zeros(len(x) + -len(x) % CHUNK, dtype=torch.float32)
        return super().initial_state(x, constant) | {"error": error}

    def mean_movement(self, delta: Tensor, everyone: Meeting) -> Tensor:
        error = everyone.state["error"]
        error.mul_(self.beta)[: len(delta)] += delta
        message, total = self._codec.encode(error), torch.zeros_like(error)
        heard = {index: torch.empty_like(message) for index in range(everyone.size)}
        everyone.all_to_all(dict.fromkeys(heard, message), heard)
        for theirs in heard.values():
            self._codec.add_(total, theirs)
        self._codec.add_(error, message, -1.0)
        return total[: len(delta)].div_(everyone.size).to(delta.dtype)
