"""How often the ranks should meet under the method `mean`, and how late the result should land.

Rare meetings and late results make a step cheaper, but then more steps are needed. The advice is the
setting with the least product of the two, which is the time to a given quality. It needs no torch.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from decentsgd.profiling.measurements import LayerProfile

BUSY = 0.8  # of a link's speed; the rest is for ranks that do not end their steps together

#: What one meeting sends at 2 bits a value, as a share of DDP's bytes in a step.
_SHARE = 0.067
#: The steps to a given quality grow as `_BASE + period + _LATENESS * delay`. On 8 ranks, a perceptron on
#: skewed images had a base of 6, and a small transformer one of about 30. The lateness was alike for both.
_BASE, _LATENESS = 15.0, 2.4
#: A meeting's coding and outer step take about as long as so many copies of the model.
_COPIES = 100
_DELAYS = (0, 1, 2, 3, 4, 6, 8, 12, 16)  # 0 stands for no overlap
#: Up to a meeting in every step.
_TRAFFICS = [digits / 10**places for places in (4, 3) for digits in (10, 12, 15, 20, 25, 33, 40, 50, 67)]


class Advice(NamedTuple):
    traffic: float
    #: 0 stands for no overlap.
    delay: int
    #: The predicted mean.
    step_s: float

    @property
    def cost(self) -> float:
        """Proportional to the time that training takes."""
        return self.step_s * (_BASE + _SHARE / self.traffic + _LATENESS * self.delay)

    @property
    def options(self) -> dict[str, Any]:
        """As arguments of `Gossip`."""
        delay = {"delay": self.delay} if self.delay > 1 else {}
        return {"traffic": self.traffic, **({"overlap": True} if self.delay else {}), **delay}


def advise_mean(model: LayerProfile, ranks: int, latency_s: float, s_per_byte: float) -> Advice:
    """For a link with this one-way latency, and this time for a byte while all ranks send."""
    settings = ((traffic, delay) for traffic in _TRAFFICS for delay in _DELAYS if delay <= _SHARE / traffic)
    tried = (Advice(*each, step_seconds(model, ranks, latency_s, s_per_byte, *each)) for each in settings)
    return min(tried, key=lambda advice: advice.cost)


def step_seconds(
    model: LayerProfile, ranks: int, latency_s: float, s_per_byte: float, traffic: float, delay: int
) -> float:
    period, total = _SHARE / traffic, max(1, model.values)
    largest = max(math.prod(model.parameter_shapes[each.name]) for each in model.gradients) / total
    # As `Mean.cut` does it: no matrix is divided, and no message is very short.
    wanted = max(round(period) // delay if delay else 1, min(8, total // 2**21))
    slices = max(1, min(wanted, total // (ranks * 2**14), math.ceil(1 / (largest or 1))))
    trips_s, sending_s = 2 * latency_s, _SHARE * ddp_bytes(total, ranks) * s_per_byte
    compute_s = model.compute_s + _COPIES * model.copy_s / period
    if not delay:
        return compute_s + (slices * trips_s + sending_s) / period
    # Slices travel one after another, each in two trips, and a step waits for the one that is due.
    sending_s, part = sending_s / BUSY, max(largest, 1 / slices)
    late_s = max(0.0, trips_s + part * sending_s - delay * compute_s)
    return max(compute_s + late_s / part / period, (slices * trips_s + sending_s) / period)


def ddp_bytes(values: int, ranks: int) -> float:
    """What a rank sends in a float32 ring all-reduce."""
    return 2 * (ranks - 1) / ranks * 4 * values
