"""load_graph for names and networkx graphs, relabelled copies, and decompose."""

import random

import networkx as nx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decentsgd.errors import InputError
from decentsgd.graph_manager import decompose, load_graph, relabelled
from decentsgd.graph_manager.graphs.loading import GRAPHS

FAMILIES = [name for name in GRAPHS if not name.startswith("graph")]


def edges(graph):
    return sorted(tuple(sorted(edge)) for edge in graph.edges)


def max_degree(graph):
    return max(degree for _, degree in graph.degree)


def assert_splits(matchings, graph):
    assert sorted(edge for matching in matchings for edge in matching) == edges(graph)
    assert all(matching and nx.is_matching(graph, set(matching)) for matching in matchings)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_is_connected_at_every_size(name):
    for size in [*range(1, 20), 37, 64]:
        graph = load_graph(name, size)
        assert list(graph) == list(range(size))
        assert nx.is_connected(graph) and not nx.number_of_selfloops(graph)
        assert_splits(decompose(graph), graph)


@pytest.mark.parametrize(
    ("name", "size", "neighbours"),
    [
        ("complete", 4, {1, 2, 3}),
        ("ring", 6, {1, 5}),
        ("star", 4, {1, 2, 3}),
        ("torus", 12, {1, 3, 4, 8}),
        ("torus", 7, {1, 6}),
        ("exponential", 16, {1, 2, 4, 8, 12, 14, 15}),
        ("erdos-renyi:1", 4, {1, 2, 3}),
        ("geometric:1.5", 4, {1, 2, 3}),
    ],
)
def test_neighbours_of_rank_zero(name, size, neighbours):
    assert set(load_graph(name, size)[0]) == neighbours


@pytest.mark.parametrize("degree", [2, 3, 4, 17, 19])
def test_regular_graphs_have_the_degree_asked_for(degree):
    assert {d for _, d in load_graph(f"regular:{degree}", 20).degree} == {degree}


@pytest.mark.parametrize("name", ["regular", "erdos-renyi", "geometric"])
def test_random_graphs_depend_on_the_seed_alone(name):
    state = random.getstate()
    first, again, other = (edges(load_graph(name, 24, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert random.getstate() == state


@pytest.mark.parametrize(
    ("name", "size", "lengths"),
    [
        ("graph0", 8, [4, 2, 3, 2, 1]),
        ("graph1", 16, [8, 5, 5, 3, 1]),
        ("graph2", 16, [8, 6, 5, 3, 4, 4, 4, 4, 6, 1]),
        ("graph3", 16, [8, 8, 8, 6, 5, 5, 4, 5, 4, 5, 4, 2, 1]),
        ("graph4", 16, [8, 6, 5, 5, 4, 4, 1, 1]),
        ("graph5", 8, [4, 4]),
    ],
)
def test_the_papers_graphs_keep_their_split(name, size, lengths):
    graph = load_graph(name, size)
    assert_splits(decompose(graph), graph)
    assert [len(matching) for matching in decompose(graph)] == lengths


@pytest.mark.parametrize(
    "labels",
    [
        [5, 9, 10, 11],
        ["8", "9", "10", "11"],
        ["gpu8", "gpu9", "gpu10", "node1"],
        [(0, 9), (0, 10), (1, 0), (1, 1)],
        [1, "2", 2.5, "a"],
    ],
)
def test_labels_become_ranks_in_natural_order(labels):
    graph = nx.Graph()
    graph.add_nodes_from(labels[::-1])
    nx.add_path(graph, labels)
    assert edges(load_graph(graph, 4)) == [(0, 1), (1, 2), (2, 3)]
    assert set(graph) == set(labels)


def test_labels_without_an_order_keep_the_graphs_own():
    assert edges(load_graph(nx.path_graph([object() for _ in range(9)][::-1]))) == edges(nx.path_graph(9))


def test_directed_and_parallel_edges_become_one_link():
    both_ways = nx.MultiDiGraph([(0, 1), (1, 0), (0, 1), (1, 2), (2, 1)])
    assert edges(load_graph(both_ways, 3)) == [(0, 1), (1, 2)]
    with pytest.warns(UserWarning, match="one-way"):
        assert edges(load_graph(nx.DiGraph([(0, 1), (2, 1)]), 3)) == [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("source", "size", "message"),
    [
        ("graph0", 6, "graph0 has 8 nodes but the job has 6 ranks"),
        ("rnig", 4, "neither a file nor a built-in graph.*ring"),
        ("", 4, "neither a file"),
        ("ring", None, "number of ranks"),
        ("ring", 0, "at least 1"),
        ("ring", 2.5, "whole number"),
        ("complete", 10**9, "limit for a graph is 4,096"),
        ("ring:3", 4, "takes no parameter"),
        ("regular:x", 4, "takes a number"),
        ("regular:3", 5, "even for an odd number"),
        ("erdos-renyi:2", 5, r"in \(0, 1\]"),
        ("erdos-renyi:0.001", 30, "raise the edge probability"),
        ("geometric:0", 5, "above 0"),
        ([(0, 1)], 2, "not list"),
        (nx.Graph(), None, "no nodes"),
        (nx.Graph([("a", "b"), ("b", "b")]), 2, "self-loop at node b"),
        (nx.Graph([(0, 1), (1, 2), (3, 4)]), 5, "disconnected.*nodes 3, 4"),
        (nx.Graph([(0, 1, {"matching": 0}), (1, 2, {"matching": 0})]), 3, "node 1 has two edges in matching"),
    ],
)
def test_bad_graphs_are_refused_with_the_cause(source, size, message):
    with pytest.raises(InputError, match=message):
        load_graph(source, size)


def test_relabelled_copies_are_the_same_graph_on_other_ranks():
    graph = load_graph("graph0")
    copies = relabelled(graph, 3, seed=1)
    assert edges(copies[0]) == edges(graph)
    assert len({tuple(edges(copy)) for copy in copies}) == 3
    assert list(map(edges, copies)) == list(map(edges, relabelled(graph, 3, seed=1)))
    for copy in copies:
        assert nx.is_isomorphic(copy, graph)
        assert [len(matching) for matching in decompose(copy)] == [4, 2, 3, 2, 1]


def test_a_graph_that_gained_an_edge_is_split_anew():
    graph = load_graph("graph5")
    graph.add_edge(0, 4)
    assert_splits(decompose(graph), graph)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 24), st.floats(0, 1), st.integers(0, 10**6))
def test_any_graph_splits_into_at_most_max_degree_plus_one(size, density, seed):
    graph = nx.gnp_random_graph(size, density, seed)
    matchings = decompose(graph)
    assert_splits(matchings, graph)
    assert len(matchings) <= max_degree(graph) + (not nx.is_bipartite(graph))

    shuffled = nx.Graph(random.Random(seed).sample([(v, u) for u, v in graph.edges], len(graph.edges)))
    shuffled.add_nodes_from(graph)
    assert decompose(shuffled) == matchings


@pytest.mark.parametrize("degree", [3, 4, 8, 14, 18])
def test_regular_graphs_leave_the_colouring_no_slack(degree):
    for seed in range(10):
        graph = load_graph(f"regular:{degree}", 21 + degree % 2, seed=seed)
        assert_splits(decompose(graph), graph)
        assert len(decompose(graph)) <= degree + 1
