"""Runs an update rule on a model's flat buffers, at once or in the background."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from decentsgd.algorithms import Algorithm, Mix, Neighbours
from decentsgd.binding.agreement import describe_model, require_same
from decentsgd.binding.overlap import Overlap
from decentsgd.binding.route import Links
from decentsgd.binding.settings import Settings
from decentsgd.transport.channel import Channel
from decentsgd.transport.flat import FlatState
from decentsgd.transport.mixing import Mixer


class Engine:
    """Collective to construct, from a model that is the same on all ranks."""

    def __init__(self, model: nn.Module, channel: Channel, settings: Settings, constant: bool) -> None:
        self._model = model
        self._channel = channel
        self._settings = settings
        self._constant = constant
        self.mixer = Mixer(channel, settings.wire_dtype, settings.piece_bytes, not settings.overlap)
        self._lay_out()
        self.states = [settings.rule.initial_state(x, constant) for x in self.flat.parameters]

    def run(self, rounds: Sequence[Links], step: int, loss: float | None) -> None:
        if self._overlap is None:
            self._update(self.flat.parameters, rounds, step, loss)
        else:
            self._overlap.restart(lambda snapshots: self._correct(snapshots, rounds, step, loss))

    def correction(self) -> list[Tensor] | None:
        """Wait for the exchange in flight, without applying it."""
        return None if self._overlap is None else self._overlap.correction()

    def finish(self) -> None:
        if self._overlap is not None:
            self._overlap.finish()

    def restore(self, states: list[dict[str, Any]], correction: list[Tensor] | None) -> None:
        if self._overlap is not None:
            self._overlap.restore(correction)
        self.states = states

    def follow_model(self) -> None:
        """Take in replaced parameters. If their layout has changed, this is collective."""
        if self.flat.adopt():
            return
        if (correction := self.correction()) is not None:
            tensors = dict(self._model.named_parameters())
            for slot in {(slot.buffer, slot.offset): slot for slot in self.flat.slots}.values():
                if slot.name in tensors and tensors[slot.name].shape == slot.shape:
                    tensors[slot.name].add_(slot.view(correction).to(tensors[slot.name]))
        self.close()
        what = "to cast, freeze or unfreeze the same parameters before the same step"
        require_same(self._channel, self._channel.together(lambda: describe_model(self._model), what), what)
        self._lay_out()
        rule, self.states = self._settings.rule, []
        for x in self.flat.parameters:
            if (
                type(rule).initial_state is not Algorithm.initial_state
            ):  # it starts again, from a common point
                self._channel.mean_(x := x.clone(), what)
            self.states.append(rule.initial_state(x, self._constant))

    def close(self) -> None:
        if self._overlap is not None:
            self._overlap.close()

    def _lay_out(self) -> None:
        self.flat = FlatState(self._model, self.mixer.allocate)
        self.mixer.prepare(self.flat.parameters)
        self._overlap = Overlap(self.flat.parameters) if self._settings.overlap else None
        self._work: list[Tensor] = []

    def _update(self, buffers: list[Tensor], rounds: Sequence[Links], step: int, loss: float | None) -> None:
        rank = self._channel.rank
        for number, (targets, weights, paired) in enumerate(rounds):
            for index, x in enumerate(buffers):
                seed = (self._settings.seed, step, number, index, rank)
                state, sizes = self.states[index], self.flat.sizes[index]
                neighbours = Neighbours(
                    rank, step, weights, targets, loss, state, sizes, self.mixer, paired, seed
                )
                self._settings.rule.update(x, neighbours)

    def _correct(
        self, snapshots: list[Tensor], rounds: Sequence[Links], step: int, loss: float | None
    ) -> Iterator[int]:
        """Replace each snapshot s by what the rule makes of s, minus s. Yields the lengths that are done."""
        if type(self._settings.rule) is Mix and len(rounds) == 1:  # the usual case needs no second copy
            for s in snapshots:
                yield from self.mixer.stream(
                    s, rounds[0].targets, rounds[0].weights, f"in step {step}", change=True
                )
            return
        self._work = self._work or [torch.empty_like(s) for s in snapshots]
        self._update([x.copy_(s) for x, s in zip(self._work, snapshots, strict=True)], rounds, step, loss)
        for x, s in zip(self._work, snapshots, strict=True):
            yield len(torch.sub(x, s, out=s))
