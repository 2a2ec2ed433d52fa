"""How the covariance of the ranks' disagreement evolves under a cycle of rounds.

Every step adds independent unit noise to each rank and then mixes: ``C <- W (C + I - J) W^T``.
"""

from __future__ import annotations

from collections.abc import Sequence
from fractions import Fraction
from math import ceil

import numpy as np
import scipy

from decentsgd.graph_manager.progress import counting

#: Up to this many ranks, making a sparse matrix costs more than using a dense one.
DENSE_SIZE = 32


class Operator:
    """A round as an operator on matrices. It touches only the ranks that take part: on a star, two."""

    def __init__(self, sources: np.ndarray, targets: np.ndarray, weights: np.ndarray, size: int) -> None:
        ranks = np.arange(size)
        own = 1 - np.bincount(targets, weights, size)
        places = np.append(targets, ranks), np.append(sources, ranks)
        if size <= DENSE_SIZE:
            self._matrix, self._few = np.zeros((size, size)), None
            self._matrix[places] = np.append(weights, own)
            return
        self._matrix = scipy.sparse.csr_array((np.append(weights, own), places), shape=(size, size))
        self._few = np.unique(targets) if 4 * len(targets) <= size else None
        if self._few is not None:
            self._matrix = self._matrix[self._few]

    def left(self, matrix: np.ndarray) -> np.ndarray:
        """``W X``; the argument may be overwritten."""
        if self._few is None:
            return self._matrix @ matrix
        matrix[self._few] = self._matrix @ matrix
        return matrix

    def both(self, symmetric: np.ndarray) -> np.ndarray:
        """``W X W^T``; the argument may be overwritten."""
        half = self._matrix @ symmetric
        if self._few is None:
            return self._matrix @ half.T
        half[:, self._few] = self._matrix @ half.T
        symmetric[self._few], symmetric[:, self._few] = half, half.T
        return symmetric


class CentringOperator(Operator):
    """For a round that moves the mean: what it leaves is measured from the new mean."""

    def left(self, matrix: np.ndarray) -> np.ndarray:
        mixed = super().left(matrix)
        return mixed - mixed.mean(0)

    def both(self, symmetric: np.ndarray) -> np.ndarray:
        return self.left(self.left(symmetric).T)


def add_noise(covariance: np.ndarray, amount: float) -> None:
    if amount:
        covariance -= amount / len(covariance)
        covariance[np.diag_indices(len(covariance))] += amount


def gaps(count: int, rate: Fraction) -> list[int]:
    """For each of the first rounds of a cycle, how many steps have begun since the round before it."""
    return [ceil((k + 1) / rate) - ceil(k / rate) for k in range(count)]


def steady_state(
    operators: Sequence[Operator], noise: Sequence[float], size: int
) -> tuple[float, np.ndarray]:
    """For rounds that repeat for ever, each after its amount of noise: the mean of ``trace(C) / n`` over
    the ends of rounds, weighted by the noise that follows, and C at the end of a period.
    """
    period, added = np.eye(size) - 1 / size, np.zeros((size, size))
    for operator, amount in zip(counting(operators, "first pass, round"), noise, strict=True):
        add_noise(added, amount)
        period, added = operator.left(period), operator.both(added)
    # C = P C P^T + Q, summed by doubling the number of periods.
    for _ in range(48):
        if np.vdot(period, period) < 1e-10:
            break
        added = added + period @ added @ period.T
        period = period @ period
    else:
        return float("inf"), added
    covariance, total = added, 0.0
    for operator, amount, following in zip(
        counting(operators, "last pass, round"), noise, [*noise[1:], noise[0]], strict=True
    ):
        add_noise(covariance, amount)
        covariance = operator.both(covariance)
        total += following * np.trace(covariance)
    return total / sum(noise) / size, covariance
