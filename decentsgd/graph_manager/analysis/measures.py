"""A graph's facts, and what a built-in schedule costs and achieves on it."""

from __future__ import annotations

from functools import partial
from typing import Any

import networkx as nx
import numpy as np
import scipy

from decentsgd.graph_manager.analysis.disagreement import steady_disagreement
from decentsgd.graph_manager.analysis.pace import messages_per_step
from decentsgd.graph_manager.graphs.matchings import decompose, has_own_split, is_complete
from decentsgd.graph_manager.progress import counting
from decentsgd.graph_manager.schedules.base import Schedule, Solved


def measure(schedule: Schedule) -> dict[str, float]:
    """Long-run means for a built-in schedule on one graph. An edge is a message each way."""
    assert isinstance(schedule, Solved)
    return {
        "matchings_per_step": schedule.matchings_per_step,
        "edges_per_step": sum(len(piece.arcs) * times for piece, times in schedule.usage()) / 2,
        "busiest_rank_messages_per_step": messages_per_step(schedule),
        "steady_disagreement": steady_disagreement(schedule),
    }


def facts(graph: nx.Graph) -> dict[str, Any]:
    size, degrees = len(graph), [degree for _, degree in graph.degree]
    if size == 1:
        diameter, lambda2, matchings = 0, 0.0, 0
    elif is_complete(graph) and not has_own_split(graph):  # it may have millions of edges
        diameter, lambda2, matchings = 1, float(size), size - 1 + size % 2
    else:
        adjacency = nx.to_numpy_array(graph, weight=None)
        diameter, matchings = _diameter(adjacency), len(decompose(graph))
        lambda2 = float(np.linalg.eigvalsh(scipy.sparse.csgraph.laplacian(adjacency))[1])
    return {
        "name": graph.name,
        "ranks": size,
        "edges": graph.number_of_edges(),
        "min_degree": min(degrees),
        "max_degree": max(degrees),
        "diameter": diameter,
        "lambda2": lambda2,
        "matchings": matchings,
    }


def _diameter(adjacency: np.ndarray) -> int:
    # A few sources at a time, so that progress can be told in between.
    links = scipy.sparse.csr_matrix(adjacency)
    batches = np.array_split(np.arange(links.shape[0]), links.shape[0] // 64 + 1)
    from_batch = partial(scipy.sparse.csgraph.dijkstra, links)
    return int(max(from_batch(indices=batch).max() for batch in counting(batches, "diameter, part")))
