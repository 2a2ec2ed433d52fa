"""Whether `train` names what bounds a run, on test hosts where that is known.

Compute is a sleep beside a small real model, as if each rank had an accelerator. It fails on a wrong verdict.
"""

import argparse
import os
import socket
import sys
import tempfile
import time
from itertools import combinations
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

from benchmarks.common import reporting
from benchmarks.common.hosts import Hosts, Link

HOSTS, WIDTH = 3, 256
FAR = dict.fromkeys(combinations(range(HOSTS), 2), Link(delay_ms=150))
#: What should be said, with the hosts' links and each host's milliseconds of compute.
CASES = {
    "compute": ({"rate": "1gbit"}, [400, 400, 400]),
    "the link": ({"rate": "1mbit", "burst": "4kb", "queue": "2s"}, [20, 20, 20]),
    "latency": ({"rate": "1gbit", "pairs": FAR}, [20, 20, 20]),
    "rank 2": ({"rate": "1gbit"}, [20, 20, 400]),
}
METHODS = {
    "mean": "--algorithm mean --algorithm-option period=1 --wire diff4",
    "mean-overlapped": "--algorithm mean --algorithm-option period=1 --wire diff4 --overlap",
    "gossip": "--graph complete --schedule fixed --wire bf16",
    "ddp": "--algorithm ddp",
}


class Sleeper(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        host = int(socket.gethostname().removeprefix("host"))
        time.sleep(self.training * float(os.environ["COMPUTE_MS"].split(",")[host]) / 1e3)
        return x


def model() -> nn.Module:
    return nn.Sequential(Sleeper(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 2))


def data() -> tuple[TensorDataset, TensorDataset]:
    x = torch.randn(1024, WIDTH, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x[32:], (x[32:, 0] > 0).long()), TensorDataset(x[:32], (x[:32, 0] > 0).long())


def last_words(case: str, method: str, steps: int, out: Path) -> str:
    links, compute_ms = CASES[case]
    flags = f"--model {__spec__.name}:model --dataset {__spec__.name}:data --device cpu --batch-size 8"
    command = ["-m", "decentsgd.train", *f"{flags} {METHODS[method]} --steps {steps}".split(), "--out", out]
    with Hosts(HOSTS, **links) as hosts:
        job = hosts.run(command, 400, env={"COMPUTE_MS": ",".join(map(str, compute_ms))})
    if job.returncode:
        sys.exit(f"error: the run failed\n{job.stdout}{job.stderr}")
    print(job.stdout, file=sys.stderr, flush=True)
    return job.stdout.splitlines()[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--methods", nargs="+", choices=METHODS, default=["mean"], help="to train with (mean)"
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="to set up (all)")
    parser.add_argument("--steps", type=int, default=24, help="of each run (24)")
    parser.add_argument("--out", type=Path, help="keep the runs in this folder")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for method in options.methods:
            for case in options.cases:
                out = (options.out or Path(scratch)) / f"{method}-{case.replace(' ', '-')}"
                rows.append(
                    {"method": method, "case": case, "said": last_words(case, method, options.steps, out)}
                )
    table = reporting.table(["method", "the bound", "train's last words"], (row.values() for row in rows))
    reporting.publish("bounds", f"What bounds a run, on {HOSTS} hosts", [table], rows)
    if wrong := [row for row in rows if not row["said"].startswith(f"bound by {row['case']}:")]:
        sys.exit(f"error: {len(wrong)} of {len(rows)} verdicts are wrong")


if __name__ == "__main__":
    main()
