"""Noticing that the user has overwritten the weights, as by loading a pretrained or an earlier model.

A rule that remembers earlier weights would take such a jump for progress, and carry it further. So a few
values of each parameter are followed through a step. A change counts as an overwrite if no optimizer made
it, and it is far larger both than the optimizers' step and than the last such changes, which clipping or a
step written by hand may make all the time.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from decentsgd.comm import devices
from decentsgd.engine.flat import FlatState
from decentsgd.engine.layout import Slot

_PROBES = 64  # values of each parameter
_FAR = 4.0
_FADING = 0.98  # of the memory of earlier changes, in each step


class Overwrites:
    def __init__(self, model: nn.Module, flat: FlatState) -> None:
        self._model, self._slots = model, list[Slot]()
        self._probes: list[tuple[Tensor, Tensor]] = []
        self._on_gpu = False
        #: The size of recent changes that no optimizer made.
        self.usual = 0.0
        #: Whether a saved state had been overwritten since its last step.
        self.pending = False
        self.mark(flat)

    def mark(self, flat: FlatState) -> None:
        """The weights as they are now are the engine's own work."""
        if flat.slots is not self._slots:
            self._slots, self._probes = flat.slots, list(_probes(flat))
            self._on_gpu = any(x.is_cuda for x in flat.parameters)
        self._start = self._latest = self._sample()
        self._stepped = torch.zeros_like(self._start)
        self._version, self._written = self._count_writes(), False

    def before_optimizer_step(self) -> None:
        self._latest = self._sample()
        self._written |= self._count_writes() != self._version

    def after_optimizer_step(self) -> None:
        self._stepped = self._stepped + (self._sample() - self._latest)  # a CUDA graph must not write to it
        self._version = self._count_writes()

    def happened(self, learn: bool = False) -> bool:
        """Since `mark`. A GPU is waited for only if torch has counted a write outside the optimizers."""
        size, jumped = 0.0, False
        if not self._on_gpu or self._written or self._count_writes() != self._version:
            size = (self._sample() - self._start - self._stepped).norm().item()
            jumped = size > _FAR * max(self._stepped.norm().item(), self.usual) and size < torch.inf
        found = jumped or self.pending
        if learn:
            self.usual, self.pending = max(_FADING * self.usual, size / 2 if size < torch.inf else 0), False
        return found

    def _sample(self) -> Tensor:
        samples = [x.index_select(0, at).double() for x, at in self._probes] or [torch.zeros(0)]
        return (
            samples[0] if len(samples) == 1 else torch.cat([each.to(samples[0].device) for each in samples])
        )

    def _count_writes(self) -> int:
        return sum(parameter._version for parameter in self._model.parameters()) if self._on_gpu else 0


def _probes(flat: FlatState) -> Iterator[tuple[Tensor, Tensor]]:
    """Each buffer, with the places that are followed in it."""
    for buffer, x in enumerate(flat.parameters):
        spans = [slot.span for slot in flat.slots_in_buffers() if slot.buffer == buffer]
        places = [at for start, stop in spans for at in range(start, stop, -((start - stop) // _PROBES) | 1)]
        yield x, devices.upload(torch.tensor(places, dtype=torch.int64, device="cpu"), x.device)
