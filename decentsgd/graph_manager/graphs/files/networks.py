"""The formats made for graphs. networkx parses them; what it would silently get wrong is refused here."""

from __future__ import annotations

import html
import io
import json
import re
from xml.etree import ElementTree

import networkx as nx
import numpy as np
from networkx.readwrite.graph6 import data_to_n

from decentsgd.graph_manager.graphs.files.directions import listed
from decentsgd.graph_manager.graphs.files.matrices import from_array
from decentsgd.graph_manager.graphs.limits import check_edges, check_nodes
from decentsgd.graph_manager.graphs.links import add_link

GML_START = r"(?m)^[ \t]*graph\s*\["


def read_graphml(text: str) -> nx.Graph:
    return nx.read_graphml(_xml(text))


def read_gexf(text: str) -> nx.Graph:
    return nx.read_gexf(_xml(text))


def _xml(text: str) -> io.BytesIO:
    # The text is decoded already, so the encoding that it declares no longer holds.
    data = re.sub(r"^<\?xml.*?\?>", "", text).encode()
    if (count := len(ElementTree.fromstring(data).findall("{*}graph"))) > 1:
        raise ValueError(f"it holds {count} graphs; save each in a file of its own")
    return io.BytesIO(data)


def read_gml(text: str) -> nx.Graph:
    # networkx takes parallel links only in a file that announces them, and only if their keys differ.
    text = re.sub(GML_START, r"\g<0> multigraph 1 ", text, count=1)
    text = re.sub(r'("[^"]*"|#.*)|\bkey(?=\s)', lambda found: found[1] or "unused_key", text)
    graph = nx.parse_gml(text.encode("ascii", "xmlcharrefreplace").decode(), label=None)
    labels = {node: html.unescape(str(label)) for node, label in graph.nodes(data="label", default="")}
    distinct = len(set(labels.values()) - {""}) == len(graph)
    return nx.relabel_nodes(graph, labels) if distinct else graph


def read_pajek(text: str) -> nx.Graph:
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.startswith("%")]
    sections = [line.lower().split() for line in lines if line.startswith("*")]
    for section, *_ in sections:
        if section not in ("*network", "*vertices", "*edges", "*arcs", "*matrix"):
            raise ValueError(f"a section {section} is not read; list the links under *edges")
    (count,) = (int(words[1]) for words in sections if words[0] == "*vertices")
    check_nodes(count, "it")
    first = next(index for index, line in enumerate(lines) if line.lower().startswith("*vertices")) + 1
    if any(line.startswith("*") for line in lines[first : first + count]):
        raise ValueError(f"each of its {count} vertices needs a line with its number and its label")
    graph = nx.parse_pajek(lines)
    if len(graph) != count:
        raise ValueError(f"it announces {count} vertices and names {len(graph)}; give each its own label")
    return graph


def read_graph6(text: str) -> nx.Graph:
    data = _one_line(text.removeprefix(">>graph6<<"))
    size, bits = data_to_n([byte - 63 for byte in data])
    check_nodes(size, "it")
    check_edges(sum(each.bit_count() for each in bits), "it")
    return nx.from_graph6_bytes(data)


def read_sparse6(text: str) -> nx.Graph:
    data = _one_line(text.removeprefix(">>sparse6<<"))
    check_nodes(data_to_n([byte - 63 for byte in data[1:9]])[0], "it")
    return nx.from_sparse6_bytes(data)


def _one_line(text: str) -> bytes:
    if len(lines := text.split()) != 1:
        raise ValueError(f"it holds {len(lines)} graphs; save each in a file of its own")
    return lines[0].encode()


def read_adjacency_list(text: str) -> nx.Graph:
    lines = [line.strip() for line in text.split("\n") if line.strip() and not line.startswith("#")]
    delimiter = next((mark for mark in "\t;," if mark in lines[0]), None)
    check_nodes(len(lines), "it")
    heads = {line.split(delimiter)[0] for line in lines}
    if len(heads) != len(lines) or any(not heads.issuperset(line.split(delimiter)) for line in lines):
        raise ValueError("each node must have one line and a name of one word; or save it as GraphML")
    arcs = nx.parse_adjlist(lines, comments="\n", delimiter=delimiter, create_using=nx.DiGraph)
    return listed(list(arcs.edges), nx.Graph(arcs))


def read_json(text: str) -> nx.Graph:
    data = json.loads(text)
    if isinstance(data, list):
        if all(len(row) == 2 for row in data):
            return listed([(_hashable(u), _hashable(v)) for u, v in data])
        return from_array(np.array(data))
    if "adjacency" in data:
        return nx.adjacency_graph(data)
    if "elements" in data:
        return nx.cytoscape_graph(data)
    if "nodes" not in data:
        raise ValueError("it has no 'nodes'; save the graph with networkx's node_link_data")
    # networkx has written both keys for the edges, and has changed the argument that selects one.
    edges = data["links" if "links" in data else "edges"]
    graph = nx.DiGraph() if data.get("directed") else nx.Graph()
    graph.add_nodes_from(_hashable(node.get("id", index)) for index, node in enumerate(data["nodes"]))
    for edge in edges:
        ends = _hashable(edge["source"]), _hashable(edge["target"])
        for end in ends:
            if end not in graph:
                raise ValueError(f"an edge ends at {end!r}, which is not among the nodes")
        add_link(graph, *ends, {key: value for key, value in edge.items() if key not in ("source", "target")})
    return graph


def _hashable(label: object) -> object:
    return tuple(map(_hashable, label)) if isinstance(label, list) else label
