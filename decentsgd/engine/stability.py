"""Whether a way of mixing drives the ranks apart.

Outer momentum, drift correction and quasi-global momentum all learn from gossip's corrections. Where those
come rarely or late, what was learnt can overshoot by more than the disagreement that was corrected. All of
it is linear, so following one random disagreement, with no gradients, shows whether it grows. A
difference wire's error is a fixed share of the disagreement, so that is followed too.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from decentsgd.algorithms.outer import CappedOuter
from decentsgd.engine.plan import Plan
from decentsgd.exchange.wires import build_wire
from decentsgd.graph_manager import Round, Schedule
from decentsgd.graph_manager.analysis.pace import steps_between_talks
from decentsgd.graph_manager.analysis.sampling import asked

_PERIODS, _LEAST_STEPS, _MOST_STEPS = 60, 1000, 20_000
_MOST_GROWTH = 1e6
_NOISY_VALUES = 256  # on all ranks together
_UNSTABLE = 10  # stable settings overshoot too, but end below where they began


class QuasiGlobal(NamedTuple):
    """The optimizer QGM: it steps along `gain` times a mean, with the memory `mu`, of how x really moved."""

    mu: float
    gain: float


def is_stable(plan: Plan, schedule: Schedule, qgm: QuasiGlobal | None, strictly: bool = False) -> bool:
    """`strictly` asks for a disagreement that ends below where it began."""
    if not (plan.outer or plan.drift or qgm or plan.relaxation != 1 or plan.streams):
        return True
    period = plan.cycle * steps_between_talks(schedule)
    if plan.outer and plan.outer.every:
        period = max(period, plan.outer.every)
    steps = round(min(max(_PERIODS * period, _LEAST_STEPS), _MOST_STEPS))
    return growth(plan, schedule, qgm, steps) <= (1 if strictly else _UNSTABLE)


def growth(plan: Plan, schedule: Schedule, qgm: QuasiGlobal | None, steps: int) -> float:
    """The factor by which a random disagreement grows in so many steps, at most 1e6."""
    assert schedule.size is not None
    random, miss = np.random.default_rng(0), build_wire(plan.wire).miss
    x = random.standard_normal((schedule.size, max(2, _NOISY_VALUES // schedule.size) if miss else 1))
    if not (start := _spread(x)):
        return 0.0
    learners, every = _Learners(plan, x), plan.average_every
    previous, velocity = x, np.zeros_like(x)
    flights: deque[tuple[float, np.ndarray]] = deque()  # when each lands, and what it adds
    delay = (plan.delay or 1) if plan.streams else np.inf
    for t, rounds in asked(schedule, range(steps)):
        if qgm:
            velocity = qgm.mu * velocity + (1 - qgm.mu) * (x - previous)
            previous, x = x, x + qgm.gain * velocity
        averages = bool(every and (t + 1) % every == 0)
        if flights and (rounds or averages or flights[0][0] <= t):
            x = x + flights.popleft()[1]
            learners.land()
        x = learners.before_rounds(x)
        if rounds or averages or not flights:
            mixed = x * 0 + x.mean(0) if averages else _mixed(x, rounds, plan.relaxation, miss, random)
            result = learners.after_rounds(x, mixed, t, len(rounds), averages)
            if plan.overlap and rounds and not averages:
                flights.append((t + delay, result - x))
            else:
                x = result
                learners.land()
        if (rounds or qgm) and _spread(x) > _MOST_GROWTH * start:
            return _MOST_GROWTH
    return float(_spread(x) / start)


class _Learners:
    """Drift correction and outer momentum, at a learning rate of 1."""

    def __init__(self, plan: Plan, x: np.ndarray) -> None:
        self._settings = plan
        self._c = self._next_c = self._m = np.zeros_like(x)
        self._theta = x
        self._span = self._rounds = self._period = 0

    def land(self) -> None:
        self._c = self._next_c

    def before_rounds(self, x: np.ndarray) -> np.ndarray:
        self._span += 1
        return x + self._c

    def after_rounds(
        self, before: np.ndarray, x: np.ndarray, t: int, rounds: int, averages: bool
    ) -> np.ndarray:
        outer, drift = self._settings.outer, self._settings.drift
        if drift and (rounds or averages):
            self._next_c, self._span = self._c + drift * (x - before) / self._span, 0
        if outer is None:
            return x
        if outer.every:
            due, self._period = (t + 1) // outer.every > self._period, (t + 1) // outer.every
        else:
            due = averages or self._rounds + rounds >= self._settings.cycle
            self._rounds = 0 if averages else (self._rounds + rounds) % self._settings.cycle
        if not due:
            return x
        delta = self._theta - x
        self._m = outer.momentum * self._m + delta
        way = outer.lr * (delta + outer.momentum * self._m)
        if isinstance(outer, CappedOuter):
            most, length = np.linalg.norm([delta, way], axis=2, keepdims=True)
            way *= np.minimum(1, most / (length + 1e-300))
        self._theta = self._theta - way
        return self._theta


def _mixed(
    x: np.ndarray, rounds: Sequence[Round], relaxation: float, miss: float, random: np.random.Generator
) -> np.ndarray:
    for arcs in (np.reshape(round_.arcs, (-1, 3)) for round_ in rounds):
        arcs = arcs[arcs[:, 0] < arcs[:, 1]] if miss else arcs  # both ends of a link decode one difference
        (sources, targets), weights = arcs[:, :2].astype(int).T, relaxation * arcs[:, 2:]
        gaps, x = x[sources] - x[targets], x.copy()
        if miss:
            noise = np.sqrt(miss * (1 - miss) * np.mean(gaps**2, axis=1, keepdims=True))
            gaps = (1 - miss) * gaps + noise * random.standard_normal(gaps.shape)
            np.subtract.at(x, sources, weights * gaps)
        np.add.at(x, targets, weights * gaps)
    return x


def _spread(x: np.ndarray) -> float:
    return float(np.sqrt(x.var(axis=0).mean()))
