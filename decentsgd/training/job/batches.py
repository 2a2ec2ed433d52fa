"""Which examples a replica sees in each step, and with which random numbers.

All of it is a function of the seed, the epoch and the replica, so a checkpoint holds no generator's state.
"""

from __future__ import annotations

import dataclasses
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from decentsgd import data
from decentsgd.comm import devices
from decentsgd.data.tokens import TokenWindows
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
        _require_enough(len(labels), trainers)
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

    def epoch(self, epoch: int, replica: int, start: int = 0) -> Iterable[Deal]:
        """The steps of an epoch from `start` on. For a replica that does not train they have no batches."""
        if replica not in self._shards:
            return [Deal([], [], 0)] * (self.steps - start)
        size, group = self._options.batch_size, self._options.accumulate
        generator = np.random.default_rng([self._options.seed, epoch, replica])
        order = generator.permutation(self._shards[replica])
        batches = [order[first : first + size] for first in self._starts]
        augmentation, model = generator.integers(2**62, size=(2, len(batches))).tolist()
        return [
            Deal(batches[first : first + group], augmentation[first : first + group], model[first])
            for first in range(start * group, len(batches), group)
        ]


class TokenDealer(Dealer):
    """Deals the windows of token files, which are too many to list, so a step is worked out when it is due.

    Replicas that see the same files take turns along one shuffled walk through them, lap after lap. Where all
    see the same, an epoch is one lap.
    """

    def __init__(self, windows: TokenWindows, options: Options, trainers: Sequence[int]) -> None:
        if options.split != "iid":
            raise InputError(f"--split {options.split} cannot deal token files; give each host other files")
        _require_enough(windows.total, trainers)
        self._windows, self._options, self.trainers = windows, options, list(trainers)
        self._size = windows.total // len(trainers)
        self.smallest_batch = self._size % options.batch_size or options.batch_size
        self.steps = -(-self._size // (options.batch_size * options.accumulate))

    def epoch(self, epoch: int, replica: int, start: int = 0) -> Iterable[Deal]:
        if replica not in self.trainers:
            return itertools.repeat(Deal([], [], 0), self.steps - start)
        return self._deals(epoch, replica, start)

    def _deals(self, epoch: int, replica: int, start: int) -> Iterator[Deal]:
        seed, size, group = self._options.seed, self._options.batch_size, self._options.accumulate
        alike = [each for each in self.trainers if each not in self._windows.strangers]
        first = epoch * (self._windows.total * len(alike) // len(self.trainers)) + alike.index(replica)
        places = range(first, first + self._size * len(alike), len(alike))
        for step in range(start, self.steps):
            indices = self._windows.shuffled(places[step * size * group : (step + 1) * size * group], seed)
            batches = np.split(indices, range(size, len(indices), size))
            for_model = int(np.random.default_rng([seed, epoch, replica, step]).integers(2**62))
            yield Deal(batches, [0] * len(batches), for_model)


def dealer_for(work: Workload, options: Options, trainers: Sequence[int]) -> Dealer:
    """`trainers` must be hashable."""
    if trainers not in work.dealers:
        work.dealers[trainers] = (
            TokenDealer(work.train, options, trainers)
            if isinstance(work.train, TokenWindows)
            else Dealer(work.train.labels, options, trainers)
        )
    return work.dealers[trainers]


def _require_enough(examples: int, trainers: Sequence[int]) -> None:
    if examples < len(trainers):
        raise InputError(
            f"there are {examples} training examples, too few for {len(trainers)} replicas; use fewer ranks"
        )


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed what a model may draw from."""
    devices.seed_torch(seed, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)
