"""`Gossip`, with what a run of `train` needs beyond its public members."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.optim import Optimizer

from decentsgd.engine.events import Event, Started
from decentsgd.gossip import Gossip
from decentsgd.graph_manager import Round


class Departures(NamedTuple):
    #: In their order, each with the number of values that it carries. None is a meeting of all ranks.
    rounds: list[tuple[Round | None, int]]
    #: How often a round pays the latency.
    trips: int
    #: The steps after which streamed slices are awaited.
    delay: int | None


class QuietGossip(Gossip):
    """Keeps what it has to say, for the run to print."""

    notes: tuple[str, ...] = ()

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._started: list[Started] = []
        self.events, self.counters = self._engine.events, self._engine.counters
        self.events.listeners.append(self._note)

    @property
    def node_count(self) -> int:
        """The ranks at the start, or the sites."""
        return self._nodes.count

    def departures(self, t: int) -> Departures:
        """What step t, which has just been taken, has sent. Afterwards `bytes_sent` counts it."""
        engine, schedule = self._engine, self.schedule
        engine.model.loop.wait()
        rounds = [
            (each, started.values)
            for started in self._started
            if started.step == t
            for each in (schedule.rounds_at(t + started.lead) if schedule else [None])
        ]
        delay = min(engine.plan.delay or 1, engine.exchange.turns) if engine.plan.streams else None
        return Departures(rounds, engine.exchange.trips, delay)

    def average_gradients(self, optimizer: Optimizer) -> None:
        """If the method does that. It would otherwise happen after clipping, in the optimizer's step."""
        self._engine.hooks.average_gradients(optimizer)

    def count_from(self, step: int) -> None:
        self._engine.set_steps(step)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state if "options" in state else self._from_baseline(state))

    def _from_baseline(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Up to version 2 of the checkpoint, methods without a graph kept a plain list of tensors.

        It holds θ for each flat buffer, then m, then the error, and last PowerSGD's Q for each matrix.
        """
        state, memory = self.state_dict(), iter(saved.get("memory", ()))
        for key in ("theta", "m", "error"):
            for own in (own for own in state["algorithm"] if key in own):
                own[key] = next(memory).reshape(-1)
        slots, rank = self._engine.model.flat.slots, getattr(self.algorithm, "rank", 0)
        for slot in {(slot.buffer, slot.offset): slot for slot in slots}.values() if rank else ():
            rows, size = (*slot.shape, 1)[0], slot.span[1] - slot.span[0]
            if rank * (rows + size // rows) < size:
                state["algorithm"][slot.buffer]["q"][slot.name] = next(memory)
        del state["overwrites"]  # the model was loaded just before, and belongs with this θ
        return state | {"steps": saved["steps"], "bytes_sent": saved["bytes_sent"]}

    def _note(self, event: Event) -> None:
        if isinstance(event, Started):
            self._started = [each for each in self._started if each.step == event.step] + [event]

    def _announce(self, choice: str | None, cautions: list[str]) -> None:
        self.notes += tuple(cautions)
