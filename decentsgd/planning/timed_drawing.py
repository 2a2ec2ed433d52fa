"""The picture for links with figures: their speed and use, beside disagreement against seconds a step."""

from __future__ import annotations

from typing import Any

import networkx as nx
import numpy as np

from decentsgd.formatting import size_text
from decentsgd.graph_manager.graphs.links import label_of
from decentsgd.graph_manager.graphs.loading import undirected
from decentsgd.planning.drawing import DRAWN_EDGES, FLOOR, NUMBERED, layout, short_name, style_of
from decentsgd.planning.timed import Point
from decentsgd.plotting import pyplot

_WIDEST = 7


def draw_timed(graph: nx.Graph, report: dict[str, Any], curves: dict[str, list[Point]]) -> Any:
    """A matplotlib figure, from a `Contest`'s report and curves."""
    shape = {"figsize": (12, 5.2), "width_ratios": (3, 2), "layout": "constrained"}
    figure, (left, right) = pyplot().subplots(1, 2, **shape)
    _draw_links(left, undirected(graph), report)
    _draw_curves(right, report, curves)
    return figure


def _draw_links(axes: Any, graph: nx.Graph, report: dict[str, Any]) -> None:
    from matplotlib.collections import LineCollection

    edges = report["edges"] if len(report["edges"]) <= DRAWN_EDGES else []
    used = nx.empty_graph(len(graph))
    used.add_edges_from(edge["ranks"] for edge in edges if edge["uses_per_step"])
    places = layout(used if nx.is_connected(used) else nx.cycle_graph(len(graph)))
    if edges:
        edges = sorted(edges, key=lambda edge: edge["uses_per_step"])
        uses, seconds = (np.array([edge[key] for edge in edges]) for key in ("uses_per_step", "seconds"))
        widest = _WIDEST * min(1, 8 / max(1, used.number_of_edges()) ** 0.5)
        lines = LineCollection(
            [places[edge["ranks"]] for edge in edges],
            array=seconds,
            cmap="turbo",
            norm="log" if seconds.max() > 10 * seconds.min() else "linear",
            linewidths=1 + widest * uses / (uses.max() or 1),
            linestyles=["solid" if use else "dotted" for use in uses],
            alpha=np.where(uses > 0, 0.9, 0.4),
        )
        label = f"seconds for {size_text(report['message_bytes'])} (width: use; dotted: unused)"
        bar = axes.figure.colorbar(axes.add_collection(lines), label=label, location="bottom", aspect=50)
        ticks = np.geomspace(seconds.min(), seconds.max(), 6)
        bar.set_ticks(ticks, labels=[f"{tick:.3g}" for tick in ticks])
        bar.minorticks_off()
    axes.scatter(*places.T, s=min(30, 2000 / len(graph)), color="0.15", linewidths=0, zorder=3)
    box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": "0.6"}
    for rank, (x, y) in enumerate(places) if len(graph) <= NUMBERED else ():
        axes.text(
            x, y, label_of(graph, rank)[:14], ha="center", va="center", size=8, bbox=box, parse_math=False
        )
    axes.set_title(f"{short_name(graph)}: the links that link-aware uses", parse_math=False)
    axes.margins(0.08)
    axes.set_axis_off()


def _draw_curves(axes: Any, report: dict[str, Any], curves: dict[str, list[Point]]) -> None:
    for name, points in curves.items():
        pairs = {(p["seconds_per_step"], p["steady_disagreement"]) for p in points}
        if drawn := sorted((x, max(y, FLOOR)) for x, y in pairs if x and y is not None):
            colour, marker, label = style_of(name)
            label = label.removesuffix(" (top scale)")
            axes.plot(*zip(*drawn, strict=True), color=colour, marker=marker, label=label, linewidth=2)
    axes.set(xlabel="seconds a step", ylabel="steady disagreement (lower is better)")
    if axes.lines:
        axes.set(xscale="log", yscale="log")
        axes.legend(loc="lower left", frameon=False)
        axes.axvline(report["seconds"], color="0.3", linestyle="dashed", linewidth=1)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter(lambda y, _: f"≤ {y:g}" if np.isclose(y, FLOOR) else f"{y:g}")
    axes.grid(alpha=0.3)
