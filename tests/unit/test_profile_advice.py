"""What `profile` suggests for measured links, and its sweep where the latency is long."""

import networkx as nx
import pytest

from decentsgd.profiling import advice as advising
from decentsgd.profiling.link_cost import measure_link


def advise(graph, *arguments, **options):
    return advising.advise(graph, graph, *arguments, **options)


def network(mbit, latency_ms, slow=()):
    graph = nx.complete_graph(8)
    for u, v, data in graph.edges(data=True):
        data.update(bandwidth_mbit=mbit / 10 if {u, v} & set(slow) else mbit, latency_ms=latency_ms)
    return graph


def test_near_links_need_no_delay_and_are_busy_for_most_of_a_step():
    # 0.8 of 0.1 s carries 1 MB, and DDP would send 70.
    assert advise(network(100, 0.1), 0.1, 10**7) == {"overlap": True, "traffic": 0.014}
    assert advise(network(100, 0.1), 0.1, 10**7, least_s_per_byte=16e-8)["traffic"] == 0.0071


@pytest.mark.parametrize("values", [10**4, 10**5, 3 * 10**6])
@pytest.mark.parametrize("step_s", [0.013, 0.03, 0.11])
def test_a_slice_arrives_within_the_suggested_delay(values, step_s):
    advice = advise(network(100, 50), step_s, values)
    delay, bytes_a_step = advice.get("delay", 1), advice["traffic"] * 7 * values
    assert 0.1 + delay * bytes_a_step / 12.5e6 <= delay * step_s
    assert (delay - 1) * step_s < 0.2
    steps_a_round = 1 / advice["budget"] if "budget" in advice else values * 2.125 / 8 / bytes_a_step
    assert max(1, steps_a_round) >= 0.99 * delay


def test_a_step_as_long_as_the_latency_gets_one_of_a_rings_two_matchings():
    ring = network(100, 50).edge_subgraph(nx.cycle_graph(8).edges)
    assert advise(ring, 0.11, 10**5)["budget"] == 0.5


def test_a_measured_part_of_equal_links_stands_for_the_whole():
    graph = network(10, 50)
    advice = advising.advise(graph, nx.minimum_spanning_tree(graph), 0.01, 10**5)
    assert advice == advise(graph, 0.01, 10**5) and advice["budget"] == pytest.approx(
        1 / advice["delay"], 0.01
    )


def test_unequal_links_get_the_link_aware_schedule_unless_another_is_named():
    graph = network(100, 0.1, slow=(6, 7))
    advice = advise(graph, 0.1, 10**7)
    assert advice["schedule"] == "link-aware" and advice["comm_seconds"] == pytest.approx(0.08)
    assert advise(graph, 0.1, 10**5)["comm_seconds"] == pytest.approx(0.08)  # where a whole round takes less
    assert advise(graph, 0.1, 10**7, "one-peer") == {
        "schedule": "one-peer",
        "overlap": True,
        "traffic": 0.0014,
    }


def test_a_far_link_that_can_be_avoided_sets_no_delay():
    graph = network(100, 0.1)
    graph.edges[2, 5]["latency_ms"] = 5000
    assert "delay" not in advise(graph, 0.1, 10**7)


def test_a_long_latency_does_not_end_the_sweep_or_draw_it_out():
    spent = []

    def time_train(size, messages, head):
        spent.append(seconds := (0.7 if size > 16 else 0.1) + size / 1e6 + 0.01 * (len(spent) % 3))
        return seconds

    link = measure_link(time_train, 2**25)
    assert (link.latency_s, link.cost_s_per_byte) == pytest.approx((0.7, 1e-6), rel=0.1)
    assert sum(spent) < 30


def test_short_steps_wait_rather_than_take_a_very_stale_correction():
    assert advise(network(100, 50), 0.002, 10**5)["delay"] == 16
