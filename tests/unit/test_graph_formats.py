"""Matrices, packed files and the formats of networkx and scipy: read rightly, or refused by name."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import tarfile
import zipfile
import zlib

import networkx as nx
import numpy as np
import pytest
import scipy.io
from scipy import sparse

from decentsgd.errors import InputError
from decentsgd.graph_manager import load_graph
from decentsgd.graph_manager.graphs.files.formats import read_matrices

PAW = [(0, 1), (0, 2), (1, 2), (2, 3)]
PAW_TEXT = b"0 1\n0 2\n1 2\n2 3\n"
PAW_MATRIX = nx.to_numpy_array(nx.Graph(PAW))


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "net").write_bytes(content.encode() if isinstance(content, str) else content)
        return list(load_graph(tmp_path / "net").edges)

    return read


def saved(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def written(write, graph, **options):
    return saved(lambda file: write(graph, file, **options))


def zipped(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("net.txt")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def matrix_of(graph):
    return nx.to_numpy_array(graph, sorted(graph))


WRITERS = {
    "savetxt": lambda g: saved(np.savetxt, matrix_of(g)),
    "csv": lambda g: saved(np.savetxt, matrix_of(g), fmt="%d", delimiter=","),
    "npy": lambda g: saved(np.save, matrix_of(g)),
    "npy of bools": lambda g: saved(np.save, matrix_of(g) > 0),
    "npy of edges": lambda g: saved(np.save, np.array(g.edges)),
    "npy of an edge index": lambda g: saved(np.save, np.array(g.edges).T),
    "npz": lambda g: saved(np.savez_compressed, adjacency=matrix_of(g)),
    **{
        f"sparse {kind}": lambda g, kind=kind: saved(
            sparse.save_npz, sparse.coo_array(matrix_of(g)).asformat(kind)
        )
        for kind in ("csr", "coo", "dia")
    },
    "dense mtx": lambda g: saved(scipy.io.mmwrite, matrix_of(g)),
    "sparse mtx": lambda g: saved(scipy.io.mmwrite, sparse.coo_array(matrix_of(g))),
    "json matrix": lambda g: json.dumps(matrix_of(g).tolist()),
    "json adjacency": lambda g: json.dumps(nx.adjacency_data(g)),
    "json cytoscape": lambda g: json.dumps(nx.cytoscape_data(g)),
    "adjlist": lambda g: written(nx.write_adjlist, g),
    "adjlist with commas": lambda g: written(nx.write_adjlist, g, delimiter=","),
    "pajek": lambda g: written(nx.write_pajek, nx.Graph(g.edges)),
    "graph6": lambda g: written(nx.write_graph6, g),
    "bare graph6": lambda g: written(nx.write_graph6, g, header=False),
    "sparse6": lambda g: written(nx.write_sparse6, g),
    "bare sparse6": lambda g: written(nx.write_sparse6, g, header=False),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_what_the_libraries_write_comes_back(read, kind):
    # Without its header, graph6 starts with [ for 28 nodes and with { for 60.
    for graph in (
        nx.path_graph(2),
        nx.Graph(PAW),
        nx.karate_club_graph(),
        nx.path_graph(28),
        nx.cycle_graph(60),
    ):
        assert read(WRITERS[kind](graph)) == sorted(graph.edges)


@pytest.mark.parametrize(
    "content",
    [
        ",0,1,2,3\n0,0.0,1.0,1.0,0.0\n1,1.0,0.0,1.0,0.0\n2,1.0,1.0,0.0,1.0\n3,0.0,0.0,1.0,0.0\n",
        "0,1,2,3\n0,1,1,0\n1,0,1,0\n1,1,0,1\n0,0,1,0\n",
        "0,0,1,1,0\n1,1,0,1,0\n2,1,1,0,1\n3,0,0,1,0\n",
        "site,d,c,b,a\nd,0,1,0,0\nc,1,0,1,1\nb,0,1,0,1\na,0,1,1,0\n",
        "d,c,b,a\n0,1,0,0\n1,0,1,1\n0,1,0,1\n0,1,1,0\n",
        "   a  b  c  d\na  0  1  1  0\nb  1  0  1  0\nc  1  1  0  1\nd  0  0  1  0\n",
        "Our lab;;;;\n;a;b;c;d\na;;0,5;2;\nb;0,5;;1;\nc;2;1;;1\nd;;;1;\n",
        "False,True,True,False\nTrue,False,True,False\nTrue,True,False,True\nFalse,False,True,False\n",
        "Our lab\n0 1 1 0\n1 0 1 0\n1 1 0 1\n0 0 1 0\n",
        "%%MatrixMarket matrix coordinate real symmetric\n4 4 5\n2 1 1\n3 1 1\n3 2 1\n4 3 1\n4 1 0",
        "graph [\n multigraph 0\n"
        + "".join(f"node [ id {n} ]\n" for n in range(4))
        + "".join(f'edge [ source {u} target {v} key 0 note "a key " ]\n' for u, v in PAW * 2)
        + "]",
        "#script.py\n# GMT Mon Jan  1 00:00:00 2024\n# \n0 1\n0 2\n1 2\n2 3\n",
    ],
)
def test_tables_and_hand_written_files(read, content):
    assert read(content) == PAW


def test_three_columns_are_told_apart_where_they_can_be(read):
    assert read("0 0 1\n0 0 1\n1 1 0\n") == [(0, 2), (1, 2)]
    assert read(",0,1,2\n0,0,1,0\n1,1,0,1\n2,0,1,0\n") == [(0, 1), (1, 2)]
    assert read("0 1 2\n1 2 3\n2 3 4\n") == [(0, 1), (1, 2), (2, 3)]
    assert read("source,target,weight\n0,1,0\n1,0,1\n0,1,0\n") == [(0, 1)]


def test_half_a_matrix_is_one_way(read):
    with pytest.warns(UserWarning, match="one-way"):
        assert read(saved(np.savetxt, np.triu(PAW_MATRIX))) == PAW


PACKERS = [
    gzip.compress,
    bz2.compress,
    zlib.compress,
    lambda data: zlib.compress(data, 1),
    lambda data: lzma.compress(data, preset=0),
    lambda data: lzma.compress(data, lzma.FORMAT_ALONE, preset=1),
    lambda data: zipped({"net/": "", "net/net.txt": data, "__MACOSX/net/._net.txt": "x"}),
    lambda data: zipped({"net.txt": data}, zipfile.ZIP_STORED),
    tarred,
]


@pytest.mark.parametrize("pack", PACKERS)
def test_packed_files_are_read_whole_and_within_the_limit(read, pack):
    assert read(pack(PAW_TEXT)) == read(pack(saved(np.save, PAW_MATRIX))) == PAW
    with pytest.raises(InputError, match="cannot read"):
        read(pack(PAW_TEXT)[:-5])
    with pytest.raises(InputError, match="limit of 4 MiB"):
        read(pack(b" " * (4 * 2**20 + 1)))


MTX = "%%MatrixMarket matrix coordinate pattern symmetric\n"
REFUSED = [
    ("0,1,0\n1,0,1\n0,1,0\n", "an edge list or an adjacency matrix: it could be either"),
    ("Our small test lab\n0 1 1 0\n1 0 1 0\n1 1 0 1\n0 0 1 0\n", "line 1.*if this is a title"),
    (saved(np.savetxt, PAW_MATRIX + np.eye(4)), "self-loop at node 0.*diagonal to 0"),
    (saved(np.save, np.where(PAW_MATRIX, np.nan, 0)), "no finite number"),
    ("0,1,1,0\n1,0,n/a,0\n1,1,0,1\n0,0,1,0\n", "node 1 has an entry that is no finite number"),
    ("0.6 0.3 0.1\n0.3 0.4 0.3\n0.1 0.3 0.6\n", "diagonal to 0"),
    (",a,b,c\na,1,5,7\nb,5,7,3\nc,7,3,1\n", "self-loop at node a"),
    (",a,b,c,sum\na,0,5,7,12\nb,5,0,3,8\nc,7,5,0,12\n", "line 1.*a row for each of these labels"),
    (",a,b,c\na,0,1,1\nb,1,0,0\nc,1,0,0\nsum,2,1,1\n", "line 1.*a row for each of these labels"),
    (saved(np.save, np.ones((4, 3))), r"shape is \(4, 3\)"),
    (saved(np.save, np.array([[0, 1, 5], [1, 2, 5]])), "two edges with weights or three without"),
    (saved(np.save, np.array([{}])), "Object arrays"),
    (saved(np.savez, a=PAW_MATRIX, b=PAW_MATRIX), "holds 2 files or arrays"),
    (saved(sparse.save_npz, sparse.coo_array((10**9, 10**9))), "limit for a graph is 4,096"),
    (saved(scipy.io.savemat, {"a": PAW_MATRIX}), "save it as CSV or GraphML"),
    (MTX + "1000000000 1000000000 1\n2 1\n", "limit for a graph is 4,096"),
    (MTX + "4 4 4000000000\n2 1\n", "too short"),
    (MTX + "4 4 3\n2 1\n", "Truncated"),
    (pickle.dumps(nx.Graph(PAW)), "neither text nor an array"),
    (zipped({"[Content_Types].xml": "", "xl/workbook.xml": ""}), "spreadsheet"),
    (written(nx.write_multiline_adjlist, nx.Graph(PAW)), "adjacency list"),
    (written(nx.write_adjlist, nx.grid_2d_graph(2, 2)), "adjacency list"),
    ("\n".join(nx.generate_adjlist(nx.Graph(PAW))), "adjacency list"),
    (json.dumps(nx.to_dict_of_lists(nx.Graph(PAW))), "node_link_data"),
    (written(nx.write_graph6, nx.Graph(PAW)) * 2, "holds 2 graphs"),
    (":~~~~~~~~", "limit for a graph is 4,096"),
    ("<graphml><graph/><graph/></graphml>", "holds 2 graphs"),
    ("strict graph {\n0 -- 1;\n}\n", "DOT is not read"),
    ("p edge 2 1\ne 1 2\n", "line 1"),
    ("*Vertices 2\n1 a\n2 b\n*Edgeslist\n1 2\n", "Pajek.*Edgeslist"),
    ("*Vertices 2\n*Edges\n1 2\n2 1\n", "Pajek.*needs a line"),
    ("*Vertices 3\n1 a\n2 b\n3 a\n*Edges\n1 2\n2 3\n", "Pajek.*label of its own"),
]


@pytest.mark.parametrize(("content", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_refusals_name_the_cause(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize("half, zero", [("1/2", "0"), ("0.5", "0.0")])
def test_entries_that_recur_in_a_mixing_matrixs_first_row_and_column_are_no_labels(tmp_path, half, zero):
    (path := tmp_path / "W.txt").write_text("h h z\nz h h\nh z h\n".replace("h", half).replace("z", zero))
    np.testing.assert_array_equal(read_matrices(path), [[0.5, 0.5, 0], [0, 0.5, 0.5], [0.5, 0, 0.5]])
