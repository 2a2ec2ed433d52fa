"""The plan command's pictures: the graph, beside disagreement against budget or against seconds a step."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from decentsgd.formatting import size_text
from decentsgd.graph_manager.graphs.links import label_of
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

Curves = dict[str, list[dict[str, Any]]]


def draw(graph: nx.Graph, report: dict[str, Any], curves: Curves) -> Any:
    """A matplotlib figure, from the results of `comparison.compare` and `comparison.curves`."""
    figure, (left, right) = pyplot().subplots(1, 2, figsize=(10, 4.4), layout="constrained")
    places = _draw_graph(left, undirected(graph), report)
    if graph.is_directed() and graph.number_of_edges() <= DRAWN_EDGES:
        _draw_directions(left, graph, places)
    count = max(report["graph"]["matchings"], 1)
    _draw_curves(right, curves, "matchings_per_step", count, "budget (share of all matchings a step)")
    above = right.secondary_xaxis("top", functions=(lambda x: x * count, lambda x: x / count))
    above.set_xlabel("matchings a step", size=11)
    _plain_ticks(above.xaxis, (1, 2, 5))
    _plain_ticks(right.xaxis, (1, 2, 5))
    return figure


def draw_timed(graph: nx.Graph, report: dict[str, Any], curves: Curves) -> Any:
    """For links with figures, from a `Contest`'s report and curves."""
    shape = {"figsize": (12, 5.2), "width_ratios": (3, 2), "layout": "constrained"}
    figure, (left, right) = pyplot().subplots(1, 2, **shape)
    _draw_links(left, undirected(graph), report)
    _draw_curves(right, curves, "seconds_per_step", 1, "seconds a step")
    if right.lines:
        right.axvline(report["seconds"], color="0.3", linestyle="dashed", linewidth=1)
    return figure


def _draw_graph(axes: Any, graph: nx.Graph, report: dict[str, Any]) -> np.ndarray:
    """Returns where the ranks are."""
    size, drawn = len(graph), graph.number_of_edges() <= DRAWN_EDGES
    matchings = decompose(graph) if drawn else []
    places = _layout(graph if drawn else nx.cycle_graph(size))
    colours = pyplot().colormaps["tab10" if len(matchings) <= 10 else "turbo"]
    width = float(np.clip(20 / np.sqrt(max(graph.number_of_edges(), 1)), 0.3, 3))
    for index, matching in enumerate(matchings):
        # One line for a matching, broken between its edges.
        points = np.full((len(matching), 3, 2), np.nan)
        points[:, :2] = places[np.array(matching)]
        colour = colours(index if len(matchings) <= 10 else index / (len(matchings) - 1))
        label = f"{index}: p = {report['matcha']['probabilities'][index]:.2f}" if report["matcha"] else index
        axes.plot(*points.reshape(-1, 2).T, color=colour, linewidth=width, label=str(label))
    if 0 < len(matchings) <= 14:
        title = f"matching, and its\nMATCHA probability\nat budget {report['budget']:g}"
        title = title if report["matcha"] else "matching"
        axes.legend(title=title, loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    about = f"{size:,} ranks, {report['graph']['matchings']:,} matchings"
    _draw_nodes(axes, graph, places, about if drawn else f"{about}\n(too many edges to draw)")
    return places


def _draw_links(axes: Any, graph: nx.Graph, report: dict[str, Any]) -> None:
    from matplotlib.collections import LineCollection

    edges = report["edges"] if len(report["edges"]) <= DRAWN_EDGES else []
    used = nx.empty_graph(len(graph))
    used.add_edges_from(edge["ranks"] for edge in edges if edge["uses_per_step"])
    places = _layout(used if nx.is_connected(used) else nx.cycle_graph(len(graph)))
    if edges:
        edges = sorted(edges, key=lambda edge: edge["uses_per_step"])
        uses, seconds = (np.array([edge[key] for edge in edges]) for key in ("uses_per_step", "seconds"))
        widest = 7 * min(1, 8 / max(1, used.number_of_edges()) ** 0.5)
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
    _draw_nodes(axes, graph, places, "the links that link-aware uses")


def _draw_nodes(axes: Any, graph: nx.Graph, places: np.ndarray, about: str) -> None:
    axes.scatter(*places.T, s=min(30, 2000 / len(graph)), color="0.15", linewidths=0, zorder=3)
    for rank, (x, y) in enumerate(places) if len(graph) <= NUMBERED else ():
        name = label_of(graph, rank)[:14]
        box = {"boxstyle": "round" if name[2:] else "circle", "facecolor": "white", "edgecolor": "0.15"}
        size = 11 if len(graph) <= 16 and not name[2:] else 8
        axes.text(x, y, name, ha="center", va="center", size=size, bbox=box, parse_math=False, zorder=4)
    name = graph.name if len(graph.name) <= 24 else "..." + graph.name[-21:]
    axes.set_title(f"{name}: {about}", parse_math=False)
    axes.margins(0.08)
    axes.set_axis_off()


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


def _layout(graph: nx.Graph) -> np.ndarray:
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


def _draw_curves(axes: Any, curves: Curves, cost: str, unit: float, title: str) -> None:
    """Disagreement against the measure named `cost`. The axes are logarithmic, and so have no zero."""
    axes.set(xscale="log", yscale="log")
    for name, points in curves.items():
        pairs = {(point[cost] / unit, point["steady_disagreement"]) for point in points}
        if drawn := sorted((x, max(y, FLOOR)) for x, y in pairs if x and y is not None):
            # To matplotlib, $ starts a formula, and a label that starts with _ is hidden.
            colour, marker, label = STYLES.get(name, (None, "x", " " + Path(name).name.replace("$", r"\$")))
            label = label if cost == "matchings_per_step" else label.removesuffix(" (top scale)")
            axes.plot(*zip(*drawn, strict=True), color=colour, marker=marker, label=label, linewidth=2)
    axes.set_xlabel(title, size=11)
    axes.set_ylabel("steady disagreement (lower is better)", size=11)
    _plain_ticks(axes.xaxis, (1,))
    axes.yaxis.set_major_formatter(lambda y, _: f"≤ {y:g}" if np.isclose(y, FLOOR) else f"{y:g}")
    axes.yaxis.set_minor_formatter("")
    axes.grid(alpha=0.3)
    if axes.lines:
        axes.legend(loc="lower left", frameon=False, fontsize=11)


def _plain_ticks(axis: Any, digits: tuple[int, ...]) -> None:
    axis.set_major_locator(pyplot().LogLocator(subs=digits, numticks=12))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")
