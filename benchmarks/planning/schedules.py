"""The planned schedule against MATCHA at equal budgets, and the time each takes to solve. Needs no MPI."""

import argparse
import statistics
import time

import networkx as nx

from benchmarks.common.reporting import finding, publish, table
from decentsgd.graph_manager import build_schedule, load_graph
from decentsgd.graph_manager.analysis.measures import measure

BUDGETS = 0.1, 0.25, 0.5
BUILT_IN = [f"graph{index}" for index in range(6)]
TIMED = ("matcha", 256), ("planned", 256), ("matcha", 1024), ("planned", 1024)


def graphs() -> dict[str, nx.Graph]:
    return {name: load_graph(name) for name in BUILT_IN} | {
        "karate club (34)": nx.karate_club_graph(),
        "Florentine families (15)": nx.florentine_families_graph(),
        "Les Misérables (77)": nx.les_miserables_graph(),
        "star (8)": load_graph("star", 8),
        "binary tree (31)": nx.balanced_tree(2, 4),
        "barbell (20)": nx.barbell_graph(8, 4),
        "ring (32)": load_graph("ring", 32),
        "torus (64)": load_graph("torus", 64),
        "random, degree 4 (256)": load_graph("regular:4", 256),
    }


def disagreement() -> None:
    rows, lines = [], []
    for name, graph in graphs().items():
        for budget in BUDGETS:
            both = [measure(build_schedule(graph, kind, budget=budget)) for kind in ("matcha", "planned")]
            values = [each["steady_disagreement"] for each in both]
            ratio = values[0] / values[1]
            rows.append(
                {"graph": name, "budget": budget, "matcha": both[0], "planned": both[1], "ratio": ratio}
            )
            edges = " / ".join(f"{each['edges_per_step']:.1f}" for each in both)
            matchings = f"{both[1]['matchings_per_step']:.3g}"
            lines.append(
                [name, budget, matchings, *(f"{each:.3g}" for each in values), f"{ratio:.2f}", edges]
            )

    built_in = [row for row in rows if row["graph"] in BUILT_IN]
    medians = (statistics.median(row["ratio"] for row in built_in if row["budget"] == b) for b in BUDGETS)
    median = statistics.median(row["ratio"] for row in built_in)
    findings = [
        finding("the least ratio", min(row["ratio"] for row in rows)),
        finding("the median over graph0..graph5 and the budgets", median),
        "- that median by budget: "
        + ", ".join(f"{m:.2f}x at {b}" for m, b in zip(medians, BUDGETS, strict=True)),
    ]
    header = ["graph", "budget", "matchings a step", "MATCHA", "planned", "ratio", "edges a step"]
    remark = "Edges are MATCHA's / planned's: planned's matchings are mostly fuller, so it sends more bytes."
    publish("schedules", "Steady disagreement", [table(header, lines), remark, "\n".join(findings)], rows)


def times() -> None:
    rows = []
    for name, ranks in TIMED:
        graph = load_graph("regular:4", ranks)
        start = time.perf_counter()
        build_schedule(graph, name, budget=0.5)
        seconds = time.perf_counter() - start
        rows.append({"schedule": name, "ranks": ranks, "seconds": round(seconds, 2)})
    lines = table(list(rows[0]), [list(row.values()) for row in rows])
    publish("schedule_times", "Solving at degree 4 and budget 0.5", [lines], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", choices=["disagreement", "times"])
    only = parser.parse_args().only
    for part in disagreement, times:
        if only in (None, part.__name__):
            part()
