"""The whole model's exchange runs while the user computes, and is applied when the next one starts."""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import torch
from torch import Tensor

from decentsgd.comm.worker import Worker
from decentsgd.engine.rounds import RoundRunner, Turn
from decentsgd.engine.slices import Slice
from decentsgd.engine.timing import Blocking
from decentsgd.exchange.scratch import cache_length


class Overlapped(Blocking):
    """Holds one copy of the parameters: first their snapshot, then the correction that is made of it."""

    def __init__(
        self, runner: RoundRunner, buffers: list[Tensor], slices: Sequence[Slice], worker: Worker
    ) -> None:
        super().__init__(runner, buffers, slices)
        self._copies = {part: torch.empty_like(part.of(buffers)) for part in slices}
        self._on_cpu = all(x.is_cpu for x in buffers)
        self._worker = worker
        self._job: Future[None] | None = None
        self._pending = False
        self._corrected: float = 0

    def step(self, t: int, turns: Sequence[Turn]) -> None:
        for turn in turns:
            self._runner.rule.before_rounds(turn.slice.of(self._buffers), turn.step)
        if any(turn.links for turn in turns):
            self._take_snapshot()
            self._pending, self._corrected = True, 0
            self._job = self._worker.submit(lambda: self._correct(turns))

    def changes(self) -> list[tuple[Slice, Tensor]]:
        if self._job is not None:
            self._worker.result(self._job)
            self._job = None
        return list(self._copies.items()) if self._pending else []

    def finish(self) -> None:
        for part, change in self.changes():
            part.of(self._buffers).add_(change)
        self._pending = False

    def state_dict(self) -> dict[str, Any]:
        self.changes()
        return {"correction": list(self._copies.values()) if self._pending else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.changes()
        self._pending = state["correction"] is not None
        for copy, saved in zip(self._copies.values(), state["correction"] or (), strict=self._pending):
            copy.copy_(saved)

    def close(self) -> None:
        self._worker.close()

    def _take_snapshot(self) -> None:
        """On the CPU this follows the exchange in flight piece by piece, so a busy link never stands idle."""
        if not self._on_cpu:
            self.changes()
        passed = 0
        for whole, copy in self._copies.items():
            x = whole.of(self._buffers)
            for part, saved in zip(x.split(cache_length(x)), copy.split(cache_length(x)), strict=True):
                passed += len(part)
                self._await(passed)
                saved.copy_(part.add_(saved) if self._pending else part)
        self.changes()

    def _await(self, elements: int) -> None:
        if self._job is None:
            return
        if self._corrected < elements:
            self._worker.wait_until(lambda: self._corrected >= elements)
        if self._corrected == math.inf:  # the job has ended, perhaps with an error
            self.changes()

    def _correct(self, turns: Sequence[Turn]) -> None:
        try:
            with torch.no_grad():
                for turn in turns:
                    for elements in self._runner.change(self._copies[turn.slice], turn):
                        self._advance(elements)
        finally:
            self._advance(math.inf)

    def _advance(self, elements: float) -> None:
        self._corrected += elements
        self._worker.notify()
