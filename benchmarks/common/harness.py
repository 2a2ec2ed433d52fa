"""What the speed benchmarks share: options, the launch, and the check of the byte counters.

A benchmark is one script with two roles. Started by hand it launches itself on the ranks; there its
`measure` runs every contender in turn and yields a row for each; back in the first process it reports.
"""

import argparse
import importlib.util
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

import decentsgd
from benchmarks.common.contenders import Contender
from benchmarks.common.hosts import (
    BURST,
    Hosts,
    interface_bytes,
    local_launcher,
    own_arguments,
    run_job,
    unavailable,
)

Row = dict[str, Any]
T = TypeVar("T")


@dataclass
class Job:
    """A rank's view of the benchmark. It coordinates over gloo, whose waits leave the cores to others."""

    rank: int
    size: int
    comm: Any
    device: torch.device
    folder: Path  # every rank sees it, and reading it sends nothing over the links

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        dist.barrier()

    def traffic_since(self, start: int) -> float:
        """The mean over ranks of the bytes sent since `interface_bytes()` read `start`."""
        self.barrier()  # a send is complete for its sender before the last packets have left
        return sum(self.gather(interface_bytes() - start)) / self.size

    def check_traffic(self, contender: Contender, steps: int, counted: float) -> None:
        check_traffic(contender.label, sum(self.gather(contender.payload(steps))) / self.size, counted)


def check_traffic(label: str, payload: float, counted: float) -> None:
    if counted < payload:
        raise RuntimeError(
            f"{label} had {payload:,.0f} bytes to send but the interface counted {counted:,.0f}: "
            "its traffic went around the limited links, so its time means nothing"
        )


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="run the contenders whose label has a TEXT")
    parser.add_argument("--without", metavar="TEXT", help="leave out those whose label has this")
    parser.add_argument("--timeout", type=float, default=3600, help="seconds for the whole launch (3600)")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)  # given to the ranks only
    return parser


def wanted(label: str, options: argparse.Namespace) -> bool:
    if options.without and options.without.lower() in label.lower():
        return False
    return not options.only or any(text.lower() in label.lower() for text in options.only)


def chosen(contenders: Sequence[Contender], options: argparse.Namespace) -> list[Contender]:
    return [contender for contender in contenders if wanted(contender.label, options)]


def check_choice(labels: Sequence[str], options: argparse.Namespace) -> None:
    for text in options.only or []:
        if not any(text.lower() in label.lower() for label in labels):
            sys.exit(f"error: --only {text!r} matches none of: {'; '.join(dict.fromkeys(labels))}")


def check_contenders(contenders: Sequence[Contender], options: argparse.Namespace) -> None:
    """Refuse, before anything is launched, a choice that names nobody or needs a missing package."""
    check_choice([contender.label for contender in contenders], options)
    for contender in chosen(contenders, options):
        require(contender)


def require(contender: Contender) -> None:
    if contender.needs and importlib.util.find_spec(contender.needs) is None:
        sys.exit(f"error: {contender.family} needs `pip install {contender.needs}`, which `make bench` does")


def run(
    measure: Callable[[Job, argparse.Namespace], Iterator[Row]],
    options: argparse.Namespace,
    *,
    ranks: int,
    rate: str | None = None,
    burst: str = BURST,
    network: Hosts | None = None,
    one_host: bool = False,
    device: str = "cpu",
    env: dict[str, str] | None = None,
) -> list[Row]:
    """Launch this script, each rank on a host of its own unless `one_host`, and return what `measure` yields.

    A `network` takes the place of `rate` and `burst`, and its hosts share the ranks evenly.
    On the ranks it runs `measure` and exits.
    """
    if options.folder:
        _serve(measure, options, device)
        sys.exit(0)
    if not one_host and (reason := unavailable()):
        sys.exit(f"error: {reason}")
    variables = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR", "RUST_LOG": "error", **(env or {})}
    if device == "cpu":
        variables["CUDA_VISIBLE_DEVICES"] = ""  # Decent-DP moves its model to any GPU that it sees
    with tempfile.TemporaryDirectory(prefix="benchmark-") as folder:
        arguments = [*own_arguments(), "--folder", folder]
        try:
            if one_host:
                command = [*local_launcher(ranks), sys.executable, *arguments]
                variables["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
                done = run_job(command, options.timeout, capture=False, env=variables)
            else:
                with network or Hosts(ranks, rate, burst) as hosts:
                    each = ranks // hosts.count
                    done = hosts.run(
                        arguments, options.timeout, ranks_per_host=each, capture=False, env=variables
                    )
        except subprocess.TimeoutExpired:
            sys.exit(f"error: the launch did not end in {options.timeout:g} s; raise --timeout")
        if done.returncode:
            sys.exit(f"error: the launch failed with exit code {done.returncode}")
        return json.loads(Path(folder, "rows.json").read_text())


def _serve(
    measure: Callable[[Job, argparse.Namespace], Iterator[Row]], options: argparse.Namespace, device: str
) -> None:
    world = decentsgd.init(device=device)
    store = (options.folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=world.rank, world_size=world.size)
    rows = []
    for row in measure(Job(world.rank, world.size, world.comm, world.device, options.folder), options):
        rows.append(row | {"checkout": str(Path(decentsgd.__file__).resolve().parents[1])})
        if world.rank == 0:
            figures = (f"{key} {value:.4g}" for key, value in row.items() if isinstance(value, float))
            print(f"  {row['label']}: {', '.join(figures)}", file=sys.stderr, flush=True)
    if world.rank == 0:
        (options.folder / "rows.json").write_text(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()


def describe(contender: Contender) -> Row:
    return {"label": contender.label, "family": contender.family, "ours": contender.ours}
