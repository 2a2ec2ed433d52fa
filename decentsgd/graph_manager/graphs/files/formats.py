"""networkx, numpy and scipy parse their own formats. What they would silently get wrong is refused here."""

from __future__ import annotations

import html
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import networkx as nx
import numpy as np
import scipy
from networkx.readwrite.graph6 import data_to_n

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.files import tables
from decentsgd.graph_manager.graphs.files.content import decoded, unpacked
from decentsgd.graph_manager.graphs.limits import MAX_BYTES, check_edges, check_nodes

GML_START = r"(?m)^[ \t]*graph\s*\["
#: networkx starts an adjacency list with the command line, the time and the graph's name.
ADJACENCY_LIST = r"(?m)^# GMT .*\n#"


def read_graph(path: Path) -> nx.Graph:
    """The graph in a file, with the file's own node labels and not yet checked."""
    with _explained(f"the graph file {path}"):
        content = _array_or_text(path)
        if not isinstance(content, str):
            return _from_array(content)
    kind, _, parse = next(each for each in FORMATS if re.search(each[1], content.lstrip()))
    with _explained(f"the graph file {path} as {kind}"):
        return parse(content)


def read_matrices(path: Path) -> Any:
    """The mixing matrix in a file, or the list of them, not yet checked."""
    with _explained(f"the matrix file {path}"):
        content = _array_or_text(path)
        if not isinstance(content, str):
            return content
        return json.loads(content) if re.match(r"\s*\[\s*\[", content) else tables.read_square(content)


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the libraries let through whatever their parsers trip over
        reason = f"{error} is missing" if isinstance(error, KeyError) else getattr(error, "strerror", error)
        raise InputError(f"cannot read {what}: " + str(reason or error).partition("\n")[0][:400]) from None


def _array_or_text(path: Path) -> Any:
    data = unpacked(path)
    if data.startswith(b"\x93NUMPY"):
        return np.load(BytesIO(data), allow_pickle=False)
    if data.startswith(b"PK\x03\x04"):
        matrix = scipy.sparse.load_npz(BytesIO(data))
        check_nodes(max(matrix.shape), "it")
        if hasattr(matrix, "check_format"):  # scipy would follow a damaged index out of the array
            matrix.check_format(full_check=True)
        return matrix
    text = decoded(data)
    if not re.match(r"(?i)\s*%+MatrixMarket", text):
        return text
    data = text.lstrip().encode() + b"\n"
    rows, columns, entries, layout, *_ = scipy.io.mminfo(BytesIO(data))
    check_nodes(max(rows, columns), "it")
    if layout == "coordinate" and entries > MAX_BYTES:
        raise ValueError(f"it announces {entries:,} entries, and is too short to hold them")
    return scipy.sparse.coo_array(scipy.io.mmread(BytesIO(data)))


def _from_array(array: Any) -> nx.Graph:
    """A square matrix, or the two ends of the edges as two columns or two rows."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype}, and a matrix holds real numbers")
    two_wide = isinstance(array, np.ndarray) and array.ndim == 2 and 2 in array.shape
    if not two_wide or array.dtype == bool or (np.round(array) != array).any():
        return tables.from_matrix(array)
    if array.shape == (2, 3):
        raise ValueError("it could be two edges with weights or three without; save the edges as two columns")
    return tables.from_edges((int(u), int(v)) for u, v in (array if array.shape[1] == 2 else array.T))


def _xml(text: str) -> BytesIO:
    # The text is decoded already, so the encoding that it declares no longer holds.
    data = re.sub(r"^\s*<\?xml.*?\?>", "", text).encode()
    if (count := len(ElementTree.fromstring(data).findall("{*}graph"))) > 1:
        raise ValueError(f"it holds {count} graphs; save each in a file of its own")
    return BytesIO(data)


def _gml(text: str) -> nx.Graph:
    # networkx takes parallel links only in a file that announces them, and only if their keys differ.
    text = re.sub(GML_START, r"\g<0> multigraph 1 ", text, count=1)
    text = re.sub(r'("[^"]*"|#.*)|\bkey(?=\s)', lambda found: found[1] or "unused_key", text)
    graph = nx.parse_gml(text.encode("ascii", "xmlcharrefreplace").decode(), label=None)
    labels = {node: html.unescape(str(label)) for node, label in graph.nodes(data="label", default="")}
    return nx.relabel_nodes(graph, labels) if len({*labels.values()} - {""}) == len(graph) else graph


def _pajek(text: str) -> nx.Graph:
    if section := re.search(r"(?im)^\s*(\*(?!(network|vertices|edges|arcs|matrix)\b)\w*)", text):
        raise ValueError(f"a section {section[1]} is not read; list the links under *edges")
    ((count, vertices),) = re.findall(r"(?ims)^\s*\*vertices\s+(\d+)(.*?)(?=^\s*\*|\Z)", text)
    if len(_lines(vertices, "%")) >= int(count) == len(graph := nx.parse_pajek(_lines(text, "%"))):
        return graph
    raise ValueError(f"each of its {count} vertices needs a line with its number and a label of its own")


def _graph6(text: str) -> nx.Graph:
    if len(lines := re.sub(r">>\w+6<<", "", text).encode().split()) != 1:
        raise ValueError(f"it holds {len(lines)} graphs; save each in a file of its own")
    size, bits = data_to_n([byte - 63 for byte in lines[0].removeprefix(b":")])
    check_nodes(size, "it")
    if lines[0].startswith(b":"):
        return nx.from_sparse6_bytes(lines[0])
    check_edges(sum(each.bit_count() for each in bits), "it")
    return nx.from_graph6_bytes(lines[0])


def _adjacency_list(text: str) -> nx.Graph:
    lines = _lines(text, "#")
    mark = next((mark for line in lines for mark in "\t;," if mark in line), None)
    heads = {line.split(mark)[0] for line in lines}
    if len(heads) != len(lines) or not all(heads.issuperset(line.split(mark)) for line in lines):
        return tables.read_table(text)  # an edge list may carry the same comments
    return tables.from_edges(nx.parse_adjlist(lines, "\n", mark, nx.DiGraph).edges, heads)


def _json(text: str) -> nx.Graph:
    data = json.loads(text)
    if isinstance(data, list):
        if all(len(row) == 2 for row in data):
            return tables.from_edges([tuple(n) if isinstance(n, list) else n for n in row] for row in data)
        return _from_array(np.array(data))
    if "adjacency" in data:
        return nx.adjacency_graph(data)
    if "elements" in data:
        return nx.cytoscape_graph(data)
    if "nodes" not in data:
        raise ValueError("it has no 'nodes'; save the graph with networkx's node_link_data")
    edges = "links" if "links" in data else "edges"  # networkx has written both
    graph = nx.node_link_graph(data | {"multigraph": True, "graph": {}}, edges=edges, key=None)
    for stranger in list(graph)[len(data["nodes"]) :]:
        raise ValueError(f"an edge ends at {stranger!r}, which is not among the nodes")
    return graph


def _lines(text: str, comment: str) -> list[str]:
    return [line for line in map(str.strip, text.split("\n")) if line and not line.startswith(comment)]


#: Each is a name, a pattern that no later format has, and a parser.
FORMATS: list[tuple[str, str, Callable[[str], nx.Graph]]] = [
    ("GEXF", r"(?s)\A(?=<).{0,2000}<gexf\b", lambda text: nx.read_gexf(_xml(text))),
    ("GraphML", r"\A<", lambda text: nx.read_graphml(_xml(text))),
    ("graph6 or sparse6", r"\A(>>(graph|sparse)6<<|(?!\{\}|\[+\]):?[?-~]+\s*\Z)", _graph6),
    ("JSON", r"\A(\{|\[\s*\[)", _json),
    ("GML", GML_START + r"\s*(\w+\s|\]|#)", _gml),
    ("Pajek", r"(?im)^[ \t]*\*vertices[ \t]+\d", _pajek),
    ("an adjacency list", ADJACENCY_LIST, _adjacency_list),
    ("an edge list or an adjacency matrix", "", tables.read_table),
]
