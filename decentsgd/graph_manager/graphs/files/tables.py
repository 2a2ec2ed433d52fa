"""A table of text is an edge list or an adjacency matrix. It is read as both, so that neither is a guess."""

from __future__ import annotations

import math
import re
from typing import NamedTuple

import networkx as nx
import numpy as np

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.files.edge_list import names_the_ends, parse_edge_list
from decentsgd.graph_manager.graphs.files.matrices import from_matrix
from decentsgd.graph_manager.graphs.files.rows import Label, Row, has_numbers, read_rows, refuse
from decentsgd.graph_manager.graphs.labels import NUMBER, in_rank_order
from decentsgd.graph_manager.graphs.limits import MAX_NODES

MAX_TITLES = 20
FRACTION = re.compile(r"(-?\d{1,9})/([1-9]\d{0,8})")
WORDS = {"": "0", "false": "0", "true": "1"}


class Matrix(NamedTuple):
    entries: np.ndarray
    labels: list[Label]
    #: Whether the rows and the columns both bear the labels.
    labelled: bool = False
    #: The line above it, if that could be a title as well as the names of the nodes.
    doubtful: Row | None = None


def read_table(text: str, name: str) -> nx.Graph:
    rows = read_rows(text)
    matrix = _matrix(rows)
    if matrix is None:
        _refuse_uneven_matrix(rows, name)
        return parse_edge_list(rows, name)
    entries, size = matrix.entries, len(matrix.entries)
    hollow = not entries.diagonal().any() and np.isfinite(entries).all()
    symmetric = np.array_equal(entries, entries.T)
    if matrix.labelled and ((hollow and symmetric) or size > 3 or isinstance(matrix.labels[0], str)):
        return _graph(matrix, name)
    if size == 2:  # as an edge list, it gives its one edge too
        return parse_edge_list(rows, name)
    try:
        listed = parse_edge_list(rows, name)
    except InputError:
        if hollow or symmetric or size > 3:
            return _graph(matrix, name)
        raise
    if any(isinstance(node, str) and NUMBER.fullmatch(node) for node in listed):  # no node is called 0.25
        return _graph(matrix, name)
    if not hollow:
        return listed
    raise InputError(
        f"{name} could be an adjacency matrix of {size} nodes or an edge list; save a matrix as .npy or "
        "Matrix Market, or give an edge list a header that names its source and target columns"
    )


def read_square(text: str, name: str) -> np.ndarray:
    """A table that can only be a matrix, with its rows and columns in the order of their labels."""
    rows = read_rows(text)
    if (matrix := _matrix(rows)) is None:
        if len(rows) == 1 and len(rows[0].cells) == 1:
            return np.array([[_number(rows[0].cells[0])]])
        widths = " or ".join(map(str, sorted({len(row.cells) for row in rows})[:4])) or "no"
        raise InputError(
            f"{name} is no square table of numbers: it has {len(rows)} rows of {widths} cells; write a row "
            "for each rank, or save a list of matrices as one .npy or as JSON"
        )
    _refuse_doubt(matrix, name)
    order = [matrix.labels.index(label) for label in in_rank_order(matrix.labels)]
    return matrix.entries[np.ix_(order, order)]


def _refuse_uneven_matrix(rows: list[Row], name: str) -> None:
    """Labels that head both rows and columns mean a matrix, even if two columns would pass for edges."""
    heads = {row.cells[0] for row in rows if isinstance(row.cells[0], str)} - {""}
    for row in rows[:MAX_TITLES]:
        if row.cells[0] == "" and len(heads.intersection(row.cells)) > 2:
            refuse(
                name, row, "an adjacency matrix has a row for each of these labels, and only numbers in it"
            )


def _refuse_doubt(matrix: Matrix, name: str) -> None:
    if matrix.doubtful:
        refuse(
            name,
            matrix.doubtful,
            "if this is the matrix's title, start it with #; if it names the nodes, name the rows too",
        )


def _graph(matrix: Matrix, name: str) -> nx.Graph:
    _refuse_doubt(matrix, name)
    try:
        return from_matrix(matrix.entries, matrix.labels)
    except ValueError as error:
        raise InputError(
            f"{name} looks like an adjacency matrix but cannot be read as that: {error}"
        ) from None


def _matrix(rows: list[Row]) -> Matrix | None:
    """The square of numbers that the rows hold below any titles, with or without labels."""
    if len(rows) > MAX_NODES + MAX_TITLES:
        return None
    for start, row in enumerate(rows[:MAX_TITLES]):
        if names_the_ends(row):
            break
        for layout in _labelled, _headed, _bare, _indexed:
            if len(rows) - start > 1 and (matrix := layout(rows[start:])):
                return matrix
        if has_numbers(row) or np.isfinite([_number(cell) for cell in row.cells]).mean() > 0.5:
            break  # this is no title
    return None


def _labelled(rows: list[Row]) -> Matrix | None:
    """Labels above and beside. Only here is it plain where a row ends, so empty cells may stand for 0."""
    header, *body = rows
    labels, size = header.cells[-len(body) :], len(body)
    by_label = {row.cells[0]: row.cells[1:] for row in body}
    if len(header.cells) > size + 1 or len(by_label) != size or by_label.keys() != set(labels):
        return None
    if len(header.cells) > size and header.cells[0] != "" and math.isfinite(_number(header.cells[0])):
        return None  # the corner holds a number, so this is a row of entries
    if len(header.cells) == size and any(len(cells) != size for cells in by_label.values()):
        return None
    matrix = _square([by_label[label] + [""] * (size - len(by_label[label])) for label in labels], labels)
    return matrix._replace(labelled=True) if matrix else None


def _headed(rows: list[Row]) -> Matrix | None:
    header, *body = rows
    matrix = _square([row.cells for row in body], header.cells)
    if (
        matrix
        and not has_numbers(header)
        and header.text.split() == header.cells != in_rank_order(header.cells)
    ):
        return matrix._replace(doubtful=header)
    return matrix


def _bare(rows: list[Row]) -> Matrix | None:
    return _square([row.cells for row in rows], list(range(len(rows))))


def _indexed(rows: list[Row]) -> Matrix | None:
    return _square([row.cells[1:] for row in rows], [row.cells[0] for row in rows])


def _square(cells: list[list[Label]], labels: list[Label]) -> Matrix | None:
    if len(cells) < 2 or {len(cells), len(labels), *map(len, cells)} != {len(set(labels))}:
        return None
    entries = np.array([[_number(cell) for cell in row] for row in cells])
    # A few cells of text are a matrix's mistakes. A whole column of them belongs to another kind of table.
    return Matrix(entries, labels) if np.isnan(entries).sum() < len(cells) else None


def _number(cell: Label) -> float:
    if isinstance(cell, str) and (fraction := FRACTION.fullmatch(cell)):
        return int(fraction[1]) / int(fraction[2])
    try:
        return float(cell if isinstance(cell, int) else WORDS.get(cell.lower(), cell).replace(",", "."))
    except ValueError:
        return math.nan
