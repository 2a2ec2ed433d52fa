"""Methods without a graph: once in a period, all ranks meet over each slice."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from decentsgd.algorithms import Mean, Step
from decentsgd.algorithms.meeting import MEETING_TAG, Meeting, Part
from decentsgd.algorithms.periodic import Periodic
from decentsgd.comm import devices
from decentsgd.comm.channel import Channel
from decentsgd.comm.transport import Transport
from decentsgd.comm.worker import Worker
from decentsgd.engine.exchange import Exchange, Rounds
from decentsgd.engine.layout import Slot
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.plan import MOST_TURNS, Plan
from decentsgd.engine.replay import Record, Recording, Replay
from decentsgd.engine.slices import Slice, cut, parts_in
from decentsgd.errors import InputError
from decentsgd.exchange.checks import Checks


class AllRanks(Exchange):
    """It has a channel of its own, so that a meeting in the background never crosses another collective."""

    rule: Periodic
    #: While a newcomer is being brought up to date: what is told of each meeting. None is one left out.
    follower: Callable[[Record | None], None] | None = None

    def __init__(self, plan: Plan, nodes: Nodes) -> None:
        assert isinstance(plan.rule, Periodic)
        self._plan, self._nodes, self._given = plan, nodes, plan.rule
        self.rule, self.checks = plan.rule, Checks()
        self._channel = Channel(nodes.channel.group, timeout=nodes.channel.timeout, survive=plan.survive)
        self._transport: Transport | None = None

    def prepare(self, slots: Sequence[Slot], buffers: Sequence[Tensor]) -> list[Slice]:
        plan, count = self._plan, self._nodes.count
        by_buffer = [parts_in(slots, buffer, 0, len(x)) for buffer, x in enumerate(buffers)]
        fit = self._nodes.channel.together(
            lambda: self._given.fit(
                [p for parts in by_buffer for p in parts], count, plan.traffic, plan.wire
            ),
            "to fit the method to the model",
        )
        if fit.on_gradients and plan.overlap:
            raise InputError(
                f"at a period of 1 {type(fit.rule).__name__} averages the gradients, which cannot overlap; "
                "leave overlap out, or give it a longer period"
            )
        self.rule, self.period, self.choice, self.on_gradients = fit
        self.trips = self.rule.trips(count)
        if plan.traffic:
            self.choice = f"traffic={plan.traffic:g} chose {self.choice}"
        if self._transport is not None:
            self._transport.close()
        devices = (x.device for x in buffers)
        self._transport = Transport(self._channel, MEETING_TAG, devices, nccl=self.rule.stays_on_device)
        self.route = self._transport.route

        self.turns = min(round(self.period), MOST_TURNS) if plan.overlap else 1
        slices = cut(
            slots, None, self.turns, plan.stripes, plan.delay, lambda b, n: self.rule.cut(by_buffer[b], n)
        )
        self._parts = {part.index: parts_in(slots, part.buffer, part.start, part.stop) for part in slices}
        self._leads = {part.lead for part in slices}
        return slices

    def worker(self) -> Worker:
        assert self._transport is not None
        return self._transport.worker()

    def talks(self, t: int) -> bool:
        return any(self._ends_period(t + lead) for lead in self._leads)

    def rounds(self, part: Slice, t: int) -> Rounds:
        return [t] * self._ends_period(t + part.lead)

    def peers(self, part: Slice, rounds: Rounds) -> tuple[int, ...]:
        return tuple(rank for rank in self._ranks(part) if rank != self._channel.rank)

    def run(self, x: Tensor, part: Slice, rounds: Rounds, step: Step, loss: float | None) -> int:
        return self._meet(x, part, step, as_change=False)

    def has_shortcut(self, rounds: Rounds) -> bool:
        return self.rule.gives_change

    def run_to_change(self, x: Tensor, part: Slice, rounds: Rounds, step: Step) -> int:
        return self._meet(x, part, step, as_change=True)

    def replay(self, x: Tensor, part: Slice, record: Record) -> None:
        """Go through a meeting that another rank has recorded. It sends nothing."""
        kind = partial(Replay, record=record)
        self.rule.update(x, self._meeting(part, record.step, self._parts[part.index], kind))

    def average_gradients(self, gradient: Tensor, part: Slice, t: int, names: set[str]) -> int:
        """Let the rule combine the gradients of the named parameters. Returns the bytes that were sent."""
        before, tensors = self._channel.bytes_sent, [p for p in self._parts[part.index] if p.name in names]
        if tensors:
            self.rule.average_gradients(gradient, self._meeting(part, t, tensors))
        return self._channel.bytes_sent - before

    def close(self) -> None:
        assert self._transport is not None
        self._transport.close()
        self._channel.close()

    def _meet(self, x: Tensor, part: Slice, step: Step, as_change: bool) -> int:
        before, follower = self._channel.bytes_sent, self.follower
        kind = partial(Recording, sparing=self.rule.stays_on_device) if follower else Meeting
        while True:  # a death makes the survivors meet again
            if follower and len(self._ranks(part)) == 1 and isinstance(self.rule, Mean):
                # Alone, the mean would set θ to x, which no newcomer could replay. So θ waits for company.
                follower(None)
                if as_change:
                    x.zero_()
                return 0
            meeting = self._meeting(part, step.number, self._parts[part.index], kind)
            meeting.as_change = as_change
            self.rule.update(x, meeting)
            if not meeting.cut_short:
                if follower and isinstance(meeting, Recording):
                    follower(meeting.record(part.index))
                self.checks.start_reading(step.number)
                return self._channel.bytes_sent - before

    def _ends_period(self, t: int) -> bool:
        return not self.on_gradients and (t + 1) // self.period > t // self.period

    def _ranks(self, part: Slice) -> Sequence[int]:
        return self._nodes.carriers(part.stripe) or self._channel.members

    def _meeting(
        self, part: Slice, t: int, tensors: list[Part], kind: Callable[..., Meeting] = Meeting
    ) -> Meeting:
        assert self._transport is not None
        devices.used_here(part.state)
        among, key = self._nodes.carriers(part.stripe), (self._plan.seed, t, part.index)
        return kind(self._channel, self._transport, self.checks, among, part.state, t, tensors, key)
