"""What the plan command reports: a graph's facts, and what each schedule costs and achieves on it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse.csgraph import laplacian, shortest_path

from decentsgd.graph_manager.building import SCHEDULES, build_schedule, default_name
from decentsgd.graph_manager.cycle import Cycle
from decentsgd.graph_manager.disagreement import steady_disagreement
from decentsgd.graph_manager.matcha import Matcha
from decentsgd.graph_manager.matchings import decompose, is_complete
from decentsgd.graph_manager.schedule import Schedule

FORMAT_VERSION = 1
#: With more edges than this, solving every schedule takes minutes, so only the default one is unasked for.
MANY_EDGES = 40_000


def compare(graph: nx.Graph, budget: float, seed: int, names: Sequence[str] = ()) -> dict[str, Any]:
    """The report in JSON's types. Without ``names`` it covers every schedule that suits the graph."""
    default = default_name([graph])
    suitable = [name for name in SCHEDULES if name != "one-peer" or is_complete(graph)]
    chosen = names or (suitable if graph.number_of_edges() <= MANY_EDGES else [default])
    schedules = {
        name: build_schedule(graph, name, budget=budget, seed=seed) for name in dict.fromkeys(chosen)
    }
    matcha = schedules.get("matcha")
    return {
        "format_version": FORMAT_VERSION,
        "graph": _facts(graph),
        "budget": budget,
        "seed": seed,
        "default_schedule": default,
        "matcha": _solution(matcha) if isinstance(matcha, Matcha) else None,
        "schedules": {name: measure(schedule) for name, schedule in schedules.items()},
        "left_out": [] if names else [name for name in suitable if name not in schedules],
    }


def measure(schedule: Schedule) -> dict[str, float]:
    """Long-run means for a built-in schedule on one graph. An edge is a message each way."""
    assert isinstance(schedule, Matcha | Cycle)
    if isinstance(schedule, Matcha):
        uses = list(zip(schedule.matchings, schedule.probabilities, strict=True))
    else:
        share = schedule.rate / max(len(schedule.rounds), 1)
        uses = [(matching, float(share)) for round_ in schedule.rounds for matching in round_.matchings]
    messages = np.zeros(schedule.size)
    for matching, frequency in uses:
        messages[np.ravel(matching)] += frequency
    return {
        "matchings_per_step": schedule.matchings_per_step,
        "edges_per_step": float(messages.sum() / 2),
        "busiest_rank_messages_per_step": float(messages.max()),
        "steady_disagreement": steady_disagreement(schedule),
    }


def curves(graph: nx.Graph, report: dict[str, Any]) -> dict[str, list[dict[str, float]]]:
    """`measure` over a range of budgets, for each schedule of a report. Large graphs get fewer points."""
    small = len(graph) <= 256 and graph.number_of_edges() <= 4096
    budgets = {0.05, 0.1, 0.15, 0.25, 0.35, 0.5, 0.75, 1.0} if small else {0.1, 0.25, 1.0}
    return {
        name: [
            known
            if budget == report["budget"]
            else measure(build_schedule(graph, name, budget=budget, seed=report["seed"]))
            for budget in sorted(budgets | {report["budget"]})
        ]
        for name, known in report["schedules"].items()
    }


def _facts(graph: nx.Graph) -> dict[str, Any]:
    adjacency = nx.to_numpy_array(graph)
    degrees = adjacency.sum(axis=1)
    return {
        "name": graph.name,
        "ranks": len(graph),
        "edges": graph.number_of_edges(),
        "min_degree": int(degrees.min()),
        "max_degree": int(degrees.max()),
        "diameter": int(degrees.max() > 0) if is_complete(graph) else _diameter(adjacency),
        "lambda2": float(np.linalg.eigvalsh(laplacian(adjacency))[1]) if len(graph) > 1 else 0.0,
        "matchings": len(decompose(graph)),
    }


def _diameter(adjacency: np.ndarray) -> int:
    return int(shortest_path(adjacency, unweighted=True).max())


def _solution(matcha: Matcha) -> dict[str, Any]:
    state = matcha.state_dict()
    keys = "matchings", "probabilities", "alpha", "rho", "lambda2", "lambda2_bound"
    return {key: state[key] for key in keys}
