"""Running a rule on one slice."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from decentsgd.algorithms import Algorithm, Neighbours, Step
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.slices import Slice
from decentsgd.engine.topology import Links
from decentsgd.exchange.links import Links as Trade
from decentsgd.exchange.mixer import Mixer
from decentsgd.exchange.scratch import Scratch


class Turn(NamedTuple):
    """What one slice does in one step."""

    slice: Slice
    links: Sequence[Links]
    step: Step
    loss: float | None


class RoundRunner:
    def __init__(self, rule: Algorithm, mixer: Mixer, nodes: Nodes, seed: int, relaxation: float) -> None:
        self.rule = rule
        self._mixer, self._nodes, self._seed, self._relaxation = mixer, nodes, seed, relaxation
        self._scratch = Scratch()

    def run(self, x: Tensor, turn: Turn) -> None:
        part, channel = turn.slice, self._nodes.channel
        size = len(self._nodes.carriers(part.stripe) or channel.members)
        for trade in self._trades(turn):
            self.rule.update(
                x, Neighbours(channel.rank, trade, x, turn.loss, part.state, part.sizes, self._mixer, size)
            )

    def change(self, snapshot: Tensor, turn: Turn) -> Iterator[int]:
        """Replace the snapshot by what the rounds would add to it. Yields the lengths that are done."""
        if len(turn.links) == 1 and _only_mixes(self.rule):  # the usual case needs no second copy
            (trade,) = self._trades(turn)
            yield from self._mixer.stream(snapshot, trade, change=True)
        else:
            self.run(x := self._scratch.get("work", snapshot).copy_(snapshot), turn)
            yield len(torch.sub(x, snapshot, out=snapshot))

    def _trades(self, turn: Turn) -> list[Trade]:
        t, trades = turn.step.number, []
        for number, (targets, weights, paired) in enumerate(turn.links):
            if self._relaxation != 1:
                weights = {peer: weight * self._relaxation for peer, weight in weights.items()}
            trades.append(Trade(targets, weights, paired, t, (self._seed, t, number, turn.slice.index)))
        return trades


def _only_mixes(rule: Algorithm) -> bool:
    """A subclass with an `update` of its own does not inherit this mark."""
    return getattr(rule.update, "only_mixes", False)
