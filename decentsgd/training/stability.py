"""Whether quasi-global momentum drives the ranks apart under a schedule.

That momentum learns from gossip's corrections as well as from gradients. Where they come rarely, each one
is large, and the momentum it leaves behind overshoots by more than the disagreement that was corrected.
"""

from collections.abc import Sequence

import numpy as np

from decentsgd.graph_manager import Round, Schedule
from decentsgd.training.options import Options

STEPS = 1000
GROWTH = 10  # stable settings overshoot too, but end below where they began


def notes(options: Options, schedule: Schedule) -> list[str]:
    if options.optimizer != "qgm" or options.algorithm != "mix" or growth(options, schedule) < GROWTH:
        return []
    return [
        "quasi-global momentum drives the ranks apart when they mix this rarely, so the run may diverge; "
        "raise --budget or lower --momentum"
    ]


def growth(options: Options, schedule: Schedule, steps: int = STEPS) -> float:
    """The factor by which a random disagreement grows in `steps` steps with no gradients, at most 1e6."""
    assert schedule.size is not None
    x = np.random.default_rng(0).standard_normal(schedule.size)
    start = x.std()
    if not start:
        return 0.0
    previous, velocity, in_flight = x, np.zeros_like(x), np.zeros_like(x)
    mu, every = options.momentum, options.average_every
    for t in range(steps):
        velocity = mu * velocity + (1 - mu) * (x - previous)
        previous, x = x, x + (mu * mu if options.nesterov else mu) * velocity
        if every and (t + 1) % every == 0:
            x, in_flight = np.full_like(x, (x + in_flight).mean()), np.zeros_like(x)
        elif (rounds := schedule.rounds_at(t)) and options.overlap:
            x = x + in_flight
            in_flight = _mixed(x, rounds) - x
        else:
            x = _mixed(x, rounds)
        if x.std() > 1e6 * start:
            return 1e6
    return float(x.std() / start)


def _mixed(x: np.ndarray, rounds: Sequence[Round]) -> np.ndarray:
    for round_ in rounds:
        arcs = np.reshape(round_.arcs, (-1, 3))
        sources, targets = arcs[:, :2].astype(int).T
        x = x + np.bincount(targets, arcs[:, 2] * (x[sources] - x[targets]), len(x))
    return x
