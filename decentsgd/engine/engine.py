"""Runs an update rule on the slices of a model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.algorithms import Algorithm, Everyone, Step
from decentsgd.engine import averaging
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.optimizers import OptimizerWatch, Rates
from decentsgd.engine.overlapped import Overlapped
from decentsgd.engine.rounds import RoundRunner, Turn
from decentsgd.engine.settings import OPTIMIZER_HOOKS, Settings, needs_optimizer
from decentsgd.engine.sketch import sketch
from decentsgd.engine.slices import Slice
from decentsgd.engine.streamed import Streamed
from decentsgd.engine.timing import Blocking
from decentsgd.engine.topology import Topology
from decentsgd.exchange.mixer import Mixer
from decentsgd.exchange.wires import build_wire


class Engine:
    """Collective to construct. `equal` says whether all ranks hold the same parameters."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer],
        nodes: Nodes,
        settings: Settings,
        topology: Topology,
        equal: bool,
    ) -> None:
        self.steps = 0
        self._model, self.nodes, self._settings, self._topology = model, nodes, settings, topology
        self._channel = nodes.channel
        in_place = not settings.overlap and nodes.place() is None
        self.mixer = Mixer(nodes.channel, build_wire(settings.wire), settings.piece_bytes, in_place)
        self._runner = RoundRunner(
            settings.wrapped_rule(), self.mixer, nodes, settings.seed, settings.relaxation
        )
        hooked = any(map(self.rule._has_own, ("before_rounds", "after_rounds")))
        self._in_every_step = hooked or settings.streams or nodes.diverges
        self._watch = None
        with _plain_tensors():
            self._lay_out(equal, "at start-up")
        if settings.lr_factor != 1 or needs_optimizer(self.rule):
            self._watch = OptimizerWatch(optimizers, model, settings.lr_factor, self._around_optimizer)
            self._watch.locate(self.flat, self.slices)

    @property
    def rule(self) -> Algorithm:
        """The user's rule, inside those that the settings add."""
        return self._runner.rule

    def step(self, loss: float | Tensor | None) -> None:
        t, every = self.steps, self._settings.average_every
        what = f"in step {t}"
        if loss is not None and self._settings.rule.uses_loss:
            loss = self.nodes.pooled_loss(loss, what)
        if every is not None and (t + 1) % every == 0:
            with self._as_one_node(what):
                self.timing.finish()
                self.require_finite(what)
                for part in self.slices:
                    step = Step(t, part.state, self._rates(part), averages=True)
                    self.timing.run_now(Turn(part, (), step, None), self._average_in_step)
        elif self._in_every_step or self._topology.links_at(t):
            with self._as_one_node(what):
                self.timing.step(t, [self._turn(part, t, loss) for part in self.slices])
        if self._watch is not None:
            self._watch.reset()
        self.steps += 1

    def take_no_gradient(self) -> None:
        """For a rank that has run out of data. A rule that tracks gradients must not go on with its last."""
        if self._watch is not None and any(map(self.rule._has_own, OPTIMIZER_HOOKS)):
            with self.current():
                for part in self.slices:
                    x = part.of(self.flat.parameters)
                    step = Step(
                        self.steps, part.state, self._watch.rates(part, True), gradient=torch.zeros_like(x)
                    )
                    self.rule.before_optimizer_step(x, step)
                    self.rule.after_optimizer_step(x, step)

    def highest_rate(self) -> float:
        return 0.0 if self._watch is None else self._watch.highest_rate()

    def finish(self) -> None:
        with self._as_one_node("to finish"):
            self.timing.finish()

    def average(self, lasts: bool) -> None:
        """Set the parameters to the rule's exact average of them, with whatever is in flight added."""
        with self._as_one_node(what := "to average the model"):
            for part, change in self.timing.changes():
                part.of(self.flat.parameters).add_(change)
            self.require_finite(what)
            for part in self.slices:
                self.rule.exact_average(part.of(self.flat.parameters), self._everyone(part, lasts, what))

    def disagreement(self, exact: bool) -> float:
        """The mean over nodes of the squared distance to their mean."""
        channel, nodes = self._channel, self.nodes
        with self.current():
            self.timing.changes()
            before, mine = channel.bytes_sent, 0.0
            for stripe in sorted({part.stripe for part in self.slices}):
                values = [part.of(self.flat.parameters) for part in self.slices if part.stripe == stripe]
                mine += averaging.distance(
                    values if exact else [sketch(values)], channel, nodes.carriers(stripe)
                )
            self.mixer.bytes_sent += channel.bytes_sent - before
        totals = channel.gather(mine, averaging.MEASURING)
        return sum(totals.values()) / (nodes.count if nodes.place() else len(totals))

    def restart(self, values: Sequence[Tensor], steps: int, bytes_sent: int, equal: bool, what: str) -> None:
        """Go on from these flat parameters, with nothing in flight and the rule's first state. Collective.

        Only the values in this rank's slices count.
        """
        self.timing.finish()
        self.steps, self.mixer.bytes_sent = steps, bytes_sent
        self.mixer.checks.not_finite.clear()
        for x, value in zip(self.flat.parameters, values, strict=True):
            x.copy_(value)
        self.nodes.spread_(self.flat.parameters, what)
        for part in self.slices:
            part.state = self._first_state(part, equal, what)

    def require_finite(self, what: str) -> None:
        averaging.require_finite({"parameters": self.flat.parameters}, self._channel, what)

    def follow_deaths(self) -> None:
        """Plan again for the ranks that are left."""
        self.timing.changes()
        self._topology.replan()
        self._runner.rule = self._settings.fitted_to(self._topology.schedule).wrapped_rule()
        if self.rule._has_own("after_deaths"):
            with self.current():
                self.timing.finish()
                for part in self.slices:
                    everyone = self._everyone(part, True, "after a death")
                    self.rule.after_deaths(part.of(self.flat.parameters), everyone)

    @contextmanager
    def current(self) -> Iterator[None]:
        """Inside, the flat buffers are the model, whatever the user has done to it.

        If the user has changed its layout, entering is collective.
        """
        with _plain_tensors():
            in_place = self.flat.in_place()
            if not (in_place or self.flat.fits()):
                self._lay_out_again()
            with self.flat.current(in_place):
                yield

    def close(self) -> None:
        with _plain_tensors():
            if self.flat.fits():
                self.finish()
            else:
                self._hand_over_changes()
            self.flat.release()
        self.timing.close()
        self.mixer.close()
        if self._watch is not None:
            self._watch.close()
        del self.flat, self.slices, self.timing, self._watch, self._runner

    @contextmanager
    def _as_one_node(self, what: str) -> Iterator[None]:
        """As `current`, and what the block does to this rank's slices is done to its whole site's model."""
        with self.current():
            self.nodes.pool_(self.flat.parameters, what)
            yield
            self.nodes.spread_(self.flat.parameters, what)

    def _everyone(self, part: Slice, lasts: bool, what: str) -> Everyone:
        return Everyone(part.state, lasts, self._channel, what, self.nodes.carriers(part.stripe))

    def _turn(self, part: Slice, t: int, loss: float | Tensor | None) -> Turn:
        links = self._topology.links_at(t + part.lead, self.nodes.carriers(part.stripe))
        # Reading a tensor waits for its device, so only a step that talks does.
        value = (
            None if loss is None or not links else float(loss.detach() if isinstance(loss, Tensor) else loss)
        )
        return Turn(part, links, Step(t, part.state, self._rates(part), len(links)), value)

    def _rates(self, part: Slice) -> Rates:
        return self._watch.rates(part, True) if self._watch is not None and self.rule.uses_rates else []

    def _average_in_step(self, x: Tensor, turn: Turn) -> None:
        before = self._channel.bytes_sent
        self.rule.exact_average(x, self._everyone(turn.slice, True, f"in step {self.steps}"))
        self.mixer.bytes_sent += self._channel.bytes_sent - before

    def _around_optimizer(self, before: bool) -> None:
        name = OPTIMIZER_HOOKS[not before]
        if self._watch is not None and self.rule._has_own(name):
            with self.current(), self._watch.gradients() as gradients:
                for part in self.slices:
                    step = Step(
                        self.steps, part.state, self._watch.rates(part, False), gradient=part.of(gradients)
                    )
                    getattr(self.rule, name)(part.of(self.flat.parameters), step)

    def _lay_out(self, equal: bool, what: str) -> None:
        settings, runner = self._settings, self._runner
        self.flat = self.nodes.flatten(self._model, self.mixer.allocate)
        buffers = self.flat.parameters
        self.mixer.prepare(buffers)
        self.slices = self.nodes.carried(settings.slices(self.flat.slots))
        self.timing = Blocking(runner, buffers, self.slices)
        if settings.streams:
            self.timing = Streamed(runner, buffers, self.slices, self.mixer.worker(), settings.delay or 1)
        elif settings.overlap:
            self.timing = Overlapped(runner, buffers, self.slices, self.mixer.worker())
        with self.flat.current():
            for part in self.slices:
                part.state = self._first_state(part, equal, what)

    def _first_state(self, part: Slice, equal: bool, what: str) -> dict[str, Any]:
        x = part.of(self.flat.parameters)
        if not equal and self.rule._has_own("initial_state"):  # it is promised a common point
            x = self._everyone(part, True, what).mean_(x.clone())
        return self.rule.initial_state(x, self._topology.schedule.constant)

    def _lay_out_again(self) -> None:
        self._hand_over_changes()
        self.timing.close()
        self.flat.release()
        what = "to cast, freeze, unfreeze or add the same parameters before the same step"
        self.nodes.require_same_model(self._model, what)
        self._lay_out(False, what)
        if self._watch is not None:
            self._watch.locate(self.flat, self.slices)

    def _hand_over_changes(self) -> None:
        """Add what is in flight to those parameters that are still there, wherever they lie now."""
        if not ((changes := self.timing.changes()) or self.nodes.place()):
            return
        buffers = [torch.zeros_like(x) for x in self.flat.parameters]
        for part, change in changes:
            part.of(buffers).add_(change)
        self.nodes.spread_(buffers, "to take in a changed model")
        self.flat.add_to_model(buffers)


@contextmanager
def _plain_tensors() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
