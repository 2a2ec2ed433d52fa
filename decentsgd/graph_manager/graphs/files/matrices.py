"""Adjacency matrices and arrays of edges, as numpy and scipy save them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from io import BytesIO
from typing import Any

import networkx as nx
import numpy as np
import scipy

from decentsgd.graph_manager.graphs.files.directions import listed
from decentsgd.graph_manager.graphs.limits import check_edges, check_nodes


def from_matrix(matrix: Any, labels: Sequence[Hashable] = ()) -> nx.Graph:
    """Every entry but zero is an edge. Raises ValueError for what is no adjacency matrix."""
    _check_shape(matrix.shape)
    entries = scipy.sparse.coo_array(matrix if scipy.sparse.issparse(matrix) else matrix.astype(complex))
    entries.sum_duplicates()
    entries.eliminate_zeros()
    nodes = labels or range(matrix.shape[0])
    for row in entries.row[~np.isfinite(entries.data)]:
        raise ValueError(
            f"the row of node {nodes[row]} has an entry that is no finite number; write 0 for no edge"
        )
    for row in entries.row[entries.row == entries.col]:
        raise ValueError(f"the matrix has a self-loop at node {nodes[row]}; set its diagonal to 0")
    links = entries.astype(bool).tocsr()
    edges = scipy.sparse.triu(links + links.T)
    check_edges(edges.nnz, "the matrix")
    one_way = edges.nnz * 2 != links.nnz
    graph = nx.empty_graph(nodes, nx.DiGraph if one_way else nx.Graph)
    graph.add_edges_from(
        (nodes[u], nodes[v]) for u, v in np.transpose((links if one_way else edges).nonzero()).tolist()
    )
    return graph


def from_array(array: np.ndarray) -> nx.Graph:
    """A square matrix, or the two ends of the edges as two columns or two rows."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype}, and a matrix holds real numbers")
    if array.ndim != 2 or 2 not in array.shape or array.dtype == bool or (np.round(array) != array).any():
        return from_matrix(array)
    edges = array if array.shape[1] == 2 else array.T
    if array.shape == (2, 3):
        raise ValueError("it could be two edges with weights or three without; save the edges as two columns")
    check_nodes(len(np.unique(edges)), "the array")
    return listed([(int(u), int(v)) for u, v in edges.tolist()])


def read_npy(data: bytes) -> nx.Graph:
    return from_array(np.load(BytesIO(data), allow_pickle=False))


def read_npz(data: bytes) -> nx.Graph:
    return from_matrix(sparse_from_npz(data))


def read_matrix_market(text: str) -> nx.Graph:
    return from_matrix(from_matrix_market(text))


def sparse_from_npz(data: bytes) -> Any:
    matrix = scipy.sparse.load_npz(BytesIO(data))
    _check_shape(matrix.shape)
    if hasattr(matrix, "check_format"):  # scipy would follow a damaged index out of the array
        matrix.check_format(full_check=True)
    return matrix


def from_matrix_market(text: str) -> Any:
    data = text.encode() + b"\n"
    rows, columns, entries, layout, *_ = scipy.io.mminfo(BytesIO(data))
    _check_shape((rows, columns))
    if layout == "coordinate" and entries > len(data):
        raise ValueError(f"it announces {entries:,} entries, and is too short to hold them")
    return scipy.io.mmread(BytesIO(data))


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or shape[0] != shape[1]:
        raise ValueError(f"its shape is {shape}, and an adjacency matrix is square")
    check_nodes(shape[0], "the matrix")
