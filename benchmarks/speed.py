"""Run every speed benchmark in turn. Tables and plots go to benchmarks/results/.

It needs root on Linux, Open MPI, `decent-dp`, `torchft` and Fashion-MNIST, and an otherwise idle machine.
It fails only if a benchmark could not run.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from hosts import unavailable

# Each script, with the flags that shrink it to a check that it still runs.
BENCHMARKS = {
    "mixing": "--samples 3",
    "training_step": "--steps 1 --rounds 1 --rate 10gbit",
    "time_to_accuracy": "--ranks 2 --rate 10gbit --goal 60 --cap 1 --ddp-cap 1",
    "race": "--ranks 2 --rate 1gbit --steps 50 --goal 60",
    "site_traffic": "--site-ranks 2 --rounds 2",
    "link_figures": "",
    "latency": "--width 100 --steps 2 --sleep-ms 1 --delays 1",
    "diloco_check": "",
    "stragglers": "--ranks 2 --steps 8 --compute-ms 2",
    "asynchronous": "--seconds 0.5",
    "memory": "--width 400",
    "scaling": "--ranks 4 --mb 0.2",
    "gpu": "--steps 2",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(BENCHMARKS)} (all)")
    parser.add_argument("--smoke", action="store_true", help="tiny settings, whose figures mean nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(BENCHMARKS)}")
    names = options.names or list(BENCHMARKS)
    if set(names) - {"mixing", "asynchronous", "gpu"} and (reason := unavailable()):
        sys.exit(f"error: {reason}")
    failed = []
    for name in names:
        print(f"Running {name}", file=sys.stderr, flush=True)
        start = time.monotonic()
        flags = BENCHMARKS[name].split() if options.smoke else []
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py"), *flags]).returncode:
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    if failed:
        sys.exit(f"error: {', '.join(failed)} did not run to the end")


if __name__ == "__main__":
    main()
