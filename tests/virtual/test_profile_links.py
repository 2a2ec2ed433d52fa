"""Which pairs `profile` measures, and the graph file that it writes."""

import networkx as nx
import pytest

import decentsgd
from decentsgd.comm.channel import Channel
from decentsgd.comm.local.group import LocalGroup
from decentsgd.errors import InputError
from decentsgd.graph_manager import build_schedule, load_graph
from decentsgd.profiling import links

HOSTS = [[0, 3], [1], [2, 5], [4], [6]]
HOST_OF = {rank: host for host, ranks in enumerate(HOSTS) for rank in ranks}


def figures(u, v):
    return {"bandwidth_mbit": 1.5 + 2 ** HOST_OF[u] + 2 ** HOST_OF[v], "latency_ms": 1e-05}


@pytest.fixture
def measure(monkeypatch):
    """Runs on seven ranks of five hosts. Returns the graph, and each rank's calls in their order."""
    calls = []

    def measure_pair(channel, peer):
        calls.append({channel.rank, peer})
        return figures(channel.rank, peer)

    monkeypatch.setattr(links, "measure_pair", measure_pair)
    monkeypatch.setattr(LocalGroup, "host_ranks", lambda group: HOSTS[HOST_OF[group.rank]])

    def run(graph, sites=None, seconds=600):
        def program(world):
            channel = Channel(world.group)
            return links.measure_links(channel, graph, links.node_ranks(channel, sites), seconds)

        return decentsgd.simulate(program, 7)[0], calls

    return run


@pytest.mark.parametrize("name", ["links.gml", "links.graphml"])
def test_one_pair_at_a_time_stands_for_its_two_hosts(measure, tmp_path, name):
    graph, calls = measure(nx.complete_graph(7))
    assert len(calls) == 2 * (10 + 2) and calls[::2] == calls[1::2]
    links.save_links(graph, tmp_path / name)
    loaded = load_graph(tmp_path / name, 7)
    assert loaded.size() == 21 and all(data == figures(u, v) for u, v, data in loaded.edges(data=True))
    assert build_schedule(loaded, "link-aware", seconds=0.1, message_bytes=10**5).size == 7


@pytest.mark.parametrize("name", ["links.gml", "links.graphml"])
def test_measured_links_replace_only_earlier_ones(measure, tmp_path, name):
    links.save_links(measure(nx.path_graph(7))[0], path := tmp_path / name)
    links.check_replaceable(path)
    own = nx.Graph([(0, 1, figures(0, 1))])
    for write in (lambda: links.save_links(own, path), lambda: path.write_text("notes")):
        write()
        with pytest.raises(InputError, match="is not a graph that profile measured"):
            links.check_replaceable(path)


def test_sites_are_numbered_by_their_lowest_rank_and_only_the_graphs_edges_are_measured(measure):
    graph, calls = measure(nx.path_graph(5), "host")
    assert sorted(map(sorted, calls[::2])) == [[0, 1], [1, 2], [2, 4], [4, 6]]
    assert sorted(graph.edges) == [(0, 1), (1, 2), (2, 3), (3, 4)] and graph.edges[2, 3] == figures(2, 4)


def test_out_of_time_the_graph_is_still_connected(measure):
    graph, calls = measure(nx.complete_graph(5), "host", seconds=-1)
    assert len(calls) == 2 * 4 and len(graph) == 5 and nx.is_tree(graph)


def test_unequal_parts_are_refused(measure):
    with pytest.raises(decentsgd.InputError, match="--sites 2 cannot split 7 ranks"):
        measure(nx.path_graph(2), "2")
