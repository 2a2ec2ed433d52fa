"""Metropolis, spanning-tree, random-peer, directed, budget 0, and a user's mixing matrix."""

import json
from collections import Counter
from itertools import chain

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import io, sparse

from decentsgd import InputError
from decentsgd.graph_manager import build_schedule, flaws, load_graph, restore_schedule
from decentsgd.graph_manager.schedules.catalog import CATALOG, DIRECTED

W = np.array([[2, 1, 1], [0, 3, 1], [2, 0, 2]]) / 4
THREE = nx.complete_graph(3)
ARCS = [(0, 1), (1, 2), (2, 0), (0, 2)]
SPLIT_EVENLY = np.array([[1 / 3, 0, 1 / 2], [1 / 3, 1 / 2, 0], [1 / 3, 1 / 2, 1 / 2]])


def restored(schedule):
    return restore_schedule(json.loads(json.dumps(schedule.state_dict())))


def test_metropolis_weights():
    expected = np.array([[2, 1, 0], [1, 1, 1], [0, 1, 2]]) / 3
    np.testing.assert_allclose(build_schedule(nx.path_graph(3), "metropolis").matrix(7), expected)


@pytest.mark.parametrize(("name", "diameter"), [("complete", 6), ("ring", 14), ("star", 2), ("torus", 6)])
def test_a_spanning_tree_is_shallow(name, diameter):
    graph = load_graph(name, 15)
    tree = nx.Graph(list(chain(*build_schedule(graph, "spanning-tree").matchings_at(0))))
    assert nx.is_tree(tree) and len(tree) == 15 and all(graph.has_edge(*edge) for edge in tree.edges)
    assert nx.diameter(tree) <= diameter


@pytest.mark.parametrize("name", ["complete", "ring"])
def test_random_peer_draws_maximal_matchings_and_every_edge_alike(name):
    graph = load_graph(name, 5)
    schedule, other = (build_schedule(graph, "random-peer", seed=seed) for seed in (0, 1))
    drawn = [schedule.matchings_at(t)[0] for t in range(1000)]
    assert all(nx.is_maximal_matching(graph, set(each)) for each in drawn)
    assert list(Counter(chain(*drawn)).values()) == pytest.approx([2000 / graph.size()] * graph.size(), 0.2)
    assert drawn[:20] != [other.matchings_at(t)[0] for t in range(20)]


def test_the_directed_exponential_graph_in_turns_and_at_once():
    shifts = [np.roll(np.eye(8), hop, 0) for hop in (1, 2, 4)]
    in_turns = restored(build_schedule(nx.complete_graph(8), "directed"))
    for t in range(4):
        np.testing.assert_allclose(in_turns.matrix(t), (np.eye(8) + shifts[t % 3]) / 2)
    at_once = build_schedule(load_graph("exponential", 8, directed=True), "directed")
    np.testing.assert_allclose(at_once.matrix(0), (np.eye(8) + sum(shifts)) / 4)


@pytest.mark.parametrize(
    "write",
    [
        lambda graph, path: nx.write_edgelist(graph, path),
        lambda graph, path: nx.write_adjlist(graph, path),
        lambda graph, path: nx.write_graphml(graph, path),
        lambda graph, path: nx.write_gml(graph, path),
        lambda graph, path: np.savetxt(path, nx.to_numpy_array(graph)),
        lambda graph, path: path.write_text(json.dumps(ARCS)),
        lambda graph, path: path.write_text("0 -> 1\n1 -> 2\n2 <-> 0\n"),
        lambda graph, path: path.write_text("target,source\n1,0\n2,1\n0,2\n2,0\n"),
    ],
)
def test_a_file_keeps_its_directions_under_directed(tmp_path, write):
    write(nx.DiGraph(ARCS), path := tmp_path / "graph")
    schedule = restored(build_schedule(path, "directed"))
    np.testing.assert_allclose(schedule.matrix(0), SPLIT_EVENLY, atol=1e-15)
    assert set(schedule.graphs[0].edges) == set(ARCS)


def test_only_directed_keeps_directions_and_needs_a_way_back():
    path = nx.path_graph(3, nx.DiGraph)
    with pytest.warns(UserWarning, match="both ways"):
        assert build_schedule(path, "fixed").rounds_at(0)[0].sends(2) == (1,)
    with pytest.raises(InputError, match="leads from node 2 to the rest"):
        build_schedule(path, "directed")
    assert build_schedule([path, path.reverse()], "directed").rounds_at(1)[0].sends(2) == (1,)


@pytest.mark.parametrize("name", [*CATALOG, DIRECTED, W], ids=str)
def test_budget_0_is_silent_and_no_flaw(name):
    schedule = restored(build_schedule([THREE, THREE], name, budget=0))
    assert not any(map(schedule.rounds_at, range(50))) and flaws(schedule) == []


@pytest.mark.parametrize(
    "form", [np.array, np.ndarray.tolist, sparse.csr_matrix, lambda W: torch.tensor(W).bfloat16().to_sparse()]
)
def test_a_matrix_or_a_list_of_them(form):
    for matrix in (rows_only := W[[0, 0, 2]]), rows_only.T:
        np.testing.assert_array_equal(restored(build_schedule(THREE, form(matrix))).matrix(5), matrix)
    schedule = restored(build_schedule(THREE, [form(W), form(np.eye(3)), form(W @ W)], budget=0.5))
    np.testing.assert_array_equal([schedule.matrix(t) for t in (1, 3, 4, 5)], [W, *[np.eye(3)] * 2, W @ W])


@pytest.mark.parametrize(
    "write",
    [
        lambda file: np.save(file, W),
        lambda file: np.save(file, [W, W]),
        lambda file: np.savez(file, W),
        lambda file: np.savetxt(file, W, delimiter=","),
        lambda file: sparse.save_npz(file, sparse.csr_array(W)),
        lambda file: io.mmwrite(file, sparse.coo_array(W)),
        lambda file: file.write(json.dumps(W.tolist(), indent=1).encode()),
        lambda file: file.write(b"1/2 1/4 1/4\n0 3/4 1/4\n1/2 0 1/2\n"),
        lambda file: file.write("\ufeff;c;a;b\r\nc;0,5;0,5;0\r\na;0,25;0,5;0,25\r\nb;0,25;;0,75".encode()),
    ],
)
def test_a_matrix_in_a_file(tmp_path, write):
    with (tmp_path / "W").open("wb") as file:
        write(file)
    np.testing.assert_array_equal(build_schedule(THREE, str(tmp_path / "W")).matrix(0), W)


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (W[:2], r"must be square.*\(2, 3\)"),
        ([], "must be square"),
        (np.eye(4), "is 4 x 4, but there are 3 ranks"),
        ([W, np.eye(2)], "number 1 of the list"),
        (np.full((3, 3), 0.333), "row 0 .* sums to 0.999"),
        ([SPLIT_EVENLY, SPLIT_EVENLY.T], "every row must sum to 1"),
        (np.where(W == 0.75, np.nan, W), "nan in row 1 and column 1"),
        ([[1, 0, 0], [1]], "all of one length"),
        (W * 1j, "real numbers"),
        ("absent.npy", "no schedule 'absent.npy'"),
    ],
)
def test_a_matrix_that_cannot_work_is_refused(matrix, message):
    with pytest.raises(InputError, match=message):
        build_schedule(THREE, matrix)


def test_a_matrix_must_keep_to_the_graph():
    with pytest.raises(InputError, match="row 2 and column 0, but the graph does not link"):
        build_schedule(nx.path_graph(3), W)
