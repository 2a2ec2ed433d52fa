"""The MATCHA schedule (Wang et al., arXiv 1905.09435): each matching is on with its own probability."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
import scipy

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.matchings import decompose
from decentsgd.graph_manager.progress import working
from decentsgd.graph_manager.schedules.base import Solved, header
from decentsgd.graph_manager.schedules.rounds import Round, Union, paired
from decentsgd.graph_manager.schedules.solvers.connectivity import maximise_connectivity
from decentsgd.graph_manager.schedules.solvers.laplacians import Laplacians

FORESEEN_DRAWS = 2**17
MAX_RANKS = 2048


class Matcha(Solved):
    """Step t is ``W = I - alpha * (sum of the Laplacians of the matchings drawn for (seed, t))``."""

    kind = "matcha"

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(state)
        self.matchings = [[(u, v) for u, v in matching] for matching in state["matchings"]]
        self.probabilities = np.array(state["probabilities"], dtype=float)
        self.probabilities.flags.writeable = False
        self.alpha: float = state["alpha"]
        self.rho: float = state["rho"]
        #: The algebraic connectivity of the expected graph, and a proven bound on the best possible.
        self.lambda2: float = state["lambda2"]
        self.lambda2_bound: float = state["lambda2_bound"]
        self.constant = len(self.matchings) <= 1 or bool((self.probabilities == 1).all())
        self._parts = [paired((u, v, self.alpha) for u, v in matching) for matching in self.matchings]
        self._limits = [int(p * 2**64) for p in state["probabilities"]]

    def rounds_at(self, t: int) -> Sequence[Round]:
        on = self._drawn(t)
        return (Union(on),) if on else ()

    def _drawn(self, t: int) -> list[Round]:
        # A hash, because its output is the same in every version of every library, on every host.
        count = len(self._parts)
        draws = struct.unpack(f"<{count}Q", hashlib.shake_128(b"%d %d" % (self.seed, t)).digest(8 * count))
        return [part for part, draw, p in zip(self._parts, draws, self._limits, strict=True) if draw < p]

    def usage(self) -> list[tuple[Round, float]]:
        return list(zip(self._parts, self.probabilities.tolist(), strict=True))

    def first_uses(self, start: int = 0) -> Iterator[tuple[int, Round]]:
        """Exact as far as `FORESEEN_DRAWS` reach, and an expectation after that."""
        unused = set(map(id, self._parts))
        end = start + FORESEEN_DRAWS // max(len(self._parts), 8)
        for t in range(start, end):
            if not unused:
                return
            for part in self._drawn(t):
                if id(part) in unused:
                    unused.remove(id(part))
                    yield t, part
        yield from (use for use in super().first_uses(end) if id(use[1]) in unused)

    @cached_property
    def matchings_per_step(self) -> float:
        return float(self.probabilities.sum())


def most_edges(ranks: int) -> int:
    """Below budget 1, where each Newton step towards the probabilities costs edges x ranks^2."""
    return 2**35 // max(ranks, 1024) ** 2


def build_matcha(graph: nx.Graph, budget: float, seed: int) -> Matcha:
    edges, most = graph.number_of_edges(), most_edges(len(graph))
    if len(graph) > MAX_RANKS:
        raise InputError(f"the limit for matcha is {MAX_RANKS:,} ranks, not {len(graph):,}; use planned")
    if budget < 1 and edges > most:
        raise InputError(
            f"{graph.name} has {edges:,} edges, and the limit for matcha below budget 1 on {len(graph):,} "
            f"ranks is {most:,}; use a sparser graph or another schedule"
        )
    matchings = decompose(graph)
    probabilities, lambda2, bound, alpha, rho = np.zeros(0), 0.0, 0.0, 0.0, 0.0
    if matchings:
        laplacians = Laplacians(matchings, len(graph))
        probabilities, lambda2, bound = maximise_connectivity(laplacians, budget)
        with working("choosing the weight"):
            alpha, rho = best_weight(laplacians, probabilities)
    solution = {
        "matchings": [[list(edge) for edge in matching] for matching in matchings],
        "probabilities": probabilities.tolist(),
        "alpha": alpha,
        "rho": rho,
        "lambda2": lambda2,
        "lambda2_bound": bound,
    }
    return Matcha(header(Matcha.kind, "matcha", [graph], budget, seed) | solution)


def best_weight(laplacians: Laplacians, probabilities: np.ndarray) -> tuple[float, float]:
    """The alpha that minimises ``rho = lambda_max(E[W^T W] - J)``, a convex function, and that rho."""
    # The search is on (rho - 1) / scale: at a tiny budget rho itself differs from 1 only by rounding.
    scale = probabilities.max()
    mean = laplacians.sum(probabilities / scale)
    square = scale * (mean @ mean) + 2 * laplacians.sum(probabilities / scale * (1 - probabilities))
    # Past this weight the diagonal alone shows that rho exceeds 1.
    largest = 2 * np.min(mean.diagonal() / square.diagonal())
    shift = 2 * largest * np.trace(mean) / laplacians.size  # moves the constant vector out of the way

    def excess(alpha: float) -> float:
        return float(np.linalg.eigvalsh(alpha**2 * square - 2 * alpha * mean - shift)[-1])

    best = scipy.optimize.minimize_scalar(
        excess, bounds=(0, largest), method="bounded", options={"xatol": 1e-7 * largest}
    )
    return float(best.x), max(0.0, float(1 + scale * best.fun))
