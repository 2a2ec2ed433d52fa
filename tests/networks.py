"""Small networks with unequal links, and what a schedule's steps take on them."""

import networkx as nx


def two_rooms(slow=10, latency=1):
    """Ranks 0, 1 and 2, 3 share fast links. Slow ones join the two pairs."""
    graph = nx.Graph()
    graph.add_edges_from([(0, 1), (2, 3)], bandwidth_mbit=1000, latency_ms=latency / 10)
    graph.add_edges_from([(1, 2), (0, 3)], bandwidth_mbit=slow, latency_ms=latency)
    return graph


def seconds_a_step(schedule, graph, message_bytes, steps, trips=1):
    def seconds(link):
        return trips * link["latency_ms"] / 1000 + message_bytes * 8 / (link["bandwidth_mbit"] * 1e6)

    rounds = [round_ for t in range(steps) for round_ in schedule.rounds_at(t)]
    return sum(max(seconds(graph[u][v]) for u, v, _ in round_.arcs) for round_ in rounds) / steps
