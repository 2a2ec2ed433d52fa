"""Gossip's arguments as one frozen value: checked here, completed by `planner.py`, and equal on all ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any

from decentsgd import algorithms
from decentsgd.algorithms import Algorithm, Outer, identity
from decentsgd.algorithms.drift import WithDrift
from decentsgd.algorithms.outer import WithOuter
from decentsgd.algorithms.periodic import Periodic
from decentsgd.engine.layout import Slot, buffer_lengths
from decentsgd.engine.slices import WHOLE, Slice, cut
from decentsgd.errors import InputError
from decentsgd.exchange.wires import build_wire, check_wire
from decentsgd.graph_manager import Schedule, whole_number
from decentsgd.graph_manager.analysis.pace import rounds_to_mix, steps_between_talks
from decentsgd.graph_manager.schedules.catalog import is_link_aware
from decentsgd.graph_manager.schedules.link_aware import LINK_AWARE, LinkAware, positive

OPTIMIZER_HOOKS = ("before_optimizer_step", "after_optimizer_step")
LEAST_TRAFFIC = 0.001
MOST_TURNS = 64
_SMALL_COPY = 2**20  # values
_COPIED_PARTS = 8
#: Beside the graph and the schedule, the options that only gossip has.
_OF_GOSSIP = ("budget", "comm_seconds", "outer", "drift", "average_every", "piece_bytes")


@dataclass(frozen=True)
class Plan:
    """None stands for what the user left open. `traffic` may then choose it."""

    rule: Algorithm
    overlap: bool = False
    wire: str | None = None
    average_every: int | None = None
    piece_bytes: int | None = None
    seed: int = 0
    budget: float | None = None
    traffic: float | None = None
    comm_seconds: float | None = None
    outer: Outer | None = None
    drift: float | None = None
    delay: int | None = None
    survive: bool = False
    #: From `traffic`: its choice in words, and the factor on the schedule's weights.
    choice: str | None = None
    relaxation: float = 1.0
    #: An outer step without a period of its own waits for so many cycles of mixing as take about this long.
    outer_steps: int = 1
    #: From the schedule: the rounds between two outer steps, and the steps over which slices take turns.
    cycle: int = 1
    turns: int = 1
    #: From the sites: where the slices must be cut, so that one rank of each site carries each.
    stripes: tuple[Fraction, ...] = WHOLE

    @property
    def gossips(self) -> bool:
        """Whether the method has a graph, or else meets all ranks."""
        return not isinstance(self.rule, Periodic)

    @cached_property
    def streams(self) -> bool:
        """Whether an overlapped model travels in slices that take turns, or else whole."""
        asked = self.traffic or self.delay or build_wire(self.wire).two_way
        return self.overlap and bool(asked or self.wrapped_rule().needs_streaming)

    @property
    def steps_in_flight(self) -> float:
        """The loop's delay."""
        return (self.delay or 1) if self.streams else math.inf if self.overlap else 0

    def slices(self, slots: Sequence[Slot]) -> list[Slice]:
        """For gossip. Each slice pays the latency, so a model is cut no finer than its copies need.

        A streamed one is spread over its turns. Any other is copied for `after_rounds`, a slice at a time,
        unless that would change the rule's result.
        """
        longest = None
        if not self.streams and self.rule.elementwise and self.wrapped_rule()._has_own("after_rounds"):
            longest = max(_SMALL_COPY, -(-sum(buffer_lengths(slots)) // _COPIED_PARTS))
        return cut(slots, longest, self.turns, self.stripes, self.delay)

    def schedule_for(self, named: Any) -> Any:
        """The schedule that was named, or the one that this plan implies."""
        if named is None:
            return LINK_AWARE if self.comm_seconds else self.rule.usual_schedule
        if self.comm_seconds and not is_link_aware(named):
            raise InputError(
                f"comm_seconds needs the schedule {LINK_AWARE!r}, by name; leave one of them out"
            )
        if is_link_aware(named) and not (self.comm_seconds or self.traffic):
            raise InputError(f"the {LINK_AWARE} schedule needs comm_seconds, the seconds a step, or traffic")
        return named

    def fitted_to(self, schedule: Schedule) -> Plan:
        if not (self.streams or self.outer or self.drift):
            return self
        spacing, cycle = steps_between_talks(schedule), rounds_to_mix(schedule)
        cycle *= max(1, round(self.outer_steps / (cycle * spacing)))
        turns = min(round(spacing), MOST_TURNS) if self.streams else 1
        if isinstance(schedule, LinkAware):  # each further slice would pay the latency again
            turns = int(
                min(turns, (schedule.message.trips + schedule.spare_trips) / build_wire(self.wire).trips)
            )
        return replace(self, cycle=cycle, turns=max(turns, 1))

    def wrapped_rule(self) -> Algorithm:
        rule = WithDrift(self.rule, self.drift) if self.drift else self.rule
        return WithOuter(rule, self.outer, self.cycle) if self.outer else rule

    def maths(self) -> dict[str, str]:
        """The options that shape the result, as text. A saved state fits only where they are equal."""
        return {
            "algorithm": identity.describe(self.rule),
            "overlap": str(self.overlap),
            "traffic": str(self.traffic),
            "comm_seconds": str(self.comm_seconds),
            "wire": str(self.wire),
            "average_every": str(self.average_every),
            "seed": str(self.seed),
            "outer": identity.describe(self.outer) if self.outer else "None",
            "drift": str(self.drift or None),
            "relaxation": str(self.relaxation if self.traffic else None),
            "delay": str((self.delay or 1) if self.streams else None),
        }


def make_plan(algorithm: Any, graph: Any, schedule: Any, has_optimizer: bool, **given: Any) -> Plan:
    """Check the arguments that `Gossip` was given, each alone and then together."""
    check_wire(given["wire"])
    if given["outer"] is not None and not isinstance(given["outer"], Outer):
        raise InputError(f"outer must be a decentsgd.algorithms.Outer(lr, momentum), not {given['outer']!r}")
    for name, least in (("average_every", 1), ("piece_bytes", 16), ("delay", 1)):
        given[name] = None if given[name] is None else whole_number(given[name], name, least=least)
    if given["comm_seconds"] is not None:
        given["comm_seconds"] = positive(given["comm_seconds"], "comm_seconds", "0.05")
    given.update(
        overlap=bool(given["overlap"]),
        survive=bool(given["survive"]),
        seed=whole_number(given["seed"], "seed", least=0),
        traffic=_number(given["traffic"], "traffic", LEAST_TRAFFIC, 1),
        drift=_number(given["drift"], "drift", 0, math.inf),
    )
    asked = {"graph": graph, "schedule": schedule} | {name: given[name] for name in _OF_GOSSIP}
    of_gossip = [name for name, value in asked.items() if value is not None]

    if algorithm is None:
        algorithm = algorithms.usual_algorithm(given["traffic"], given["wire"], bool(of_gossip))
    rule = algorithms.build(algorithm) if isinstance(algorithm, str) else algorithm
    if not isinstance(rule, Algorithm):
        raise InputError(f"algorithm must be a name or an instance of algorithms.Algorithm, not {rule!r}")
    plan = Plan(rule, **given)
    if of_gossip and not plan.gossips:
        raise InputError(
            f"{type(rule).__name__} cannot be combined with {of_gossip[0]}: all ranks meet, and nobody "
            "gossips; leave it out"
        )
    _require_supported(plan)
    _require_effect(plan)
    needing = "drift" if plan.drift else needs_optimizer(rule) and type(rule).__name__
    if needing and not has_optimizer:
        raise InputError(
            f"{needing} needs to see the optimizer; pass it as Gossip(model, optimizer=optimizer)"
        )
    plan.schedule_for(schedule)
    return plan


def needs_optimizer(rule: Algorithm) -> bool:
    return rule.uses_rates or any(map(rule._has_own, OPTIMIZER_HOOKS))


def _require_supported(plan: Plan) -> None:
    rule, name = plan.rule, type(plan.rule).__name__
    needs = {"overlap": plan.overlap, "wire": plan.wire not in (None, "fp32"), "survive": plan.survive}
    options = {option: option for option, used in needs.items() if used}
    if plan.traffic:  # under gossip, it narrows the wire
        options.setdefault("wire" if plan.gossips else "traffic", "traffic")
    for support, option in options.items():
        if support not in rule.supports:
            raise InputError(
                f"{name} cannot be combined with {option}; "
                f"it supports {', '.join(sorted(rule.supports)) or 'no such option'}"
            )
    around = "traffic" if plan.traffic else "outer" if plan.outer else "drift" if plan.drift else None
    if around and plan.gossips and not rule.wrappable:
        raise InputError(
            f"{name} cannot be combined with {around}: outer steps and drift correction would upset what "
            "the rule itself keeps track of; use the mix rule"
        )
    if plan.drift and not rule.keeps_mean:
        raise InputError(
            f"{name} cannot be combined with drift: it does not keep the ranks' mean, so their corrections "
            "would not cancel"
        )


def _require_effect(plan: Plan) -> None:
    if plan.traffic and plan.budget == 0:
        raise InputError("traffic has no effect at budget 0, which sends nothing; leave one of them out")
    if plan.delay and not plan.overlap:
        raise InputError("delay has no effect without overlap=True; leave it out")
    only_averages = plan.average_every == 1 or (plan.average_every and plan.budget == 0)
    if only_averages and plan.wire not in (None, "fp32"):
        raise InputError(
            "wire has no effect here, since only average_every sends, and its means are exact; use the "
            "algorithm local-sgd or diloco, whose means take a wire"
        )


def _number(value: Any, name: str, least: float, most: float) -> float | None:
    if value is None:
        return None
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not least <= float(value) <= min(most, 1e300)
    ):
        limits = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise InputError(f"{name} must be a number {limits}, not {value!r}")
    return float(value)
