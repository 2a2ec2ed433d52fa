"""Quality at equal bytes: `traffic` beside every peer, on skewed images and on two texts.

Every run is `decentsgd.training.run` on virtual ranks, so nothing here depends on the machine's speed.
Results are kept by their flags under results/quality/. A second start does only what is missing, and several
processes may share the work. Delete a result to have it taken again.
"""

import argparse
import contextlib
import io
import itertools
import json
import shlex
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.common.reporting import Row, publish, table
from benchmarks.quality.settings import DDP, METHODS, ON_COMPLETE_GRAPH, OURS, WORKS, flags_for
from benchmarks.quality.trials import (
    LEGEND,
    cell,
    complete,
    having,
    kept_rows,
    library_text,
    mean,
    parser_for,
)
from decentsgd.plotting import pyplot, save_figure

SHARES = (0.01, 0.0025)


def trial_for(work: str, method: str, traffic: float, seed: int, rate: float) -> Row:
    traffic = 1.0 if method == DDP else traffic
    flags = f"{flags_for(work, method, traffic, rate)} --seed {seed}"
    return {"work": work, "method": method, "traffic": traffic, "seed": seed, "rate": rate, "flags": flags}


def train(trial: Row, options: argparse.Namespace) -> Row:
    import torch

    from decentsgd import training

    torch.set_flush_denormal(True)  # the momentum of dead units would otherwise take most of the time
    flags = [library_text() if flag == "{library}" else flag for flag in shlex.split(trial["flags"])]
    if options.data_root and "fashion-mnist" in flags:
        flags += ["--data-root", options.data_root]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        if code := training.run([*flags, "--device", options.device, "--out", folder]):
            sys.exit(f"error: {trial['flags']} ended with exit code {code}")
        last = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])
        values = sum(tensor.numel() for tensor in torch.load(Path(folder) / "model.pt").values())
    ring = 2 * (WORKS[trial["work"]].ranks - 1) * 4 * values * last["step"]
    share = 1.0 if trial["method"] == DDP else last["bytes_sent"] / ring
    settings = [line for line in printed.getvalue().splitlines() if line.startswith("settings")]
    return last | {"share": share, "settings": settings}


def current_rows(seeds: list[int]) -> list[Row]:
    """Without those that were taken with other flags than today's."""
    rows = [row for row in kept_rows("equal_bytes") if row["work"] in WORKS and row["method"] in METHODS]
    wanted = (trial_for(row["work"], row["method"], row["traffic"], row["seed"], 1.0) for row in rows)
    return [
        row
        for row, trial in zip(rows, wanted, strict=True)
        if having([row], **trial) and row["seed"] in seeds
    ]


def _usual_first(traffic: float) -> tuple[bool, float]:
    return traffic not in SHARES, -traffic


def tables(rows: list[Row]) -> list[str]:
    found = []
    for traffic in sorted({row["traffic"] for row in rows if row["method"] != DDP}, key=_usual_first):
        at = having(rows, traffic=traffic)
        works = [name for name in WORKS if having(at, work=name)]
        at += having(rows, method=DDP)
        lines = [
            [method, *(cell(having(at, method=method, work=name), WORKS[name].measure) for name in works)]
            for method in METHODS
            if having(at, method=method)
        ]
        found.append(table([f"traffic {traffic:g}", *(WORKS[name].title for name in works)], lines))
    return found


def picture(rows: list[Row]) -> Any:
    figure, panels = pyplot().subplots(1, 2, figsize=(10, 4.4), sharex=True, layout="constrained")
    for axes, name in zip(panels, ("images", "speeches"), strict=True):
        work = WORKS[name]
        for method, marker in zip(ON_COMPLETE_GRAPH, ".ooXsvD^P*", strict=True):
            own = having(rows, work=name, method=method)
            points = [having(own, traffic=traffic) for traffic in sorted({row["traffic"] for row in own})]
            x, y = [100 * mean(p, "share") for p in points], [mean(p, work.measure) for p in points]
            colour = f"C{list(METHODS).index(method) - 1}"
            if method == DDP and y:
                axes.axhline(y[0], color="black", linestyle="--", linewidth=1, label="DDP, at 100 %")
            elif y:
                weight = {"linewidth": 2.5, "zorder": 3} if method == OURS else {"linewidth": 1}
                axes.plot(x, y, marker=marker, markersize=5, color=colour, label=method, **weight)
        axes.set(xscale="log", xlabel="bytes sent, % of DDP's", title=work.title)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "25" else "")
        axes.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    panels[1].invert_yaxis()  # so that up is better in both
    return figure


def main() -> None:
    parser = parser_for(__doc__, WORKS, METHODS)
    parser.set_defaults(works=["images", "speeches", "library"], traffic=SHARES)
    parser.add_argument("--picture", type=Path, help="draw quality against bytes into this file")
    options = parser.parse_args()
    every = itertools.product(options.seeds, options.works, options.traffic, options.methods, options.rates)
    for seed, work, traffic, method, rate in () if options.report else every:
        trial = trial_for(work, method, traffic, seed, rate)
        complete("equal_bytes", trial, partial(train, trial, options))
    rows = current_rows(options.seeds)
    publish("quality", "Quality at equal bytes", [LEGEND, *tables(rows)], rows)
    if options.picture:
        save_figure(picture(rows), options.picture)


if __name__ == "__main__":
    main()
