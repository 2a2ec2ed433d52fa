"""How long the other hosts pause when one is killed, frozen or cut off, or when a newcomer fetches the model.

The pause is the longest step of any of them afterwards, less the longest of their steps before. "Lost" is all
the time by which they have fallen behind their earlier pace, so it also shows several shorter pauses.
The event comes just before DiLoCo's exchange, which is the worst moment for noticing a failure.
"""

import argparse
import time
from functools import partial
from itertools import pairwise
from statistics import fmean

from benchmarks.common import members, reporting
from benchmarks.common.machines import Life, Machines, side_by_side
from benchmarks.common.reporting import Row

EVENTS = {"kill": "a kill", "freeze": "a freeze", "cut": "a cut link", "join": "a newcomer"}
PATIENCE_S = 400
#: Enough to hold an exchange of every method. A whole number of periods has a fair share of them.
WINDOW = members.PERIOD


def steps(life: Life, since: float = 0) -> list[Row]:
    return [each for each in life.records() if each["time"] > since]


def run(options: argparse.Namespace, case: tuple[str, str]) -> Row:
    name, event = case
    joins = event == "join"
    stay, odd = range(1, 3 if joins else 4), 4
    megabytes, step_ms = (options.join_mb, options.join_step_ms) if joins else (options.mb, options.step_ms)
    first = [*stay] if joins else [*stay, odd]
    settings = members.Settings(step_ms / 1000, megabytes, options.timeout, len(first))
    program = partial(members.train, name=name, settings=settings)
    with Machines(odd + 1, options.rate) as machines:
        machines.start(0, partial(members.CONTENDERS[name].serve, settings=settings))
        watched = [machines.start(host, program) for host in first][: len(stay)]

        def wait_for_members(count: int) -> float:
            def reached() -> bool:
                return all(steps(life) and steps(life)[-1]["members"] == count for life in watched)

            machines.wait_for(reached, PATIENCE_S, f"{count} members")
            return time.monotonic()

        def wait_for_steps(count: int, since: float) -> None:
            machines.wait_for(lambda: all(len(steps(x, since)) > count for x in watched), PATIENCE_S, "steps")

        began = wait_for_members(len(first))
        wait_for_steps(WINDOW, began)
        machines.wait_for(lambda: -steps(watched[0])[-1]["step"] % WINDOW in (1, 2), PATIENCE_S, "the moment")
        moment = time.monotonic()
        {
            "kill": machines.kill,
            "freeze": partial(machines.set_frozen, frozen=True),
            "cut": partial(machines.hosts.set_connected, connected=False),
            "join": partial(machines.start, program=program),
        }[event](odd)
        changed = wait_for_members(len(first) + (1 if joins else -1))
        wait_for_steps(5, changed)
        before, after, lost = [], [], []
        for life in watched:
            times = [each["time"] for each in steps(life, began)]
            last = sum(each <= moment for each in times) - 1
            usual = [b - a for a, b in pairwise(times[: last + 1])][-WINDOW:]
            kept = {each["step"] for each in steps(life, moment)} - {steps(life, began)[last]["step"]}
            before += usual
            after += [b - a for a, b in pairwise(times[last:])]
            lost.append(times[-1] - times[last] - len(kept) * fmean(usual))
    figures = {"before": max(before), "after": max(after), "lost": max(lost), "settled": changed - moment}
    return {"name": name, "event": event, **figures}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(members.CONTENDERS)} (all)")
    parser.add_argument("--events", nargs="+", choices=list(EVENTS), default=list(EVENTS))
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--mb", type=float, default=2, help="the model's size")
    parser.add_argument("--step-ms", type=float, default=100)
    parser.add_argument("--join-mb", type=float, default=100, help="the size of the model that is fetched")
    parser.add_argument("--join-step-ms", type=float, default=500)
    parser.add_argument("--timeout", type=float, default=5)
    options = parser.parse_args()
    names, rows = options.names or list(members.CONTENDERS), []
    for events in ([each for each in options.events if each != "join"], {"join"} & {*options.events}):
        if cases := [(name, event) for event in events for name in names]:
            rows += side_by_side(partial(run, options), cases, len(cases))
    header = ["after", "method", "longest step before, s", "after, s", "pause, s", "lost, s", "settled in, s"]
    lines = [
        [
            EVENTS[row["event"]],
            members.CONTENDERS[row["name"]].title,
            *(f"{row[key]:.2f}" for key in ("before", "after")),
            f"{max(0, row['after'] - row['before']):.2f}",
            *(f"{row[key]:.1f}" for key in ("lost", "settled")),
        ]
        for row in rows
    ]
    setting = (
        f"Links of {options.rate} and a timeout of {options.timeout:g} s. One of 4 hosts fails, with a "
        f"model of {options.mb:g} MB and steps of {options.step_ms:g} ms. The newcomer joins 2 hosts, with "
        f"{options.join_mb:g} MB and {options.join_step_ms:g} ms."
    )
    reporting.publish("pauses", "Pauses when members change", [setting, reporting.table(header, lines)], rows)


if __name__ == "__main__":
    main()
