"""MATCHA's probabilities: maximise the algebraic connectivity of the expected graph within a budget.

The semidefinite program is

    maximise t   subject to   S = sum_j p_j L_j - t I  >= 0 on the vectors that sum to zero,
                              sum_j p_j = budget * M,   0 <= p_j <= 1.

At its optimum the eigenvalue is usually repeated, up to n - 2 times on a star, which stalls smooth solvers
and slows cutting planes. Newton's method on the log-determinant barrier does not mind.

Every answer has a proof. For any Z >= 0 of trace 1 on those vectors, lambda2(p) <= sum_j p_j trace(Z L_j),
so the largest right-hand side, a linear program, bounds the optimum; Z is the barrier's S^-1, scaled.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy

from decentsgd.graph_manager.progress import working
from decentsgd.graph_manager.schedules.solvers.laplacians import Laplacians

#: The gap to the bound at which to stop: relative, and absolute for an eigenvalue above 1.
TOLERANCE = 1e-6
STAGES = 20
NEWTON_STEPS = 40


class Solution(NamedTuple):
    probabilities: np.ndarray
    lambda2: float
    bound: float


def maximise_connectivity(laplacians: Laplacians, budget: float) -> Solution:
    """The best probabilities, their lambda2, and a bound that no probabilities in the budget can pass."""
    # In shares of the budget the problem is equally well scaled however small the budget is.
    shares = np.ones(laplacians.count)
    value = _lambda2(laplacians, shares)
    if budget > 1 - 1e-9 or laplacians.count == 1:
        return Solution(budget * shares, budget * value, value if budget > 1 - 1e-9 else budget * value)

    barrier = _Barrier(laplacians, cap=min(1 / budget, laplacians.count), value=value)
    bound = barrier.bound()
    mu = (bound - value) / laplacians.size
    for _ in range(STAGES):
        if bound - value <= TOLERANCE * min(value, 1 / budget):
            break
        mu = min(mu, value) / 10
        with working(f"choosing the probabilities, within {100 * (bound / value - 1):.2g} % of the best"):
            barrier.centre(mu)
        bound = min(bound, barrier.bound())
        reached = _lambda2(laplacians, barrier.shares)
        if reached > value:
            shares, value = barrier.shares, reached
    return Solution(np.minimum(budget * shares, 1.0), budget * value, budget * max(bound, value))


class _Barrier:
    """Minimises ``-t / mu - log det S - sum log(share) - sum log(cap - share)`` at a fixed sum of shares."""

    def __init__(self, laplacians: Laplacians, cap: float, value: float) -> None:
        self.laplacians, self.cap = laplacians, cap
        self.shares, self.t = np.ones(laplacians.count), value / 2
        self._keep(*self._evaluate(self.shares, self.t))

    def bound(self) -> float:
        """The linear program is a fractional knapsack: fill the most valuable matchings first."""
        gains = np.sort(self.laplacians.traces(self.inverse))[::-1] / np.trace(self.inverse)
        filled = np.clip(len(gains) - self.cap * np.arange(len(gains)), 0, self.cap)
        return float(gains @ filled)

    def centre(self, mu: float) -> None:
        """Takes damped Newton steps to the minimum, or as far as rounding lets them go."""
        for _ in range(NEWTON_STEPS):
            direction, decrement = self._newton(mu)
            if not (decrement > 0 and self._advance(direction, decrement, mu) and decrement > 1e-3):
                return

    def _newton(self, mu: float) -> tuple[np.ndarray, float]:
        count, inverse = self.laplacians.count, self.inverse
        below, above = 1 / self.shares, 1 / (self.cap - self.shares)
        gradient = np.append(above - below - self.laplacians.traces(inverse), np.trace(inverse) - 1 / mu)
        hessian = np.empty((count + 1, count + 1))
        hessian[:-1, :-1] = self.laplacians.pair_traces(inverse) + np.diag(below**2 + above**2)
        hessian[-1, :-1] = hessian[:-1, -1] = -self.laplacians.traces(inverse.T @ inverse)
        hessian[-1, -1] = np.vdot(inverse, inverse)

        scale = hessian.diagonal() ** -0.5
        total = np.append(scale[:-1], 0) / np.linalg.norm(scale[:-1])
        system = np.block([[hessian * scale * scale[:, None], total[:, None]], [total, np.zeros(1)]])
        try:
            direction = scale * np.linalg.solve(system, np.append(-gradient * scale, 0))[:-1]
        except np.linalg.LinAlgError:
            return gradient, 0.0
        return direction, float(-gradient @ direction)

    def _advance(self, direction: np.ndarray, decrement: float, mu: float) -> bool:
        for length in 0.5 ** np.arange(30):
            shares, t = self.shares + length * direction[:-1], self.t + length * direction[-1]
            if shares.min() <= 0 or shares.max() >= self.cap:
                continue
            try:
                factor, penalty = self._evaluate(shares, t)
            except np.linalg.LinAlgError:
                continue
            # Near the minimum a full step is provably good, while its gain drowns in rounding.
            if decrement < 0.1 or penalty - self.penalty - (t - self.t) / mu <= -0.1 * length * decrement:
                self.shares, self.t = shares, t
                self._keep(factor, penalty)
                return True
        return False

    def _evaluate(self, shares: np.ndarray, t: float) -> tuple[np.ndarray, float]:
        """The Cholesky factor of S, given the eigenvalue 1 on the constant vector, and the barrier terms."""
        size = self.laplacians.size
        slack = self.laplacians.sum(shares) + (1 + t) / size
        slack[np.diag_indices(size)] -= t
        factor = np.linalg.cholesky(slack)
        return factor, -2 * np.log(factor.diagonal()).sum() - np.log(shares * (self.cap - shares)).sum()

    def _keep(self, factor: np.ndarray, penalty: float) -> None:
        upper = scipy.linalg.lapack.dpotri(factor.T)[0]
        self.inverse = upper + np.triu(upper, 1).T - 1 / len(upper)
        self.penalty = penalty


def _lambda2(laplacians: Laplacians, weights: np.ndarray) -> float:
    return float(np.linalg.eigvalsh(laplacians.sum(weights))[1])
