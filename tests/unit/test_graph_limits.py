"""What is too large is refused before the work, and long work says that it is going on."""

import time

import networkx as nx
import pytest

from decentsgd.errors import InputError
from decentsgd.graph_manager import build_schedule, load_graph, load_graphs, progress, relabelled
from decentsgd.graph_manager.graphs import limits, loading


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: load_graph("erdos-renyi:0.5", 4096), "4,193,280 edges, and the limit is 1,000,000"),
        (lambda: load_graph("regular:1000", 4096), "2,048,000 edges"),
        (lambda: load_graph("geometric:1.5", 1500), "1,124,250 edges"),
        (lambda: relabelled(nx.path_graph(4), 10**9), "fewer or sparser"),
        (lambda: load_graphs([nx.empty_graph(4096)] * 33), "fewer or sparser"),
        (lambda: build_schedule(nx.circulant_graph(2048, range(1, 6)), "matcha", budget=0.5), "is 8,192"),
        (lambda: build_schedule(nx.cycle_graph(2049), "matcha", budget=0.5), "is 2,048 ranks"),
        (lambda: build_schedule(nx.wheel_graph(4096)), "smaller hubs"),
    ],
)
def test_past_a_limit(work, message):
    with pytest.raises(InputError, match=message):
        work()


def test_only_a_complete_graph_under_one_peer_may_pass_the_limit_on_edges(monkeypatch):
    for module in limits, loading:
        monkeypatch.setattr(module, "MAX_EDGES", 20)
    given = nx.complete_graph(8)
    assert len(build_schedule(given).rounds) == 3
    assert (load_graph(given).name, given.name) == ("the graph", "")
    with pytest.raises(InputError, match=r"28 edges.*one-peer"):
        build_schedule(given, "fixed")
    given.remove_edge(0, 1)
    with pytest.raises(InputError, match="27 edges"):
        load_graph(given)


def test_long_work_says_how_far_it_is(monkeypatch, caplog):
    monkeypatch.setattr(progress, "PATIENCE", 60)
    build_schedule(nx.path_graph(3))
    assert not caplog.records

    monkeypatch.setattr(progress, "PATIENCE", 0.001)
    monkeypatch.setattr(progress, "INTERVAL", 0.001)
    with progress.working("plan"), progress.working("solving"):
        for index in progress.counting(range(3), "part"):
            for _ in range(5000):
                if f"plan: solving, part {index + 1} of 3" in caplog.text:
                    break
                time.sleep(0.002)
    assert "plan: solving, part 3 of 3" in caplog.text
    assert {record.name for record in caplog.records} == {"decentsgd"}
