"""From a name, a file or a networkx graph to a checked graph on the ranks 0..size-1."""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Sequence
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import networkx as nx

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs import families
from decentsgd.graph_manager.graphs.files.formats import read_graph
from decentsgd.graph_manager.graphs.files.tables import LISTED
from decentsgd.graph_manager.graphs.labels import NUMBER, as_seen, in_rank_order
from decentsgd.graph_manager.graphs.limits import MAX_EDGES, check_edges, check_list, check_nodes
from decentsgd.graph_manager.graphs.links import carry_figures, without_zero_weights
from decentsgd.graph_manager.graphs.matchings import SPLIT, check_split, has_own_split, is_complete
from decentsgd.graph_manager.progress import working

PAPER_GRAPHS = tuple(f"graph{index}" for index in range(6))
GRAPHS = (*families.PLAIN, *families.RANDOM, *PAPER_GRAPHS)

Source: TypeAlias = str | os.PathLike | nx.Graph


class Found(NamedTuple):
    """A graph as its source has it, and what messages call it."""

    graph: nx.Graph
    name: str


def load_graph(source: Source, size: int | None = None, *, seed: int = 0, directed: bool = False) -> nx.Graph:
    """Returns a new connected, undirected graph on the nodes 0..size-1, or raises InputError.

    ``source`` is a name in `GRAPHS`, the path of a graph file, or a networkx graph, whose nodes become
    ranks in sorted order. ``size`` may be left out where the source has one. ``seed`` picks a random graph.
    With ``directed``, a source whose edges have a direction gives a strongly connected DiGraph.
    An edge of weight 0 is left out, and other weights are ignored.
    Edges keep their ``bandwidth_mbit`` and ``latency_ms``, and a node's own name becomes its ``label``.
    """
    return load_graphs([source], size, seed=seed, directed=directed)[0]


def load_graphs(
    sources: Source | Sequence[Source], size: int | None = None, *, seed: int = 0, directed: bool = False
) -> list[nx.Graph]:
    """`load_graph` for one source or a list of them, whose graphs need to be connected only together."""
    if size is not None:
        size = whole_number(size, "the number of ranks", least=1)
        check_nodes(size, "the job")
    seed = whole_number(seed, "the seed")
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if not sources:
        raise InputError("the list of graphs is empty; a rotation needs one or more graphs of one size")
    with working("loading the graph"):
        found, nodes, edges, spellings = [], 0, 0, dict[str, Any]()
        for source in sources:
            found.append(each := _find(source, size, seed, directed, spellings))
            _check(*each)
            nodes, edges = nodes + len(each.graph), edges + each.graph.number_of_edges()
            if len(sources) > 1:
                check_list(nodes, edges)
        found = _with_idle_nodes(found, size)
        graphs = [_on_ranks(*each, size, directed) for each in found]
        if len(sizes := sorted({len(each) for each in graphs})) > 1:
            raise InputError(f"a rotation needs graphs of one size, and got the sizes {sizes}")
        _check_connected(graphs, in_rank_order(found[0].graph))
    return graphs


def relabelled(graph: nx.Graph, copies: int, seed: int = 0, *, directed: bool = False) -> list[nx.Graph]:
    """``copies`` graphs to rotate through: the graph itself, then copies with the ranks shuffled."""
    copies = whole_number(copies, "the number of copies", least=1)
    generator = random.Random(whole_number(seed, "the seed"))
    graphs = [load_graph(graph, directed=directed)]
    ranks = range(len(graphs[0]))
    if copies > 1:
        check_list(copies * len(ranks), copies * graphs[0].number_of_edges())
    for _ in range(copies - 1):
        shuffled = dict(zip(ranks, generator.sample(ranks, len(ranks)), strict=True))
        graphs.append(load_graph(nx.relabel_nodes(graphs[0], shuffled), directed=directed))
    return graphs


def undirected(graph: nx.Graph) -> nx.Graph:
    """A loaded graph with every edge both ways, each with the worse figures of its two directions."""
    if not graph.is_directed():
        return graph
    carry_figures(graph, {node: node for node in graph}, both_ways := graph.to_undirected())
    return both_ways


def whole_number(value: Any, what: str, least: int | None = None) -> int:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or (least is not None and int(value) < least)
    ):
        limit = "" if least is None else f" of at least {least}"
        raise InputError(f"{what} must be a whole number{limit}, not {value!r}")
    return int(value)


def pack_graph(graph: nx.Graph) -> dict[str, Any]:
    """A loaded graph in builtin types. A complete graph's edges go without saying."""
    if graph.is_directed():
        return {"name": graph.name, "edges": [list(edge) for edge in graph.edges], "directed": True}
    split = has_own_split(graph)
    if is_complete(graph) and not split:
        return {"name": graph.name, "edges": None}
    edges = [[u, v, colour] if split else [u, v] for u, v, colour in graph.edges(data=SPLIT)]
    return {"name": graph.name, "edges": edges}


def unpack_graph(packed: dict[str, Any], size: int) -> nx.Graph:
    kind = nx.DiGraph if packed.get("directed") else nx.Graph
    graph = nx.complete_graph(size) if packed["edges"] is None else nx.empty_graph(size, kind)
    graph.add_edges_from((u, v, {SPLIT: rest[0]} if rest else {}) for u, v, *rest in packed["edges"] or ())
    graph.name = packed["name"]
    return graph


def _topologies() -> Path:
    """The folder is inside the package once installed, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[2]
    return package / "topologies" if (package / "topologies").is_dir() else package.parent / "topologies"


def _find(source: Source, size: int | None, seed: int, directed: bool, spellings: dict[str, Any]) -> Found:
    if isinstance(source, nx.Graph):
        return Found(without_zero_weights(source), str(source.name or "the graph"))
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a graph is a name, a path or a networkx graph, not {type(source).__name__}")
    name = os.fspath(source)
    if source in PAPER_GRAPHS:
        return Found(read_graph(_topologies() / f"{name}.txt"), name)
    if isinstance(source, str) and name.partition(":")[0] in GRAPHS:
        if directed and name == "exponential" and size:
            return Found(families.exponential(size, nx.DiGraph), name)
        return Found(_generate(name, size, seed), name)
    if not os.path.exists(path := os.path.expanduser(name)) or not name:
        raise InputError(f"{name!r} is neither a file nor a built-in graph ({', '.join(GRAPHS)})")
    return Found(without_zero_weights(_spelled_alike(read_graph(Path(path)), name, spellings)), name)


def _spelled_alike(graph: nx.Graph, name: str, spellings: dict[str, Any]) -> nx.Graph:
    """Names that look the same are one node. ``spellings`` keeps the first of each, over a list of files."""
    renamed = {}
    for node in graph:
        seen = as_seen(str(node))
        first = spellings.setdefault(seen.casefold(), node)
        if as_seen(str(first)) != seen:
            raise InputError(
                f"in {name}, the node {node!r} differs from {first!r} only in case; spell them alike if they "
                "are one node, and otherwise rename one"
            )
        if first != node:
            renamed[node] = first
    return nx.relabel_nodes(graph, renamed) if renamed else graph


def _generate(name: str, size: int | None, seed: int) -> nx.Graph:
    family, colon, parameter = name.partition(":")
    if colon and family not in families.RANDOM:
        raise InputError(f"the graph {family} takes no parameter; write {family}, not {name}")
    if colon and not NUMBER.fullmatch(parameter):
        raise InputError(f"the graph {family} takes a number after the colon, not {parameter!r}")
    if size is None:
        raise InputError(f"the graph {name} comes in any size; give the number of ranks (--ranks N)")
    if family in families.PLAIN:
        return families.PLAIN[family](size)
    return families.RANDOM[family](size, random.Random(seed), float(parameter) if colon else None)


def _check(graph: nx.Graph, name: str) -> None:
    check_nodes(len(graph), name)
    for node in nx.nodes_with_selfloops(graph):
        raise InputError(
            f"{name} has a self-loop at node {node}, but a rank always hears itself; remove that edge, or "
            "set a matrix's diagonal to 0"
        )
    if graph.is_directed() or graph.is_multigraph() or not is_complete(graph) or has_own_split(graph):
        arcs = sum(len(neighbours) for _, neighbours in graph.adjacency())
        check_edges(arcs // 2, name)


def _with_idle_nodes(found: list[Found], size: int | None) -> list[Found]:
    """A graph made from edges lacks the nodes that sit its turn out. They are taken from the other graphs.

    Not so beside a graph that connects them all: there, one with fewer nodes is more likely the wrong one.
    """
    sizes = {len(graph) for graph, _ in found}
    nodes = dict.fromkeys(node for graph, _ in found for node in graph)
    if (len(sizes) == 1 and size in (None, *sizes)) or size not in (None, len(nodes)):
        return found
    if any(
        len(graph) == len(nodes) and nx.is_connected(graph.to_undirected(as_view=True)) for graph, _ in found
    ):
        return found
    check_nodes(len(nodes), "the list of graphs")
    check_list(len(found) * len(nodes), 0)
    return [Found(nx.compose(nx.empty_graph(nodes, type(graph)), graph), name) for graph, name in found]


def _check_connected(graphs: list[nx.Graph], labels: list[Any]) -> None:
    if any(graph.is_directed() for graph in graphs):
        return _check_strongly_connected(graphs, labels)
    together = graphs[0] if len(graphs) == 1 else nx.compose_all(graphs)
    if nx.is_connected(together):
        return
    smallest = [labels[rank] for rank in sorted(min(nx.connected_components(together), key=len))]
    subject = f"{graphs[0].name} is" if len(graphs) == 1 else f"even together, the {len(graphs)} graphs are"
    raise InputError(
        f"{subject} disconnected: no path leads from node{'s' * (len(smallest) > 1)} "
        f"{_some(smallest)} to the rest, so the ranks could never agree; add an edge that joins them, "
        "with a weight other than 0"
    )


def _check_strongly_connected(graphs: list[nx.Graph], labels: list[Any]) -> None:
    parts = nx.condensation(nx.compose_all([graph.to_directed(as_view=True) for graph in graphs]))
    if len(parts) > 1:
        ends = (parts.nodes[part]["members"] for part, exits in parts.out_degree if not exits)
        trapped = [labels[rank] for rank in sorted(min(ends, key=len))]
        subject = graphs[0].name if len(graphs) == 1 else f"the {len(graphs)} graphs together"
        raise InputError(
            f"in {subject}, no path along the edges' direction leads from node{'s' * (len(trapped) > 1)} "
            f"{_some(trapped)} to the rest, so the ranks could never agree; add an edge that leads back, "
            "and list a two-way link in both directions"
        )


def _on_ranks(graph: nx.Graph, name: str, size: int | None, directed: bool) -> nx.Graph:
    """Checks a graph while its nodes still have the labels that its author knows, then renumbers it."""
    if not graph:
        raise InputError(f"{name} has no nodes")
    nodes = in_rank_order(graph)
    if size is not None and len(nodes) != size:
        raise InputError(
            f"{name} has {len(nodes)} nodes but the job has {size} rank{'s' * (size != 1)}{_gaps(nodes)}; "
            f"run it on {len(nodes)} ranks, or use a graph that comes in any size, such as ring"
        )
    rank = {node: index for index, node in enumerate(nodes)}
    loaded = _renumbered(graph, name, rank, directed)
    if not nx.is_frozen(loaded):  # a view has all that its source has
        carry_figures(graph, rank, loaded)
    return loaded


def _renumbered(graph: nx.Graph, name: str, rank: dict[Any, int], directed: bool) -> nx.Graph:
    if directed and graph.is_directed():
        arcs = sorted({(rank[u], rank[v]) for u, v in graph.edges()})
        return unpack_graph({"name": name, "edges": arcs, "directed": True}, len(rank))
    if graph.is_directed() or graph.is_multigraph():
        if LISTED not in graph.graph and not all(graph.has_edge(v, u) for u, v in graph.edges()):
            warnings.warn(f"{name} has one-way edges; gossip uses every edge both ways", stacklevel=6)
        source, graph = graph, nx.empty_graph(graph.nodes)
        graph.add_edges_from(source.edges(data=True))
    if split := has_own_split(graph):
        check_split(graph, name)
    elif is_complete(graph):
        if graph.number_of_edges() > MAX_EDGES and list(graph) == list(range(len(graph))):
            view = graph.copy(as_view=True)  # a copy can take a gigabyte
            view.graph = {"name": name}
            return view
        return unpack_graph({"name": name, "edges": None}, len(rank))
    order = in_rank_order({colour for _, _, colour in graph.edges(data=SPLIT)}) if split else []
    index = {colour: index for index, colour in enumerate(order)}
    edges = [
        [*sorted((rank[u], rank[v])), *([index[colour]] if split else [])]
        for u, v, colour in graph.edges(data=SPLIT)
    ]
    return unpack_graph({"name": name, "edges": sorted(edges)}, len(rank))


def _gaps(nodes: list[Any]) -> str:
    """A hole in the numbering usually means a mistyped node, or one that has no edge."""
    if not all(isinstance(node, int) for node in nodes) or nodes[-1] - nodes[0] == len(nodes) - 1:
        return ""
    gap = next(node + 1 for node, following in pairwise(nodes) if following > node + 1)
    return f" (its nodes run from {nodes[0]} to {nodes[-1]}, without {gap})"


def _some(nodes: list[Any]) -> str:
    return ", ".join(map(str, nodes[:8])) + ", ..." * (len(nodes) > 8)
