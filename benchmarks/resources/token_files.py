"""Time and peak memory of a 20-step run of `train` on 1 GB and on 10 GB of tokens, in sparse files."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np


def run(folder: Path, gigabytes: int, files: int) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MB."""
    for number in range(files):
        with open(folder / f"train_{number:03}.bin", "wb") as file:
            np.random.default_rng(number).integers(256, size=10_000, dtype=np.uint16).tofile(file)
            file.truncate(gigabytes * 10**9 // files)
    flags = "--task language --task-option test_tokens=1024 --steps 20 --virtual 2 --device cpu"
    command = [sys.executable, "-m", "decentsgd.train", *flags.split(), "--dataset", str(folder)]
    began = time.perf_counter()
    process = subprocess.Popen([*command, "--out", str(folder / ".run")], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("error: train failed")
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    results: dict[tuple[int, int], list[tuple[float, float, float]]] = {(1, 1): [], (10, 1): [], (10, 50): []}
    for _ in range(repeats):
        for case, figures in results.items():
            with tempfile.TemporaryDirectory() as folder:
                figures.append(run(Path(folder), *case))
    print("| GB | files | seconds | CPU seconds | peak MB |\n|---|---|---|---|---|")
    for (gigabytes, files), figures in results.items():
        wall, cpu, memory = map(median, zip(*figures, strict=True))
        print(f"| {gigabytes} | {files} | {wall:.1f} | {cpu:.1f} | {memory:.0f} |")


if __name__ == "__main__":
    main()
