"""A user's mixing matrix, or a list of them, checked. Row i has the weights with which rank i hears."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import scipy

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.files.formats import read_matrices
from decentsgd.graph_manager.graphs.limits import check_edges, check_nodes
from decentsgd.graph_manager.schedules.rounds import TOLERANCE, Arc


class Given(NamedTuple):
    size: int
    #: Each matrix's entries off the diagonal, as (column, row, weight).
    rounds: list[list[Arc]]
    #: Whether only the columns sum to 1.
    pushes: bool

    def graph(self) -> nx.DiGraph:
        """The links that it uses."""
        graph = nx.empty_graph(self.size, nx.DiGraph)
        graph.add_edges_from(arc[:2] for arcs in self.rounds for arc in arcs)
        return graph


def is_matrix(source: Any) -> bool:
    """Whether this is meant as a matrix, a list of them or the path of a file, sound or not."""
    if isinstance(source, str):
        return os.path.exists(os.path.expanduser(source))
    is_array = isinstance(source, os.PathLike | list | tuple) or hasattr(source, "shape")
    return is_array and not hasattr(source, "rounds_at")


def load_matrices(source: Any, size: int | None = None) -> Given:
    """From an array, a tensor, a sparse matrix, a list of them or a file. Raises InputError."""
    if isinstance(source, Given):
        return source
    name = "the mixing matrix"
    if isinstance(source, str | os.PathLike):
        name, source = f"{name} in {os.fspath(source)}", read_matrices(Path(source).expanduser())
    listed = list(source) if _depth(source) == 3 else [source]
    if not listed:
        raise InputError(f"{name} is empty")
    names = [name] if len(listed) == 1 else [f"{name} (number {k} of the list)" for k in range(len(listed))]
    matrices = [_square(each, name) for each, name in zip(listed, names, strict=True)]
    size = size or matrices[0].shape[0]
    for matrix, name in zip(matrices, names, strict=True):
        if (found := matrix.shape[0]) != size:
            raise InputError(f"{name} is {found} x {found}, but there are {size} ranks; give each a row")
    check_edges(sum(matrix.nnz - size for matrix in matrices) // 2, names[0])
    rows, columns = (_wrong_sum(matrices, names, axis) for axis in (1, 0))
    if rows and columns:
        raise InputError(
            f"{rows}; every row must sum to 1 within {TOLERANCE:g} or, for push-sum, every column"
        )
    return Given(size, [_arcs(matrix) for matrix in matrices], pushes=bool(rows))


def _depth(source: Any) -> int:
    if isinstance(source, list | tuple):
        return 1 + _depth(source[0]) if source else 1
    return len(getattr(source, "shape", ()))


def _square(source: Any, name: str) -> scipy.sparse.coo_array:
    if hasattr(source, "detach"):  # a tensor, of any device, type and layout
        source = source.detach().cpu().to_dense().tolist()
    try:
        matrix = source if scipy.sparse.issparse(source) else np.asarray(source)
        if matrix.dtype.kind not in "biufO":
            raise TypeError
        matrix = matrix.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be rows of real numbers, all of one length") from None
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.shape[0]:
        raise InputError(f"{name} must be square, with a row for each rank, but its shape is {matrix.shape}")
    check_nodes(matrix.shape[0], name)
    entries = scipy.sparse.coo_array(matrix)
    entries.sum_duplicates()
    entries.eliminate_zeros()
    for k in np.flatnonzero(~np.isfinite(entries.data)):
        raise InputError(
            f"{name} has {entries.data[k]} in row {entries.row[k]} and column {entries.col[k]}, counting "
            "from 0; every entry must be a finite number"
        )
    return entries


def _wrong_sum(matrices: list[scipy.sparse.coo_array], names: list[str], axis: int) -> str | None:
    for matrix, name in zip(matrices, names, strict=True):
        sums = matrix.sum(axis)
        for k in np.flatnonzero(np.abs(sums - 1) > TOLERANCE):
            return f"{'row' if axis else 'column'} {k} of {name} sums to {sums[k]:.7g}"
    return None


def _arcs(matrix: scipy.sparse.coo_array) -> list[Arc]:
    entries = sorted(zip(matrix.col.tolist(), matrix.row.tolist(), matrix.data.tolist(), strict=True))
    return [arc for arc in entries if arc[0] != arc[1]]
