"""Trials whose results are kept under results/quality/, so that several processes can share the work."""

import argparse
import fcntl
import json
import random
import statistics
import sysconfig
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from benchmarks.common.reporting import RESULTS, Row
from decentsgd.storage import write_text

KEPT = RESULTS / "quality"
LIBRARY_BYTES = 8_000_000
LEGEND = "A cell is the mean ± standard deviation, (the number of seeds), and the share of DDP's bytes."


def parser_for(
    description: str | None, works: Iterable[str], methods: Iterable[str]
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--works", nargs="+", choices=works, default=list(works))
    parser.add_argument("--methods", nargs="+", choices=methods, default=list(methods))
    parser.add_argument("--traffic", nargs="+", type=float, default=[0.01], help="shares of DDP's bytes")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="tuning used 100 and up")
    parser.add_argument(
        "--rates", nargs="+", type=float, default=[1.0], help="factors on the rate, to tune it"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--data-root", help="as for train")
    parser.add_argument("--report", action="store_true", help="train nothing; show what is kept")
    return parser


def complete(benchmark: str, trial: Row, train: Callable[[], Row]) -> None:
    """Train, unless that is done or another process is at it."""
    (folder := KEPT / benchmark).mkdir(parents=True, exist_ok=True)
    name = f"{trial['work']} {trial['method']} {trial['seed']} {zlib.crc32(repr(trial).encode()):08x}.json"
    with (folder / name.replace(",", "").replace(" ", "_")).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        if not Path(file.name).stat().st_size:
            file.write(json.dumps(row := trial | train()))
            shown = ("work", "method", "traffic", "seed", "rate", "test_loss", "test_acc", "share")
            print(", ".join(f"{key} {row[key]}" for key in shown if key in row), flush=True)


def kept_rows(benchmark: str) -> list[Row]:
    return [
        json.loads(text) for file in sorted((KEPT / benchmark).glob("*.json")) if (text := file.read_text())
    ]


def having(rows: list[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if wanted.items() <= row.items()]


def mean(rows: list[Row], key: str) -> float:
    return statistics.mean(row[key] for row in rows)


def cell(rows: list[Row], measure: str) -> str:
    if not rows:
        return ""
    values, digits = [row[measure] for row in rows], 2 if measure == "test_acc" else 3
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.{digits}f}{spread} ({len(values)}), {100 * mean(rows, 'share'):.3g} %"


def library_text() -> str:
    """Prose and source code that every Python has: its standard library without the tests, shuffled."""
    path, root = KEPT / "library.txt", Path(sysconfig.get_path("stdlib"))
    if not path.exists():
        skipped = {"site-packages", "dist-packages", "test", "tests"}
        files = sorted(file for file in root.rglob("*.py") if skipped.isdisjoint(file.parts))
        random.Random(0).shuffle(files)
        text = b"".join(map(Path.read_bytes, files))[:LIBRARY_BYTES]
        write_text(path, text.decode(errors="ignore"), alone=False)
    return str(path)
