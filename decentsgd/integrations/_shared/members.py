"""A framework's process as a member of a job whose ranks come and go.

The framework takes the process for a job of one rank. Only its Gossip reaches the others.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from decentsgd.gossip import Gossip
from decentsgd.integrations._shared.requests import LAG_STEPS


class Member(Gossip):
    """`facts` are the framework's settings, by name, that all members must share."""

    def __init__(self, *arguments: Any, facts: Mapping[str, Any], **options: Any) -> None:
        self._facts = {name: str(value) for name, value in facts.items()}
        super().__init__(*arguments, **options)


class MemberRequests:
    """Requests to log, evaluate, save or stop, which members compare at steps that all know beforehand."""

    bytes_sent = 0

    def __init__(self, gossip: Gossip, periods: Sequence[int], last_step: int) -> None:
        """`periods` are those, in steps, of what all members ask for."""
        self._gossip, self._periods, self._last_step = gossip, (*periods, LAG_STEPS), last_step
        self._waiting, self._granted, self._settled_step = 0, 0, -1

    def settle(self, asked: int, meeting: bool = False) -> int:
        """What all members do now. A rank whose own epoch ends may call it once more than the others."""
        step = self._gossip.steps
        due = step in (1, self._last_step) or any(step % period == 0 for period in self._periods)
        if meeting or (due and step != self._settled_step):
            self._granted = reduce(or_, self._gossip.gather(self._waiting | asked))
            self._waiting, self._settled_step = 0, step
            return self._granted
        standing = asked & self._granted if step == self._settled_step else 0  # such as the request to stop
        self._waiting |= asked & ~standing
        return standing


class ShardSampler(Sampler[int]):
    """Passes over this member's shard in random orders, and takes another shard when members change.

    It is as long as the whole data set, so that an epoch's length does not depend on the members.
    """

    gossip: Gossip

    def __init__(self, examples: int, seed: int) -> None:
        self._examples, self._seed = examples, seed

    def __len__(self) -> int:
        return self._examples

    def __iter__(self) -> Iterator[int]:
        shard, left = None, list[int]()
        for drawn in range(self._examples):
            if shard != self.gossip.shard or not left:
                shard = index, count = self.gossip.shard
                rng = np.random.default_rng([self._seed, self.gossip.steps, drawn, index])
                left = rng.permutation(np.arange(index % self._examples, self._examples, count)).tolist()
            yield left.pop()
