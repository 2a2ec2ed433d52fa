"""Noticing that the user has overwritten the weights, as by loading a pretrained or an earlier model.

A rule that remembers earlier weights would take such a jump for progress, and carry it further. So a few
values of each parameter are followed through a step. A change counts as an overwrite if no optimizer made
it, and it is far larger than the optimizers' recent steps and than the last such changes, which clipping,
Lookahead or a step written by hand may make all the time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from decentsgd.comm import devices
from decentsgd.engine.flat import FlatState

_PROBES = 64  # values of each parameter
_FAR = 4.0
_FADING = 0.98  # in each step, of what is remembered of earlier ones
_OF_THE_WAY = 0.25  # of the way that the optimizers have come lately, which is then about a dozen steps


class Overwrites:
    def __init__(self, flat: FlatState) -> None:
        self._flat: FlatState | None = None
        self._probes: list[tuple[Tensor, Tensor]] = []
        self._on_gpu = False
        self._usual = 0.0  # the size of recent changes that no optimizer made
        self._way: Tensor | float = 0.0  # the optimizers' recent steps, end to end
        self._pending = False  # whether a saved state had been overwritten since its last step
        self.mark(flat)

    def mark(self, flat: FlatState) -> None:
        """The weights as they are now are the engine's own work."""
        if flat is not self._flat:
            self._flat, self._probes = flat, list(_probes(flat))
            self._on_gpu = any(x.is_cuda for x in flat.parameters)
        self._start = self._latest = self._sample()
        self._stepped: Tensor | None = None
        self._version, self._written = self._count_writes(), False

    def before_optimizer_step(self) -> None:
        self._latest = self._sample()
        self._written |= self._count_writes() != self._version

    def after_optimizer_step(self) -> None:
        step = self._sample() - self._latest
        self._stepped = step if self._stepped is None else self._stepped + step  # a CUDA graph must not write
        self._version = self._count_writes()

    def happened(self, learn: bool = False) -> bool:
        """Since `mark`. A GPU is waited for only if torch has counted a write outside the optimizers."""
        steps = torch.zeros_like(self._start) if self._stepped is None else self._stepped
        size, jumped, stepped = 0.0, False, steps.norm(dtype=torch.float64)
        if not self._on_gpu or self._written or self._count_writes() != self._version:
            size = (self._sample() - self._start - steps).norm(dtype=torch.float64).item()
            size = size if size < torch.inf else 0.0
            jumped = size > max(_FAR * stepped.item(), _FAR * self._usual, _OF_THE_WAY * float(self._way))
        found = jumped or self._pending
        if learn:
            self._usual, self._pending = max(_FADING * self._usual, size / 2), False
            self._way = stepped.nan_to_num_(0, 0).add_(self._way, alpha=_FADING)
        return found

    def state(self, overwritten: bool) -> tuple[bool, float, float]:
        return overwritten, self._usual, float(self._way)

    def load(self, state: tuple[bool, float, float] | None) -> None:
        self._pending, self._usual, self._way = state or (False, 0.0, 0.0)

    def _sample(self) -> Tensor:
        samples = [x.index_select(0, at) for x, at in self._probes] or [torch.zeros(0)]
        return (
            samples[0] if len(samples) == 1 else torch.cat([each.to(samples[0].device) for each in samples])
        )

    def _count_writes(self) -> int:
        return sum(parameter._version for parameter in self._flat.found) if self._flat and self._on_gpu else 0


def _probes(flat: FlatState) -> Iterator[tuple[Tensor, Tensor]]:
    """Each buffer, with the places that are followed in it."""
    for buffer, x in enumerate(flat.parameters):
        spans = [slot.span for slot in flat.slots_in_buffers() if slot.buffer == buffer]
        places = [at for start, stop in spans for at in range(start, stop, -((start - stop) // _PROBES) | 1)]
        yield x, devices.upload(torch.tensor(places, dtype=torch.int64, device="cpu"), x.device)
