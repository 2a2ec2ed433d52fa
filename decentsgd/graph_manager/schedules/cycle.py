"""Schedules that repeat a list of rounds at a steady rate, as most built-in ones do."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from math import ceil
from typing import Any

import networkx as nx

from decentsgd.graph_manager.schedules.base import Solved, header
from decentsgd.graph_manager.schedules.rounds import Arc, Round, Union, paired

#: The ``(u, v, weight)`` of one matching.
Pairs = Sequence[Arc]


class Cycle(Solved):
    """By the end of step t, ``floor((t + 1) * rate)`` rounds of the endlessly repeated list have run."""

    kind = "cycle"

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(state)
        self.rounds = tuple(self._round(stored) for stored in state["rounds"])
        self.rate = Fraction(state["rate"])
        self._count, self._steps = self.rate.as_integer_ratio()
        self.constant = all(round_ == self.rounds[0] for round_ in self.rounds)

    def _round(self, stored: Any) -> Round:
        parts = [paired(pairs) for pairs in stored]
        return parts[0] if len(parts) == 1 else Union(parts)

    def rounds_at(self, t: int) -> Sequence[Round]:
        rounds = self.rounds
        if not rounds:
            return ()
        turns = range(t * self._count // self._steps, (t + 1) * self._count // self._steps)
        return tuple([rounds[turn % len(rounds)] for turn in turns])

    def usage(self) -> list[tuple[Round, float]]:
        return [(round_, float(self.rate / len(self.rounds))) for round_ in self.rounds]

    def first_uses(self, start: int = 0) -> Iterator[tuple[int, Round]]:
        first = start * self._count // self._steps
        for turn in range(first, first + len(self.rounds)) if self.rate else ():
            yield ceil((turn + 1) / self.rate) - 1, self.rounds[turn % len(self.rounds)]

    @cached_property
    def matchings_per_step(self) -> float:
        matchings = sum(len(matchings) for matchings in self._state["rounds"])
        return float(self.rate * matchings / max(len(self.rounds), 1))


def cycle_state(
    name: str, graph: nx.Graph, budget: float, seed: int, rounds: Sequence[Sequence[Pairs]], rate: Fraction
) -> dict[str, Any]:
    """The state of a `Cycle` whose rounds are each given as their matchings."""
    return header(Cycle.kind, name, [graph], budget, seed) | {
        "rounds": [[[list(pair) for pair in pairs] for pairs in matchings] for matchings in rounds],
        "rate": str(rate),
    }


def as_fraction(budget: float) -> Fraction:
    """The fraction that was meant: 1/10 for 0.1 and 1/3 for 1/3, so that no step slips by rounding."""
    exact = Fraction(budget)
    return exact.limit_denominator(int(10**6 / exact)) if exact else exact
