"""`python -m decentsgd.plan`: inspect a graph and compare the schedules on it, without MPI or torch."""

import argparse
import json
import sys
from typing import Any

import networkx as nx

from decentsgd.commands import BAD_INPUT, DONE, print_error
from decentsgd.errors import InputError
from decentsgd.graph_manager import load_graph
from decentsgd.graph_manager.graphs.links import has_figures
from decentsgd.graph_manager.graphs.loading import GRAPHS, undirected
from decentsgd.graph_manager.progress import working
from decentsgd.graph_manager.schedules.catalog import DIRECTED, SCHEDULES, default_name, is_name
from decentsgd.graph_manager.schedules.given import is_matrix, load_matrices
from decentsgd.graph_manager.schedules.link_aware import LINK_AWARE, positive
from decentsgd.planning.comparison import compare, curves
from decentsgd.planning.drawing import draw, draw_timed
from decentsgd.planning.summary import summary
from decentsgd.planning.timed import Contest
from decentsgd.plotting import pyplot, save_figure
from decentsgd.profiling.plan import Plan
from decentsgd.profiling.plan_file import read_plan
from decentsgd.profiling.summary import as_flags

_MESSAGE_MB = 10


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    try:
        if options.plot is not None:
            pyplot()  # a missing matplotlib should be told before the work, not after it
        with working("plan"):
            _plan(options)
    except InputError as error:
        print_error(str(error))
        return BAD_INPUT
    return DONE


def _plan(options: argparse.Namespace) -> None:
    profile = None if options.profile is None else read_plan(options.profile)
    if profile and profile.network and not (options.ranks or options.graph or options.schedule):
        options.ranks = profile.network.ranks
    graph = _graph(options)
    advice = _advice(profile, len(graph), options) if profile else None
    contest, fault = _contest(graph, options)
    others = [name for name in options.schedule if name != LINK_AWARE]
    if options.schedule and not others:
        others = [default_name([undirected(graph)])]  # alone, it would have nothing to be compared with
    report = compare(graph, options.budget, options.seed, others)
    if contest:
        seconds = options.comm_seconds or contest.seconds_of(report["default_schedule"], options.budget)
        report["links"] = contest.report(seconds, list(report["schedules"]))
    elif fault:
        report["links_left_out"] = fault
    if profile and options.json:
        report |= {"suggested_traffic": profile.traffic_for(len(graph)), "suggested_options": advice}
    print(json.dumps(report) if options.json else summary(report), flush=True)
    if advice and not options.json:
        print(f"\nSuggested for the measured link on {len(graph)} ranks: {as_flags(advice)}")
    if options.plot is not None:
        with working("drawing"):
            if contest:
                figure = draw_timed(graph, report["links"], contest.curves(report["links"]))
            else:
                figure = draw(graph, report, curves(graph, report))
            save_figure(figure, options.plot)
        print(f"wrote {options.plot}", file=sys.stderr)


def _advice(profile: Plan, ranks: int, options: argparse.Namespace) -> dict[str, Any]:
    """For the mean, unless a graph or a schedule asks for gossip."""
    if options.graph or options.schedule:
        return {"overlap": True, "traffic": profile.traffic_for(ranks)}
    return profile.options_for(ranks)


def _contest(graph: nx.Graph, options: argparse.Namespace) -> tuple[Contest | None, str | None]:
    """For a graph with link figures. Unless they were asked for, a fault in them is only worth a remark."""
    asked = LINK_AWARE in options.schedule or options.comm_seconds or options.message_mb
    if not asked and not has_figures(graph):
        return None, None
    try:
        return Contest(graph, 1e6 * (options.message_mb or _MESSAGE_MB), options.budget, options.seed), None
    except InputError as error:
        if asked:
            raise
        return None, str(error)


def _positive(word: str) -> float:
    try:
        return positive(float(word), "a number", "10")
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected a number above 0, not {word!r}") from None


def _graph(options: argparse.Namespace) -> nx.Graph:
    """The graph that was named or, for mixing matrices alone, their own links."""
    files = [name for name in options.schedule if not is_name(name)]
    given = [load_matrices(name, options.ranks) for name in files]
    if given and options.graph is None and files == options.schedule:
        graph = nx.compose_all([each.graph() for each in given])
        graph.name = ", ".join(files)
        load_graph(graph.to_undirected())  # refuses one that falls apart
        return graph
    ranks = given[0].size if given else options.ranks
    source = "complete" if options.graph is None else options.graph
    return load_graph(source, ranks, seed=options.seed, directed=DIRECTED in options.schedule)


def _schedule(word: str) -> str:
    if not is_name(word) and not is_matrix(word):
        raise argparse.ArgumentTypeError(f"{word!r} is neither a file nor one of {', '.join(SCHEDULES)}")
    return word


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m decentsgd.plan",
        description="Inspect a graph and compare the schedules on it. Needs neither MPI nor torch.",
        epilog="example: python -m decentsgd.plan --graph torus --ranks 64 --budget 0.5",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--graph", help=f"a graph file, or {', '.join(GRAPHS)} (default: complete)")
    add(
        "--ranks", type=int, metavar="N", help="the number of ranks; a file and graph0..graph5 have their own"
    )
    add("--budget", type=float, default=1.0, help="the share of a schedule's full traffic (default: 1)")
    add(
        "--comm-seconds",
        type=_positive,
        metavar="SECONDS",
        help="on edges with bandwidth_mbit and latency_ms, compare the schedules at this time a step "
        "(default: what the default schedule takes at --budget)",
    )
    add(
        "--message-mb",
        type=_positive,
        metavar="MB",
        help=f"for that, the size of the model as it travels (default: {_MESSAGE_MB})",
    )
    add("--seed", type=int, default=0, help="picks a random graph, as in training (default: 0)")
    add(
        "--schedule",
        type=_schedule,
        metavar="NAME|FILE",
        nargs="+",
        action="extend",
        default=[],
        help=f"compare only these: {', '.join(SCHEDULES)}, or a mixing matrix's file",
    )
    add(
        "--profile", metavar="FILE", help="suggest a --traffic from what python -m decentsgd.profile measured"
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--plot", metavar="FILE", help="draw the graph beside disagreement against budget (needs matplotlib)")
    return parser


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
