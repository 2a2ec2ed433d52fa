"""Steady disagreement, the measure that schedules are compared by.

It is the long-run mean of ``trace(C) / n`` under ``C <- W_t (C + I - J) W_t^T``: how far a rank stays from
the mean when every step adds unit noise to each rank. It is solved for, not simulated, because a large ring
needs about n^2 steps to settle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import reduce
from math import lcm

import numpy as np
import scipy

from decentsgd.graph_manager.analysis.weights import keeps_mean, needs_mass
from decentsgd.graph_manager.schedules.base import SAMPLED_STEPS, Schedule, Solved
from decentsgd.graph_manager.schedules.cycle import Cycle
from decentsgd.graph_manager.schedules.link_aware import LinkAware
from decentsgd.graph_manager.schedules.matcha import Matcha
from decentsgd.graph_manager.schedules.matrices import Matrices
from decentsgd.graph_manager.schedules.random_peer import RandomPeer
from decentsgd.graph_manager.schedules.rounds import Round, columns
from decentsgd.graph_manager.schedules.solvers.covariance import (
    CentringOperator,
    Operator,
    gaps,
    steady_state,
)
from decentsgd.graph_manager.schedules.solvers.laplacians import Laplacians

#: A rate that would repeat only after more rounds than this is analysed as the nearest one that does not.
LONGEST_PATTERN = 100


def steady_disagreement(schedule: Schedule) -> float:
    """Infinite if the ranks never agree. MATCHA's is the expectation over its draws."""
    if schedule.size == 1:
        return 0.0
    if isinstance(schedule, RandomPeer):
        return _of_cycle([schedule.draw(k) for k in range(SAMPLED_STEPS)], schedule)
    if isinstance(schedule, Matcha):
        return _of_matcha(schedule)
    if isinstance(schedule, Cycle):
        return _of_cycle(schedule.rounds, schedule)
    return _of_first_steps(schedule)


def simple_rate(rate: Fraction) -> Fraction:
    """One within 3 % whose pattern of steps is short, and so quick to analyse."""
    return Fraction(round(rate)) if rate > 20 else 1 / (1 / rate).limit_denominator(20)


def _of_first_steps(schedule: Schedule) -> float:
    """For any other schedule: as if its first steps repeated."""
    assert schedule.size is not None
    steps = [(t, round_) for t in range(SAMPLED_STEPS) for round_ in schedule.rounds_at(t) if round_.arcs]
    if not steps:
        return float("inf")
    times = [t for t, _ in steps]
    noise = np.diff([times[-1] - SAMPLED_STEPS, *times]).tolist()
    operators = [Operator(*columns(round_.arcs), schedule.size) for _, round_ in steps]
    return _of_period(operators, noise, schedule.size)


def _of_cycle(rounds: Sequence[Round], schedule: Solved) -> float:
    size, rate = schedule.size, schedule.rate
    if not rounds or not rate:
        return float("inf")
    kind = Operator if not isinstance(schedule, Matrices) or keeps_mean(schedule) else CentringOperator
    mixing = _debiased(rounds, size) if needs_mass(schedule) else rounds
    operators = [kind(*columns(round_.arcs), size) for round_ in mixing]
    if isinstance(schedule, LinkAware):
        rate = simple_rate(rate)
    elif len(operators) % rate.numerator:
        rate = 1 / (1 / rate).limit_denominator(LONGEST_PATTERN)
    count = lcm(len(operators), rate.numerator)
    return _of_period(operators * (count // len(operators)), gaps(count, rate), size)


def _debiased(rounds: Sequence[Round], size: int) -> Iterator[Round]:
    """What push-sum's rounds do to the models z / w, once the masses w have settled."""
    period = reduce(np.matmul, [round_.matrix(size) for round_ in reversed(rounds)])
    for _ in range(30):
        period = period @ period
    masses = period.sum(1) + 1e-300
    for round_ in rounds:
        before, masses = masses, round_.matrix(size) @ masses + 1e-300
        yield Round((u, v, weight * before[u] / masses[v]) for u, v, weight in round_.arcs)


def _of_period(operators: list[Operator], noise: list[int], size: int) -> float:
    with np.errstate(over="ignore", invalid="ignore"):  # a user's matrix may drive the ranks apart
        after_rounds, _ = steady_state(operators, noise, size)
    # Over a gap of g steps the noise of 0, 1, ..., g - 1 silent steps comes on top.
    waiting = Fraction(sum(gap * (gap - 1) for gap in noise), 2 * sum(noise))
    return max(0.0, float(after_rounds) + float(waiting) * (size - 1) / size)


def _of_matcha(schedule: Matcha) -> float:
    """Solves ``X = E[W X W] + I - J`` for ``X = C + I - J`` by conjugate gradients.

    ``E[W X W]`` is ``E[W] X E[W]`` plus a variance term. The first part is diagonal in the eigenvectors of
    ``E[W]``, where it serves as the preconditioner.
    """
    size, alpha, p = schedule.size, schedule.alpha, schedule.probabilities
    laplacians = Laplacians(schedule.matchings, size)
    scale = p.max()  # divided out of both sides, to keep precision at a tiny budget
    values, vectors = np.linalg.eigh(laplacians.sum(alpha * p / scale))
    values, vectors = values[1:], np.ascontiguousarray(vectors[:, 1:])
    root = np.sqrt(values + values[:, None] - scale * values * values[:, None])

    def apply(flat: np.ndarray) -> np.ndarray:
        x = vectors @ (flat.reshape(root.shape) / root) @ vectors.T
        variance = laplacians.sandwich(x, alpha**2 * p / scale * (1 - p))
        return flat - (vectors.T @ variance @ vectors / root).ravel()

    operator = scipy.sparse.linalg.LinearOperator((root.size, root.size), apply, dtype=float)
    noise = (np.eye(size - 1) / root).ravel()
    # The trace is the inner product below, whose error is the square of the solver's.
    solution, _ = scipy.sparse.linalg.cg(operator, noise, rtol=1e-4)
    return max(0.0, float(noise @ solution / scale - (size - 1)) / size)
