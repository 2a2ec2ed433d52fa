"""Gossip's options, checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from numbers import Real
from typing import Any

import torch

from decentsgd import algorithms
from decentsgd.algorithms import Algorithm, Outer, identity
from decentsgd.algorithms.drift import WithDrift
from decentsgd.algorithms.outer import WithOuter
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
_SMALL_COPY = 2**20  # values
_COPIED_PARTS = 8
_MOST_TURNS = 64
_WIRE_OF = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Settings:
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
    #: The optimizer steps by the user's learning rate times this.
    lr_factor: float = 1.0
    #: The schedule's weights are multiplied by this.
    relaxation: float = 1.0
    #: An outer step without a period of its own waits for so many cycles of mixing as take about this long.
    outer_steps: int = 1
    #: From the schedule: the rounds between two outer steps, and the steps over which slices take turns.
    cycle: int = 1
    turns: int = 1
    #: From the sites: where the slices must be cut, so that one rank of each site carries each.
    stripes: tuple[Fraction, ...] = WHOLE

    @cached_property
    def streams(self) -> bool:
        """Whether an overlapped model travels in slices that take turns, or else whole."""
        needs_it = self.traffic or self.delay or build_wire(self.wire).two_way
        return self.overlap and bool(needs_it or self.wrapped_rule()._has_own("after_rounds"))

    def slices(self, slots: Sequence[Slot]) -> list[Slice]:
        """Each slice pays the latency, so a model is cut no finer than its copies need.

        A streamed one is spread over its turns. Any other is copied for `after_rounds`, a slice at a time,
        unless that would change the rule's result.
        """
        longest = None
        if not self.streams and self.rule.elementwise and self.wrapped_rule()._has_own("after_rounds"):
            longest = max(_SMALL_COPY, -(-sum(buffer_lengths(slots)) // _COPIED_PARTS))
        return cut(slots, longest, self.turns, self.stripes, self.delay)

    def schedule_for(self, named: Any) -> Any:
        """The schedule that was named, or the one that these settings imply."""
        if named is None:
            return LINK_AWARE if self.comm_seconds else self.rule.usual_schedule
        if self.comm_seconds and not is_link_aware(named):
            raise InputError(
                f"comm_seconds needs the schedule {LINK_AWARE!r}, by name; leave one of them out"
            )
        if is_link_aware(named) and not (self.comm_seconds or self.traffic):
            raise InputError(f"the {LINK_AWARE} schedule needs comm_seconds, the seconds a step, or traffic")
        return named

    def fitted_to(self, schedule: Schedule) -> Settings:
        if not (self.streams or self.outer or self.drift):
            return self
        spacing, cycle = steps_between_talks(schedule), rounds_to_mix(schedule)
        cycle *= max(1, round(self.outer_steps / (cycle * spacing)))
        turns = min(round(spacing), _MOST_TURNS) if self.streams else 1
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
        types = {name: str(dtype) for dtype, name in _WIRE_OF.items()}
        return {
            "algorithm": identity.describe(self.rule),
            "overlap": str(self.overlap),
            "traffic": str(self.traffic),
            "comm_seconds": str(self.comm_seconds),
            "wire_dtype": str(types.get(self.wire or "", self.wire)),
            "average_every": str(self.average_every),
            "seed": str(self.seed),
            "outer": identity.describe(self.outer) if self.outer else "None",
            "drift": str(self.drift or None),
            "lr_factor": str(self.lr_factor if self.traffic else None),
            "relaxation": str(self.relaxation if self.traffic else None),
            "delay": str((self.delay or 1) if self.streams else None),
        }


def checked(
    algorithm: str | Algorithm,
    wire_dtype: Any,
    survive: bool,
    has_optimizer: bool,
    *,
    wire: Any,
    overlap: Any,
    outer: Any,
    drift: Any,
    traffic: Any,
    comm_seconds: Any,
    budget: Any,
    seed: Any,
    average_every: Any,
    piece_bytes: Any,
    delay: Any,
) -> Settings:
    rule = algorithms.build(algorithm) if isinstance(algorithm, str) else algorithm
    if not isinstance(rule, Algorithm):
        raise InputError(f"algorithm must be a name or an instance of algorithms.Algorithm, not {rule!r}")
    if outer is not None and not isinstance(outer, Outer):
        raise InputError(f"outer must be a decentsgd.algorithms.Outer(lr, momentum), not {outer!r}")
    settings = Settings(
        rule,
        bool(overlap),
        _wire(wire, wire_dtype),
        seed=whole_number(seed, "seed", least=0),
        budget=budget,
        traffic=_number(traffic, "traffic", LEAST_TRAFFIC, 1),
        comm_seconds=None if comm_seconds is None else positive(comm_seconds, "comm_seconds", "0.05"),
        outer=outer,
        drift=_number(drift, "drift", 0, math.inf),
        average_every=_count(average_every, "average_every", 1),
        piece_bytes=_count(piece_bytes, "piece_bytes", 16),
        delay=_count(delay, "delay", 1),
    )
    narrow = "wire_dtype" if wire_dtype else "wire" if wire not in (None, "fp32") else traffic and "traffic"
    for support, option in (
        ("overlap", overlap and "overlap"),
        ("wire_dtype", narrow),
        ("survive", survive and "survive"),
    ):
        if option and support not in rule.supports:
            raise InputError(
                f"{type(rule).__name__} cannot be combined with {option}; "
                f"it supports {', '.join(sorted(rule.supports)) or 'no such option'}"
            )
    around = "traffic" if traffic else "outer" if outer else "drift" if drift else None
    if around and not rule.wrappable:
        raise InputError(
            f"{type(rule).__name__} cannot be combined with {around}: outer steps and drift correction would "
            "upset what the rule itself keeps track of; use the mix rule"
        )
    if traffic and budget == 0:
        raise InputError("traffic has no effect at budget 0, which sends nothing; leave one of them out")
    if settings.drift and not rule.keeps_mean:
        raise InputError(
            f"{type(rule).__name__} cannot be combined with drift: it does not keep the ranks' mean, so "
            "their corrections would not cancel"
        )
    if settings.delay and not overlap:
        raise InputError("delay has no effect without overlap=True; leave it out")
    needing = "traffic" if traffic else "drift" if drift else needs_optimizer(rule) and type(rule).__name__
    if needing and not has_optimizer:
        raise InputError(
            f"{needing} needs to see the optimizer; pass it as Gossip(model, optimizer=optimizer)"
        )
    return settings


def needs_optimizer(rule: Algorithm) -> bool:
    return rule.uses_rates or any(map(rule._has_own, OPTIMIZER_HOOKS))


def _wire(name: Any, dtype: Any) -> str | None:
    if dtype is not None and dtype not in list(_WIRE_OF):
        raise InputError(f"wire_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {dtype!r}")
    check_wire(name)
    if name and dtype and name != _WIRE_OF[dtype]:
        raise InputError(f"wire={name!r} contradicts wire_dtype={dtype}; give only one")
    return name or _WIRE_OF.get(dtype)


def _count(value: Any, name: str, least: int) -> int | None:
    return None if value is None else whole_number(value, name, least=least)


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
