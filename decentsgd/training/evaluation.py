"""Test accuracy of a rank's own model, and of the averaged model with the work shared out."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch

from decentsgd.training.learners import Learner, count_correct
from decentsgd.training.options import Options

if TYPE_CHECKING:
    from decentsgd.data import Data
    from decentsgd.transport.channel import Channel

# Without gradients a batch this many times the training batch needs no more memory than that does.
BATCH_FACTOR = 4


@contextlib.contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """Afterwards each layer has its own mode again: a model may keep some frozen while it trains."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def own_correct(learner: Learner, data: Data, options: Options, indices: np.ndarray | None = None) -> int:
    """Right answers on the test examples `indices` (all by default). 0 on stages before the last."""
    if indices is None:
        indices = np.arange(len(data.test))
    size = BATCH_FACTOR * options.batch_size
    batches = [indices[start : start + size] for start in range(0, len(indices), size)]
    with evaluating(learner.module):
        examples = data.test.batches(batches, workers=options.workers)
        return sum(count_correct(learner.predict(x), y) for x, y in examples)


def shared_correct(learner: Learner, data: Data, options: Options, channel: Channel) -> int:
    """Right answers on the whole test set, of a model that all replicas hold. Collective.

    When a rank dies with its share uncounted, the others deal the test set out again.
    """
    replica_of = channel.gather(learner.replica, "before the evaluation")
    while True:
        replicas = sorted(set(replica_of.values()))
        share = np.array_split(np.arange(len(data.test)), len(replicas))[replicas.index(learner.replica)]
        counts = channel.gather(own_correct(learner, data, options, share), "in the evaluation")
        if counts.keys() == replica_of.keys():
            return sum(counts.values())
        replica_of = {rank: replica_of[rank] for rank in counts}
