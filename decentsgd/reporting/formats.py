"""A table as Markdown, CSV or LaTeX. In each, what users have written stays text."""

import csv
import io
import re
from collections.abc import Sequence

from decentsgd.reporting.table import Column

_FORMULA_STARTS = ("=", "+", "-", "@")
_TEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "±": r"$\pm$", "²": r"$^2$"}
    | {"[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}"}  # after \\, [ and * would be arguments
)


def as_markdown(columns: Sequence[Column]) -> str:
    """It also lines up in a terminal."""
    padded = []
    for column in columns:
        title, *cells = (re.sub(r"[\\|*`\[]|<(?!=)|\b_|_\b", r"\\\g<0>", text) for text in _texts(column))
        width, is_text = max(3, *map(len, [title, *cells])), column.unit is None
        texts = [title, "-" * (width - 1) + ("-" if is_text else ":"), *cells]
        padded.append([text.ljust(width) if is_text else text.rjust(width) for text in texts])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*padded, strict=True))


def as_csv(columns: Sequence[Column]) -> str:
    """Numbers in full and without units. Where there are seeds, each has its spread in the next column."""
    plain: list[list[object]] = []
    seeds = any(cell.spread is not None for column in columns for cell in column.cells)
    for column in columns:
        if column.unit is None:
            plain.append(list(map(_no_formula, _texts(column))))
            continue
        title = _no_formula(_texts(column)[0] + (f" ({column.unit})" if column.unit else ""))
        plain.append([title, *(cell.mean for cell in column.cells)])
        if seeds and column.title not in ("seeds", "ranks"):
            plain.append([f"{title} sd", *(cell.spread for cell in column.cells)])
    csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerows(zip(*plain, strict=True))
    return text.getvalue()


def as_latex(columns: Sequence[Column]) -> str:
    """A tabular that needs no package."""
    rows = zip(*map(_texts, columns), strict=True)
    header, *body = (
        " & ".join(re.sub("-(?=-)", "-{}", t.translate(_TEX)) for t in row) + r" \\" for row in rows
    )
    alignment = "".join("l" if column.unit is None else "r" for column in columns)
    rule = r"\hline"
    return "\n".join(
        [rf"\begin{{tabular}}{{{alignment}}}", rule, header, rule, *body, rule, r"\end{tabular}", ""]
    )


def is_table(start: str) -> bool:
    """Whether a file that starts so is empty, or came from `as_csv` or `as_latex`."""
    return re.match(r'\Z|"run","setup",|\\begin{tabular}{\w+}\n\\hline\nrun & setup &', start) is not None


def printable(text: str) -> str:
    return "".join(sign if sign.isprintable() else " " for sign in text)


def _texts(column: Column) -> list[str]:
    return [printable(text) for text in (column.title, *(cell.text for cell in column.cells))]


def _no_formula(text: str) -> str:
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
