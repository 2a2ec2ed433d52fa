"""The plan command's picture: the graph with its matchings in colour, beside disagreement against budget."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from decentsgd.graph_manager.graphs.loading import undirected
from decentsgd.graph_manager.graphs.matchings import decompose
from decentsgd.plotting import pyplot

STYLES = {
    "fixed": ("0.5", "s", "fixed (D-PSGD)"),
    "matcha": ("tab:orange", "^", "MATCHA"),
    "one-peer": ("tab:green", "D", "one-peer (top scale)"),
    "planned": ("tab:blue", "o", "planned"),
    "metropolis": ("tab:purple", "v", "Metropolis"),
    "random-peer": ("tab:olive", "P", "random-peer (top scale)"),
    "spanning-tree": ("tab:brown", "*", "spanning tree"),
    "directed": ("tab:red", ">", "directed (top scale)"),
    "link-aware": ("black", "o", "link-aware"),
}
#: Exact averaging gives zero, for which a logarithmic axis has no place.
FLOOR = 1e-3
#: The most nodes that have room for their numbers.
NUMBERED = 40
#: More edges than this would be one blot.
DRAWN_EDGES = 100_000


def draw(graph: nx.Graph, report: dict[str, Any], curves: dict[str, list[dict[str, float]]]) -> Any:
    """A matplotlib figure, from the results of `comparison.compare` and `comparison.curves`."""
    figure, (left, right) = pyplot().subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    places = _draw_graph(left, undirected(graph), report)
    if graph.is_directed() and graph.number_of_edges() <= DRAWN_EDGES:
        _draw_directions(left, graph, places)
    _draw_curves(right, report, curves)
    return figure


def short_name(graph: nx.Graph) -> str:
    return graph.name if len(graph.name) <= 24 else "..." + graph.name[-21:]


def style_of(schedule: str) -> tuple[str | None, str, str]:
    """Its colour, marker and label."""
    # To matplotlib, $ starts a formula, and a label that starts with _ is hidden.
    return STYLES.get(schedule, (None, "x", " " + Path(schedule).name.replace("$", r"\$")))


def _draw_graph(axes: Any, graph: nx.Graph, report: dict[str, Any]) -> np.ndarray:
    """Returns where the ranks are."""
    size, drawn = len(graph), graph.number_of_edges() <= DRAWN_EDGES
    matchings = decompose(graph) if drawn else []
    places = layout(graph if drawn else nx.cycle_graph(size))
    colours = pyplot().colormaps["tab10" if len(matchings) <= 10 else "turbo"]
    width = float(np.clip(20 / np.sqrt(max(graph.number_of_edges(), 1)), 0.3, 3))
    for index, matching in enumerate(matchings):
        # One line for a matching, broken between its edges.
        points = np.full((len(matching), 3, 2), np.nan)
        points[:, :2] = places[np.array(matching)]
        colour = colours(index if len(matchings) <= 10 else index / (len(matchings) - 1))
        label = f"{index}: p = {report['matcha']['probabilities'][index]:.2f}" if report["matcha"] else index
        axes.plot(*points.reshape(-1, 2).T, color=colour, linewidth=width, label=str(label))
    if size <= NUMBERED:
        axes.scatter(*places.T, s=420 if size <= 16 else 220, color="white", edgecolors="0.15", zorder=3)
        for rank, (x, y) in enumerate(places):
            axes.text(x, y, rank, ha="center", va="center_baseline", size=11 if size <= 16 else 8, zorder=4)
    else:
        axes.scatter(*places.T, s=2000 / size, color="0.15", linewidths=0, zorder=3)
    if 0 < len(matchings) <= 14:
        title = f"matching, and its\nMATCHA probability\nat budget {report['budget']:g}"
        title = title if report["matcha"] else "matching"
        axes.legend(title=title, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    title = f"{short_name(graph)}: {size:,} ranks, {report['graph']['matchings']:,} matchings"
    axes.set_title(title if drawn else f"{title}\n(too many edges to draw)", parse_math=False)
    axes.margins(0.08)
    axes.set_axis_off()
    return places


def _draw_directions(axes: Any, graph: nx.Graph, places: np.ndarray) -> None:
    """An arrowhead on each edge that goes one way."""
    if one_way := [edge for edge in graph.edges if not graph.has_edge(*edge[::-1])]:
        starts, ends = places[np.array(one_way).T]
        along = (ends - starts) / np.linalg.norm(ends - starts, axis=1, keepdims=True)
        shape = {
            "headwidth": 5,
            "headlength": 6,
            "headaxislength": 6,
            "width": 0.02 if len(graph) <= NUMBERED else 0.007,
        }
        scale = 1 / (shape["headlength"] * shape["width"])
        axes.quiver(
            *(0.4 * starts + 0.6 * ends).T,
            *along.T,
            angles="xy",
            units="inches",
            scale=scale,
            pivot="mid",
            zorder=2.5,
            **shape,
        )


def layout(graph: nx.Graph) -> np.ndarray:
    size = len(graph)
    if all(graph.has_edge(rank, (rank + 1) % size) for rank in graph) or size == 1:
        layouts = [nx.circular_layout(graph)]
    elif size <= 256:
        seeds = range(20 if size <= NUMBERED else 0)
        layouts = [nx.kamada_kawai_layout(graph), *(nx.spring_layout(graph, seed=seed) for seed in seeds)]
    else:
        layouts = [nx.spring_layout(graph, seed=0)]
    places = [np.array([each[rank] for rank in range(size)]) for each in layouts]
    return max(places, key=lambda each: _clearance(graph, each)) if len(places) > 1 else places[0]


def _clearance(graph: nx.Graph, places: np.ndarray) -> float:
    """How near a node comes to an edge that is not its own. An edge behind a node reads as two."""
    nearest = np.inf
    for u, v in graph.edges:
        offsets, line = np.delete(places, [u, v], axis=0) - places[u], places[v] - places[u]
        along = np.clip(offsets @ line / (line @ line), 0, 1)
        nearest = min(nearest, np.linalg.norm(offsets - np.outer(along, line), axis=1).min())
    return nearest


def _draw_curves(axes: Any, report: dict[str, Any], curves: dict[str, list[dict[str, float]]]) -> None:
    count = max(report["graph"]["matchings"], 1)
    bounded = {
        name: [p for p in points if p["steady_disagreement"] is not None] for name, points in curves.items()
    }
    curves = {name: points for name, points in bounded.items() if points}
    # A graph of one rank has no matchings, and a logarithmic axis no zero.
    for name, points in curves.items() if report["graph"]["matchings"] else ():
        colour, marker, label = style_of(name)
        budgets = [point["matchings_per_step"] / count for point in points]
        values = [max(point["steady_disagreement"], FLOOR) for point in points]
        axes.plot(budgets, values, color=colour, marker=marker, label=label, linewidth=2, clip_on=False)
    floored = any(point["steady_disagreement"] < FLOOR for points in curves.values() for point in points)
    axes.set(xscale="log", yscale="log")
    if floored:
        axes.set_ylim(bottom=FLOOR)
    axes.set_xlabel("budget (share of all matchings a step)", size=11)
    axes.set_ylabel("steady disagreement (lower is better)", size=11)
    above = axes.secondary_xaxis("top", functions=(lambda x: x * count, lambda x: x / count))
    above.set_xlabel("matchings a step", size=11)
    for axis in axes.xaxis, above.xaxis, axes.yaxis:
        if axis is not axes.yaxis:
            axis.set_major_locator(pyplot().LogLocator(subs=(1, 2, 5), numticks=12))
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    if floored:
        axes.yaxis.set_major_formatter(lambda y, _: f"≤ {y:g}" if np.isclose(y, FLOOR) else f"{y:g}")
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(loc="lower left", frameon=False, fontsize=11)
