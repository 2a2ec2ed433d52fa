"""Graph files as people and programs save them: the same graph, or a message that names the cause."""

import gzip
import json

import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decentsgd.errors import InputError
from decentsgd.graph_manager import decompose, load_graph, load_graphs

PAW = [(0, 1), (0, 2), (1, 2), (2, 3)]
seeded = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("graphs") / "net.txt"

    def read(content, size=None):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_graph(str(path), size)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "0 1\n0 2\n1 2\n2 3",
        "0 1\r0 2\r1 2\r2 3\r",
        "0-1\n0 -- 2\n1 -> 2\n2 - 3\n",
        "(0, 1),\n(0, 2),\n[1, 2],\n(2, 3)\n",
        "[[0, 1], [0, 2], [1, 2], [2, 3]]",
        "0 1  # uplink {old}\n% note\n0 2#x\n// note\n1 2\n2 3\n",
        "```\n0 1\n0 2\n1 2\n2 3\n```\n",
        "4\n0 1\n0 2\n1 2\n2 3\n",
        "4 nodes\n0 1\n0 2\n1 2\n2 3\n",
        "Links from rack to rack\n0 1 5\n0 2 5\n1 2 0.5\n2 3 1e3\n",
        "left right\n----- -----\n0 1\n0 2\nleft right\n1 2\n2 3\n",
        'sep=;\nOur lab;;\n;;\n"Source";"Target";"Note"\n0;1;"a, b"\n0;2;\n1;2;x\n2;3;\n;;\n',
        ",,\n,0,1\n,0,2\n,1,2\n,2,3\n",
        ",left,right\n0,0,1\n1,0,2\n2,1,2\n3,2,3\n",
        "id,weight,to,from\n1,9,0,1\n2,9,0,2\n3,9,1,2\n4,9,2,3\n",
        "0;1;0,5\n0;2;1,5\n1;2;1\n2;3;2\n",
        "from,to\ngpu 8,gpu 9\ngpu 8,gpu 10\ngpu 9,gpu 10\ngpu 10,gpu 11\n",
        "a b\na c\nb c\nc d\n",
        "a - b\na -> c\nb <-> c\nc -- d\n",
        "a b 0,5\na c 1,5\nb c 1\nc d 2,0\n",
        "0 1 1\n0 2 1\n1 2 1\n2 3 1\n0 3 0\n1 1 0\n1 0 0\n",
        "from;to;Weight\n0;1;1\n0;2;\n1;2;1\n2;3;1\n0;3;0,0\n",
        "from,to,connected\n0,1,True\n0,2,True\n1,2,True\n2,3,True\n0,3,False\n",
        "from,to,distance\n0,1,0\n0,2,0\n1,2,0\n2,3,1\n",
        "from,to\na 1,b\na\u00a0 1,z\u00fcrich\n\u200bb,zu\u0308rich\nz\u00fcrich,\u0394\n",
        "0\t1\r\n0\t2\r\n1\t2\r\n2\t3\r\n".encode("utf-16"),
        "Réseau\n0 1\n0 2\n1 2\n2 3\n".encode("cp1252"),
        gzip.compress(b"0 1\n0 2\n1 2\n2 3\n", mtime=0),
    ],
)
def test_spellings_of_one_edge_list(read, content):
    assert list(read(content, 4).edges) == PAW


@seeded
@given(
    size=st.integers(2, 14),
    seed=st.integers(0, 1000),
    delimiter=st.sampled_from([" ", "   ", "\t", ",", ", ", ";", " ; "]),
    top=st.sampled_from(["", "source{0}target", "From{0}To", "Rank A{0}Rank B", "My cluster\n", "# 1 2"]),
    between=st.sampled_from(["\n", "\n\n", " \n", " # link\n"]),
    ending=st.sampled_from(["\n", "\r\n"]),
    number=st.sampled_from(["{}", '"{}"', "{:02}", "{:.1f}", "{:.18e}"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    first=st.integers(0, 1),
    both_ways=st.booleans(),
)
def test_any_mix_of_habits_gives_the_same_graph(
    read, size, seed, delimiter, top, between, ending, number, encoding, first, both_ways
):
    edges = list(load_graph("erdos-renyi", size, seed=seed).edges)
    listed = edges[::-1] + [(v, u) for u, v in edges] * both_ways
    lines = [delimiter.join(number.format(node + first) for node in edge) for edge in listed]
    text = top.format(delimiter) + "\n" + between.join(lines)
    assert list(read(text.replace("\n", ending).encode(encoding), size).edges) == edges


@seeded
@given(st.text("0123 \n\n,;-#{}[]()<\"'.eab\t|", max_size=40) | st.binary(max_size=40))
def test_any_content_is_a_valid_graph_or_a_one_line_refusal(read, content):
    try:
        graph = read(content)
    except InputError as error:
        assert "net.txt" in str(error) and "\n" not in str(error)
    else:
        assert list(graph) == list(range(len(graph))) and nx.is_connected(graph)


WRITERS = {
    "edgelist": nx.write_edgelist,
    "edgelist.bz2": nx.write_edgelist,
    "csv": lambda graph, path: nx.write_edgelist(graph, path, delimiter=","),
    "graphml": nx.write_graphml,
    "gml": nx.write_gml,
    "gexf": nx.write_gexf,
    "edges.json": lambda graph, path: path.write_text(json.dumps(nx.node_link_data(graph, edges="edges"))),
    "links.json": lambda graph, path: path.write_text(json.dumps(nx.node_link_data(graph, edges="links"))),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_what_networkx_writes_comes_back_with_its_numbering_and_split(tmp_path, suffix):
    shuffled = nx.Graph(list(load_graph("graph2").edges(data=True))[::-1])
    nx.set_edge_attributes(shuffled, "rack #1, left", "note")
    path = tmp_path / f"net.{suffix}"
    for graph in shuffled, nx.karate_club_graph(), nx.les_miserables_graph(), nx.grid_2d_graph(2, 11):
        WRITERS[suffix](graph, path)
        assert decompose(load_graph(path)) == decompose(load_graph(graph))


@pytest.mark.parametrize("suffix", [*WRITERS, "pajek", "no file"])
def test_in_every_format_a_weight_of_0_is_no_link_and_a_name_is_one_node(tmp_path, suffix):
    def saved(*edges):
        graph = nx.Graph()
        graph.add_weighted_edges_from([("a", "b", 1.0), ("a", "\u00e7", 0.5), *edges])
        if suffix == "no file":
            return graph
        WRITERS.get(suffix, nx.write_pajek)(graph, path := tmp_path / f"net.{suffix}")
        return path

    assert list(load_graph(saved(("b", "\u00e7", 0.0))).edges) == [(0, 1), (0, 2)]
    if suffix == "no file":  # in Python, names are exact
        assert len(load_graph(saved(("b", "A", 1.0)))) == 4
        return
    assert list(load_graph(saved(("b", "c\u0327", 1.0))).edges) == [(0, 1), (0, 2), (1, 2)]
    with pytest.raises(InputError, match="only in case"):
        load_graph(saved(("b", "A", 1.0)))


def test_the_files_of_a_rotation_give_one_name_one_rank(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    for path, name in zip(paths, ["z\u00fcrich", "zu\u0308rich", "Z\u00fcrich"], strict=True):
        path.write_text(f"bern {name}\n{name} zwolle\n", "utf-8")
    assert [list(graph.edges) for graph in load_graphs(paths[:2])] == [[(0, 2), (1, 2)]] * 2
    with pytest.raises(InputError, match="only in case"):
        load_graphs(paths)


def test_weighted_edge_lists_and_numpy_arrays(tmp_path):
    graph = nx.karate_club_graph()
    nx.write_weighted_edgelist(graph, tmp_path / "weighted")
    np.savetxt(tmp_path / "array", np.array(graph.edges))
    for name in "weighted", "array":
        assert list(load_graph(tmp_path / name).edges) == sorted(graph.edges)


@pytest.mark.parametrize(
    "content",
    ["1 2\n---\n0 1\n2 3\n\n---\n---\n0 2\n", "source,target,matching\n0,1,9\n0,2,10\n1,2,8\n2,3,9\n"],
)
def test_a_file_keeps_its_own_split(read, content):
    assert decompose(read(content)) == [[(1, 2)], [(0, 1), (2, 3)], [(0, 2)]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no edges"),
        ("source,target\n", "has no edges"),
        ("0 1\n1 2\n", "has 3 nodes but the job has 4 ranks"),
        ("0 1\n1 2\n2 3\n3 10\n", "from 0 to 10, without 4"),
        ("1 2\n3 4\n", "disconnected.*nodes 1, 2"),
        ("0 1 1\n1 2 0\n2 3 1\n3 0 0\n", "disconnected.*a weight other than 0"),
        ("left right cost\n0 1 1\n1 2 0\n2 3 1\n3 0 1\n", "line 1.*if this is a header"),
        ("0 1\n\n1 1\n", "line 3.*self-loop at node 1"),
        ("0 1\n1 two\n2 3\n", r"line 2 \('1 two'\)"),
        ("O 1\n1 2\n2 3\n3 0\n", "line 1.*start it with #"),
        ("0,1\n#N/A,2\n1,2\n2,3\n", "line 2"),
        ("0,1\n,2\n1,2\n2,3\n", "line 2"),
        ("0 1\n1 2\n2 3\n3\n", "line 4"),
        ("0 1\n1 2.5\n2 3\n", "line 2"),
        ("0 1\n1 -2\n2 3\n", "line 2.*count from 0 or 1"),
        ("0 1 2\n1 2\n2 3\n", "line 2.*2 columns"),
        ("0 1 1 0\n1 0 1 0\n1 1 0 1\n", "line 1.*at most a weight.*must be square"),
        ("0 1\n1 2\n---\n2 3\n", "node 1 has two edges in matching 0"),
        ("0 1\n2 3\n---\n1 0\n1 2\n", "line 4.*earlier matching"),
        ("<graphml><graph>", "as GraphML"),
        ("graph [\n node [ id 0 ]\n edge [", "as GML"),
        ('{"nodes": []}', "'edges' is missing"),
        ('{"nodes": [{"id": 0}], "edges": [{"source": 0, "target": 7}]}', "ends at 7"),
        (b"\x7fELF\x00\x00", "neither text"),
        (b"PK\x03\x04\x00\x00", "cannot read"),
        (b"\x1f\x8b\x08", "cannot read"),
    ],
)
def test_bad_files_are_refused_with_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content, 4)


def test_limits(read, tmp_path):
    for content in b"0 1\n" * (2**20 + 1), gzip.compress(b"0 1\n" * 2**21):
        with pytest.raises(InputError, match="limit of 4 MiB"):
            read(content)
    with pytest.raises(InputError, match="4,097 nodes, and the limit"):
        read("".join(f"{node} {node + 1}\n" for node in range(4096)))
    with pytest.raises(InputError, match="cannot read the graph file"):
        load_graph(tmp_path)
