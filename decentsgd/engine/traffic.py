"""How gossip spends a given share of DDP's bytes.

Talking often with few bits beats talking rarely with many, so the wire is the widest that can still afford a
message in most steps, down to two bits. Drift correction, and an outer step whose momentum only steers, then
make up for some of what rare mixing loses.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import nn

from decentsgd.algorithms.outer import CappedOuter
from decentsgd.engine.layout import Slot, lay_out
from decentsgd.engine.plan import Plan
from decentsgd.engine.sharding import local
from decentsgd.engine.slices import Slice
from decentsgd.engine.stability import QuasiGlobal, is_stable
from decentsgd.errors import InputError
from decentsgd.exchange.wires import build_wire
from decentsgd.graph_manager import Schedule
from decentsgd.graph_manager.analysis.pace import messages_per_step, steps_between_talks
from decentsgd.graph_manager.schedules.link_aware import LinkAware, Message

_OUTER = CappedOuter(1.0, 0.8, warmup=300)
_DRIFT = 0.05
_OUTER_STEPS = 14  # an outer step wants about this many steps to look back on
#: From the widest. A few bits find only part of a difference, so the weights on it are raised.
_RELAXATION = {None: 1.0, "diff8": 1.0, "diff6": 1.0, "diff4": 1.05, "diff3": 1.15, "diff2": 1.2}
_OFTEN_ENOUGH = 0.7  # messages a step
_SOLVES = 8


class TrafficPlanner:
    """`solve` gives the schedule for a plan at a budget, or the user's own if the budget may not be set."""

    def __init__(
        self, model: nn.Module, solve: Callable[[Plan, float], Schedule], qgm: QuasiGlobal | None
    ) -> None:
        self._model, self._slots = model, lay_out(model)
        self._solve, self._qgm = solve, qgm

    def choose(self, given: Plan, may_set_budget: bool) -> tuple[Plan, Schedule]:
        """The best of the settings that are stable, and its schedule."""
        assert given.traffic is not None
        allowed = given.traffic - (1 / given.average_every if given.average_every else 0)
        if allowed <= 0:
            raise InputError(
                f"an exact average every {given.average_every} steps sends more than "
                f"traffic={given.traffic:g} allows by itself; raise one of them"
            )
        full = self._solve(replace(given, drift=_DRIFT), 1.0 if given.budget is None else given.budget)
        free = may_set_budget and given.budget is None
        wires = [given.wire] if given.wire else self._wires(given.fitted_to(full), full, allowed, free)
        plans: dict[str | None, tuple[Plan, Schedule]] = {}
        for caution in range(5):
            for wire in wires:
                if wire not in plans:
                    plans[wire] = self._within(replace(given, wire=wire), full, allowed if free else None)
                plan = self._accelerated(*plans[wire], caution)
                # With room to spare, since real runs also have gradients and a changing rate.
                if is_stable(replace(plan, drift=1.5 * (plan.drift or 0)), plans[wire][1], self._qgm, True):
                    return plan, plans[wire][1]
        if given.outer or given.drift:  # set by hand, so it gets a warning
            return self._accelerated(*plans[wires[0]], 4), plans[wires[0]][1]
        cause = "quasi-global momentum drives the ranks apart when they mix this rarely"
        raise InputError(
            f"traffic={given.traffic:g} has no stable setting: "
            + (
                f"{cause}; use SGD, or more traffic"
                if self._qgm
                else "change the schedule, the wire or the delay"
            )
        )

    def share(self, plan: Plan, schedule: Schedule) -> float:
        """The busiest rank's bytes in rounds, over those of a float32 ring all-reduce in every step."""
        return messages_per_step(schedule) * self._message_share(plan, schedule.size or 1)

    def _message_share(self, plan: Plan, ranks: int) -> float:
        slices = plan.slices(self._slots)
        ddp = 2 * (ranks - 1) / ranks * 4 * sum(part.stop - part.start for part in slices)
        return _wire_bytes(plan, self._slots, slices) / ddp if ddp else 0.0

    def _wires(self, plan: Plan, full: Schedule, allowed: float, free: bool) -> list[str | None]:
        """The wire of first choice, then others that may be stable where it is not."""
        wires = list(_RELAXATION)
        messages = dict.fromkeys(wires, messages_per_step(full))
        if isinstance(full, LinkAware):  # a narrower wire fits more rounds into its seconds
            for wire in wires:
                message = message_of(replace(plan, wire=wire, drift=_DRIFT), self._model)
                messages[wire] = messages_per_step(full.carrying(message))
        enough = _OFTEN_ENOUGH * min(1.0, max(messages.values()))
        for index, wire in enumerate(wires):  # noqa: B007
            wanted = min(messages[wire], _OFTEN_ENOUGH) if free else messages[wire]
            share = self._message_share(replace(plan, wire=wire), full.size or 1)
            if wanted * share <= allowed and messages[wire] >= enough:
                break
        return wires[index::-1][: 3 if free else 1]

    def _within(self, plan: Plan, schedule: Schedule, allowed: float | None) -> tuple[Plan, Schedule]:
        """Lower the budget until the bytes fit. A solver spends a budget only roughly in proportion."""
        budget, sliced = schedule.budget, replace(plan, drift=_DRIFT)
        if isinstance(schedule, LinkAware):  # its rounds depend on the wire
            schedule = self._solve(sliced, budget)
        for attempt in range(_SOLVES):
            plan = plan.fitted_to(schedule)
            share = self.share(replace(plan, drift=_DRIFT), schedule)  # which decides how it is sliced
            if allowed is None or (
                share <= allowed and (share > 0.95 * allowed or budget == 1 or attempt > 3)
            ):
                break
            budget = min(1.0, float(f"{budget * allowed / share * (0.999 - 0.01 * attempt):.4g}"))
            schedule = self._solve(sliced, budget)
        return replace(plan, budget=budget), schedule

    def _accelerated(self, plan: Plan, schedule: Schedule, caution: int) -> Plan:
        """`caution` gives up in turn the outer step, the raised weights, most of the drift gain, and all."""
        drift, rare = plan.drift, messages_per_step(schedule) < _OFTEN_ENOUGH / 2
        if drift is None and plan.rule.keeps_mean and caution < 4 and (schedule.size or 1) > 1:
            drift = _DRIFT if caution < 3 else _DRIFT / 4
        return replace(
            plan,
            drift=drift,
            outer=plan.outer
            or (_OUTER if rare and not caution and not self._qgm and schedule.size != 1 else None),
            relaxation=1.0 if caution > 1 else _RELAXATION.get(plan.wire, 1.0),
            outer_steps=_OUTER_STEPS,
        ).fitted_to(schedule)


def message_of(plan: Plan, model: nn.Module) -> Message:
    """What a round sends over a link. A rank's slices follow one another, so each pays the latency."""
    slots = lay_out(model)
    slices = replace(plan, turns=1).slices(slots)
    sent = _wire_bytes(plan, slots, slices)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    # The other shards of a site's model cross the same link.
    shards = sum(p.numel() for p in trained) / max(1, sum(local(p).numel() for p in trained))
    in_a_row = max(Counter(part.stripe for part in slices).values(), default=1)
    return Message(max(sent * shards, 1.0), build_wire(plan.wire).trips * in_a_row)


def _wire_bytes(plan: Plan, slots: Sequence[Slot], slices: Sequence[Slice]) -> int:
    wire, types = build_wire(plan.wire), {slot.buffer: slot.dtype.to_real() for slot in slots}
    return sum(wire.bytes_for(part.stop - part.start, types[part.buffer]) for part in slices)


def summary(plan: Plan, schedule: Schedule, share: float) -> str:
    parts = [
        f"the {plan.wire or 'full'} wire",
        f"budget {schedule.budget:.3g} (a round every {steps_between_talks(schedule):.3g} steps)",
    ]
    if isinstance(schedule, LinkAware):
        parts.append(f"{schedule.seconds_per_step:.3g} s of rounds a step")
    if outer := plan.outer:
        period = f"{outer.every} steps" if outer.every else f"{plan.cycle} rounds"
        momentum = f"{outer.momentum:g}" + f" (reached in step {outer.warmup})" * bool(outer.warmup)
        length = "a capped length" if isinstance(outer, CappedOuter) else f"lr {outer.lr:g}"
        parts.append(f"an outer step every {period} with {length} and momentum {momentum}")
    parts.append(f"drift gain {plan.drift or 0:g}")
    if plan.relaxation != 1:
        parts.append(f"mixing weights times {plan.relaxation:g}")
    streamed = ", streamed" * plan.streams
    return f"traffic={plan.traffic:g} chose {', '.join(parts)}{streamed}; that is {share:.3%} of DDP's"
