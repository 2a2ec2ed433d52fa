"""The one loop: in each step, land the exchanges that are due, and start those whose turn it is.

An exchange lands `delay` steps after it began, or else just before the slice's next one.

    delay 0         blocking: the exchange works on the model itself
    1, 2, ...       streaming: the slices take turns, so the link is evenly busy and few copies exist at once
    infinite        plain overlap: the exchange may take until the next one

In the background an exchange works on a copy. Landing adds what it did to that copy to the model, so the
steps that were taken meanwhile are kept. The result never depends on how long an exchange really takes.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms import Step
from decentsgd.engine.events import WAITING, Events, Exchanged, Started
from decentsgd.engine.exchange import Exchange, Rounds
from decentsgd.engine.slices import Slice
from decentsgd.engine.stats import Sampler
from decentsgd.exchange.scratch import Scratch


@dataclass(eq=False)
class _Flight:
    """An exchange that has begun and has not landed."""

    step: Step
    #: The copy that it works on. If `step.before` is None, it ends up holding the change, not the new values.
    values: Tensor
    report: Exchanged
    memory: Scratch = field(default_factory=Scratch)
    job: Future[None] | None = None


class Loop:
    def __init__(
        self, exchange: Exchange, buffers: list[Tensor], slices: Sequence[Slice], delay: float, events: Events
    ) -> None:
        self._exchange, self._buffers, self._slices = exchange, buffers, slices
        self._delay, self._events = delay, events
        self._worker = exchange.worker() if delay else None
        self._flights: dict[Slice, _Flight] = {}  # the oldest first
        self._spare = [Scratch()]  # memory that landed flights have left
        self._sampler = Sampler(slices, buffers)

    def step(self, t: int, describe: Callable[[Slice], Step], loss: float | Tensor | None) -> None:
        rule = self._exchange.rule
        due = {part: self._exchange.rounds(part, t) for part in self._slices}
        for part, rounds in due.items():  # all land first, so that those that start can take their memory
            if part in self._flights and (rounds or self._flights[part].step.number + self._delay <= t):
                self._land(part)
        for part, rounds in due.items():
            x, step = part.of(self._buffers), describe(part)
            step.rounds = len(rounds)
            rule.before_rounds(x, step)
            if rounds:  # only now is the loss read, since that waits for its device
                self._start(part, rounds, step, None if loss is None else float(loss))
            elif part not in self._flights:
                step.before = x
                rule.after_rounds(x, step)

    def average(self, part: Slice, step: Step, average_: Callable[[Tensor], object]) -> None:
        """In place of the slice's rounds, let `average_` set it to the exact mean."""
        report = Exchanged(step.number, trips=2)

        def run(x: Tensor) -> None:
            with self._events.exchanging(report), self._sampler.watching(x, part, report, lambda: 1.0):
                average_(x)

        self._run_in_place(part, step, report, run)

    def is_due(self, t: int) -> bool:
        """Whether step t has anything to land or to start."""
        flights = self._flights.values()
        return self._exchange.talks(t) or any(each.step.number + self._delay <= t for each in flights)

    def wait(self) -> None:
        """Return once the exchanges in flight have arrived. They do not land."""
        for flight in self._flights.values():
            with self._events.phase(WAITING):
                self._await(flight)

    def changes(self) -> list[tuple[Slice, Tensor]]:
        """What the exchanges in flight would add to the model."""
        self.wait()
        return [
            (part, each.values if each.step.before is None else each.values - each.step.before)
            for part, each in self._flights.items()
        ]

    def finish(self) -> None:
        for part in list(self._flights):
            self._land(part)

    def discard(self) -> None:
        """Let the exchanges in flight end without reaching the model."""
        self.wait()
        self._flights.clear()

    def state_dict(self) -> list[dict[str, Any]]:
        self.wait()
        return [
            {
                "slice": self._slices.index(part),
                "step": flight.step.number,
                "rounds": flight.step.rounds,
                "rates": [(where.start, where.stop, lr) for where, lr in flight.step.rates],
                "before": flight.step.before,
                "values": flight.values,
            }
            for part, flight in self._flights.items()
        ]

    def load_state_dict(self, flights: list[dict[str, Any]]) -> None:
        self.discard()
        for saved in flights:
            part = self._slices[saved["slice"]]
            rates = [(slice(start, stop), lr) for start, stop, lr in saved["rates"]]
            step, like = Step(saved["step"], part.state, rates, saved["rounds"]), part.of(self._buffers)
            step.before = None if saved["before"] is None else saved["before"].to(like, copy=True)
            self._flights[part] = _Flight(step, saved["values"].to(like, copy=True), Exchanged(step.number))

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def _run_in_place(
        self, part: Slice, step: Step, report: Exchanged, run: Callable[[Tensor], None]
    ) -> None:
        rule, x = self._exchange.rule, part.of(self._buffers)
        with self._events.landing(part.index, report, x.device):
            if rule._has_own("after_rounds"):
                step.before = self._spare[-1].get("before", x).copy_(x)
            run(x)
            rule.after_rounds(x, step)

    def _start(self, part: Slice, rounds: Rounds, step: Step, loss: float | None) -> None:
        exchange, events, x = self._exchange, self._events, part.of(self._buffers)
        events.emit(Started(step.number, len(x), part.lead))
        report = Exchanged(step.number, len(set(exchange.peers(part, rounds))), exchange.trips * len(rounds))
        reach = partial(exchange.reach, part, rounds)

        def run(values: Tensor, to_change: bool = False) -> None:
            with events.exchanging(report), self._sampler.watching(values, part, report, reach, to_change):
                if to_change:
                    report.bytes = exchange.run_to_change(values, part, rounds, step)
                else:
                    report.bytes = exchange.run(values, part, rounds, step, loss)

        if self._worker is None:
            self._run_in_place(part, step, report, run)
            return

        memory = self._spare.pop() if len(self._spare) > 1 else Scratch()
        flight = self._flights[part] = _Flight(step, memory.get("values", x), report, memory)
        if exchange.has_shortcut(rounds):
            flight.values.copy_(x)
        else:
            step.before = memory.get("before", x).copy_(x)

        @torch.no_grad()
        def travel() -> None:
            if step.before is None:
                run(flight.values, to_change=True)
            else:
                run(flight.values.copy_(step.before))

        flight.job = self._worker.submit(travel)

    def _land(self, part: Slice) -> None:
        flight = self._flights[part]
        with self._events.landing(part.index, flight.report, flight.values.device):
            self._await(flight)
        if flight.step.before is not None:
            self._exchange.rule.after_rounds(flight.values, flight.step)
            flight.values.sub_(flight.step.before)
        part.of(self._buffers).add_(flight.values)
        self._spare.append(self._flights.pop(part).memory)

    def _await(self, flight: _Flight) -> None:
        if self._worker is not None and flight.job is not None:
            self._worker.result(flight.job)
