"""What the plan command reports: a graph's facts, and what each schedule costs and achieves on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import networkx as nx

from decentsgd.graph_manager.analysis.measures import facts, measure
from decentsgd.graph_manager.graphs.loading import undirected
from decentsgd.graph_manager.progress import working
from decentsgd.graph_manager.schedules.catalog import CATALOG, build_schedule, default_name, is_directed
from decentsgd.graph_manager.schedules.matcha import MAX_RANKS, Matcha, most_edges

FORMAT_VERSION = 1
#: With more edges than this, solving every schedule takes minutes, so only the default one is unasked for.
MANY_EDGES = 40_000
#: These answer a special need, so they are compared only when asked for.
ON_REQUEST = ("spanning-tree",)
#: With more ranks than this, following random-peer's many rounds takes longer than all the rest.
MANY_RANKS = 512


class Result(NamedTuple):
    """What is kept of a schedule, which may itself take a gigabyte."""

    measures: dict[str, float | None]
    solution: dict[str, Any] | None


def compare(graph: nx.Graph, budget: float, seed: int, names: Sequence[str] = ()) -> dict[str, Any]:
    """The report in JSON's types. ``names`` are schedules or matrices' files; by default the usual ones."""
    links = undirected(graph)
    default = default_name([links])
    suitable = [name for name, entry in CATALOG.items() if entry.suits(links) and name not in ON_REQUEST]
    too_large = {
        "random-peer": len(graph) > MANY_RANKS,
        "matcha": len(graph) > MAX_RANKS or links.number_of_edges() > most_edges(len(graph)),
    }
    quick = [name for name in suitable if not too_large.get(name)]
    chosen = names or (quick if links.number_of_edges() <= MANY_EDGES else [default])
    # A refusal should not come after minutes of other work, so those with the tightest limits go first.
    order = sorted(set(chosen), key=lambda name: (name != "matcha", name != "planned", name))
    solved = {name: _solved(graph, name, budget, seed) for name in order}
    with working("measuring the graph"):
        about = facts(links)
    return {
        "format_version": FORMAT_VERSION,
        "graph": about,
        "budget": budget,
        "seed": seed,
        "default_schedule": default,
        "matcha": solved["matcha"].solution if "matcha" in solved else None,
        "schedules": {name: solved[name].measures for name in chosen},
        "left_out": [] if names else [name for name in suitable if name not in solved],
    }


def curves(graph: nx.Graph, report: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """`measure` over a range of budgets, for each schedule of a report. Large graphs get fewer points."""
    small = len(graph) <= 256 and graph.number_of_edges() <= 4096
    budgets = {0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1.0} if small else {0.1, 0.25, 1.0}
    return {
        name: [
            known if budget == report["budget"] else _solved(graph, name, budget, report["seed"]).measures
            for budget in sorted((budgets | {report["budget"]}) - {0})
        ]
        for name, known in report["schedules"].items()
    }


def _solved(graph: nx.Graph, name: str, budget: float, seed: int) -> Result:
    schedule = build_schedule(
        graph if is_directed(name) else undirected(graph), name, budget=budget, seed=seed
    )
    with working(f"measuring the {name} schedule"):
        measures = {key: value if math.isfinite(value) else None for key, value in measure(schedule).items()}
        return Result(measures, _solution(schedule) if isinstance(schedule, Matcha) else None)


def _solution(matcha: Matcha) -> dict[str, Any]:
    state = matcha.state_dict()
    keys = "matchings", "probabilities", "alpha", "rho", "lambda2", "lambda2_bound"
    return {key: state[key] for key in keys}
