"""The latency and the bandwidth between two ranks, which both call `measure_pair`."""

from __future__ import annotations

import math
import time
from itertools import combinations
from statistics import median

import torch
from torch import Tensor

from decentsgd.comm.channel import Channel

_WHAT = "while measuring a link"
_PINGS = 8
_FIRST_BYTES, _MOST_BYTES = 2**14, 2**25
# MPI sends a larger message only once its receiver has answered, and a train of those arrives out of step.
_PIECE_BYTES = 2**15
_MARKS = 8
_TRAIN_S, _TRAIN_TRIPS = 0.15, 3  # a train lasts so many seconds, and so many round trips
_MOST_TRAINS, _STEADY = 12, 0.15


def measure_pair(channel: Channel, peer: int) -> dict[str, float]:
    """The link's `latency_ms`, one way, and its `bandwidth_mbit` in the slower direction, with both busy.

    The bandwidth is the pace at which a train of messages arrives, so the latency has no part in it. Trains
    grow until two in a row are long and agree. By then TCP's window is open, and a rate limiter has spent
    what it had saved up.
    """
    trip_s = _round_trip_s(channel, peer)
    wanted_s, size = max(_TRAIN_S, _TRAIN_TRIPS * trip_s), _FIRST_BYTES
    memory = torch.empty(2, _MOST_BYTES, dtype=torch.uint8, device="cpu")
    before = math.inf
    for _ in range(_MOST_TRAINS):
        cost = _train(channel, peer, memory[:, :size])
        enough = min(_MOST_BYTES, max(_FIRST_BYTES, int(wanted_s / cost)))
        if (is_long := enough < 1.5 * size) and math.isclose(cost, before, rel_tol=_STEADY):
            break
        size, before = min(enough, 4 * size), cost if is_long else math.inf
    return {"bandwidth_mbit": float(f"{8e-6 / cost:.3g}"), "latency_ms": float(f"{500 * trip_s:.3g}")}


def _round_trip_s(channel: Channel, peer: int) -> float:
    """Each swap waits for the other side's last, so two of them never take less than a round trip."""
    times = []
    for _ in range(_PINGS):
        _swap(channel, peer, 0.0)
        times.append(time.perf_counter())
    mine = min(later - earlier for earlier, later in zip(times, times[2:], strict=False))
    return min(mine, _swap(channel, peer, mine))


def _train(channel: Channel, peer: int, memory: Tensor) -> float:
    """The seconds that a byte takes, the same on both ranks."""
    size = memory.shape[1]
    between = -(-size // (_MARKS * _PIECE_BYTES))  # pieces from one mark to the next
    outgoing, incoming = ([(piece, peer) for piece in row.tensor_split(_MARKS * between)] for row in memory)
    transfers = channel.start(outgoing, incoming)
    arrivals, times = transfers[len(outgoing) :], []
    for mark in range(_MARKS):
        channel.wait(arrivals[mark * between : (mark + 1) * between], _WHAT)
        times.append(time.perf_counter())
    channel.wait(transfers, _WHAT)
    # The median of all slopes is not misled by a moment in which this rank was not looking.
    slopes = ((t - s) / (j - i) for (i, s), (j, t) in combinations(enumerate(times), 2))
    mine = max(median(slopes), 1e-9) * _MARKS / size
    return max(mine, _swap(channel, peer, mine))


def _swap(channel: Channel, peer: int, value: float) -> float:
    mine, theirs = torch.full([2, 1], value, dtype=torch.float64, device="cpu")
    channel.wait(channel.start([(mine, peer)], [(theirs, peer)]), _WHAT)
    return theirs.item()
