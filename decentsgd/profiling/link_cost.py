"""From timed transfers to a link's latency, cost per byte, peak bandwidth and saturation size."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from statistics import median

from decentsgd.profiling.measurements import LinkCost

_SATURATED = 0.97
_SMALL_SIZES = (4, 16, 64, 256)
_TRAIN_S = 0.03
_HEAD_S = 0.01
_LONGEST_MESSAGE_S = 0.5
_SAMPLES = 5

# (bytes, messages, bytes of an untimed message before them) -> seconds a message, the same on every rank.
TimeTrain = Callable[[int, int, int], float]


def measure_link(time_train: TimeTrain, max_bytes: int) -> LinkCost:
    """Time messages on a log scale of sizes, up to `max_bytes` or to the first that takes too long.

    That is half a second beyond the latency, or as long again as the latency if that is more.

    A rate limiter saves up credit while the link idles and then lets a burst through at any speed. So the
    sweep runs from large to small, which spends the credit first, and a sample is a train of messages sent
    back to back, after a large untimed one that spends what was saved during the barrier before it.
    """
    # Not the smallest size: a ring all-reduce of fewer values than ranks skips some of its hops.
    latency = min(time_train(1024, 1, 0) for _ in range(2))
    longest, far = latency + max(_LONGEST_MESSAGE_S, latency), latency > _TRAIN_S
    sizes = [1024] if far else [*_SMALL_SIZES, 1024]
    while sizes[-1] < max_bytes:
        sizes.append(min(2 * sizes[-1], max_bytes))
        # The second try keeps one hiccup from ending the sweep early.
        if all(time_train(sizes[-1], 1, 0) > longest for _ in range(2)):
            break
    if far:  # samples are dear there, and vary little beside the latency
        return fit_link(sizes, [time_train(size, 1, 0) for size in reversed(sizes)][::-1])
    times = [_sustained_time(time_train, sizes[-1], 0)]
    head = min(sizes[-1], int(_HEAD_S * sizes[-1] / times[0]))
    times += [_sustained_time(time_train, size, head) for size in reversed(sizes[:-1])]
    return fit_link(sizes, times[::-1])


def _sustained_time(time_train: TimeTrain, size: int, head: int) -> float:
    count, seconds = 1, time_train(size, 1, 0)
    while count * seconds < _TRAIN_S / 2:
        count = min(8 * count, math.ceil(_TRAIN_S / seconds))
        seconds = time_train(size, count, 0)
    samples = 3 if seconds > 2 * _TRAIN_S else _SAMPLES
    return median(time_train(size, count, head) for _ in range(samples))


def fit_link(sizes: Sequence[int], times: Sequence[float]) -> LinkCost:
    """Fit α + βs to the times of rising message sizes.

    α comes from the three smallest sizes and β from the three largest. A least-squares line would trade
    both for the knee between them, which a rate limiter makes sharper than the model allows.
    """
    points = list(zip(sizes, times, strict=True))
    latency = median(times[:3])
    cost = max(0.0, median((time - latency) / size for size, time in points[-3:]))

    rates = [size / time for size, time in points]
    # A running median, so that one lucky size is neither the peak nor the saturation size.
    smooth = [rates[0], *(median(rates[i - 1 : i + 2]) for i in range(1, len(rates) - 1))]
    smooth.append(rates[-1])  # the longest messages are too long to be lucky
    peak = max(smooth)
    reached = next(size for size, rate in zip(sizes, smooth, strict=True) if rate >= _SATURATED * peak)
    # A limiter's credit pays for the latency between small messages, so the fitted line must agree.
    amortised = (size for size in sizes if cost * size >= _SATURATED * (latency + cost * size))
    saturation = max(reached, next(amortised, sizes[-1]))

    errors = [latency + cost * size - time for size, time in points]
    mean = sum(times) / len(times)
    spread = sum((time - mean) ** 2 for time in times)
    return LinkCost(
        latency_s=latency,
        cost_s_per_byte=cost,
        bandwidth_bytes_per_s=peak,
        saturation_bytes=saturation,
        fit_r2=max(0.0, 1 - sum(error**2 for error in errors) / spread) if spread else 0.0,
        fit_median_error_fraction=median(
            abs(error) / time for error, time in zip(errors, times, strict=True)
        ),
        sizes_bytes=tuple(sizes),
        times_s=tuple(times),
    )
