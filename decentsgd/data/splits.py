"""Divide a training set into shards of equal size, one for each rank."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from decentsgd.data.samples import Indices
from decentsgd.errors import InputError

Counts = NDArray[np.int64]
# (samples in each class, ranks, shard size, generator) -> how many of each class each rank is promised.
Quota = Callable[[Counts, int, int, np.random.Generator], Counts]

_MAJOR_PERCENT = 40
_SCALING_PASSES = 500
_SMALLEST_LOG_WEIGHT = -50.0


def split(labels: ArrayLike, kind: str, ranks: int, seed: int) -> list[Indices]:
    """Disjoint shards of `len(labels) // ranks` indices each, so that all ranks take the same steps.

    `kind` is `iid`, `dirichlet:ALPHA` or `major`. It promises each rank some samples of each class;
    whatever is not promised is shuffled and dealt out until the shards are full.
    """
    quota = _parse(kind)
    _, classes, counts = np.unique(np.asarray(labels), return_inverse=True, return_counts=True)
    if not 1 <= ranks <= len(classes):
        raise InputError(
            f"cannot split {len(classes)} training samples between {ranks} ranks; use fewer ranks"
        )
    size = len(classes) // ranks
    rng = np.random.default_rng(seed)
    promised = quota(counts, ranks, size, rng)

    # `order` lists the samples class by class, and `owner` gives each its rank; `ranks` stands for nobody.
    order = np.lexsort((rng.permutation(len(classes)), classes))
    shares = np.vstack([promised, counts - promised.sum(axis=0)])
    owner = np.repeat(np.tile(np.arange(ranks + 1), len(counts)), shares.T.ravel())
    takers = np.repeat(np.arange(ranks), size - promised.sum(axis=1))
    owner[rng.permutation(np.flatnonzero(owner == ranks))[: len(takers)]] = takers
    shards = order[np.argsort(owner, kind="stable")][: ranks * size].reshape(ranks, size)
    return list(rng.permuted(shards, axis=1))


def check_split(kind: str) -> None:
    """Raise InputError unless `split` accepts `kind`."""
    _parse(kind)


def _parse(kind: str) -> Quota:
    if kind == "iid":
        return _iid
    if kind == "major":
        return _major
    name, _, argument = kind.partition(":")
    if name != "dirichlet":
        raise InputError(f"unknown split {kind!r}; use iid, dirichlet:ALPHA or major")
    try:
        alpha = float(argument)
    except ValueError:
        alpha = math.nan
    if not 0 < alpha < math.inf:
        raise InputError(f"the split {kind!r} needs a positive number after the colon, as in dirichlet:0.1")
    return partial(_dirichlet, alpha)


def _iid(counts: Counts, ranks: int, size: int, rng: np.random.Generator) -> Counts:
    return np.zeros((ranks, len(counts)), np.int64)


def _major(counts: Counts, ranks: int, size: int, rng: np.random.Generator) -> Counts:
    """Ranks in turn take ceil(classes / ranks) classes, cyclically, and get 40 % of each while it lasts."""
    promised = np.zeros((ranks, len(counts)), np.int64)
    each = math.ceil(len(counts) / ranks)
    for turn in range(ranks * each):
        rank, label = turn // each, turn % len(counts)
        left, room = counts[label] - promised[:, label].sum(), size - promised[rank].sum()
        promised[rank, label] += min(counts[label] * _MAJOR_PERCENT // 100, left, room)
    return promised


def _dirichlet(alpha: float, counts: Counts, ranks: int, size: int, rng: np.random.Generator) -> Counts:
    """Each rank draws its class mix from Dirichlet(alpha), as in Hsu et al., arXiv 1909.06335.

    The mixes together ask for more of some classes than exists, so rows and columns are rescaled in turn
    (Sinkhorn) until the shards are equal and every class is used up.
    """
    # Gamma(a) = Gamma(a + 1) * U^(1/a), in logarithms because a small alpha underflows to zero.
    shape = (ranks, len(counts))
    logs = np.log(rng.gamma(alpha + 1, size=shape)) - rng.exponential(size=shape) / max(alpha, 1e-100)
    wanted = np.exp(np.maximum(logs - logs.max(axis=1, keepdims=True), _SMALLEST_LOG_WEIGHT))
    for _ in range(_SCALING_PASSES):
        wanted *= counts / wanted.sum(axis=0)
        wanted *= size / wanted.sum(axis=1, keepdims=True)
        if (wanted.sum(axis=0) < counts + 0.5).all():
            break
    wanted *= np.minimum(1, counts / wanted.sum(axis=0))
    return _round_within(wanted, size, counts)


def _round_within(wanted: NDArray[np.float64], size: int, counts: Counts) -> Counts:
    """Round down, then up by largest remainder while the rank has room and the class has samples."""
    # Hosts differ in the last bit of exp and log, and all of them must arrive at the same shards.
    wanted = wanted.round(6)
    promised = wanted.astype(np.int64)
    room, left = size - promised.sum(axis=1), counts - promised.sum(axis=0)
    remainders = (wanted - promised).ravel()
    for cell in np.argsort(-remainders, kind="stable")[: np.count_nonzero(remainders)].tolist():
        rank, label = divmod(cell, len(counts))
        if room[rank] > 0 and left[label] > 0:
            promised[rank, label] += 1
            room[rank] -= 1
            left[label] -= 1
    return promised
