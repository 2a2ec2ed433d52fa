"""A list of edges does not say whether they go one way. It is read as undirected, and remembers its order."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import networkx as nx

_LISTED = "decentsgd's edges as listed"


def listed(edges: Sequence[tuple[Hashable, Hashable]], graph: nx.Graph | None = None) -> nx.Graph:
    """The undirected graph of these edges, which is made unless it is given."""
    graph = nx.from_edgelist(edges) if graph is None else graph
    graph.graph[_LISTED] = edges
    return graph


def with_directions(graph: nx.Graph) -> nx.Graph:
    """A graph that was `listed`, with each edge from its first node to its second. Any other as it is."""
    if _LISTED not in graph.graph:
        return graph
    directed = nx.empty_graph(graph.nodes, nx.DiGraph)
    directed.add_edges_from((u, v, graph[u][v]) for u, v in graph.graph[_LISTED])
    return directed
