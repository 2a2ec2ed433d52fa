"""Imports point one way, and importing starts nothing."""

import ast
import subprocess
import sys

import networkx as nx
import pytest

from launching import ROOT

# A module may import from its own package and from lower rows.
LAYERS = [
    {"train", "evaluate", "meet", "export", "plan", "profile", "report", "__main__"},
    {"reporting", "planning"},
    {"training", "integrations"},
    {"gossip", "asynchronous", "muon", "pipeline", "profiling"},
    {"engine"},
    {"algorithms", "world"},
    {"exchange", "data"},
    {"codecs"},
    {"comm", "graph_manager", "models", "optim", "cuts", "cores"},
    {"commands", "factories", "formatting", "plotting", "storage", "topologies"},
    {"errors"},
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for path in (ROOT / "decentsgd").rglob("*.py"):
        owner = path.relative_to(ROOT / "decentsgd").parts[0].removesuffix(".py")
        for name in imported(path) if owner != "__init__" else ():
            package, used, *_ = [*name.split("."), "__version__"]  # the top level is the public interface
            if (
                package == "decentsgd"
                and used not in (owner, "__version__")
                and DEPTH.get(used, -1) <= DEPTH[owner]
            ):
                wrong.append(f"{path.relative_to(ROOT)} imports {name}")
    assert not wrong


def test_imports_form_no_circle():
    """Those inside functions and those for type checkers count too."""
    modules = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "decentsgd").rglob("*.py")
    }
    graph = nx.DiGraph(
        (module, name if name in modules else name.rpartition(".")[0])
        for module, path in modules.items()
        for name in imported(path)
    )
    assert [sorted(circle) for circle in nx.strongly_connected_components(graph) if len(circle) > 1] == []


def test_only_the_mpi_group_knows_mpi4py():
    knowing = {path.parent for path in (ROOT / "decentsgd").rglob("*.py") if "mpi4py.MPI" in imported(path)}
    assert knowing == {ROOT / "decentsgd/comm/mpi"}


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        (
            "from decentsgd import graph_manager, plan, profile, report, train",
            "torch",
        ),
        ("from decentsgd import gossip, graph_manager", "scipy.sparse"),  # only the first rank solves
        (
            "[__import__(m.name) for m in pkgutil.walk_packages(decentsgd.__path__, 'decentsgd.')]",
            "mpi4py.MPI",
        ),
    ],
)
def test_importing_starts_nothing(code, absent):
    script = f"import decentsgd, pkgutil, sys; {code}; assert {absent!r} not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=200)
