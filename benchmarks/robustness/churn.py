"""Training while hosts are killed and come back with empty disks, against the same job left in peace.

Both last equally long, and the learning rate follows the clock. A host is live from the start of its process
to its kill, so the time that it takes to join counts against it. A step counts if the job kept it.
"""

import argparse
import random
import time
from functools import partial
from statistics import median

from benchmarks.common import members, reporting
from benchmarks.common.machines import Life, Machines, side_by_side
from benchmarks.common.reporting import Row

WARM_UP_S = 15


def kept_steps(life: Life, start: float, end: float) -> int:
    """Its steps in this time, less those that it took before it had the job's model or later took again."""
    steps = [each for each in life.records() if "step" in each]
    joined = next((index for index, each in enumerate(steps) if each["members"] > 1), len(steps))
    return len({each["step"] for each in steps[joined:] if start <= each["time"] < end})


def run(options: argparse.Namespace, case: tuple[str, bool]) -> Row:
    name, disturbed = case
    settings = members.Settings(options.step_ms / 1000, options.mb, options.timeout, options.hosts)
    rng, hosts = random.Random(options.seed), range(1, options.hosts + 1)
    with Machines(options.hosts + 1, options.rate) as machines:
        machines.start(0, partial(members.CONTENDERS[name].serve, settings=settings))
        start = time.monotonic() + WARM_UP_S
        end = start + options.seconds
        program = partial(members.train, name=name, settings=settings, span=(start - WARM_UP_S, end))
        for host in hosts:
            machines.start(host, program)
        kills = range(options.every // 4, options.seconds - options.away, options.every) if disturbed else ()
        for moment in kills:
            machines.wait_until(start + moment)
            machines.kill(victim := rng.choice(hosts))
            machines.wait_until(start + moment + options.away)
            machines.start(victim, program)
        machines.wait_until(end)

        def losses() -> list[float]:
            return [each["loss"] for life in machines.lives for each in life.records() if "loss" in each]

        machines.wait_for(lambda: len(losses()) > options.hosts / 2, 60, "the final losses")
        lives = machines.lives[1:]
        live_s = sum((life.killed or end) - max(life.born, start) for life in lives)
        steps = sum(kept_steps(life, start, end) for life in lives)
        return {"name": name, "kills": len(kills), "pace": steps / live_s, "loss": median(losses())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(members.CONTENDERS)} (all)")
    parser.add_argument("--hosts", type=int, default=8)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--every", type=int, default=20, help="seconds between kills")
    parser.add_argument("--away", type=int, default=10, help="seconds until a killed host is back")
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--mb", type=float, default=2, help="the model's size")
    parser.add_argument("--step-ms", type=float, default=200)
    parser.add_argument("--timeout", type=float, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    cases = [(name, disturbed) for name in options.names or members.CONTENDERS for disturbed in (False, True)]
    rows = list(side_by_side(partial(run, options), cases, len(cases)))
    lines = [
        [
            members.CONTENDERS[calm["name"]].title,
            f"{calm['pace']:.2f}",
            f"{churned['pace']:.2f}",
            f"{churned['pace'] / calm['pace']:.1%}",
            f"{calm['loss']:.4f}",
            f"{churned['loss']:.4f}",
            f"{churned['loss'] / calm['loss'] - 1:+.1%}",
        ]
        for calm, churned in zip(rows[::2], rows[1::2], strict=True)
    ]
    header = [
        "method",
        "steps a second, in peace",
        "with kills",
        "share",
        "test loss, in peace",
        "with kills",
        "",
    ]
    setting = (
        f"{options.hosts} hosts at {options.rate}, a model of {options.mb:g} MB and steps of "
        f"{options.step_ms:g} ms, for {options.seconds} s. There were {rows[1]['kills']} kills, one every "
        f"{options.every} s, and each host was back {options.away} s later. Steps are per live host."
    )
    reporting.publish("churn", "Hosts that come and go", [setting, reporting.table(header, lines)], rows)


if __name__ == "__main__":
    main()
