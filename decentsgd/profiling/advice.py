"""From measured links and a step's compute to the options to train with."""

from __future__ import annotations

import math
from collections.abc import Collection
from operator import itemgetter
from typing import Any

import networkx as nx
import torch

from decentsgd.exchange.wires import build_wire
from decentsgd.exchange.wires.difference import Difference
from decentsgd.graph_manager import build_schedule
from decentsgd.graph_manager.graphs.links import Link, links_of
from decentsgd.graph_manager.schedules.link_aware import LINK_AWARE
from decentsgd.profiling.measurements import LayerProfile
from decentsgd.profiling.meetings import BUSY, Advice, advise_mean, ddp_bytes
from decentsgd.profiling.plan import traffic_share

_LONGEST_DELAY = 16  # steps; a correction that is older costs more accuracy than waiting for it costs time
_UNEQUAL = 2  # the slowest edge's time over the fastest's, from which it pays to plan for them
_WORTH_AVOIDING = 3  # times slower; gossip needs about twice the mean's steps, and more trips


def mean_options(measured: nx.Graph, model: LayerProfile, least_s_per_byte: float) -> dict[str, Any] | None:
    """Arguments of `Gossip` for the mean, which uses every link. None if gossip can avoid far slower ones."""

    def on(links: Collection[Link]) -> Advice:
        s_per_byte = max(least_s_per_byte, *(link.seconds(1, 0) for link in links))
        return advise_mean(model, len(measured), max(link.seconds(0) for link in links), s_per_byte)

    tree = nx.minimum_spanning_tree(_timed(measured, model.values))
    on_all, on_needed = on(links_of(measured).values()), on(nx.get_edge_attributes(tree, "link").values())
    return on_all.options if on_all.cost <= _WORTH_AVOIDING * on_needed.cost else None


def advise(
    graph: nx.Graph,
    measured: nx.Graph,
    step_s: float,
    values: int,
    schedule: str | None = None,
    least_s_per_byte: float = 0.0,
) -> dict[str, Any]:
    """Arguments that hide gossip behind the compute, on a graph of which a part was `measured`.

    The link-aware schedule is meant for that part. Any other takes it as a sample of the whole graph.
    `least_s_per_byte` is what a byte costs while all ranks send, which no pair alone can show.
    """
    narrow_bytes, timed = _bytes("diff3", values), _timed(measured, values)
    times = nx.get_edge_attributes(timed, "weight").values()
    if schedule is None and max(times) > _UNEQUAL * min(times):
        schedule = LINK_AWARE
    if schedule == LINK_AWARE:  # it can avoid every edge slower than those that connect the graph
        timed = nx.minimum_spanning_tree(timed)
    link = max((data for *_, data in timed.edges(data=True)), key=itemgetter("weight"))["link"]

    # A slice pays the latency however small it is, so it should take about as long again to send.
    waiting_s, s_per_byte = link.seconds(0, Difference.trips), link.seconds(1, 0)
    slice_s = waiting_s + min(waiting_s, narrow_bytes * s_per_byte)
    step_s = max(step_s, slice_s / _LONGEST_DELAY)
    delay = max(1, math.ceil(slice_s / step_s))
    sending_s = min(BUSY * delay * step_s, delay * step_s - waiting_s)
    options: dict[str, Any] = {"schedule": schedule, "overlap": True, "delay": delay if delay > 1 else None}
    if schedule == LINK_AWARE:  # which charges a round's latency once, though each slice of it pays
        slices = max(1, _bytes("diff2", values) * s_per_byte / sending_s)
        seconds = (waiting_s / slices + sending_s) / delay
        options |= {"comm_seconds": float(f"{seconds:.2g}"), "traffic": 1}
    else:
        bytes_a_step = sending_s / delay / max(s_per_byte, least_s_per_byte)
        options["traffic"] = traffic_share(bytes_a_step / ddp_bytes(values, len(graph)))
        if waiting_s > (1 - BUSY) * step_s and delay * bytes_a_step > _bytes("diff2", values):
            # The bytes would allow a round before the last has arrived, so they go into a wider wire.
            budget = 1 / (delay * build_schedule(graph, schedule).matchings_per_step)
            options["budget"] = float(f"{budget:.3g}") if budget < 1 else None
    return {name: value for name, value in options.items() if value is not None}


def _timed(measured: nx.Graph, values: int) -> nx.Graph:
    """Each edge has its `link`, and as its `weight` the seconds of an exchange."""
    size, links = _bytes("diff3", values), links_of(measured).items()
    return nx.Graph(
        (*edge, {"weight": link.seconds(size, Difference.trips), "link": link}) for edge, link in links
    )


def _bytes(wire: str, values: int) -> int:
    return build_wire(wire).bytes_for(values, torch.float32)
