"""The planned schedule."""

from __future__ import annotations

from fractions import Fraction
from math import ceil

import networkx as nx
import numpy as np

from decentsgd.graph_manager.covariance import Mixer, add_noise, gaps
from decentsgd.graph_manager.cycle import Cycle, as_fraction, cycle_state
from decentsgd.graph_manager.laplacians import Laplacians, across
from decentsgd.graph_manager.matchings import decompose


def build_planned(graph: nx.Graph, budget: float, seed: int) -> Cycle:
    matchings, size = decompose(graph), len(graph)
    if not matchings:
        return Cycle(cycle_state("planned", graph, budget, seed, [], Fraction(0)))
    edges = Laplacians(matchings, size)
    allowed = as_fraction(budget) * len(matchings)
    least = max(60, 6 * len(matchings))
    count = max(range(least, 2 * least), key=lambda k: Fraction(k, ceil(k / allowed)))
    rate = Fraction(count, ceil(count / allowed))
    covariance, rounds = np.zeros((size, size)), []
    for gap in gaps(count, rate) * 2:
        add_noise(covariance, gap)
        busy, chosen = set(), []
        for e in np.argsort(-across(covariance, edges.u, edges.v), kind="stable"):
            u, v = int(edges.u[e]), int(edges.v[e])
            if u not in busy and v not in busy:
                busy |= {u, v}
                chosen.append(e)
        a, b = edges.u[chosen], edges.v[chosen]
        covariance = Mixer(np.append(a, b), np.append(b, a), np.full(2 * len(a), 0.5), size).both(covariance)
        rounds.append([sorted((int(u), int(v), 0.5) for u, v in zip(a, b, strict=True))])
    return Cycle(cycle_state("planned", graph, budget, seed, rounds[count:], rate))
