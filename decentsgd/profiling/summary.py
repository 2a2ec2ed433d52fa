"""A plan as text for a person."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from decentsgd.formatting import counted, size_text
from decentsgd.graph_manager.graphs.links import links_of
from decentsgd.profiling.measurements import LayerProfile, NetworkProfile
from decentsgd.profiling.plan import DdpPlan, GossipPlan, Plan

if TYPE_CHECKING:
    import networkx as nx

_MAX_ROWS, _MAX_LINKS = 24, 28
_POOR_FIT, _POOR_SUM = 0.35, 0.15


def summary(plan: Plan) -> str:
    sections = [_layers(plan.model)]
    if plan.network and plan.ddp and plan.gossip:
        sections += [
            _network(plan.network),
            _buckets(plan.ddp),
            _steps(plan.model, plan.ddp, plan.gossip),
            f"If every link is like this one, train with {as_flags(plan.options)}",
        ]
    else:
        sections.append(
            "The network was not measured: there is only one rank. For buckets, pieces and a budget,\n"
            "start with mpirun -np 2 or more, on the hosts that will train."
        )
    if plan.stage_balance:
        sections.append(_stages(plan.model, plan.stage_balance))
    sections.append("\n".join(f"Note: {note}" for note in _notes(plan)))
    return "\n" + "\n\n".join(filter(None, sections))


def links_summary(measured: nx.Graph, edges: int, nodes: str) -> str:
    """`edges` were to be measured, between `nodes`: ranks or sites."""
    links = sorted(links_of(measured).items(), key=lambda item: item[1].bandwidth_mbit)
    hosts = measured.nodes(data="host")
    rows = [(nodes, "Mbit/s", "latency")]
    rows += [
        (f"{u} ({hosts[u]}) and {v} ({hosts[v]})", f"{link.bandwidth_mbit:g}", _ms(link.latency_ms / 1000))
        for (u, v), link in sorted(links[:_MAX_LINKS])
    ]
    shown = f" (the {_MAX_LINKS} slowest of {len(links)})" if len(links) > _MAX_LINKS else ""
    lines = [_table(f"Links, measured one at a time{shown}", rows)]
    if missing := edges - len(links):
        lines.append(
            f"Note: the time ran out, so the graph lacks {counted(missing, 'edge')}; "
            "it is connected, and more --link-seconds would measure the rest."
        )
    if nodes == "ranks" and 1 < len({host for _, host in hosts}) < len(measured):
        lines.append("Note: ranks on one host share its link; with --sites host, only one model crosses it.")
    if nodes == "sites":
        lines.append("Note: the predicted step times above are for gossip between all ranks, without sites.")
    return "\n" + "\n".join(lines)


def as_flags(options: dict[str, Any]) -> str:
    words = []
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if value is True:
            words.append(flag)
        elif value is not None:
            words += [f"{flag}={value}"] if str(value).startswith("-") else [flag, str(value)]
    return shlex.join(words)


def _ms(seconds: float) -> str:
    return (
        f"{1000 * seconds:.0f} ms"
        if seconds >= 0.1
        else f"{1000 * seconds:.{1 if seconds >= 0.01 else 2}f} ms"
    )


def _table(title: str, rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ["  ".join(["", name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in rows]
    return "\n".join([title, *(line.rstrip() for line in lines)])


def _layers(model: LayerProfile) -> str:
    slowest = sorted(model.layers, key=lambda layer: -layer.forward_s - layer.backward_s)[:_MAX_ROWS]
    rows = [("layer", "forward", "backward", "parameters", "output")]
    rows += [
        (
            f"{layer.name} ({layer.kind})",
            _ms(layer.forward_s),
            _ms(layer.backward_s),
            size_text(layer.parameter_bytes),
            size_text(layer.output_bytes),
        )
        for layer in model.layers
        if layer in slowest
    ]
    shown = (
        f" (the {len(slowest)} slowest of {len(model.layers)})" if len(slowest) < len(model.layers) else ""
    )
    return _table(f"Layers on {model.device}{shown}", rows) + (
        f"\n  With the loss they add up to {_ms(model.layer_sum_s)}; an unprofiled step takes "
        f"{_ms(model.step_s)}, and the optimizer {_ms(model.optimizer_s)} more."
    )


def _network(network: NetworkProfile) -> str:
    rows = [("", "latency α", "cost β", "peak bandwidth", "saturation", "fit R²", "median error")]
    rows += [
        (
            name,
            f"{1e6 * link.latency_s:.0f} µs",
            f"{1e9 * link.cost_s_per_byte:.3g} ns/B",
            f"{size_text(link.bandwidth_bytes_per_s)}/s",
            size_text(link.saturation_bytes),
            f"{link.fit_r2:.3f}",
            f"{link.fit_median_error_fraction:.0%}",
        )
        for name, link in network.links.items()
    ]
    return _table(f"Network: {network.ranks} ranks on {network.hosts} host{'s' * (network.hosts > 1)}", rows)


def _buckets(ddp: DdpPlan) -> str:
    rows = [("starts after", "gradients", "size", "start", "done")]
    rows += [
        (
            each.start_after,
            str(len(each.gradients)),
            size_text(each.size_bytes),
            _ms(each.start_s),
            _ms(each.done_s),
        )
        for each in ddp.buckets[:_MAX_ROWS]
    ]
    shown = f" (the first {_MAX_ROWS} of {len(ddp.buckets)})" if len(ddp.buckets) > _MAX_ROWS else ""
    return _table(f"DDP's buckets{shown}, each awaited at the optimizer step", rows)


def _steps(model: LayerProfile, ddp: DdpPlan, gossip: GossipPlan) -> str:
    rows = [
        ("compute alone", _ms(model.compute_s)),
        ("DDP, planned buckets", _ms(ddp.step_s)),
        ("gossip, blocking", _ms(gossip.blocking_step_s)),
        ("gossip, --overlap", _ms(gossip.overlapped_step_s)),
    ]
    if gossip.budget < 1:
        rows.append((f"gossip, --overlap --budget {gossip.budget:g}", _ms(gossip.budget_step_s)))
    return _table("Predicted step times", rows) + (
        f"\n\nGossip with --graph {gossip.graph} --schedule {gossip.schedule}\n"
        f"  One exchange of {size_text(model.trainable_bytes)} takes {_ms(gossip.exchange_s)}; "
        f"send it in pieces of {size_text(gossip.piece_bytes)}.\n"
        f"  For plain float32 gossip: --overlap --budget {gossip.budget:g} "
        f"(matchings a step: {gossip.matchings_per_step:.3g})."
    )


def _stages(model: LayerProfile, balance: Sequence[int]) -> str:
    rows = [("layers", "compute", "parameters", "output")]
    for begin, end in pairwise(accumulate(balance, initial=0)):
        stage = model.layers[begin:end]
        rows.append(
            (
                stage[0].name if len(stage) == 1 else f"{stage[0].name} to {stage[-1].name}",
                _ms(sum(layer.forward_s + layer.backward_s for layer in stage)),
                size_text(sum(layer.parameter_bytes for layer in stage)),
                size_text(stage[-1].output_bytes),
            )
        )
    return _table(f"Stages: balance {','.join(map(str, balance))}", rows)


def _notes(plan: Plan) -> list[str]:
    model, network = plan.model, plan.network
    notes = []
    if abs(model.layer_sum_s - model.step_s) > _POOR_SUM * model.step_s:
        notes.append("the layer times miss the step's: the machine is busy, or the layers are very short.")
    if network is None:
        return notes
    if any(link.fit_median_error_fraction > _POOR_FIT for link in network.links.values()):
        notes.append("the network's times fit α + βs poorly, so take the predictions as rough.")
    if network.hosts == 1:
        notes.append(
            "all ranks share one host, so these figures say nothing about the links between hosts.\n"
            "      Here gossip mixes through shared memory, and transfers compete with compute for cores."
        )
    if sum(gradient.size_bytes for gradient in model.gradients) < model.trainable_bytes:
        notes.append("some parameters get no gradient; with find_unused_parameters, DDP makes other buckets.")
    if len({gradient.dtype for gradient in model.gradients}) > 1:
        notes.append("DDP keeps each dtype in buckets of its own, so it follows these sizes only roughly.")
    return notes
