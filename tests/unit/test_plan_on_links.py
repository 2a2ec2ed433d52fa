"""python -m decentsgd.plan on a graph whose edges have speeds and latencies"""

import json

import networkx as nx
import pytest

from decentsgd.graph_manager import build_schedule, load_graph
from decentsgd.plan import main
from decentsgd.planning.drawing import draw_timed
from decentsgd.planning.timed import Contest
from decentsgd.plotting import pyplot
from networks import seconds_a_step, two_rooms


def plan(tmp_path, graph, flags=""):
    nx.write_gml(nx.relabel_nodes(graph, dict(enumerate(["a", "b", "c", "d$^$"]))), tmp_path / "net.gml")
    return main(["--graph", str(tmp_path / "net.gml"), *flags.split()])


def test_the_schedules_are_compared_in_the_time_that_they_really_take(tmp_path, capsys):
    assert plan(tmp_path, two_rooms(), "--comm-seconds 0.1 --message-mb 1 --schedule planned --json") == 0
    report = json.loads(capsys.readouterr().out)["links"]
    ours, planned = report["schedules"].values()
    theirs = build_schedule(two_rooms(), "planned", budget=planned["budget"])
    assert planned["seconds_per_step"] == pytest.approx(
        seconds_a_step(theirs, two_rooms(), 1e6, 2000), rel=0.02
    )
    assert (ours["seconds_per_step"], planned["seconds_per_step"]) == pytest.approx((0.1, 0.1), rel=0.05)
    assert ours["steady_disagreement"] < planned["steady_disagreement"]
    schedule = build_schedule(two_rooms(), "link-aware", seconds=0.1, message_bytes=1e6)
    uses = sum((1, 2) in matching for t in range(4000) for matching in schedule.matchings_at(t)) / 4000
    (edge,) = (edge for edge in report["edges"] if edge["names"] == ["b", "c"])
    assert (edge["seconds"], edge["uses_per_step"]) == pytest.approx((0.801, uses), rel=0.03)


def test_the_picture_shows_each_links_time_and_use():
    graph = load_graph(two_rooms())
    contest = Contest(graph, 1e6, 1, 0)
    report = contest.report(0.1, [])
    figure = draw_timed(graph, report, contest.curves(report))
    lines = figure.axes[0].collections[0]
    assert list(lines.get_array()) == pytest.approx([0.801, 0.801, 0.0081, 0.0081])
    assert min(lines.get_linewidths()[2:]) > max(lines.get_linewidths()[:2])
    assert max(figure.axes[1].lines[0].get_xdata()) == pytest.approx(1)
    pyplot().close(figure)


def test_a_bad_figure_stops_only_those_who_ask_for_it(tmp_path, capsys):
    assert plan(tmp_path, two_rooms(slow=-1), "--schedule fixed") == 0
    assert "not used: in " in capsys.readouterr().out
    assert plan(tmp_path, two_rooms(slow=-1), "--schedule link-aware") == 2
    assert "between a and d$^$ has bandwidth_mbit -1" in capsys.readouterr().err
