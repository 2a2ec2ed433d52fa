"""Bringing a newcomer up to date while the others train. One member, its giver, sends it these in order:

    copy       the model, the rule's common state and the belongings, as they were at one step
    meeting    what the giver heard in each meeting since, which the newcomer replays
    mark       a ping, which the newcomer answers once it has worked through all that came before. It is ready
               when an answer comes quickly, or hardly sooner than the last, so that waiting would not help
    welcome    the members have agreed to admit it: the step, the learning rates and `carry`

Gossip and local SGD keep no common model to replay, and a rank that is alone has no meetings. Each mark and
the welcome then carry a "way": the giver's model minus the newcomer's, in four bits a value. What rounding
loses in one way is part of the next.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from decentsgd.codecs.blocks import Blocks
from decentsgd.comm import serialization
from decentsgd.comm.elastic.attempt import PATIENCE_S, Attempt
from decentsgd.comm.elastic.messages import DAMAGED
from decentsgd.comm.elastic.network import STATE
from decentsgd.engine import saving
from decentsgd.engine.all_ranks import AllRanks
from decentsgd.engine.belongings import Belongings
from decentsgd.engine.engine import Engine
from decentsgd.engine.replay import Record
from decentsgd.exchange.arithmetic import is_finite

_QUICK_S = 0.5
_NO_QUICKER = 0.9


class GiverLost(Exception):
    """The newcomer must begin again."""


class Giving:
    """The giver's side. Construct it between two steps, with nothing in flight."""

    def __init__(self, engine: Engine, belongings: Belongings, attempt: Attempt, rank: int) -> None:
        self._engine, self._belongings, self._attempt, self._rank = engine, belongings, attempt, rank
        self._flat, model = engine.model.flat, engine.model
        self.is_ready = False
        with model.current():
            states = [_common(engine, part.state, part.of(model.buffers)) for part in model.slices]
            #: The model as the newcomer has it after the copy and the ways that have been sent.
            self._known = [
                state.get("theta", part.of(model.buffers)).to("cpu", part.of(model.buffers).dtype, copy=True)
                for part, state in zip(model.slices, states, strict=True)
            ]
        self._replays = all("theta" in state for state in states)
        self._by_way = not self._replays or len(engine.members) == 1
        copy = {
            "layout": [str(slot) for slot in model.flat.slots],
            "trained": sorted(model.trained),
            "steps": engine.steps,
            "states": states,
            "values": [None if "theta" in state else x for state, x in zip(states, self._known, strict=True)],
            "belongings": belongings.state_dict(),
        }
        if self._is_sound():
            self._send("copy", copy)
        self._lag = float("inf")
        self._mark([])

    def forward(self, record: Record | None) -> None:
        """Any thread may call this. None is a meeting that the giver has left out, because it was alone."""
        self._by_way |= record is None
        if record is not None and self._replays and self._engine.model.flat is self._flat:
            self._send("meeting", record)

    def poll(self) -> None:
        if self.is_ready or self._attempt.take(self._rank, STATE, self._answer) is None:
            return
        before, self._lag = self._lag, time.monotonic() - self._marked_at
        gains = _QUICK_S < self._lag < _NO_QUICKER * before
        self.is_ready = self._marked_step == self._engine.steps or not gains
        if not self.is_ready:
            self._mark(self._way())

    def welcome(self, members: tuple[int, ...]) -> None:
        """Nothing may be in flight."""
        engine = self._engine
        counters = [_counters(part.state) if engine.plan.gossips else {} for part in engine.model.slices]
        self._send("welcome", (self._way(), counters, engine.steps, self._belongings.latest(), members))

    def _mark(self, way: list[Tensor]) -> None:
        self._send("mark", way)
        self._answer = self._attempt.claim(self._rank, STATE)
        self._marked_at, self._marked_step = time.monotonic(), self._engine.steps

    def _way(self) -> list[Tensor]:
        model, messages = self._engine.model, []
        if self._is_sound() and self._by_way:
            with model.current():
                for part, known in zip(model.slices, self._known, strict=True):
                    messages.append(Blocks().encode(part.of(model.buffers).cpu() - known))
                    known += Blocks().decode(messages[-1], known)
        return messages

    def _is_sound(self) -> bool:
        """Whether the model is finite, and laid out as in the copy. If not, the newcomer must ask again."""
        model = self._engine.model
        with model.current():
            if model.flat is self._flat and all(map(is_finite, model.buffers)):
                return True
        with self._attempt.acting() as member:
            member.lose(self._rank, "has to fetch the model again")
        return False

    def _send(self, kind: str, content: Any) -> None:
        tensors: list[Tensor] = []
        text = serialization.encode((kind, content), tensors)
        shapes = serialization.encode([(each.dtype, each.shape) for each in tensors])
        copies = [
            each.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for each in tensors
        ]
        values = [each.view(-1).view(torch.uint8).numpy().data for each in copies]
        with self._attempt.acting():
            for part in (memoryview(shapes), *values, memoryview(text)):
                self._attempt.send(self._rank, STATE, part)


class Fetching:
    """The newcomer's side. Its methods may raise GiverLost."""

    def __init__(self, engine: Engine, belongings: Belongings, attempt: Attempt) -> None:
        self._engine, self._belongings, self._attempt = engine, belongings, attempt
        self._giver = attempt.member.entries[attempt.member.rank].giver
        #: Whether this rank's own state has been replaced.
        self.has_copy = False

    def catch_up(self) -> tuple[int, ...]:
        """Returns the members, once the rank is ready for the step that they take next."""
        engine, model = self._engine, self._engine.model
        self._take_copy(self._receive()[1])
        self.has_copy = True
        with model.current(), engine.masters.following():
            known = [part.of(model.buffers).to("cpu", copy=True) for part in model.slices]
            for kind, content in iter(self._receive, None):
                if kind == "meeting":
                    self._replay(content)
                    continue
                way = content if kind == "mark" else content[0]
                for part, x, message in zip(model.slices, known, way, strict=False):
                    part.of(model.buffers).copy_(x.add_(Blocks().decode(message, x)))
                if kind == "welcome":
                    break
                self._until(lambda: self._is_linked() or None)
                self._attempt.send(self._giver, STATE, memoryview(b""))
            _, counters, steps, latest, members = content
            if engine.plan.gossips:
                model.start_states(model.buffers, "to join")
                for part, its in zip(model.slices, counters, strict=True):
                    _merge(part.state, its)
        self._belongings.load_latest(latest)
        engine.go_on_from(steps, engine.counters.bytes_sent)
        return members

    def _take_copy(self, copy: dict[str, Any]) -> None:
        engine, model = self._engine, self._engine.model
        model.loop.discard()
        model.take_trained(copy["trained"])
        saving.require_model(copy, engine)
        with model.current():
            for part, state, values in zip(model.slices, copy["states"], copy["values"], strict=True):
                x = part.of(model.buffers).copy_(state.get("theta", values))
                part.state = saving.copied(state, x.device)
            if engine.plan.gossips:
                model.start_states(model.buffers, "to join")
            self._belongings.load_state_dict(copy["belongings"])
        engine.go_on_from(copy["steps"], engine.counters.bytes_sent)

    def _replay(self, record: Record) -> None:
        exchange, model = self._engine.exchange, self._engine.model
        assert isinstance(exchange, AllRanks)
        part = model.slices[record.slice]
        exchange.replay(x := part.of(model.buffers), part, record)
        part.state = _common(self._engine, part.state, x)
        x.copy_(part.state["theta"])

    def _is_linked(self) -> bool:
        member, peers = self._attempt.member, self._attempt.peers
        return not member.lost and all(peers[rank].answered for rank in member.heard)

    def _receive(self) -> tuple[str, Any]:
        parts = self._parts()
        try:
            tensors = [
                (torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)).view(shape)
                for (dtype, shape), raw in zip(serialization.decode(next(parts)), parts, strict=False)
            ]
            kind, content = serialization.decode(next(parts), tensors)
        except (RuntimeError, TypeError, ValueError):
            with self._attempt.acting() as member:
                member.lose(self._giver, DAMAGED)
            raise GiverLost from None
        return kind, content

    def _parts(self) -> Iterator[bytearray]:
        attempt, giver = self._attempt, self._giver
        while True:
            number = attempt.claim(giver, STATE)
            yield self._until(lambda: attempt.take(giver, STATE, number))  # noqa: B023

    def _until(self, result: Callable[[], Any]) -> Any:
        """If the link to the giver breaks, the meeting point first says which of the two has to go."""
        member = self._attempt.member

        def checked() -> Any:
            if member.end is not None:
                raise GiverLost
            if (found := result()) is None and self._giver not in member.entries:
                raise GiverLost
            return found

        return self._attempt.until(checked, lambda: [self._giver], "for the job's model", PATIENCE_S)


def _common(engine: Engine, state: dict[str, Any], x: Tensor) -> dict[str, Any]:
    """The part of a slice's state that is equal on all ranks, such as θ. Under gossip there is none."""
    return {} if engine.plan.gossips else {key: state[key] for key in engine.rule.initial_state(x[:0], True)}


def _counters(state: dict[Any, Any]) -> dict[Any, Any]:
    """A state without its tensors. Outer steps, for one, must stay in time with the other ranks'."""
    plain = {key: value for key, value in state.items() if not isinstance(value, Tensor)}
    return {key: _counters(value) if isinstance(value, dict) else value for key, value in plain.items()}


def _merge(state: dict[Any, Any], counters: dict[Any, Any]) -> None:
    for key, value in counters.items():
        if isinstance(value, dict):
            _merge(state.setdefault(key, {}), value)
        else:
            state[key] = value
