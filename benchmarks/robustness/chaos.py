"""Seeded trials that kill, freeze or cut off any rank or the meeting point, at any moment.

Faults overlap, so some come during a join or another recovery. Once all have ended, a trial passes if

- every host is a member again and steps on, and no process has ended by itself;
- members hold the same θ at the same step, bit for bit, where the method has one;
- no untrained or stale weights have entered a model. Each process starts with a mark of its own among its
  parameters, which no gradient moves, and all must show the first member's. Another parameter rises by 1 in
  each step, and so shows a model's age. A newcomer's may be that of θ, which is up to two periods older than
  the members' own models, and no other may be older than all that it can have mixed with;
- the optimizer and the carried scheduler belong to the job's step.
"""

import argparse
import contextlib
import hashlib
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import decentsgd
from benchmarks.common import members, reporting
from benchmarks.common.machines import Life, Machines, side_by_side
from benchmarks.common.reporting import Row
from decentsgd.algorithms import DiLoCo, Mean

RANKS, STEP_S, TIMEOUT_S, PERIOD, PATIENCE_S = 4, 0.1, 2.0, 4, 90
MARKS_APART = 100.0
PROBE = 1024  # values. Whole blocks of a rounded message, so that its rounding leaves them alone
#: An outer step of length 1 without momentum keeps the rising parameter equal to the step.
METHODS: dict[str, dict[str, Any]] = {
    "mean": {"algorithm": Mean(PERIOD, momentum=0), "wire": "fp32"},
    "mean, overlapped": {"algorithm": Mean(PERIOD, momentum=0), "wire": "fp32", "overlap": True},
    "DiLoCo": {"algorithm": DiLoCo(PERIOD, lr=1, momentum=0)},
    "DiLoCo, overlapped": {"algorithm": DiLoCo(PERIOD, lr=1, momentum=0), "overlap": True},
    "gossip": {},
    "gossip on a ring, overlapped": {"graph": "ring", "overlap": True},
    "traffic 0.05, overlapped": {"traffic": 0.05, "overlap": True},
}
#: Its outer momentum and its rounding move the rising parameter, by up to so many steps.
ROUGH = {"traffic 0.05, overlapped": 2.0}


class Probes(nn.Module):
    def __init__(self, mark: float) -> None:
        super().__init__()
        self.mark = nn.Parameter(torch.full([PROBE], mark))
        self.rising = nn.Parameter(torch.zeros(PROBE))
        self.noise = nn.Parameter(torch.randn(100, 200))


def member(life: Life, method: str) -> None:
    torch.manual_seed(life.number)
    model = Probes(MARKS_APART * life.number)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    while True:
        with contextlib.suppress(
            decentsgd.PeerTimeout
        ):  # a first call gives up, and a start-up script retries
            members.meet(life, RANKS, TIMEOUT_S)
            break
    gossip = decentsgd.Gossip(model, optimizer=optimizer, carry={"scheduler": scheduler}, **METHODS[method])
    optimizer.param_groups[0].setdefault("steps", 0)
    while True:
        theta = None
        if gossip.steps % (2 * PERIOD) == 0:
            thetas = [each["theta"] for each in gossip.state_dict()["algorithm"] if "theta" in each]
            theta = hashlib.sha256(torch.cat(thetas).numpy().tobytes()).hexdigest() if thetas else None
        life.record(
            step=gossip.steps,
            name=gossip.alive[gossip.shard[0]],
            members=len(gossip.alive),
            theta=theta,
            mark=model.mark.mean().item(),
            rising=model.rising.mean().item(),
            counts=[scheduler.last_epoch, optimizer.param_groups[0]["steps"]],
        )
        model.rising.grad, model.noise.grad = -torch.ones(PROBE), 0.01 * torch.randn(100, 200)
        time.sleep(STEP_S)
        optimizer.step()
        scheduler.step()
        optimizer.param_groups[0]["steps"] += 1
        gossip.step()


def faults(rng: random.Random) -> list[tuple[float, float, str, int]]:
    """Each fault's start, end, kind and host. One rank is never killed, since no rank has a checkpoint."""
    plan, moment, free_from, spared = [], 0.0, defaultdict(float), rng.randint(1, RANKS)
    for _ in range(rng.randint(2, 5)):
        moment += rng.expovariate(1.0)
        host = rng.randint(0, RANKS)
        kind = rng.choice(["freeze", "cut"] + ["kill"] * 2 * (host != spared))
        # A fault that must wait for the host's last one strikes while the host joins again.
        start = max(moment, free_from[host] + rng.uniform(0, 0.5))
        free_from[host] = start + rng.uniform(0.1, 2 * TIMEOUT_S)
        plan.append((start, free_from[host], kind, host))
    return plan


def violations(lives: list[Life], slack: float) -> Iterator[str]:
    records = [(life, each) for life in lives for each in life.records()]
    first_mark = min(records, key=lambda pair: pair[1]["time"])[1]["mark"]
    ages: dict[int, float] = defaultdict(float)  # the greatest in each step
    arrived = set()
    for life, each in sorted(records, key=lambda pair: pair[1]["step"]):
        step, is_new = each["step"], (each["name"], life.number) not in arrived
        arrived.add((each["name"], life.number))
        age, before = step - each["rising"], max(ages[earlier] for earlier in range(step - 2 * PERIOD, step))
        ages[step] = max(ages[step], age)
        where = f"process {life.number} in step {each['step']}"
        if abs(each["mark"] - first_mark) > MARKS_APART / 20:
            yield f"untrained weights: {where} has the mark {each['mark']:g}, not {first_mark:g}"
        if not -slack <= age <= before + 2 * PERIOD * is_new + slack:
            yield f"stale weights: {where} has a model {age:g} steps old, after at most {before:g}"
        if each["counts"] != [each["step"]] * 2:
            yield f"stale state: {where} has a scheduler and an optimizer of the steps {each['counts']}"
    # A rank that is about to be dropped may have finished an exchange that the survivors then threw away.
    stayed = {(each["name"], life.number): each["step"] for life, each in records}
    thetas = defaultdict(set)
    for life, each in records:
        if each["theta"] and stayed[each["name"], life.number] >= each["step"] + 3 * PERIOD:
            thetas[each["step"]].add(each["theta"])
    yield from (f"members differ in θ in step {step}" for step, seen in thetas.items() if len(seen) > 1)


def trial(seed: int) -> Row:
    method, plan = list(METHODS)[seed % len(METHODS)], faults(random.Random(seed))
    programs = [members.serve_ours, *[partial(member, method=method)] * RANKS]
    with Machines(RANKS + 1, "20mbit") as machines:

        def all_step(count: int) -> Callable[[], bool]:
            since, lives = time.monotonic(), [machines.running(host) for host in range(1, RANKS + 1)]
            return lambda: all(
                sum(each["time"] > since and each["members"] == RANKS for each in life.records()) >= count
                for life in lives
            )

        def switch(kind: str, host: int, broken: bool) -> None:
            if kind == "freeze":
                machines.set_frozen(host, broken)
            elif kind == "cut":
                machines.hosts.set_connected(host, not broken)
            elif broken:
                machines.kill(host)
            else:
                machines.start(host, programs[host])

        for host, program in enumerate(programs):
            machines.start(host, program)
        try:
            machines.wait_for(all_step(PERIOD), PATIENCE_S, "the first steps")
            began = time.monotonic()
            switches = [
                (at, kind, host, at == start) for start, end, kind, host in plan for at in (start, end)
            ]
            for at, *what in sorted(switches):
                machines.wait_until(began + at)
                switch(*what)
            machines.wait_for(all_step(6 * PERIOD), PATIENCE_S, "all hosts to step on")
            failure = next(violations(machines.lives, ROUGH.get(method, 0.2)), None)
        except RuntimeError as error:
            failure = str(error)
        logs = "".join(
            f"--- process {x.number} on host {x.host}, at {x.records()[-1:]}\n{x.output()}"
            for x in machines.lives
        )
    story = "; ".join(f"{kind} {host or 'meeting point'} {a:.1f}-{b:.1f} s" for a, b, kind, host in plan)
    print(f"{seed} ({method}): {story}: {f'FAILED, {failure}' if failure else 'passed'}", file=sys.stderr)
    print(logs * bool(failure), end="", file=sys.stderr, flush=True)
    return {"seed": seed, "method": method, "faults": plan, "failure": failure}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("seeds", nargs="*", type=int, help="(the first --trials)")
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--at-once", type=int, default=5, help="trials that run side by side")
    options = parser.parse_args()
    rows = list(side_by_side(trial, options.seeds or range(options.trials), options.at_once))
    struck = [(kind, host) for row in rows for *_, kind, host in row["faults"]]
    failed = [row for row in rows if row["failure"]]
    paragraphs = [
        f"{len(rows) - len(failed)} of {len(rows)} trials on {RANKS} ranks passed ({len(struck)} faults).",
        reporting.table(
            ["fault", "of a rank", "of the meeting point"],
            (
                [kind, sum(k == kind and host > 0 for k, host in struck), struck.count((kind, 0))]
                for kind in ("kill", "freeze", "cut")
            ),
        ),
        *(f"Seed {row['seed']} ({row['method']}): {row['failure']}" for row in failed),
    ]
    reporting.publish("chaos", "Faults at any moment", paragraphs, rows)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
