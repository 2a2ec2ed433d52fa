"""Quality at equal bytes: `traffic` beside every peer, on skewed images and on two texts.

Every run is `decentsgd.training.run` on virtual ranks, so nothing here depends on the machine's speed.
Results are kept by their flags under results/quality/. A second start does only what is missing, and several
processes may share the work. Delete a result to have it taken again.
"""

import argparse
import contextlib
import fcntl
import io
import itertools
import json
import random
import shlex
import statistics
import sys
import sysconfig
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.common.reporting import RESULTS, Row, publish, table
from benchmarks.quality.settings import DDP, METHODS, OURS, WORKS, Work, flags_for
from decentsgd.plotting import pyplot, save_figure

KEPT = RESULTS / "quality"
LIBRARY_BYTES = 8_000_000
SHARES = (0.01, 0.0025)


@dataclass(frozen=True)
class Trial:
    work: str
    method: str
    traffic: float
    seed: int

    @property
    def flags(self) -> str:
        return f"{flags_for(self.work, self.method, self.traffic)} --seed {self.seed}"

    @property
    def file(self) -> Path:
        name = f"{self.work} {self.method} {self.traffic} {self.seed} {zlib.crc32(self.flags.encode()):08x}"
        return KEPT / f"{name.replace(',', '').replace(' ', '_')}.json"

    def result(self) -> Row | None:
        text = self.file.read_text() if self.file.exists() else ""
        return json.loads(text) if text else None


def library_text() -> Path:
    """Prose and source code that every Python has: its standard library without the tests, shuffled."""
    path, root = KEPT / "library.txt", Path(sysconfig.get_path("stdlib"))
    if not path.exists():
        skipped = {"site-packages", "dist-packages", "test", "tests"}
        files = sorted(file for file in root.rglob("*.py") if skipped.isdisjoint(file.parts))
        random.Random(0).shuffle(files)
        text = b"".join(map(Path.read_bytes, files))[:LIBRARY_BYTES]
        path.write_text(text.decode(errors="ignore"), encoding="utf-8")
    return path


def train(trial: Trial, data_root: str | None) -> Row:
    import torch

    from decentsgd import training

    torch.set_flush_denormal(True)  # the momentum of dead units would otherwise take most of the time
    flags = shlex.split(trial.flags)
    if "{library}" in flags:
        flags[flags.index("{library}")] = str(library_text())
    if data_root and "fashion-mnist" in flags:
        flags += ["--data-root", data_root]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as printed:
        if code := training.run([*flags, "--device", "cpu", "--out", folder]):
            sys.exit(f"error: {trial} ended with exit code {code}")
        last = json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])
        values = sum(tensor.numel() for tensor in torch.load(Path(folder) / "model.pt").values())
    ring = 2 * (WORKS[trial.work].ranks - 1) * 4 * values * last["step"]
    share = 1.0 if trial.method == DDP else last["bytes_sent"] / ring
    settings = [line for line in printed.getvalue().splitlines() if line.startswith("settings")]
    return vars(trial) | last | {"flags": trial.flags, "share": share, "settings": settings}


def complete(trial: Trial, data_root: str | None) -> None:
    """Train, unless that is done or another process is at it."""
    with trial.file.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        if trial.result() is None:
            file.write(json.dumps(row := train(trial, data_root)))
            print(f"{trial}: {row[WORKS[trial.work].measure]:.3f} at {row['share']:.3%}", flush=True)


def trials(works: list[str], methods: list[str], shares: list[float], seeds: list[int]) -> list[Trial]:
    every = itertools.product(seeds, works, shares, methods)
    return list(dict.fromkeys(Trial(w, m, 1.0 if m == DDP else t, seed) for seed, w, t, m in every))


def kept_rows() -> list[Row]:
    """Without those that were taken with other flags than today's."""
    rows = [json.loads(text) for file in sorted(KEPT.glob("*.json")) if (text := file.read_text())]
    named = [row for row in rows if row["work"] in WORKS and row["method"] in METHODS]
    return [r for r in named if r["flags"] == Trial(r["work"], r["method"], r["traffic"], r["seed"]).flags]


def having(rows: list[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if wanted.items() <= row.items()]


def mean(rows: list[Row], key: str) -> float:
    return statistics.mean(row[key] for row in rows)


def cell(rows: list[Row], work: Work) -> str:
    if not rows:
        return ""
    values, digits = [row[work.measure] for row in rows], 2 if work.measure == "test_acc" else 3
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread} ({len(values)}), {100 * mean(rows, 'share'):.3g} %"


def _usual_first(traffic: float) -> tuple[bool, float]:
    return traffic not in SHARES, -traffic


def tables(rows: list[Row]) -> list[str]:
    found = []
    for traffic in sorted({row["traffic"] for row in rows if row["method"] != DDP}, key=_usual_first):
        at = having(rows, traffic=traffic)
        works = [name for name in WORKS if having(at, work=name)]
        at += having(rows, method=DDP)
        lines = [
            [method, *(cell(having(at, method=method, work=name), WORKS[name]) for name in works)]
            for method in METHODS
            if having(at, method=method)
        ]
        found.append(table([f"traffic {traffic:g}", *(WORKS[name].title for name in works)], lines))
    return found


def picture(rows: list[Row]) -> Any:
    figure, panels = pyplot().subplots(1, 2, figsize=(10, 4.4), sharex=True, layout="constrained")
    for axes, name in zip(panels, ("images", "speeches"), strict=True):
        work = WORKS[name]
        for method, marker in zip(METHODS, ".oosvD^P*", strict=True):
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
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--works", nargs="+", choices=WORKS, default=["images", "speeches", "library"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--traffic", nargs="+", type=float, default=SHARES, help="shares of DDP's bytes")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="tuning used 100 and up")
    parser.add_argument("--data-root", help="as for train")
    parser.add_argument("--report", action="store_true", help="train nothing; show what is kept")
    parser.add_argument("--picture", type=Path, help="draw quality against bytes into this file")
    options = parser.parse_args()
    KEPT.mkdir(parents=True, exist_ok=True)
    if not options.report:
        for trial in trials(options.works, options.methods, options.traffic, options.seeds):
            complete(trial, options.data_root)
    rows = kept_rows()
    legend = "A cell is the mean ± standard deviation, (the number of seeds), and the share of DDP's bytes."
    publish("quality", "Quality at equal bytes", [legend, *tables(rows)], rows)
    if options.picture:
        save_figure(picture(rows), options.picture)


if __name__ == "__main__":
    main()
