"""The speed and the latency of a graph's edges.

Loading keeps these figures as they were given. They are checked only where they are used, so that a mistake
in them does not stop a schedule that never reads them.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Hashable, Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import networkx as nx

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.labels import NUMBER, as_number
from decentsgd.graph_manager.graphs.matchings import SPLIT, Edge

BANDWIDTH, LATENCY = FIGURES = "bandwidth_mbit", "latency_ms"
#: Each figure's unit and range. A bit a second and a day's delay are beyond any link that could train.
_SENSIBLE = {BANDWIDTH: ("Mbit/s, above 0", 1e-6, 1e15), LATENCY: ("milliseconds, 0 or more", 0.0, 1e8)}
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")
#: The names of attributes whose value 0 says that there is no link.
WEIGHT = re.compile(r"w|weights?|value|strength|capacity|bandwidth(_mbit)?|connected|linked", re.IGNORECASE)
#: What a loaded graph remembers for messages: a node's own label, and the other attributes of its edges.
LABEL, OTHERS = "label", "other_edge_attributes"


class Link(NamedTuple):
    bandwidth_mbit: float
    latency_ms: float

    def seconds(self, message_bytes: float, trips: int = 1) -> float:
        """For a message each way at once, sent in ``trips`` parts that wait for one another."""
        return trips * self.latency_ms / 1e3 + 8e-6 * message_bytes / self.bandwidth_mbit


def has_figures(graph: nx.Graph) -> bool:
    return any(BANDWIDTH in data or LATENCY in data for data in _attributes(graph))


def weighs_nothing(data: Mapping[Any, Any]) -> bool:
    return any(WEIGHT.fullmatch(str(name)) and as_number(value) == 0 for name, value in data.items())


def without_zero_weights(graph: nx.Graph) -> nx.Graph:
    """The graph, or a copy without its edges of weight 0. They are no links, as in an adjacency matrix."""
    edges = graph.edges(keys=True, data=True) if graph.is_multigraph() else graph.edges(data=True)
    absent = [edge for *edge, data in edges if weighs_nothing(data)] if any(_attributes(graph)) else []
    if absent:
        graph = graph.copy()
        graph.remove_edges_from(absent)
    return graph


def links_of(graph: nx.Graph, default: Link | None = None) -> dict[Edge, Link]:
    """Each edge of a loaded graph with its figures. ``default`` stands in for those that are absent."""
    links = {}
    for u, v, data in graph.edges(data=True):
        figures = []
        for index, name in enumerate(FIGURES):
            value = default[index] if default and name not in data else _figure(name, data.get(name))
            if value is None:
                raise InputError(_complaint(graph, u, v, name))
            figures.append(value)
        links[u, v] = Link(*figures)
    return links


def describe_links(links: Mapping[Edge, Link]) -> str:
    """Text that differs if a figure does. Stored states hold it."""
    figures = [(*edge, *link) for edge, link in sorted(links.items())]
    return f"link figures with checksum {zlib.crc32(repr(figures).encode()):08x}"


def _add_link(graph: nx.Graph, u: Hashable, v: Hashable, data: Mapping[str, Any]) -> None:
    """Adds an edge with its attributes. One that comes twice, as once each way, keeps the worse figures."""
    known, data = graph.get_edge_data(u, v, {}), dict(data)
    for name, worse in (BANDWIDTH, min), (LATENCY, max):
        if name in known and name in data:
            values = {_figure(name, each[name]): each[name] for each in (known, data)}
            data[name] = values[None] if None in values else worse(filter(None, values), default=0.0)
    graph.add_edges_from([(u, v, data)])


def carry_figures(source: nx.Graph, rank: Mapping[Any, int], loaded: nx.Graph) -> None:
    """Gives a graph that was renumbered by ``rank`` the figures of its source, and words to speak of them."""
    others = set(str(source.graph.get(OTHERS, "")).split(", "))
    # GraphML may give a figure once, for all edges that do not have their own.
    common = source.graph.get("edge_default") or {}
    for u, v, data in source.edges(data=True) if common or any(_attributes(source)) else ():
        if data := {**common, **data}:
            others.update(map(str, data))
            _add_link(loaded, rank[u], rank[v], {name: data[name] for name in FIGURES if name in data})
    if others := others - {"", SPLIT, *FIGURES}:
        loaded.graph[OTHERS] = ", ".join(sorted(others))
    for node, label in source.nodes(data=LABEL):
        if (label := node if node != rank[node] else label) is not None:
            loaded.nodes[rank[node]][LABEL] = str(label)


def label_of(graph: nx.Graph, rank: int) -> str:
    """What the author of a loaded graph calls this rank."""
    return str(graph.nodes[rank].get(LABEL, rank))


def _attributes(graph: nx.Graph) -> Iterator[dict[str, Any]]:
    """Of the edges that have any. It is quick on the millions of a complete graph."""
    return (data for _, neighbours in graph.adjacency() for data in filter(None, neighbours.values()))


def _figure(name: str, value: Any) -> float | None:
    """None for what makes no sense."""
    if isinstance(value, str) and not _THOUSANDS.fullmatch(text := value.strip()):
        value = as_number(text) if NUMBER.fullmatch(text.replace(",", ".")) else None
    _, least, most = _SENSIBLE[name]
    sound = isinstance(value, Real) and not isinstance(value, bool)
    return float(value) if sound and least <= value <= most else None


def _complaint(graph: nx.Graph, u: int, v: int, name: str) -> str:
    data = graph.edges[u, v]
    edge = f"in {graph.name or 'the graph'}, the edge between {label_of(graph, u)} and {label_of(graph, v)}"
    if name in data:
        value = data[name]
        shown = repr(value[:40]) if isinstance(value, str) else str(value)[:40]
        doubt = ", with a decimal point and no commas" * (isinstance(value, str) and "," in value)
        return f"{edge} has {name} {shown}; write a plain number of {_SENSIBLE[name][0]}{doubt}"
    missing = " and no ".join(each for each in FIGURES if each not in data)
    found = graph.graph.get(OTHERS)
    return (
        f"{edge} has no {missing}{f' (the edges have {found[:200]})' if found else ''}; give every edge its "
        f"{BANDWIDTH} in Mbit/s and its one-way {LATENCY}, as attributes or as columns under a header, or "
        "let python -m decentsgd.profile measure them"
    )
