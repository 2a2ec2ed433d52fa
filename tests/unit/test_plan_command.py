"""python -m decentsgd.plan"""

import json
import subprocess
import sys

import numpy as np
import pytest

from decentsgd.graph_manager import Round, build_schedule, decompose, load_graph, restore_schedule
from decentsgd.graph_manager.schedules import catalog
from decentsgd.graph_manager.schedules.base import Solved, header
from decentsgd.plan import main
from decentsgd.planning import comparison, drawing
from decentsgd.planning.drawing import draw
from decentsgd.plotting import pyplot


def report(capsys, *arguments):
    assert main([*arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_command_runs_without_mpi_torch_or_matplotlib(tmp_path):
    script = (
        "import runpy, sys; sys.modules.update(torch=None, mpi4py=None, matplotlib=None);"
        "from decentsgd.graph_manager import progress; progress.PATIENCE = 120;"  # a busy machine gets notes
        "runpy.run_module('decentsgd.plan', run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--graph", "graph0", "--ranks", "8", "--budget", "0.5"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    for text in "8 ranks, 12 edges in 5 matchings", "alpha 0.3964, rho 0.6439", "0.9837  0-4 1-5 2-3 6-7":
        assert text in result.stdout
    assert "planned (default)" in result.stdout


def test_json_has_the_traffic_that_the_schedules_really_make(capsys):
    result = report(capsys, "--graph", "graph0", "--budget", "0.5")
    facts = [result["graph"][key] for key in ("ranks", "edges", "min_degree", "max_degree", "diameter")]
    assert facts == [8, 12, 1, 5, 3]
    assert result["matcha"]["alpha"] == pytest.approx(0.3964, abs=1e-4)
    assert list(result["schedules"]) == ["fixed", "matcha", "planned", "metropolis", "random-peer"]
    for name, row in result["schedules"].items():
        schedule = build_schedule(load_graph("graph0"), name, budget=0.5)
        rounds = [round_ for t in range(2400) for round_ in schedule.rounds_at(t)]
        sent = np.array([sum(len(round_.sends(rank)) for round_ in rounds) for rank in range(8)]) / 2400
        assert row["matchings_per_step"] == pytest.approx(0.5 if name == "random-peer" else 2.5)
        assert row["edges_per_step"] == pytest.approx(sent.sum() / 2, rel=0.03)
        assert row["busiest_rank_messages_per_step"] == pytest.approx(sent.max(), rel=0.03)


def test_a_dense_graph_gets_its_default_schedule_unless_others_are_asked_for(capsys, monkeypatch):
    monkeypatch.setattr(comparison, "MANY_EDGES", 20)
    assert main(["--ranks", "8"]) == 0
    assert "left out: fixed, matcha, planned" in capsys.readouterr().out
    assert list(report(capsys, "--ranks", "8", "--schedule", "matcha", "fixed")["schedules"]) == [
        "matcha",
        "fixed",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--graph graph0 --ranks 6", "8 nodes"),
        ("--graph ring", "--ranks"),
        ("--graph graph0 --budget 50", "at most 1"),
        ("--graph graph0 --schedule one-peer", "complete graph"),
        ("--graph graph0 --plot plan.png", "matplotlib"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(capsys, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(arguments.split()) == 2
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("error: ") and message in err and err.count("\n") == 1


@pytest.mark.parametrize("arguments", ["--ranks 1", "--ranks 2", "--graph star --ranks 50 --schedule fixed"])
def test_a_plot_leaves_the_json_clean(capsys, tmp_path, arguments):
    path = tmp_path / "new" / "plan.png"
    assert report(capsys, *arguments.split(), "--plot", str(path))["format_version"] == 1
    assert path.read_bytes().startswith(b"\x89PNG")


def test_the_picture_shows_each_matching_and_each_schedules_curve():
    graph = load_graph("graph0")
    result = comparison.compare(graph, 0.4, 0, ["fixed", "matcha"])
    figure = draw(graph, result, comparison.curves(graph, result))
    left, right = figure.axes
    assert [len(line.get_xdata()) // 3 for line in left.lines] == [len(each) for each in decompose(graph)]
    assert len({line.get_color() for line in left.lines}) == 5
    for line, row in zip(right.lines, result["schedules"].values(), strict=True):
        assert np.interp(0.4, *line.get_data()) == pytest.approx(row["steady_disagreement"])
    pyplot().close(figure)


@pytest.mark.parametrize("size", [2, 5, 6])
def test_the_facts_of_a_complete_graph(size):
    graph = load_graph("complete", size)
    facts = comparison.compare(graph, 1, 0, ["one-peer"])["graph"]
    assert (facts["diameter"], facts["matchings"]) == (1, len(decompose(graph)))
    assert facts["lambda2"] == pytest.approx(np.linalg.eigvalsh(size * np.eye(size) - 1)[1])


def test_a_picture_leaves_out_edges_that_are_too_many(monkeypatch):
    monkeypatch.setattr(drawing, "DRAWN_EDGES", 5)
    graph = load_graph("graph0")
    figure = draw(graph, comparison.compare(graph, 1, 0, ["fixed"]), {})
    assert not figure.axes[0].lines and "5 matchings\n(too many edges" in figure.axes[0].get_title()
    pyplot().close(figure)


def test_a_new_schedule_needs_only_an_entry_in_the_catalog(monkeypatch):
    class Alternate(Solved):
        kind = "alternate"
        pair = Round.from_matchings([[(0, 1)]], 0.5)

        def rounds_at(self, t):
            return [self.pair] * (t % 2)

        def usage(self):
            return [(self.pair, 0.5)]

    def build(graph, budget, seed):
        return Alternate(header(Alternate.kind, "new", [graph], budget, seed))

    monkeypatch.setitem(catalog.CATALOG, "new", catalog.Entry(build, Alternate))
    monkeypatch.setattr(catalog, "SCHEDULES", tuple(catalog.CATALOG))
    graph = load_graph("complete", 2)
    assert isinstance(restore_schedule(build_schedule(graph, "new").state_dict()), Alternate)
    rows = comparison.compare(graph, 0.5, 0)["schedules"]
    assert rows["new"] == pytest.approx(rows["one-peer"])


@pytest.mark.parametrize("sums", ["rows", "columns"])
def test_a_matrix_is_analysed_and_drawn_on_its_own_links(capsys, tmp_path, sums):
    first = np.eye(4) + np.roll(np.diag([1.0, 2, 3, 4]), 1, 0)
    first /= first.sum(int(sums == "rows"), keepdims=True)
    np.save(path := tmp_path / "_$w^$.npy", [first, np.eye(4)])
    result = report(capsys, "--schedule", str(path), "--plot", str(tmp_path / "plan.png"))
    centre, C, masses, seen = np.eye(4) - 1 / 4, np.zeros((4, 4)), np.ones(4), []
    for W in [first, np.eye(4)] * 200:
        P, masses = centre @ (W * masses / (W @ masses)[:, None]), W @ masses
        C = P @ (C + np.eye(4)) @ P.T
        seen.append(np.trace(C) / 4)
    assert result["schedules"][str(path)]["steady_disagreement"] == pytest.approx(np.mean(seen[-2:]))
    assert (result["graph"]["edges"], result["schedules"][str(path)]["edges_per_step"]) == (4, 1)


def test_the_picture_of_a_directed_graph_marks_its_one_way_edges():
    graph = load_graph("exponential", 4, directed=True)
    result = comparison.compare(graph, 1, 0, ["directed"])
    figure = draw(graph, result, {})
    assert figure.axes[0].collections[-1].N == 4  # the links two places ahead go both ways
    assert result["schedules"]["directed"]["busiest_rank_messages_per_step"] == 2
    pyplot().close(figure)


def test_budget_0_sends_nothing_and_never_agrees(capsys):
    for row in report(capsys, "--ranks", "4", "--budget", "0")["schedules"].values():
        assert list(row.values()) == [0, 0, 0, None]
    assert main(["--ranks", "4", "--budget", "0"]) == 0
    assert "unbounded" in capsys.readouterr().out
