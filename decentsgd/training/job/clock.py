"""The time that a virtual run would take on real hosts, by a simple model.

The ranks move in step. Each has one link, and a step's exchange lasts as long as the busiest rank needs:

    latency × (messages that follow one another) + (bytes that it really sent) / speed

Where the graph's edges have figures of their own, the rounds follow one another, and each lasts as long as
its own busiest rank needs. Each message then goes at the speed of its edge.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

import networkx as nx
import numpy as np

from decentsgd.comm.group import Group
from decentsgd.graph_manager.graphs.links import Link, has_figures, links_of
from decentsgd.graph_manager.graphs.loading import undirected
from decentsgd.graph_manager.graphs.matchings import Edge
from decentsgd.training.job.progress import Tally
from decentsgd.training.methods.building import Combiner
from decentsgd.training.methods.quiet_gossip import Departures, QuietGossip
from decentsgd.training.options.resolved import Options

_MEAN_HOPS = 2  # an exact mean scatters, and then gathers


def modelled_links(options: Options, graph: nx.Graph | None) -> dict[Edge, Link]:
    """The graph's figures, if it has any that the clock needs. The flags stand in for those that it lacks."""
    if not options.models_time or graph is None or not has_figures(graph):
        return {}
    return links_of(undirected(graph), Link(options.link_mbit or math.inf, options.latency_ms or 0))


class ModelledClock:
    """Its state is in the tally, and so in every checkpoint."""

    def __init__(self, options: Options, combiner: Combiner, group: Group, links: dict[Edge, Link]) -> None:
        self.links = links
        self._options, self._combiner, self._group = options, combiner, group
        self._compute_s = (options.compute_ms or 0) / 1000
        self._latency_s = (options.latency_ms or 0) / 1000
        self._byte_s = 8e-6 / options.link_mbit if options.link_mbit else 0.0
        if options.algorithm == "ps":  # the server's link first takes in as much as it then sends
            self._byte_s *= 2

    def count_step(self, t: int, bytes_before: int, tally: Tally) -> None:
        """Add step t, which has just been taken. Collective."""
        options, combiner = self._options, self._combiner
        departures = combiner.departures(t) if isinstance(combiner, QuietGossip) else None
        sent = combiner.bytes_sent - bytes_before
        if departures is None or (options.average_every and (t + 1) % options.average_every == 0):
            mine, delay, overlaps = [self._collective_s(sent, _MEAN_HOPS)], None, False
        elif not options.gossips:
            hops = departures.trips * max(1, len(departures.rounds))
            mine, delay, overlaps = [self._collective_s(sent, hops)], departures.delay, options.overlap
        else:
            mine, delay, overlaps = self._rounds_s(departures, sent), departures.delay, options.overlap
        exchange_s = self._group.combine(mine, _sum_of_longest, "to model the time")

        # A streamed slice is awaited `delay` steps later, and any other exchange when the next one starts.
        flights = tally.in_flight
        due = [left for step, left in flights if (step + delay <= t if delay else exchange_s)]
        passed = max([self._compute_s, *due])
        flights = [(step, left - passed) for step, left in flights if left > passed]
        if not overlaps:
            passed += exchange_s
        elif exchange_s:
            flights.append((t, max([0.0, *(left for _, left in flights)]) + exchange_s))
        tally.modelled_s, tally.in_flight = (tally.modelled_s or 0.0) + passed, flights

    def _collective_s(self, sent: int, hops: int) -> float:
        if sent and self.links:
            return max(self._worst.seconds(sent, hops), sent * self._byte_s)
        return hops * self._latency_s + sent * self._byte_s if sent else 0.0

    def _rounds_s(self, departures: Departures, sent: int) -> list[float]:
        """This rank's time in each part of the step that all ranks must finish before the next."""
        rank, trips = self._group.rank, departures.trips
        rounds = [(round_.sends(rank), values) for round_, values in departures.rounds if round_ is not None]
        if not self.links:
            hops = trips * sum(bool(targets) for targets, _ in rounds)
            return [hops * self._latency_s + sent * self._byte_s if sent else 0.0]
        # A wire or a rule decides how many bytes a value takes.
        value_bytes = sent / max(1, sum(len(targets) * values for targets, values in rounds))
        return [self._round_s(targets, values * value_bytes, trips) for targets, values in rounds]

    def _round_s(self, targets: Sequence[int], message_bytes: float, trips: int) -> float:
        rank, known = self._group.rank, self.links
        links = [known.get((min(rank, peer), max(rank, peer))) or self._worst for peer in targets]
        latency_s = max((link.latency_ms for link in links), default=0) / 1000
        byte_s = sum(max(8e-6 / link.bandwidth_mbit, self._byte_s) for link in links)
        return trips * latency_s + message_bytes * byte_s

    @cached_property
    def _worst(self) -> Link:
        """For traffic that does not keep to the graph's edges: an exact mean, or a relabelled copy's."""
        speeds, latencies = zip(*self.links.values(), strict=True)
        return Link(min(speeds), max(latencies))


def _sum_of_longest(times: list[list[float]]) -> float:
    return float(np.max(times, axis=0).sum())
