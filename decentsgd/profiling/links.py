"""A graph whose edges have their measured `bandwidth_mbit` and `latency_ms`, and its file."""

from __future__ import annotations

import random
import socket
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import networkx as nx

from decentsgd.comm.channel import Channel
from decentsgd.errors import Failure, InputError
from decentsgd.profiling.pair import measure_pair
from decentsgd.storage import replacing

#: With their figures, more would not fit into a graph file.
MOST_EDGES = 25_000
_WHAT = "while measuring the links"

Edge = tuple[int, int]


def node_ranks(channel: Channel, sites: str | None) -> list[int]:
    """The lowest rank of each node: of each host, of `sites` equal parts, or else every rank. Collective."""
    if sites == "host":
        return sorted(set(channel.hosts(_WHAT)))
    count = int(sites or channel.size)
    if channel.size % count:
        raise InputError(
            f"--sites {count} cannot split {channel.size} ranks into equal sites; "
            "give a number that divides them, or --sites host"
        )
    return list(range(0, channel.size, channel.size // count))


def measure_links(channel: Channel, graph: nx.Graph, ranks: Sequence[int], seconds: float) -> nx.Graph:
    """The edges of `graph` that could be measured in `seconds`. Node i is rank `ranks[i]`. Collective.

    Nobody can tell which pairs share a link, so only one is measured at a time. It stands for all edges
    between the same two hosts. Those that connect the graph come first, and are measured in any case.
    """
    hosts, names = channel.hosts(_WHAT), channel.gather(socket.gethostname(), _WHAT)
    needed, rest = _in_order(graph, [hosts[rank] for rank in ranks])
    measured = nx.Graph()
    measured.add_nodes_from((node, {"host": names[rank]}) for node, rank in enumerate(ranks))
    deadline = time.monotonic() + seconds
    for count, edges in enumerate(needed + rest, start=1):
        u, v = (ranks[node] for node in edges[0])
        figures = measure_pair(channel, u + v - channel.rank) if channel.rank in (u, v) else {}
        figures, late = channel.gather((figures, time.monotonic() > deadline), _WHAT)[u]
        measured.add_edges_from((*edge, graph.edges[edge] | figures) for edge in edges)
        if late and count >= len(needed):
            break
    return measured


def check_replaceable(path: Path) -> None:
    """Measured links replace only earlier ones, and not a graph that the user has written."""
    if not (path.is_file() and path.stat().st_size):
        return
    try:
        graph = (nx.read_graphml if path.suffix.lower() == ".graphml" else nx.read_gml)(path)
    except Exception:  # these readers raise many kinds
        graph = nx.Graph()
    has_figures = all("bandwidth_mbit" in edge for *_, edge in graph.edges(data=True))
    if not (graph.size() and has_figures and all(node.keys() == {"host"} for node in graph.nodes.values())):
        raise InputError(
            f"{path} is there already and is not a graph that profile measured; remove it, or choose another "
            "--links"
        )


def save_links(graph: nx.Graph, path: Path) -> None:
    """As GraphML if the name says so, and else as GML."""
    try:
        with replacing(path) as file:
            (nx.write_graphml if path.suffix.lower() == ".graphml" else nx.write_gml)(graph, file)
    except Failure as error:
        raise InputError(f"{error}; choose another path") from error


def _in_order(graph: nx.Graph, hosts: Sequence[int]) -> tuple[list[list[Edge]], list[list[Edge]]]:
    """The edges, grouped by their two hosts: groups that connect the graph, and the rest.

    The order is random, because a random part of a graph mixes nearly as well as the whole.
    """
    by_hosts: defaultdict[frozenset[int], list[Edge]] = defaultdict(list)
    for u, v in sorted(graph.edges):
        by_hosts[frozenset((hosts[u], hosts[v]))].append((u, v))
    shuffled = random.Random(0).sample(list(by_hosts), len(by_hosts))
    parts, needed, rest = nx.utils.UnionFind(graph), list[list[Edge]](), list[list[Edge]]()
    for edges in map(by_hosts.__getitem__, sorted(shuffled, key=len)):
        (needed if any(parts[u] != parts[v] for u, v in edges) else rest).append(edges)
        for edge in edges:
            parts.union(*edge)
    return needed, rest
