"""Slices take turns to travel while the user computes, and each is back a fixed number of steps later.

A correction that arrives a whole interval late costs accuracy. This way it is `delay` steps old however
rarely the ranks talk, the link is evenly busy, and only the slices in flight need copies.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms import Step
from decentsgd.comm.worker import Worker
from decentsgd.engine.rounds import RoundRunner, Turn
from decentsgd.engine.slices import Slice
from decentsgd.engine.timing import Blocking
from decentsgd.exchange.scratch import Scratch


@dataclass(eq=False)
class _Flight:
    slice: Slice
    step: Step
    snapshot: Tensor
    mixed: Tensor
    memory: Scratch = field(default_factory=Scratch)
    job: Future[None] | None = None


class Streamed(Blocking):
    def __init__(
        self, runner: RoundRunner, buffers: list[Tensor], slices: Sequence[Slice], worker: Worker, delay: int
    ) -> None:
        super().__init__(runner, buffers, slices)
        self._worker, self._delay = worker, delay
        self._flights: deque[_Flight] = deque()
        self._spare: list[Scratch] = []

    def step(self, t: int, turns: Sequence[Turn]) -> None:
        leaving = {turn.slice for turn in turns if turn.links}
        for flight in [f for f in self._flights if f.step.number + self._delay <= t or f.slice in leaving]:
            self._land(flight)
        away = {flight.slice for flight in self._flights}
        for turn in turns:
            if turn.slice in leaving or turn.slice in away:
                self._runner.rule.before_rounds(turn.slice.of(self._buffers), turn.step)
            else:
                self.run_now(turn, self._runner.run)
            if turn.slice in leaving:
                self._take_off(turn)

    def changes(self) -> list[tuple[Slice, Tensor]]:
        return [(flight.slice, self._arrived(flight).mixed - flight.snapshot) for flight in self._flights]

    def finish(self) -> None:
        while self._flights:
            self._land(self._flights[0])

    def state_dict(self) -> dict[str, Any]:
        flights = [
            {
                "slice": self._slices.index(flight.slice),
                "step": flight.step.number,
                "rounds": flight.step.rounds,
                "rates": [(part.start, part.stop, lr) for part, lr in flight.step.rates],
                "snapshot": flight.snapshot,
                "mixed": flight.mixed,
            }
            for flight in map(self._arrived, self._flights)
        ]
        return {"correction": None, "flights": flights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        while self._flights:
            self._arrived(self._flights.popleft())
        for saved in state["flights"]:
            part = self._slices[saved["slice"]]
            rates = [(slice(start, stop), lr) for start, stop, lr in saved["rates"]]
            step, like = Step(saved["step"], part.state, rates, saved["rounds"]), part.of(self._buffers)
            snapshot, mixed = (saved[name].to(like, copy=True) for name in ("snapshot", "mixed"))
            self._flights.append(_Flight(part, step, snapshot, mixed))

    def close(self) -> None:
        self._worker.close()

    def _take_off(self, turn: Turn) -> None:
        x, memory = turn.slice.of(self._buffers), self._spare.pop() if self._spare else Scratch()
        flight = _Flight(
            turn.slice, turn.step, memory.get("snapshot", x).copy_(x), memory.get("mixed", x), memory
        )

        def travel() -> None:
            with torch.no_grad():
                self._runner.run(flight.mixed.copy_(flight.snapshot), turn)

        flight.job = self._worker.submit(travel)
        self._flights.append(flight)

    def _arrived(self, flight: _Flight) -> _Flight:
        if flight.job is not None:
            self._worker.result(flight.job)
        return flight

    def _land(self, flight: _Flight) -> None:
        self._flights.remove(self._arrived(flight))
        flight.step.before = flight.snapshot
        self._runner.rule.after_rounds(flight.mixed, flight.step)
        flight.slice.of(self._buffers).add_(flight.mixed.sub_(flight.snapshot))
        self._spare.append(flight.memory)
