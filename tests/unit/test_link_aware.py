"""The link-aware schedule, and the figures that it reads from graphs and their files."""

import json
import random

import networkx as nx
import numpy as np
import pytest

from decentsgd import InputError
from decentsgd.graph_manager import build_schedule, flaws, load_graph, restore_schedule
from decentsgd.graph_manager.schedules.catalog import CATALOG, DIRECTED, rebuilt
from networks import seconds_a_step, two_rooms


def link_aware(graph, seconds=0.05, **options):
    return build_schedule(graph, "link-aware", **{"seconds": seconds, "message_bytes": 10**6} | options)


@pytest.fixture(scope="module")
def rooms():
    return link_aware(two_rooms())


def disagreement(schedule, steps=400):
    centre = np.eye(schedule.size) - 1 / schedule.size
    covariance, seen = 0, []
    for W in map(schedule.matrix, range(steps)):
        covariance = W @ (covariance + centre) @ W.T
        seen.append(np.trace(covariance) / schedule.size)
    return np.mean(seen[steps // 2 :])


def test_it_mixes_better_than_planned_in_the_same_time():
    graph, draw = load_graph("regular:4", 16), random.Random(0)
    for _, _, link in graph.edges(data=True):
        link.update(bandwidth_mbit=draw.choices([100, 1000, 10_000], [2, 5, 3])[0], latency_ms=0)
    planned = build_schedule(graph, "planned", budget=0.1)
    seconds = seconds_a_step(planned, graph, 10**6, 400)
    ours = link_aware(graph, seconds)
    assert seconds_a_step(ours, graph, 10**6, 400) == pytest.approx(seconds, rel=0.01)
    assert 5 * disagreement(ours) < disagreement(planned)
    assert all(nx.is_matching(graph, {arc[:2] for arc in r.arcs if arc[0] < arc[1]}) for r in ours.rounds)


def test_a_slow_link_that_is_needed_is_used_rarely_and_a_needless_one_never(rooms):
    slow = [(1, 2) in round_.matchings[0] for round_ in rooms.rounds]
    assert 0 < np.mean(slow) < 0.4 and flaws(rooms) == []
    graph = two_rooms()
    graph[0][3].update(bandwidth_mbit=1000)
    assert not any((1, 2) in round_.matchings[0] for round_ in link_aware(graph).rounds)


def test_a_link_a_billion_times_slower_is_still_crossed():
    schedule = link_aware(two_rooms(slow=1e-6), seconds=1e6)
    assert flaws(schedule) == [] and len(schedule.rounds) <= 241


@pytest.mark.parametrize(("seconds", "budget", "steps"), [(0.05, 1, 6000), (5, 0.5, 200), (5, 0, 9)])
def test_it_spends_the_budgets_share_of_its_seconds_and_is_restored(rooms, seconds, budget, steps):
    schedule = rooms.paced(seconds, budget)
    restored = restore_schedule(json.loads(json.dumps(schedule.state_dict())))
    assert seconds_a_step(restored, two_rooms(), 10**6, steps) == pytest.approx(seconds * budget, rel=0.03)
    assert all(restored.rounds_at(t) == schedule.rounds_at(t) for t in (10**9, 5, 0))
    assert flaws(restored) == []


def test_a_pace_that_is_of_no_use_gets_a_warning(rooms):
    assert len(rooms.paced(1e9).rounds_at(0)) == 256
    assert "the limit of 256 rounds" in flaws(rooms.paced(1e9))[0]
    assert "give it more than 1e-09 seconds" in flaws(rooms.paced(1e-9))[0]


def test_it_is_planned_again_from_its_own_state(rooms):
    (graph,) = restore_schedule(rooms.state_dict()).graphs
    graph.remove_node(3)
    assert seconds_a_step(rebuilt(rooms, [graph]), two_rooms(), 10**6, 6000) == pytest.approx(0.05, rel=0.05)
    assert not rebuilt(rooms, [nx.empty_graph(1)]).rounds_at(0)


@pytest.mark.parametrize("name", [*CATALOG, DIRECTED])
def test_no_other_schedule_heeds_the_figures(name):
    plain, marked = nx.complete_graph(3), nx.complete_graph(3)
    nx.set_edge_attributes(marked, "senseless", "bandwidth_mbit")
    assert build_schedule(marked, name).state_dict() == build_schedule(plain, name).state_dict()


@pytest.mark.parametrize(
    ("graph", "name", "options", "message"),
    [
        (two_rooms(), "link-aware", {"message_bytes": 8}, "needs a number of seconds"),
        (two_rooms(), "link-aware", {"seconds": float("nan"), "message_bytes": 8}, "not nan"),
        (two_rooms(), "link-aware", {"seconds": 1, "message_bytes": 0}, "needs a message size"),
        (two_rooms(), "planned", {"seconds": 1}, "are for the link-aware schedule"),
        ([two_rooms()] * 2, "link-aware", {"seconds": 1, "message_bytes": 8}, "cannot rotate"),
    ],
)
def test_bad_arguments(graph, name, options, message):
    with pytest.raises(InputError, match=message):
        build_schedule(graph, name, **options)


def cities(**last):
    graph = nx.Graph()
    graph.add_edge("Oslo", "Bern", bandwidth_mbit=2.5, latency_ms=0.0)
    graph.add_edge("Oslo", "Rome", **last)
    return graph


@pytest.mark.parametrize(
    ("link", "message"),
    [
        (
            {"distance": 5, "capacity": 9},
            r"no bandwidth_mbit and no latency_ms \(the edges have capacity, dist",
        ),
        ({"bandwidth_mbit": 1}, "no latency_ms;"),
        ({"bandwidth_mbit": 1, "latency_ms": -1}, "latency_ms -1;"),
        ({"bandwidth_mbit": -5, "latency_ms": 1}, "bandwidth_mbit -5;"),
        ({"bandwidth_mbit": float("nan"), "latency_ms": 1}, "bandwidth_mbit nan;"),
        ({"bandwidth_mbit": float("inf"), "latency_ms": 1}, "bandwidth_mbit inf;"),
        ({"bandwidth_mbit": True, "latency_ms": 1}, "bandwidth_mbit True;"),
        ({"bandwidth_mbit": "1 Gbit", "latency_ms": 1}, "bandwidth_mbit '1 Gbit';"),
        ({"bandwidth_mbit": "1,000", "latency_ms": 1}, "bandwidth_mbit '1,000';.*no commas"),
    ],
)
def test_a_bad_figure_is_named_by_the_users_labels_even_after_loading(link, message):
    with pytest.raises(InputError, match=f"the edge between Oslo and Rome has {message}"):
        link_aware(load_graph(cities(**link)))


def text(content):
    return lambda graph, path: path.write_text(content)


@pytest.mark.parametrize(
    "write",
    [
        nx.write_gml,
        nx.write_graphml,
        nx.write_gexf,
        nx.write_edgelist,
        lambda graph, path: path.write_text(json.dumps(nx.node_link_data(graph, edges="links"))),
        text("source,target,bandwidth_mbit,latency_ms\nOslo,Bern,2.5,0\nOslo,Rome,100,7.5\n"),
        text("Latency (ms);From;To;Bandwidth Mbit\n0;Oslo;Bern;2,5\n7,5;Oslo;Rome;1e2\n"),
        text("u v bandwidth_mbit latency_ms\nOslo Bern 2.5 0\nOslo Rome 100 3\nRome Oslo 900 7.5\n"),
    ],
)
def test_files_carry_the_figures_and_two_directions_keep_the_worse(write, tmp_path):
    write(cities(bandwidth_mbit=100.0, latency_ms=7.5), tmp_path / "net")
    assert link_aware(tmp_path / "net").links == {(0, 1): (2.5, 0), (1, 2): (100, 7.5)}


def test_a_point_that_may_mark_thousands_is_not_guessed(tmp_path):
    (tmp_path / "net").write_text("from;to;bandwidth_mbit;latency_ms\na;b;10.000;0,5\n")
    with pytest.raises(InputError, match=r"line 2 .* the point in 10\.000 may mark thousands"):
        link_aware(tmp_path / "net")
