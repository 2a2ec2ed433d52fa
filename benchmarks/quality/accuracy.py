"""Test accuracy and bytes sent on full Fashion-MNIST, with 8 ranks and a 784-128-10 perceptron.

  methods   every algorithm, compressor and baseline, on an IID split
  skew      schedules and quasi-global momentum on a Dirichlet 0.1 split, over three seeds

One launch trains every case with `decentsgd.training.run`. The run folders stay under results/accuracy/,
where a second start finds the finished ones and `python -m decentsgd.report` can plot them.
"""

import argparse
import re
import shlex
import statistics
import subprocess
import sys
import zlib
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.hosts import local_launcher, own_arguments, run_job
from benchmarks.common.reporting import RESULTS, Row, finding, publish, table
from decentsgd.formatting import size_text
from decentsgd.reporting.runs import read_run

RANKS = 8
TRAINING = "--model benchmarks.quality.models:small_mlp --batch-size 32 --lr 0.03 --momentum 0.9"
FIXED = "--graph graph0 --schedule fixed"
MATCHA = "--graph graph0 --schedule matcha --budget"
PLANNED = "--graph graph0 --schedule planned --budget"
CHOCO = "--algorithm choco --algorithm-option"
FOUR_COEFFICIENTS = " ".join(
    f"--algorithm-option {pair}" for pair in ("c1=0.3", "c2=0.1", "p1=0.2", "p2=0.2")
)


@dataclass(frozen=True)
class Study:
    """The two cases in `compared` get a line with their difference in `measure`."""

    title: str
    flags: str
    epochs: int
    seeds: int
    cases: dict[str, str]
    compared: tuple[str, str]
    measure: str


STUDIES = {
    "methods": Study(
        title="Every method on an IID split",
        flags="--lr-schedule cosine",
        epochs=10,
        seeds=1,
        cases={
            "all-reduce": "--algorithm allreduce",
            "ring all-reduce": "--algorithm ring-allreduce",
            "parameter server": "--algorithm ps",
            "PyTorch DDP": "--algorithm ddp",
            "D-PSGD": FIXED,
            "MATCHA 0.5": f"{MATCHA} 0.5",
            "planned 0.5": f"{PLANNED} 0.5",
            "one-peer": "--graph complete --schedule one-peer",
            "AL-DSGD, no degree": f"{FIXED} --algorithm leader",
            "AL-DSGD, full": f"{FIXED} --algorithm leader {FOUR_COEFFICIENTS} --rotate 3",
            "CHOCO, top 10 %": f"{FIXED} {CHOCO} compressor=topk:0.1",
            "CHOCO, random 10 %": f"{FIXED} {CHOCO} compressor=randk:0.1",
            "CHOCO, sign": f"{FIXED} {CHOCO} compressor=sign",
            "CHOCO, QSGD 16": f"{FIXED} {CHOCO} compressor=qsgd:16",
        },
        compared=("MATCHA 0.5", "all-reduce"),
        measure="test_acc",
    ),
    "skew": Study(
        title="Skewed data",
        flags="--split dirichlet:0.1 --lr-schedule step --lr-milestones 4",
        epochs=6,
        seeds=3,
        cases={
            "all-reduce": "--algorithm allreduce",
            "MATCHA 0.5": f"{MATCHA} 0.5",
            "MATCHA 0.5 + qgm": f"{MATCHA} 0.5 --optimizer qgm",
            "MATCHA 0.1 + qgm": f"{MATCHA} 0.1 --optimizer qgm",
            "planned 0.1": f"{PLANNED} 0.1",
            "planned 0.1 + qgm": f"{PLANNED} 0.1 --optimizer qgm",
        },
        compared=("planned 0.1 + qgm", "MATCHA 0.5"),
        measure="local_test_acc",
    ),
}


@dataclass(frozen=True)
class Trial:
    """One case with one seed."""

    label: str
    flags: list[str]
    folder: Path

    @property
    def finished(self) -> bool:
        if not (self.folder / "model.pt").exists():
            return False
        run = read_run(self.folder)
        return len(run.epochs) == run.options["epochs"]


def shared_flags(options: argparse.Namespace) -> str:
    study = STUDIES[options.study]
    return f"--dataset {options.dataset} --epochs {options.epochs or study.epochs} {TRAINING} {study.flags}"


def trials(options: argparse.Namespace) -> list[Trial]:
    study, found = STUDIES[options.study], []
    for label, own_flags in study.cases.items():
        for seed in range(options.seeds or study.seeds):
            flags = f"{shared_flags(options)} {own_flags} --seed {seed}"
            # The checksum keeps a run made with other flags from being taken for this one.
            name = "-".join(re.findall(r"[\w.]+", f"{label} seed{seed} {zlib.crc32(flags.encode()):08x}"))
            found.append(Trial(label, shlex.split(flags), options.runs / options.study / name))
    return found


def train_on_ranks(options: argparse.Namespace) -> None:
    import decentsgd
    from decentsgd import training
    from decentsgd.world import leave

    world = decentsgd.init()
    root = ["--data-root", options.data_root] if options.data_root else []
    for trial in world.comm.bcast([trial for trial in trials(options) if not trial.finished]):
        if code := training.run([*trial.flags, *root, "--out", str(trial.folder), "--resume"]):
            leave(code)


def launch(options: argparse.Namespace) -> None:
    command = [*local_launcher(RANKS), sys.executable, *own_arguments(), "--on-ranks"]
    try:
        code = run_job(command, options.timeout, capture=False).returncode
    except subprocess.TimeoutExpired:
        sys.exit(f"error: the launch did not end in {options.timeout:g} s; start again to continue")
    if code:
        sys.exit(f"error: the launch failed with exit code {code}; the finished runs are kept")


def spread(values: list[float]) -> str:
    deviation = f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.2f}{deviation}"


def report(options: argparse.Namespace) -> None:
    study = STUDIES[options.study]
    rows: list[Row] = [
        {"label": trial.label, "flags": shlex.join(trial.flags), **vars(read_run(trial.folder).epochs[-1])}
        for trial in trials(options)
    ]

    def values(label: str, key: str) -> list[float]:
        return [row[key] for row in rows if row["label"] == label]

    header = ["method", "averaged model, %", "own models, %", "sent", "flags"]
    lines = [
        [
            label,
            spread(values(label, "test_acc")),
            spread(values(label, "local_test_acc")),
            size_text(statistics.mean(values(label, "bytes_sent"))),
            f"`{flags}`",
        ]
        for label, flags in study.cases.items()
    ]
    seeds = len(rows) // len(lines)
    setting = (
        f"{RANKS} ranks, a 784-128-10 perceptron, `{shared_flags(options)}`. Final test accuracy, "
        f"{f'as mean ± standard deviation over {seeds} seeds' if seeds > 1 else 'for one seed'}; "
        "bytes are summed over the ranks."
    )
    first, second = (statistics.mean(values(label, study.measure)) for label in study.compared)
    lead = finding(
        f"`{study.measure}` of {' minus that of '.join(study.compared)}", first - second, " points"
    )
    publish(f"accuracy-{options.study}", study.title, [setting, table(header, lines), lead], rows)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--dataset", default="fashion-mnist", help="fashion-sample gives a quick trial")
    parser.add_argument("--data-root", help="as for train")
    parser.add_argument("--epochs", type=int, help="instead of the study's own number")
    parser.add_argument("--seeds", type=int, help="instead of the study's own number")
    parser.add_argument("--runs", type=Path, default=RESULTS / "accuracy", help="where the run folders go")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for the whole launch (3600)")
    parser.add_argument("--on-ranks", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if any(count is not None and count < 1 for count in (options.epochs, options.seeds)):
        parser.error("--epochs and --seeds must be at least 1")
    if options.on_ranks:
        return train_on_ranks(options)
    if not all(trial.finished for trial in trials(options)):
        launch(options)
    report(options)


if __name__ == "__main__":
    main()
