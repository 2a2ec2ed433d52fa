"""Edge lists, as people type them and as spreadsheets, pandas, numpy and networkx save them.

The one rule: a line is never dropped unless it cannot be an edge. What could be either is refused.
"""

from __future__ import annotations

import re

import networkx as nx

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.files.directions import listed
from decentsgd.graph_manager.graphs.files.rows import Row, has_numbers, refuse
from decentsgd.graph_manager.graphs.labels import NUMBER
from decentsgd.graph_manager.graphs.limits import check_nodes
from decentsgd.graph_manager.graphs.links import FIGURES, add_link
from decentsgd.graph_manager.graphs.matchings import SPLIT

MAX_COLUMNS = 100
OTHER_SHAPES = "An adjacency matrix must be square, and an adjacency list must have the header of networkx"
TWO_WAY = re.compile(r"\d+\s*(<->|--)\s*\d")
#: Spreadsheets that separate by semicolons also write a thousand as 1.000.
THOUSANDS = re.compile(r'(?=.*;)(?:.*;)?[ "]*([1-9]\d{0,2}\.\d00)[ "]*(;|$)')
#: Names that columns have, and nodes do not.
SURE_HEADINGS = [
    ("source", "target"),
    ("src", "dst"),
    ("src", "dest"),
    ("source", "destination"),
    ("from", "to"),
]
HEADINGS = [
    *SURE_HEADINGS,
    ("node1", "node2"),
    ("nodea", "nodeb"),
    ("rank1", "rank2"),
    ("host1", "host2"),
    ("a", "b"),
    ("u", "v"),
    ("i", "j"),
]


def parse_edge_list(rows: list[Row], name: str) -> nx.Graph:
    """The graph of an edge list; ``name`` is what messages call the file."""
    for row in rows:
        if len(row.cells) > MAX_COLUMNS:
            refuse(name, row, "write one edge on each line, as in '0 1', or a square adjacency matrix")
    rows, headed = _by_header(rows)
    numbered = 2 * sum(map(has_numbers, rows)) >= sum(len(row.cells) > 1 for row in rows)
    if numbered and not headed:
        rows = _without_titles(rows, name)
    if not rows:
        raise InputError(f"{name} has no edges; write one on each line, as in '0 1'")
    check_nodes(len({cell for row in rows for cell in row.cells[:2]}), name)

    split = len({row.matching for row in rows}) > 1
    graph, arcs = nx.Graph(), []
    for row in rows:
        _check(row, rows[0], numbered, name)
        u, v = row.cells[:2]
        if split and graph.has_edge(u, v) and graph[u][v][SPLIT] != row.matching:
            refuse(name, row, "this edge is in an earlier matching too; keep it in one")
        add_link(graph, u, v, {**row.figures, SPLIT: row.matching} if split else row.figures)
        arcs += [(u, v), (v, u)] if TWO_WAY.match(row.text) else [(u, v)]
    return listed(arcs, graph)


def names_the_ends(row: Row) -> bool:
    """Whether this can only be the header of an edge list."""
    names = set(_names(row))
    return any(names.issuperset(heading) for heading in SURE_HEADINGS)


def _names(header: Row) -> list[str]:
    return [re.sub(r"[\W_]", "", str(cell).lower()) for cell in header.cells]


def _by_header(rows: list[Row]) -> tuple[list[Row], bool]:
    """If a header says which columns hold the two ends: the rows below it, cut down to those columns."""
    for index, header in enumerate(rows[:20]):
        if has_numbers(header):
            break
        names = _names(header)
        columns = next(([names.index(a), names.index(b)] for a, b in HEADINGS if {a, b} <= {*names}), None)
        if columns is None and len(names) > 2 and names[0] == "" and all(names[1:]):  # pandas' row numbers
            columns = [1, 2]
        if columns is None:
            continue
        body = [row for row in rows[index + 1 :] if row.cells != header.cells]
        width = max((len(row.cells) for row in body), default=len(names))
        if width != len(names) and not (abs(columns[0] - columns[1]) == 1 and max(columns) < width):
            continue  # a title such as "links from rack to rack"
        if any(header.cells[column] in row.cells for column in columns for row in body) and names[0]:
            break  # nodes that happen to be called u and v
        return [_picked(row, columns, names) for row in body], True
    return rows, False


def _picked(row: Row, columns: list[int], names: list[str]) -> Row:
    if len(row.cells) > len(names):
        return row._replace(cells=[])
    cells = row.cells + [""] * len(names)
    matching = cells[names.index(SPLIT)] if SPLIT in names else row.matching
    figures = {
        figure: cell
        for figure in FIGURES
        for name, cell in zip(names, cells, strict=False)
        if name == figure.replace("_", "") and cell != ""
    }
    ends = [cells[column] for column in columns]
    return row._replace(cells=ends, matching=matching, figures=figures or row.figures)


def _without_titles(rows: list[Row], name: str) -> list[Row]:
    """Drops the text above the first edge, and repeats of it further down."""
    first = next((index for index, row in enumerate(rows) if has_numbers(row)), None)
    if first is None:
        return rows
    nodes = {cell for row in rows if has_numbers(row) for cell in row.cells[:2]}
    for row in rows[:first]:
        is_count = row.cells == [len(nodes)]
        if len(row.cells) <= len(rows[first].cells) and nodes & {*row.cells[:2]} and not is_count:
            refuse(name, row, "an edge is two node numbers; if this is a title, start it with #")
    titles = {tuple(row.cells) for row in rows[:first]}
    return [row for row in rows[first:] if tuple(row.cells) not in titles]


def _check(row: Row, first: Row, numbered: bool, name: str) -> None:
    cells = row.cells
    if len(cells) == 1:
        refuse(name, row, f"an edge is two nodes, as in '0 1'; start a comment with #. {OTHER_SHAPES}")
    if len(cells) < 2 or "" in cells[:2] or (numbered and not has_numbers(row)):
        refuse(name, row, "an edge is two nodes, as in '0 1'; start a comment with #")
    if len(cells) > 3 or not all(NUMBER.fullmatch(str(cell).replace(",", ".")) for cell in cells[2:]):
        reason = "an edge is two nodes and at most a weight; other columns need a header"
        refuse(name, row, f"{reason}. {OTHER_SHAPES}")
    if len(cells) != len(first.cells):
        reason = f"it has {len(cells)} columns, and line {first.line} has {len(first.cells)}"
        refuse(name, row, f"{reason}. {OTHER_SHAPES}")
    if any(isinstance(cell, int) and cell < 0 for cell in cells[:2]):
        refuse(name, row, "nodes count from 0 or 1")
    if row.figures and (number := THOUSANDS.match(row.text)):
        refuse(
            name, row, f"the point in {number[1]} may mark thousands; write it with no separator, or no zeros"
        )
    if cells[0] == cells[1]:
        refuse(name, row, f"a self-loop at node {cells[0]}; remove it, a rank always hears itself")
