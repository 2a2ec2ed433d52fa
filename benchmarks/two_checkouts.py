"""The gossip cases of the speed benchmarks, on this checkout and on another, in turns.

Both run this checkout's scripts; only the package differs. A ratio below 1 means that this one is better.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.reporting import Row, publish, table

HERE = Path(__file__).resolve().parents[1]


class Case(NamedTuple):
    folder: str
    flags: str
    figure: str
    turns: int
    power: int = 1  # -1 where more is better


CASES = {
    "mixing": Case("speed", "", "ms", 2),
    "training_step": Case("speed", "--only gossip --without pieces --steps 6 --rounds 1", "ms", 2),
    "stragglers": Case("robustness", "--only gossip", "rate", 1, -1),
    "memory": Case("resources", "--only gossip", "held", 1),
}
QUICK = ["mixing", "training_step", "stragglers"]


def rows_of(name: str, checkout: Path) -> list[Row]:
    case = CASES[name]
    command = [sys.executable, "-m", f"benchmarks.{case.folder}.{name}", *shlex.split(case.flags)]
    paths = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        # Python looks in the current folder first, so that must hold these scripts but not this package.
        Path(folder, "benchmarks").symlink_to(HERE / "benchmarks")
        variables = os.environ | {"PYTHONPATH": paths, "BENCHMARK_RESULTS": folder}
        if subprocess.run(command, env=variables, cwd=folder, stdout=subprocess.DEVNULL).returncode:
            sys.exit(f"error: {name} did not run to the end on {checkout}")
        rows = [row for file in Path(folder).glob("*.json") for row in json.loads(file.read_text())]
    if strays := {row["checkout"] for row in rows} - {str(checkout)}:
        sys.exit(f"error: the ranks imported decentsgd from {strays.pop()}, not from {checkout}")
    return rows


def compare(name: str, other: Path, turns: int | None) -> list[Row]:
    case = CASES[name]
    samples: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for turn in range(turns or case.turns):
        for side in (1, 0) if turn % 2 else (0, 1):  # so that a steady drift favours neither
            for row in rows_of(name, (HERE, other)[side]):
                where = f", {row['ranks']} hosts, {row['mb']:g} MB" if "ranks" in row else ""
                samples[row["label"] + where][side].append(row[case.figure])
    medians = {label: [statistics.median(side) for side in sides] for label, sides in samples.items()}
    return [
        {"benchmark": name, "label": label, "figure": case.figure, "this": this, "other": that}
        | {"ratio": (this / that) ** case.power}
        for label, (this, that) in medians.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("other", type=Path, metavar="DIR", help="the root of another checkout")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=QUICK, help=f"({', '.join(QUICK)})")
    parser.add_argument("--turns", type=int, help="of each checkout (2 for the short cases, else 1)")
    options = parser.parse_args()
    if not (options.other / "decentsgd" / "__init__.py").is_file():
        parser.error(f"{options.other} holds no decentsgd package; give the root of a checkout")
    rows = [row for name in options.cases for row in compare(name, options.other.resolve(), options.turns)]
    lines = ([f"{v:.3g}" if isinstance(v, float) else v for v in row.values()] for row in rows)
    publish("two_checkouts", f"This checkout beside {options.other}", [table(list(rows[0]), lines)], rows)


if __name__ == "__main__":
    main()
