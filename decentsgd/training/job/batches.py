"""Which examples a replica sees in each step, and with which random numbers.

All of it is a function of the seed, the epoch and the replica, so a checkpoint holds no generator's state.
"""

from __future__ import annotations

import dataclasses
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from decentsgd import data
from decentsgd.comm import devices
from decentsgd.errors import InputError
from decentsgd.training.options.resolved import Options
from decentsgd.training.tasks.workload import Workload


class Deal(NamedTuple):
    """What one replica gets for one step."""

    batches: list[np.ndarray]
    augmentation_seeds: list[int]
    seed: int


class Dealer:
    """Deals a training set to the replicas that train. Every replica gets the same number of steps."""

    def __init__(self, labels: np.ndarray, options: Options, trainers: Sequence[int]) -> None:
        if len(labels) < len(trainers):
            raise InputError(
                f"there are {len(labels)} training examples, too few for {len(trainers)} "
                "replicas; use fewer ranks"
            )
        self._options = options
        self.trainers = list(trainers)
        if options.convex:  # an example is one step on one replica's function
            self._options = options = dataclasses.replace(options, batch_size=1)
            shards = np.split(np.arange(len(labels)), len(trainers))
        else:
            shards = data.split(labels, options.split, len(trainers), options.seed)
        self._shards = dict(zip(trainers, shards, strict=True))
        size = len(shards[0])
        # A last batch of one example is left out, because BatchNorm cannot train on it.
        lone_example = size > options.batch_size > 1 and size % options.batch_size == 1
        self._starts = range(0, size - lone_example, options.batch_size)
        self.smallest_batch = min(options.batch_size, size - self._starts[-1])
        self.steps = -(-len(self._starts) // options.accumulate)

    def epoch(self, epoch: int, replica: int) -> list[Deal]:
        """The steps of an epoch. For a replica that does not train they have no batches."""
        if replica not in self._shards:
            return [Deal([], [], 0)] * self.steps
        size, group = self._options.batch_size, self._options.accumulate
        generator = np.random.default_rng([self._options.seed, epoch, replica])
        order = generator.permutation(self._shards[replica])
        batches = [order[start : start + size] for start in self._starts]
        augmentation, model = generator.integers(2**62, size=(2, len(batches))).tolist()
        return [
            Deal(batches[first : first + group], augmentation[first : first + group], model[first])
            for first in range(0, len(batches), group)
        ]


def dealer_for(work: Workload, options: Options, trainers: range) -> Dealer:
    if trainers not in work.dealers:
        work.dealers[trainers] = Dealer(work.train.labels, options, trainers)
    return work.dealers[trainers]


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed what a model may draw from."""
    devices.seed_torch(seed, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)
