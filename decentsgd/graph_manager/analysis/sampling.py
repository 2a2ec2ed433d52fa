"""Looking at a bounded number of a schedule's endless steps, and a digest made from them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from decentsgd.graph_manager.schedules.base import Schedule
from decentsgd.graph_manager.schedules.rounds import Round

#: A window has at most this many steps, and ends early once it has both the least steps and the most arcs.
WINDOW, LEAST_STEPS, MOST_ARCS = 1024, 32, 8192
#: What people write in "every so many steps".
PERIODS = (
    *(digit * 10**power for power in range(1, 7) for digit in (1, 2, 5)),
    *(2**e for e in range(5, 21)),
)

Step = tuple[int, Sequence[Round]]


def fingerprint(schedule: Schedule, steps: int) -> str:
    """A digest of a user's schedule for a run that has taken ``steps`` steps; compare it at equal ``steps``.

    It covers the start, the steps before and after that point, and the turns of the usual periods between.
    Its cost is bounded whatever ``steps`` is. Stored states hold it, so what it covers must never change.
    """
    turns = {t for p in PERIODS if p <= max(steps, WINDOW) for t in (p, steps // p * p)}
    sample = chain(
        window(schedule, range(WINDOW)),
        window(schedule, range(steps - 1, -1, -1)),
        window(schedule, range(steps, steps + WINDOW) if steps else ()),
        asked(schedule, sorted({t for turn in turns if turn for t in (turn - 1, turn)})),
    )
    digest, known = hashlib.sha256(), {}
    for t, rounds in sample:
        for round_ in rounds:
            if id(round_) not in known:  # the round is kept, or another could get its id
                arcs = (np.round(round_.arcs, 9) + 0.0).astype("<f8")  # adding 0 makes -0.0 into 0.0
                known[id(round_)] = hashlib.sha256(arcs.tobytes()).digest(), round_
            digest.update(b"%d:%b" % (t, known[id(round_)][0]))
    return digest.hexdigest()[:16]


def window(schedule: Schedule, steps: Iterable[int]) -> Iterator[Step]:
    """The first of these steps: many where they are silent or small, and few where they are large."""
    arcs = 0
    for count, (t, rounds) in enumerate(asked(schedule, steps), 1):
        yield t, rounds
        arcs += sum(len(round_.arcs) for round_ in rounds)
        if count == WINDOW or (count >= LEAST_STEPS and arcs >= MOST_ARCS):
            return


def asked(schedule: Schedule, steps: Iterable[int]) -> Iterator[Step]:
    """These steps with their rounds, as far as the schedule goes: a table may end where its run does."""
    for t in steps:
        try:
            rounds = schedule.rounds_at(t)
        except Exception:  # a run that does reach this step will raise it
            if t == 0:
                raise
            return
        yield t, rounds
