"""The fixed schedule of D-PSGD (Lian et al. 2017): the whole graph, with one weight on every edge."""

from __future__ import annotations

import networkx as nx
import numpy as np

from decentsgd.graph_manager.graphs.matchings import decompose
from decentsgd.graph_manager.schedules.cycle import Cycle, as_fraction, cycle_state
from decentsgd.graph_manager.schedules.solvers.laplacians import Laplacians


def build_fixed(graph: nx.Graph, budget: float, seed: int) -> Cycle:
    """``W = I - alpha L`` on an evenly spaced fraction of the steps. Self-weights can be negative."""
    matchings = decompose(graph)
    alpha, rounds = 0.0, []
    if matchings:
        spectrum = np.linalg.eigvalsh(Laplacians(matchings, len(graph)).sum(np.ones(len(matchings))))
        alpha = float(2 / (spectrum[1] + spectrum[-1]))
        rounds = [[[(u, v, alpha) for u, v in matching] for matching in matchings]]
    state = cycle_state("fixed", graph, budget, seed, rounds, as_fraction(budget))
    return Cycle(state | {"kind": "fixed", "alpha": alpha})
