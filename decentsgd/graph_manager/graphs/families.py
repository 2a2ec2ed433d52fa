"""The built-in graphs that exist for any number of ranks."""

from __future__ import annotations

import math
import random
from collections.abc import Callable

import networkx as nx
import numpy as np
import scipy

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.limits import check_edges
from decentsgd.graph_manager.progress import counting

DRAWS = 200


def ring(size: int) -> nx.Graph:
    return nx.circulant_graph(size, [1] if size > 1 else [])


def exponential(size: int, kind: type[nx.Graph] = nx.Graph) -> nx.Graph:
    """Rank i has an edge to i + 1, 2, 4, ..."""
    graph = nx.empty_graph(size, kind)
    graph.add_edges_from(
        (i, (i + (1 << e)) % size) for e in range((size - 1).bit_length()) for i in range(size)
    )
    return graph


def torus(size: int) -> nx.Graph:
    """The squarest grid that wraps around, numbered row by row; for a prime size that is a ring."""
    rows = max(d for d in range(1, math.isqrt(size) + 1) if size % d == 0)
    grid = nx.grid_2d_graph(rows, size // rows, periodic=True)
    return nx.convert_node_labels_to_integers(grid, ordering="sorted")


def star(size: int) -> nx.Graph:
    return nx.star_graph(size - 1)


def regular(size: int, generator: random.Random, degree: float | None) -> nx.Graph:
    if degree is None:
        degree = min(4, size - 1)
    if degree != int(degree) or not min(2, size - 1) <= degree < size or size * degree % 2:
        raise InputError(
            f"no connected graph on {size} nodes has degree {degree:g} everywhere; the degree must be a "
            f"whole number from {min(2, size - 1)} to {size - 1}, and even for an odd number of nodes"
        )
    check_edges(size * int(degree) // 2, f"regular:{degree:g} on {size:,} ranks")
    if degree == 2:  # a random one is seldom connected, and when it is, it is a ring
        return nx.cycle_graph(generator.sample(range(size), size))
    if 2 * degree >= size - 1:  # so dense that it must be connected, and its complement is quicker to draw
        return nx.complement(nx.random_regular_graph(size - 1 - int(degree), size, generator))
    return _connected(lambda: nx.random_regular_graph(int(degree), size, generator), "degree")


def erdos_renyi(size: int, generator: random.Random, probability: float | None) -> nx.Graph:
    if probability is None:
        probability = 2 * math.log(size) / size  # twice the threshold of connectivity
    elif not 0 < probability <= 1:
        raise InputError(f"the edge probability of erdos-renyi must be in (0, 1], not {probability:g}")
    expected = round(probability * size * (size - 1) / 2)
    check_edges(expected, f"on average, erdos-renyi:{probability:g} on {size:,} ranks")
    return _connected(lambda: nx.fast_gnp_random_graph(size, probability, generator), "edge probability")


def geometric(size: int, generator: random.Random, radius: float | None) -> nx.Graph:
    """Random points in the unit square, linked within a radius; the default one always connects them."""
    if radius is not None and radius <= 0:
        raise InputError(f"the radius of geometric must be above 0, not {radius:g}")

    def draw() -> nx.Graph:
        points = [(generator.random(), generator.random()) for _ in range(size)]
        distances = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(points))
        usual = math.sqrt(2 * math.log(size) / (math.pi * size))
        reach = radius or max(usual, scipy.sparse.csgraph.minimum_spanning_tree(distances).max())
        edges = np.argwhere(np.triu(distances <= reach, 1))
        check_edges(len(edges), f"geometric:{reach:g} on {size:,} ranks")
        graph = nx.empty_graph(size)
        graph.add_edges_from(edges.tolist())
        return graph

    return _connected(draw, "radius")


def _connected(draw: Callable[[], nx.Graph], parameter: str) -> nx.Graph:
    for _ in counting(range(DRAWS), "draw"):
        graph = draw()
        if nx.is_connected(graph):
            return graph
    raise InputError(f"none of {DRAWS} random graphs was connected; raise the {parameter}")


PLAIN: dict[str, Callable[[int], nx.Graph]] = {
    "complete": nx.complete_graph,
    "ring": ring,
    "torus": torus,
    "star": star,
    "exponential": exponential,
}
#: These take a seed and, after a colon, one number.
RANDOM: dict[str, Callable[[int, random.Random, float | None], nx.Graph]] = {
    "regular": regular,
    "erdos-renyi": erdos_renyi,
    "geometric": geometric,
}
