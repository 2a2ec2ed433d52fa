"""A table of text is an edge list or a matrix, as people type them and as spreadsheets and pandas save them.

A line is never dropped unless it cannot be an edge, and what could be read in two ways raises ValueError.
"""

from __future__ import annotations

import ast
import csv
import math
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import networkx as nx
import numpy as np
import scipy

from decentsgd.graph_manager.graphs.labels import NUMBER, as_number, in_rank_order
from decentsgd.graph_manager.graphs.limits import MAX_NODES, check_edges, check_nodes
from decentsgd.graph_manager.graphs.links import FIGURES, WEIGHT, weighs_nothing
from decentsgd.graph_manager.graphs.matchings import SPLIT

#: Set on a graph whose file does not say whether its edges go one way.
LISTED = "decentsgd's edges as listed"
MAX_TITLES = 20
#: Pairs of names for the columns of an edge's two ends. Nodes may be called like the later ones, too.
HEADINGS = ("source target", "src dst", "src dest", "source destination", "from to")
DOUBTFUL_HEADINGS = ("node1 node2", "nodea nodeb", "rank1 rank2", "host1 host2", "a b", "u v", "i j")

HASH = r"#(?!N/A|NAME\?|DIV/0!|REF!|VALUE!|NUM!|NULL!)"  # a spreadsheet's #N/A is a broken edge
COMMENT = re.compile(rf"""^["']?({HASH}|%|//|```).*|(?<![^\s,;\d]){HASH}.*""")
RULE = re.compile(r"(---|\|)[-\s,;|]*")
DASH = r"(<->|->|--|[-–—])"
DASHED = re.compile(rf"(\d+)(?!\s+-\d)\s*{DASH}\s*(\d+);?|([^\s,;]+) +{DASH} +([^\s,;]+);?")
DECIMAL_COMMA = re.compile(r"([^\s,;]+ +){2,}\d+,\d+;?")  # as in "bern oslo 0,5"
#: Spreadsheets that separate by semicolons also write a thousand as 1.000.
THOUSANDS = re.compile(r'(?=.*;)(?:.*;)?[ "]*([1-9]\d{0,2}\.\d00)[ "]*(;|$)')

Label = int | str


class Row(NamedTuple):
    line: int
    text: str
    cells: list[Label]
    #: The attributes of its edge.
    data: dict[str, Any]

    @property
    def is_numbered(self) -> bool:
        return len(self.cells) > 1 and isinstance(self.cells[0], int) and isinstance(self.cells[1], int)

    @property
    def names(self) -> list[str]:
        """Its cells as headings: `Latency (ms)` is latency_ms."""
        names = (re.sub(r"[\W_]", "", str(cell).lower()) for cell in self.cells)
        return [next((each for each in FIGURES if each.replace("_", "") == name), name) for name in names]

    def ends(self, headings: Iterable[str]) -> list[int] | None:
        """If it is a header with one of these pairs of names, their columns."""
        names, pairs = self.names, map(str.split, headings)
        return next(([names.index(a), names.index(b)] for a, b in pairs if a in names and b in names), None)

    def refuse(self, reason: str) -> NoReturn:
        raise ValueError(f"line {self.line} ({self.text[:60]!r}): {reason}")


def read_table(text: str) -> nx.Graph:
    rows = _rows(text)
    if not (matrix := _matrix(rows)):
        return _edge_list(rows)
    entries, labels, labelled = matrix
    hollow = not entries.diagonal().any() and np.isfinite(entries).all()
    symmetric = np.array_equal(entries, entries.T)
    if labelled and ((hollow and symmetric) or len(labels) > 3 or isinstance(labels[0], str)):
        return from_matrix(entries, labels)
    if len(labels) == 2:  # as an edge list, it gives its one edge too
        return _edge_list(rows)
    try:
        listed = _edge_list(rows)
    except ValueError:
        if hollow or symmetric or len(labels) > 3:
            return from_matrix(entries, labels)
        raise
    if any(isinstance(node, str) and NUMBER.fullmatch(node) for node in listed):  # no node is called 0.25
        return from_matrix(entries, labels)
    if hollow:
        raise ValueError("it could be either; save a matrix as .npy, or head two columns source and target")
    return listed


def read_square(text: str) -> np.ndarray:
    """A table that can only be a matrix, with its rows and columns in the order of their labels."""
    rows = _rows(text)
    if [len(row.cells) for row in rows] == [1]:
        return np.array([[as_number(rows[0].cells[0])]])
    if not (matrix := _matrix(rows)):
        raise ValueError("it is no square table of numbers; give each rank a row, and save a list as JSON")
    entries, labels, _ = matrix
    order = [labels.index(label) for label in in_rank_order(labels)]
    return entries[np.ix_(order, order)]


def from_edges(edges: Iterable[Sequence[Any]], nodes: Iterable[Hashable] = ()) -> nx.Graph:
    graph = nx.MultiDiGraph(**{LISTED: True})
    graph.add_nodes_from(nodes)
    graph.add_edges_from(map(tuple, edges))
    return graph


def from_matrix(matrix: Any, labels: Sequence[Hashable] = ()) -> nx.Graph:
    """Every entry but 0 is an edge."""
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"its shape is {matrix.shape}, and an adjacency matrix is square")
    nodes, entries = labels or range(matrix.shape[0]), scipy.sparse.coo_array(matrix.astype(float))
    for row in entries.row[~np.isfinite(entries.data)]:
        raise ValueError(
            f"the row of node {nodes[row]} has an entry that is no finite number; write 0 for no edge"
        )
    links = entries.tocsr() != 0
    check_edges((links + links.T).nnz // 2, "it")
    graph = nx.empty_graph(nodes, nx.DiGraph if (links != links.T).nnz else nx.Graph)
    graph.add_edges_from((nodes[u], nodes[v]) for u, v in np.transpose(links.nonzero()).tolist())
    return graph


def _rows(text: str) -> list[Row]:
    rows, matching = list[Row](), 0
    for number, whole in enumerate(map(str.strip, text.split("\n")), 1):
        line, brace, rest = whole.partition("{")  # networkx writes a dictionary after an edge
        data = {SPLIT: matching}
        if brace and (rest := rest.rstrip("\"' \t,;")).endswith("}") and not COMMENT.search(line):
            with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                data |= ast.literal_eval(brace + re.sub(r"np\.\w+\(([^()]*)\)", r"\1", rest))
        else:
            line = whole
        if RULE.fullmatch(line := COMMENT.sub("", line).strip()):
            matching += 1
        elif cells := _cells(line):
            rows.append(Row(number, whole, cells, data))
    # A table may start further to the right.
    indent = min((next((i for i, cell in enumerate(row.cells) if cell != ""), 0) for row in rows), default=0)
    return [row._replace(cells=row.cells[indent:]) for row in rows]


def _cells(line: str) -> list[Label]:
    if line.startswith("(") and len(tuples := re.findall(r"\([^()]*\)", line)) == 2:
        return tuples  # the nodes of a networkx grid
    line = re.sub(r"^[(\[]([^()\[\]]*)[)\]],?$", r"\1", line)
    if dashed := DASHED.fullmatch(line):
        return [_label(end) for end in dashed.group(1, 3, 4, 6) if end]
    marks = "" if DECIMAL_COMMA.fullmatch(line) else line.rstrip(";")
    delimiter = next((mark for mark in ";\t," if mark in marks), ";")
    cells = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while cells and not cells[-1].strip('"'):
        cells.pop()
    if len(cells) == 1 or (cells and cells[0] and all(map(NUMBER.fullmatch, cells[0].split()))):
        cells[:1] = cells[0].split() if delimiter in line else line.split()
    return [_label(cell) for cell in cells]


def _label(cell: str) -> Label:
    cell = cell.strip("\"'; ")
    if cell.isdecimal() and len(cell) <= 30:
        return int(cell)
    return int(float(cell)) if NUMBER.fullmatch(cell) and float(cell).is_integer() else cell


def _matrix(rows: list[Row]) -> tuple[np.ndarray, list[Label], bool] | None:
    """The square of numbers below any titles, its labels, and whether both rows and columns bear them."""
    for start, top in enumerate(rows[:-1][:MAX_TITLES] if len(rows) <= MAX_NODES + MAX_TITLES else ()):
        if top.ends(HEADINGS):
            break
        for cells, labels, labelled in _layouts([row.cells for row in rows[start:]]):
            if len(cells) < 2 or {len(cells), len(labels), *map(len, cells)} != {len(set(labels))}:
                continue
            entries = np.array([[as_number(cell or 0) for cell in row] for row in cells])
            if np.isnan(entries).sum() >= len(cells):  # a few are mistakes, but a column is another table's
                continue
            if (
                labels is top.cells
                and not top.is_numbered
                and top.text.split() == labels != in_rank_order(labels)
            ):
                top.refuse("if this is a title, start it with #; if it names the nodes, name the rows too")
            return entries, labels, labelled
        if top.is_numbered or sum(math.isfinite(as_number(c or 0)) for c in top.cells) > len(top.cells) / 2:
            break  # this is no title
    return None


def _layouts(table: list[list[Label]]) -> Iterator[tuple[list[list[Label]], list[Label], bool]]:
    """The entries and the labels, if the labels stand above and beside, above, nowhere, or beside."""
    header, *body = table
    size, by_label = len(body), {row[0]: row[1:] for row in body}
    corner, labels = header[:-size], header[-size:]
    fits = (
        len(corner) == 1 and math.isnan(as_number(corner[0])) if corner else {*map(len, body)} == {size + 1}
    )
    if fits and by_label.keys() == set(
        labels
    ):  # only here is it plain where a row ends, so 0 may be left out
        yield [by_label[label] + [0] * (size - len(by_label[label])) for label in labels], labels, True
    yield body, header, False
    yield table, list(range(len(table))), False
    yield [row[1:] for row in table], [row[0] for row in table], False


def _edge_list(rows: list[Row]) -> nx.Graph:
    heads = {row.cells[0] for row in rows if isinstance(row.cells[0], str)} - {""}
    for row in rows[:MAX_TITLES]:
        if row.cells[0] == "" and len(heads.intersection(row.cells)) > 2:
            row.refuse("an adjacency matrix has a row for each of these labels, and only numbers in it")
    headed = _below_header(rows)
    rows = rows if headed is None else headed
    numbered = 2 * sum(row.is_numbered for row in rows) >= sum(len(row.cells) > 1 for row in rows)
    if numbered and headed is None:
        rows = _without_titles(rows)
    if not rows:
        raise ValueError("it has no edges; write one on each line, as in '0 1'")
    check_nodes(len({cell for row in rows for cell in row.cells[:2]}), "it")
    split = len({str(row.data[SPLIT]) for row in rows}) > 1
    edges, matchings = [], dict[frozenset[Label], Any]()
    for row in rows:
        if len(row.cells) > 2:
            row.data["weight"] = row.cells[2]
        _check(row, rows[0], numbered)
        (u, v, *_), matching = row.cells, row.data.pop(SPLIT)
        if matchings.setdefault(frozenset((u, v)), matching) != matching:
            row.refuse("this edge is in an earlier matching too; keep it in one")
        data = row.data | ({SPLIT: matching} if split else {})
        edges += [(u, v, data), (v, u, data)] if re.match(r"\S+?\s*(<->|--)", row.text) else [(u, v, data)]
    return from_edges(edges)


def _below_header(rows: list[Row]) -> list[Row] | None:
    """If a header says which columns hold the two ends: the rows below it, with the others as attributes."""
    for index, header in enumerate(rows[:MAX_TITLES]):
        if header.is_numbered:
            break
        names, ends = header.names, header.ends(HEADINGS + DOUBTFUL_HEADINGS)
        if not ends and len(names) > 2 and names[0] == "" and all(names[1:]):  # pandas' row numbers
            ends = [1, 2]
        body = [row for row in rows[index + 1 :] if row.cells != header.cells] if ends else []
        width = max((len(row.cells) for row in body), default=len(names))
        if not ends or (width != len(names) and not (abs(ends[0] - ends[1]) == 1 and max(ends) < width)):
            continue  # a title, such as "links from rack to rack"
        if names[0] and any(header.cells[end] in row.cells for end in ends for row in body):
            break  # nodes that happen to be called u and v
        for row in body:
            if len(row.cells) > len(names) or len(row.cells) <= max(ends):
                row.refuse(f"it has {len(row.cells)} columns, and the header has {len(names)}")
            others = (each for each in enumerate(row.cells) if each[0] not in ends and each[1] != "")
            row.data.update((names[column], cell) for column, cell in others if names[column])
        return [row._replace(cells=[row.cells[end] for end in ends]) for row in body]
    return None


def _without_titles(rows: list[Row]) -> list[Row]:
    """Drops the text above the first edge, and repeats of it further down."""
    first = next((index for index, row in enumerate(rows) if row.is_numbered), 0)
    nodes = {cell for row in rows if row.is_numbered for cell in row.cells[:2]}
    zeros = any(as_number(row.cells[2]) == 0 for row in rows[first:] if len(row.cells) == 3)
    for row in rows[:first]:
        if (
            len(row.cells) <= len(rows[first].cells)
            and nodes & {*row.cells[:2]}
            and row.cells != [len(nodes)]
        ):
            row.refuse("an edge is two node numbers; if this is a title, start it with #")
        if zeros and len(row.cells) == 3 and not WEIGHT.fullmatch(row.names[2]):
            row.refuse("if this is a header, head the first two columns source and target; else start with #")
    titles = {tuple(row.cells) for row in rows[:first]}
    return [row for row in rows[first:] if tuple(row.cells) not in titles]


def _check(row: Row, first: Row, numbered: bool) -> None:
    cells = row.cells
    others = "a matrix must be square, an adjacency list needs networkx's header, and DOT is not read"
    if len(cells) < 2 or "" in cells[:2] or (numbered and not row.is_numbered):
        row.refuse(f"an edge is two nodes, as in '0 1', and a comment starts with #; {others}")
    if len(cells) > 3 or not all(NUMBER.fullmatch(str(cell).replace(",", ".")) for cell in cells[2:]):
        row.refuse(f"an edge is two nodes and at most a weight, and other columns need a header; {others}")
    if len(cells) != len(first.cells):
        row.refuse(f"it has {len(cells)} columns, and line {first.line} has {len(first.cells)}; {others}")
    if any(isinstance(cell, int) and cell < 0 for cell in cells[:2]):
        row.refuse("nodes count from 0 or 1")
    if cells[0] == cells[1] and not weighs_nothing(row.data):
        row.refuse(f"a self-loop at node {cells[0]}; remove it, a rank always hears itself")
    if row.data.keys() & FIGURES and (number := THOUSANDS.match(row.text)):
        row.refuse(f"the point in {number[1]} may mark thousands; write it with no separator, or no zeros")
