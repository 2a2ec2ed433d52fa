"""The plan command's report, as text."""

from __future__ import annotations

from typing import Any

from decentsgd.formatting import counted, size_text

SHOWN_MATCHINGS, SHOWN_EDGES, SHOWN_LINKS = 24, 8, 16
COLUMNS = {
    "matchings/step": "matchings_per_step",
    "edges/step": "edges_per_step",
    "busiest rank's messages/step": "busiest_rank_messages_per_step",
    "steady disagreement": "steady_disagreement",
}
TIMED_COLUMNS = {
    "   budget": "budget",
    "matchings/step": "matchings_per_step",
    "seconds/step": "seconds_per_step",
    "steady disagreement": "steady_disagreement",
}
LINK_COLUMNS = {
    "   Mbit/s": "bandwidth_mbit",
    "latency, ms": "latency_ms",
    "  seconds": "seconds",
    "uses/step": "uses_per_step",
}


def summary(report: dict[str, Any]) -> str:
    sections = [_graph(report["graph"])]
    if report["matcha"] and report["matcha"]["matchings"]:
        sections.append(_matcha(report["matcha"], report["budget"]))
    sections.append(_table(report))
    if timed := report.get("links"):
        sections += [_links(timed), _timed_table(timed)]
    sections.append(_remarks(report))
    return "\n\n".join("\n".join(lines) for lines in sections)


def _graph(facts: dict[str, Any]) -> list[str]:
    degrees = " to ".join(map(str, sorted({facts["min_degree"], facts["max_degree"]})))
    return [
        f"{facts['name']}: {counted(facts['ranks'], 'rank')}, {counted(facts['edges'], 'edge')} in "
        f"{counted(facts['matchings'], 'matching')}, degree {degrees}, diameter {facts['diameter']}, "
        f"lambda2 {facts['lambda2']:.4g}"
    ]


def _matcha(solution: dict[str, Any], budget: float) -> list[str]:
    lines = [
        f"MATCHA at budget {budget:g}: alpha {solution['alpha']:.4f}, rho {solution['rho']:.6f}, "
        f"lambda2 {solution['lambda2']:.5g}",
        "  matching  probability  edges",
    ]
    matchings = solution["matchings"]
    for index, matching in enumerate(matchings[:SHOWN_MATCHINGS]):
        edges = " ".join(f"{u}-{v}" for u, v in matching[:SHOWN_EDGES])
        more = f" ... ({len(matching)} in all)" if len(matching) > SHOWN_EDGES else ""
        lines.append(f"  {index:8}  {solution['probabilities'][index]:11.4f}  {edges}{more}")
    if len(matchings) > SHOWN_MATCHINGS:
        lines.append(f"  ... and {len(matchings) - SHOWN_MATCHINGS} more; --json lists them all")
    return lines


def _table(report: dict[str, Any]) -> list[str]:
    default = report["default_schedule"]
    rows = [(name + " (default)" * (name == default), row) for name, row in report["schedules"].items()]
    return [f"Schedules at budget {report['budget']:g}", *_rows("schedule", rows, COLUMNS)]


def _links(timed: dict[str, Any]) -> list[str]:
    edges = sorted(timed["edges"], key=lambda edge: (edge["seconds"], -edge["uses_per_step"]))
    used = [edge for edge in edges if edge["uses_per_step"]]
    title = f"Links that link-aware uses, fastest first: {len(used):,} of {len(edges):,}"
    shown = used if len(used) <= SHOWN_LINKS else used[: SHOWN_LINKS // 2] + used[-SHOWN_LINKS // 2 :]
    lines = _rows("link", [(" - ".join(edge["names"]), edge) for edge in shown], LINK_COLUMNS)
    if hidden := len(used) - len(shown):
        lines.insert(1 + SHOWN_LINKS // 2, f"  ... {hidden:,} more; --json lists them all")
    return [title, *lines]


def _timed_table(timed: dict[str, Any]) -> list[str]:
    title = (
        f"Schedules in {timed['seconds']:.3g} s a step (--comm-seconds), with messages of "
        f"{size_text(timed['message_bytes'])} (--message-mb)"
    )
    return [title, *_rows("schedule", list(timed["schedules"].items()), TIMED_COLUMNS)]


def _rows(heading: str, rows: list[tuple[str, dict[str, Any]]], columns: dict[str, str]) -> list[str]:
    width = max([18, *(len(label) for label, _ in rows)])
    lines = ["  ".join([f"  {heading:{width}}", *columns])]
    for label, row in rows:
        cells = [f"{_number(row[key]) if key in row else '':>{len(title)}}" for title, key in columns.items()]
        lines.append("  ".join([f"  {label:{width}}", *cells]))
    return lines


def _remarks(report: dict[str, Any]) -> list[str]:
    lines = [
        "Matchings cost time and edges cost bytes. Steady disagreement is a rank's long-run squared distance",
        "from the mean when every step adds unit noise; lower is better.",
    ]
    if single := [f"{name}'s" for name in ("one-peer", "random-peer") if name in report["schedules"]]:
        lines.append(
            f"{' and '.join(single)} budget is a share of one matching a step, the others' of all theirs."
        )
    if report.get("links_left_out"):
        lines.append(f"The link figures are not used: {report['links_left_out']}.")
    if report["left_out"]:
        lines.append(
            f"Slow on so large a graph, and left out: {', '.join(report['left_out'])}. Use --schedule."
        )
    return lines


def _number(value: float | None) -> str:
    if value is None:
        return "unbounded"
    return f"{value:,.0f}" if 1000 <= value < 1e9 else f"{round(value, 12):.4g}"
