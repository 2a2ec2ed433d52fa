"""Text as rows of cells, whatever separates them, and without its comments."""

from __future__ import annotations

import ast
import csv
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.labels import NUMBER
from decentsgd.graph_manager.graphs.links import FIGURES
from decentsgd.graph_manager.graphs.matchings import SPLIT

Label = int | str

# A spreadsheet's #N/A or #REF! is a broken edge, not a comment.
HASH = r"#(?!N/A|NAME\?|DIV/0!|REF!|VALUE!|NUM!|NULL!)"
COMMENT = re.compile(rf"""^["']?({HASH}|%|//|```).*|(?<![^\s,;\d]){HASH}.*""")
RULE = re.compile(r"(---|\|)[-\s,;|]*")
PLAIN_EDGE = re.compile(r"(\d{1,30})(?:\s+|\s*(?:<->|->|--|[,;–—]|-(?=\s)|(?<=\d)-)\s*)(\d{1,30});?")


class Row(NamedTuple):
    line: int
    text: str
    cells: list[Label]
    matching: Label | None
    #: The link's speed and latency, as far as the row gives them.
    figures: Mapping[str, Any]


def read_rows(text: str) -> list[Row]:
    rows = list(_rows(text))
    # A table may start further to the right.
    indent = min((next((i for i, cell in enumerate(row.cells) if cell != ""), 0) for row in rows), default=0)
    return [row._replace(cells=row.cells[indent:]) for row in rows] if indent else rows


def _rows(text: str) -> Iterator[Row]:
    matching, filled = 0, False
    for number, whole in enumerate(text.split("\n"), 1):
        line, brace, data = whole.partition("{")
        if brace and not (data.rstrip("\"' \t,;").endswith("}") and not COMMENT.search(line.strip())):
            line, data = whole, ""
        line = COMMENT.sub("", line.strip()).strip()
        if RULE.fullmatch(line):
            matching, filled = matching + filled, False
        elif cells := _cells(line):
            own, filled = _attributes(data), True
            figures = {name: own[name] for name in FIGURES if name in own}
            yield Row(
                number, whole.strip(), cells, _label(str(own[SPLIT])) if SPLIT in own else matching, figures
            )


def _attributes(data: str) -> dict[str, Any]:
    """The dictionary that networkx writes after an edge, if it holds anything of use."""
    if not any(name in data for name in (SPLIT, *FIGURES)):
        return {}
    try:
        return {**ast.literal_eval("{" + data)}
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return {}


def _cells(line: str) -> list[Label]:
    tuples = re.findall(r"\([^()]*\)", line) if line.startswith("(") else []
    if len(tuples) == 2:  # the nodes of a networkx grid
        return [*tuples]
    if bracketed := re.fullmatch(r"[(\[]([^()\[\]]*)[)\]],?", line):
        line = bracketed[1]
    if plain := PLAIN_EDGE.fullmatch(line):
        return [int(plain[1]), int(plain[2])]
    delimiter = next((mark for mark in ";\t," if mark in line), None)
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) if delimiter else [line]
    except csv.Error:
        cells = [line]
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1].strip('"'):
        cells.pop()
    if len(cells) == 1:
        cells = cells[0].split()
    elif cells and len(words := cells[0].split()) > 1 and all(map(NUMBER.fullmatch, words)):
        cells = words + cells[1:]
    return [_label(cell) for cell in cells]


def _label(cell: str) -> Label:
    cell = cell.strip("\"' ")
    if cell.isdecimal() and len(cell) <= 30:
        return int(cell)
    return int(float(cell)) if NUMBER.fullmatch(cell) and float(cell).is_integer() else cell


def has_numbers(row: Row) -> bool:
    return len(row.cells) > 1 and isinstance(row.cells[0], int) and isinstance(row.cells[1], int)


def refuse(name: str, row: Row, reason: str) -> NoReturn:
    shown = row.text if len(row.text) <= 60 else row.text[:57] + "..."
    raise InputError(f"{name}, line {row.line} ({shown!r}): {reason}")
