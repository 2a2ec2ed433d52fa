"""Run the timed benchmarks in turn. Tables and plots go to benchmarks/results/.

It needs root on Linux, Open MPI, `decent-dp`, `torchft` and Fashion-MNIST, and an otherwise idle machine.
It fails only if a benchmark could not run.
"""

import argparse
import subprocess
import sys
import time

from benchmarks.common.hosts import unavailable

# Each script, with the flags that shrink it to a check that it still runs.
SMOKE_FLAGS = {
    "speed.mixing": "--samples 3",
    "speed.training_step": "--steps 1 --rounds 1 --rate 10gbit",
    "races.slow_links": "--ranks 2 --steps 50",
    "resources.site_traffic": "--site-ranks 2 --rounds 2",
    "planning.measured_links": "",
    "speed.latency": "--width 100 --steps 2 --sleep-ms 1 --delays 1",
    "speed.tracing": "--turns 1",
    "planning.bounds": "--cases compute --steps 4",
    "quality.diloco_check": "",
    "robustness.stragglers": "--ranks 2 --steps 8 --compute-ms 2",
    "robustness.churn": "--hosts 3 --seconds 30",
    "robustness.pauses": "--join-mb 2 --join-step-ms 100",
    "robustness.asynchronous": "--seconds 0.5",
    "resources.memory": "--width 400",
    "speed.step_cost": "--steps 1 --without 70M",
    "speed.gpu_pair": "--steps 2",
}
MODULES = {module.partition(".")[2]: module for module in SMOKE_FLAGS}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(MODULES)} (all)")
    parser.add_argument("--smoke", action="store_true", help="tiny settings, whose figures mean nothing")
    options = parser.parse_args()
    if unknown := set(options.names) - set(MODULES):
        parser.error(f"no benchmark {', '.join(sorted(unknown))}; choose from {', '.join(MODULES)}")
    names = options.names or list(MODULES)
    if set(names) - {"mixing", "asynchronous", "step_cost", "gpu_pair"} and (reason := unavailable()):
        sys.exit(f"error: {reason}")
    failed = []
    for name in names:
        print(f"Running {name}", file=sys.stderr, flush=True)
        start = time.monotonic()
        flags = SMOKE_FLAGS[MODULES[name]].split() if options.smoke else []
        if subprocess.run([sys.executable, "-m", f"benchmarks.{MODULES[name]}", *flags]).returncode:
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s", file=sys.stderr, flush=True)
    if failed:
        sys.exit(f"error: {', '.join(failed)} did not run to the end")


if __name__ == "__main__":
    main()
