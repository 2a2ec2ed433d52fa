"""A benchmark's results as a Markdown table, a plot and the raw rows, printed and kept in results/."""

import json
import os
import platform
import shlex
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.common.hosts import own_arguments
from decentsgd.plotting import pyplot, save_figure

RESULTS = Path(os.environ.get("BENCHMARK_RESULTS") or Path(__file__).parents[1] / "results")
OURS, PEERS = "tab:blue", "tab:gray"

Row = dict[str, Any]


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in [header, rule, *lines])


def least(rows: Iterable[Row], key: str, family: str) -> float | None:
    """A family's best setting; None when it was left out of the run."""
    return min((row[key] for row in rows if row["family"] == family), default=None)


def ratio(top: float | None, bottom: float | None) -> float | None:
    return None if top is None or bottom is None else top / bottom


def finding(what: str, value: float | None, unit: str = "x") -> str:
    return f"- {what}: {'not measured' if value is None else f'{value:.2f}{unit}'}"


def bars(rows: Sequence[Row], key: str, axis: str) -> Any:
    figure, axes = pyplot().subplots(figsize=(8, 1.2 + 0.3 * len(rows)), layout="constrained")
    colours = [OURS if row["ours"] else PEERS for row in rows]
    axes.bar_label(
        axes.barh([row["label"] for row in rows], [row[key] for row in rows], color=colours), fmt="%.3g"
    )
    axes.invert_yaxis()
    axes.set_xlabel(axis)
    return figure


def machine() -> str:
    processor = platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        names = (line.partition(":")[2] for line in info.read_text().splitlines() if "model name" in line)
        processor = next(names, processor).strip()
    return f"{os.cpu_count()} cores ({processor}), torch {version('torch')}"


def publish(
    name: str, title: str, paragraphs: Sequence[str], rows: Sequence[Row], figure: Any = None
) -> None:
    command = shlex.join(["python", *own_arguments()])
    text = "\n\n".join([f"## {title}", f"`{command}` on {machine()}.", *paragraphs]) + "\n"
    print(f"\n{text}", flush=True)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.md").write_text(text)
    (RESULTS / f"{name}.json").write_text(json.dumps(rows, indent=1) + "\n")
    if figure is not None:
        figure.suptitle(title)
        save_figure(figure, RESULTS / f"{name}.png")
