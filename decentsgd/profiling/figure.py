"""A plan as a picture: the bandwidth curves above the planned timeline."""

from __future__ import annotations

from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from decentsgd.errors import InputError
from decentsgd.formatting import size_text
from decentsgd.plotting import check_replaceable, pyplot, save_figure
from decentsgd.profiling.measurements import NetworkProfile
from decentsgd.profiling.plan import Plan

_COLOURS = {
    "forward": "#9ecae1",
    "backward": "#3182bd",
    "optimizer": "#969696",
    "all-reduce bucket": "#e6550d",
    "exchange": "#31a354",
}
# (kind, start, duration), in seconds
_Span = tuple[str, float, float]


def check_format(path: str) -> None:
    """Refuse a picture that cannot be drawn, before the measurements that it would show."""
    pyplot()
    from matplotlib.backend_bases import FigureCanvasBase

    if (Path(path).suffix[1:].lower() or "png") not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"cannot tell what kind of picture {path} is; end its name in .png, .svg or .pdf")
    check_replaceable(path)


def draw(plan: Plan, path: str) -> None:
    plt = pyplot()
    if plan.network is None:
        figure, timeline = plt.subplots(figsize=(8, 2.2), layout="constrained")
    else:
        figure, (curves, timeline) = plt.subplots(
            2, figsize=(8, 7), layout="constrained", height_ratios=(4, 3)
        )
        figure.get_layout_engine().set(hspace=0.06)
        _draw_bandwidth(curves, plan.network)
    _draw_timeline(timeline, plan)
    save_figure(figure, path)


def _draw_bandwidth(axes: Any, network: NetworkProfile) -> None:
    colours = _COLOURS["exchange"], _COLOURS["all-reduce bucket"]
    for (name, link), colour in zip(network.links.items(), colours, strict=True):
        sizes = np.array(link.sizes_bytes)
        label = (
            f"{name}: peak {size_text(link.bandwidth_bytes_per_s)}/s, "
            f"saturated at {size_text(link.saturation_bytes)}"
        )
        axes.plot(sizes, sizes / np.array(link.times_s) / 1e6, "o", color=colour, markersize=4, label=label)
        smooth = np.geomspace(sizes[0], sizes[-1], 200)
        axes.plot(smooth, [size / link.seconds(size) / 1e6 for size in smooth], color=colour, linewidth=1)
        axes.axvline(link.saturation_bytes, color=colour, linestyle=":", linewidth=1)
    axes.set_title(f"Bandwidth of {network.ranks} ranks (dots: measured; curves: fitted; dotted: saturation)")
    axes.set(xscale="log", xlabel="message size (bytes)", ylabel="bandwidth (MB/s)")
    axes.set_ylim(0, 1.22 * axes.get_ylim()[1])
    axes.legend(loc="upper left", fontsize="small", framealpha=1)


def _draw_timeline(axes: Any, plan: Plan) -> None:
    model = plan.model
    durations = [layer.forward_s for layer in model.layers] + [model.loss_s]
    kinds = ["forward"] * len(durations) + ["backward"] * len(model.layers)
    durations += [layer.backward_s for layer in reversed(model.layers)]
    durations = [duration * model.unprofiled for duration in durations]
    passes = list(zip(kinds, accumulate(durations, initial=0.0), durations, strict=False))

    def compute(end_s: float) -> list[_Span]:
        return [*passes, ("optimizer", end_s - model.optimizer_s, model.optimizer_s)]

    alone = compute(model.compute_s)
    rows = {"compute": alone}
    if plan.ddp and plan.gossip:
        rows = {
            "DDP: compute": compute(plan.ddp.step_s),
            "DDP: network": [
                ("all-reduce bucket", b.start_s, b.done_s - b.start_s) for b in plan.ddp.buckets
            ],
            "gossip: compute": alone,
            f"gossip: one exchange,\noverlapped ({1000 * plan.gossip.exchange_s:,.2f} ms)": [
                ("exchange", 0.0, plan.gossip.exchange_s)
            ],
        }
    handles = {}
    for row, spans in enumerate(rows.values()):
        for kind, start, duration in spans:
            # An outline would hide a short span altogether.
            outline = 0.6 if duration > 0.01 * (plan.ddp.step_s if plan.ddp else model.step_s) else 0
            style = {"color": _COLOURS[kind], "edgecolor": "white", "linewidth": outline}
            handles[kind] = axes.barh(row, 1000 * duration, height=0.6, left=1000 * start, **style)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(rows)), list(rows))
    axes.invert_yaxis()
    axes.set_xlim(left=0)
    axes.set(xlabel="time since the step began (ms)")
    axes.set_title("The planned step" if plan.ddp else "One step (the network was not measured)")
    axes.figure.legend(
        handles.values(),
        handles,
        loc="outside lower center",
        ncols=len(handles),
        fontsize="small",
        frameon=False,
    )
