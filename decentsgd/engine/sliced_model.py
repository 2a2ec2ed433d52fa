"""The user's model as flat slices, each with the rule's state, whatever the user does to the model."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from decentsgd.algorithms import Everyone
from decentsgd.engine import averaging
from decentsgd.engine.events import Events, Sent
from decentsgd.engine.exchange import Exchange
from decentsgd.engine.loop import Loop
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.plan import Plan
from decentsgd.engine.slices import Slice

_CHANGED = "to cast, unfreeze or add the same parameters before the same step"


class SlicedModel:
    """Holds the buffers, the slices and their loop. All ranks construct it together, as they do `Engine`."""

    def __init__(
        self, module: nn.Module, nodes: Nodes, plan: Plan, exchange: Exchange, events: Events, equal: bool
    ) -> None:
        self.module, self.nodes, self.plan = module, nodes, plan
        self.exchange, self.events = exchange, events
        #: The parameters that have been trainable. They stay in the slices while they are frozen.
        self.trained: set[str] = set()
        with plain_tensors():
            self._lay_out()
            with self.flat.current():
                self.start_states(self.buffers if equal else None, "at start-up")

    @property
    def buffers(self) -> list[Tensor]:
        return self.flat.parameters

    @contextmanager
    def current(self) -> Iterator[None]:
        """Inside, the buffers are the model. If the user has changed its layout, entering is collective."""
        with plain_tensors():
            in_place = self.flat.in_place()
            if not (in_place or self.flat.fits()):
                self._lay_out_again()
            with self.flat.current(in_place):
                yield

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Report what the block sends. Exchanges in flight report their own bytes, so they end first."""
        self.loop.wait()
        channels = {self.nodes.channel, self.nodes.holders}
        before = sum(each.bytes_sent for each in channels)
        yield
        self.events.emit(Sent(sum(each.bytes_sent for each in channels) - before))

    def take_trained(self, names: Collection[str]) -> None:
        """Hold the frozen parameters that a saved state holds, and no others. A change is collective."""
        if names and set(names) <= dict(self.module.named_parameters()).keys():
            self.trained.clear()
            self.trained.update(names)
        with self.current():
            self.trained.update(slot.name for slot in self.flat.slots)

    def everyone(self, part: Slice, lasts: bool, what: str) -> Everyone:
        return Everyone(part.state, lasts, self.nodes.channel, what, self.nodes.carriers(part.stripe))

    def start_states(self, common: Sequence[Tensor] | None, what: str) -> None:
        """A rule is promised a point that all ranks share. Without `common`, that is their exact mean."""
        rule, topology = self.exchange.rule, self.exchange.topology
        for part in self.slices:
            x = part.of(common or self.buffers)
            if common is None and rule._has_own("initial_state"):
                x = self.everyone(part, True, what).mean_(x.clone())
            part.state = rule.initial_state(x, topology is None or topology.schedule.constant)

    def release(self) -> None:
        """Add what is in flight to the parameters that are still there, and give them ordinary memory."""
        if (changes := self.loop.changes()) or (self.nodes.place() and not self.flat.fits()):
            buffers = [torch.zeros_like(x) for x in self.buffers]
            for part, change in changes:
                part.of(buffers).add_(change)
            self.nodes.spread_(buffers, "to take in a changed model")
            self.flat.add_to_model(buffers)
        self.loop.close()
        self.flat.release()

    def _lay_out(self) -> None:
        self.flat = self.nodes.flatten(self.module, self.exchange.allocate, self.trained)
        self.trained.update(slot.name for slot in self.flat.slots)
        self.slices = self.nodes.carried(self.exchange.prepare(self.flat.slots, self.buffers))
        self.loop = Loop(self.exchange, self.buffers, self.slices, self.plan.steps_in_flight, self.events)

    def _lay_out_again(self) -> None:
        self.release()
        thetas = self._thetas()
        self.nodes.require_same_model(self.module, _CHANGED, self.trained)
        self._lay_out()
        with self.flat.current(), self.counting():
            self.start_states(self._common_point(thetas), _CHANGED)

    def _thetas(self) -> dict[str, Tensor] | None:
        """The common model that a method without a graph keeps, by parameter."""
        if self.plan.gossips or not self.plan.rule._has_own("initial_state"):
            return None
        buffers = [torch.zeros_like(x) for x in self.buffers]
        for part in self.slices:
            part.of(buffers).copy_(part.state["theta"])
        self.nodes.spread_(buffers, _CHANGED)
        return {slot.name: slot.view(buffers) for slot in self.flat.slots}

    def _common_point(self, thetas: dict[str, Tensor] | None) -> list[Tensor] | None:
        """For a new layout, at the fewest bytes. Outer momentum and drift correction need none."""
        if thetas is None:
            return None if self.plan.rule._has_own("initial_state") else self.buffers
        buffers, new = [x.clone() for x in self.buffers], []
        for slot in self.flat.slots:
            if slot.name in thetas and thetas[slot.name].shape == slot.shape:
                slot.view(buffers).copy_(thetas[slot.name])
            else:
                new.append(slot.view(buffers))
        averaging.mean_(new, self.nodes.holders, _CHANGED)
        return buffers


@contextmanager
def plain_tensors() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
