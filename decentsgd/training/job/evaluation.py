"""The test metrics of a rank's own model, and of the averaged model with the work shared out."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from decentsgd.comm.agreement import Agreement
from decentsgd.data.samples import Samples
from decentsgd.engine.layout import trainable
from decentsgd.errors import Failure
from decentsgd.training.job.learners import Learner
from decentsgd.training.job.progress import added
from decentsgd.training.options.resolved import Options
from decentsgd.training.tasks.convex import Objective
from decentsgd.training.tasks.workload import evaluating

T = TypeVar("T")

# Without gradients a batch this many times the training batch needs no more memory than that does.
BATCH_FACTOR = 4
_BLOCK = 2**21  # values; it bounds the memory that a distance takes


def own_sums(
    learner: Learner, test: Samples, options: Options, indices: np.ndarray | None = None
) -> dict[str, float]:
    """The metrics' sums over the test examples `indices` (all by default). None on stages before the last."""
    if isinstance(test, Objective):
        return test.measure(learner.module)
    if indices is None:
        indices = np.arange(len(test))
    size = BATCH_FACTOR * options.batch_size
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    with evaluating(learner.module):
        examples = zip(test.batches(batches, workers=options.workers), batches, strict=True)
        return added(learner.measure(learner.predict(x), y, len(batch)) for (x, y), batch in examples)


def shared_sums(learner: Learner, test: Samples, options: Options, channel: Agreement) -> dict[str, float]:
    """The sums over the whole test set, for a model that all replicas hold. Collective.

    When a rank dies with its share uncounted, the others deal the test set out again.
    """
    if isinstance(test, Objective):
        sums = channel.from_first(lambda: own_sums(learner, test, options), "in the evaluation")
        if not math.isfinite(sums["loss"]):
            raise Failure(f"training diverged: the loss has overflowed. Try a --lr below {options.lr:g}")
        return sums

    def share_out(replica_of: dict[int, int]) -> dict[int, np.ndarray]:
        replicas = sorted(set(replica_of.values()))
        shares = dict(zip(replicas, np.array_split(np.arange(len(test)), len(replicas)), strict=True))
        return {rank: shares[replica] for rank, replica in replica_of.items()}

    while True:
        shares = condensed(channel, learner.replica, share_out, "before the evaluation")
        mine = own_sums(learner, test, options, shares[channel.rank])
        heard, sums = condensed(channel, mine, lambda s: (len(s), added(s.values())), "in the evaluation")
        if heard == len(shares):
            return sums


def parameters_of(learner: Learner) -> list[Tensor]:
    return [parameter.detach() for _, parameter in trainable(learner.module)]


def copy_of_mean(learner: Learner, stages: int, channel: Agreement) -> list[Tensor]:
    """The parameters, while all replicas hold the mean. Virtual ranks share one copy. Collective."""

    def copies(ranks: list[list[Tensor]]) -> list[list[Tensor]]:
        return [[tensor.to("cpu", copy=True) for tensor in stage] for stage in ranks[:stages]]

    if channel.group.in_one_process:
        return channel.group.combine(parameters_of(learner), copies, "in the evaluation")[
            channel.rank % stages
        ]
    return copies([parameters_of(learner)])[0]


def squared_distance(ours: Iterable[Tensor], theirs: Iterable[Tensor]) -> float:
    total = 0.0
    for one, other in zip(ours, theirs, strict=True):
        for x, y in zip(one.reshape(-1).split(_BLOCK), other.reshape(-1).split(_BLOCK), strict=True):
            difference = x.to("cpu", torch.promote_types(x.dtype, torch.float32)) - y
            total += difference.abs().double().square_().sum().item()
    return total


def condensed(channel: Agreement, value: Any, function: Callable[[dict[int, Any]], T], what: str) -> T:
    """`function` of all live ranks' values, by rank. Virtual ranks share one result; do not change it.

    Were each of them to work it out, the cost would grow with the square of their number.
    """
    if channel.group.in_one_process:
        return channel.group.combine(value, lambda values: function(dict(enumerate(values))), what)
    return function(channel.gather(value, what))
