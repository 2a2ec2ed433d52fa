"""What the engine does just before and after an optimizer's step."""

from collections.abc import Sequence

import torch
from torch.optim import Optimizer

from decentsgd.algorithms import Step
from decentsgd.engine.all_ranks import AllRanks
from decentsgd.engine.events import Exchanged
from decentsgd.engine.optimizers import Optimizers, held_by
from decentsgd.engine.overwrites import Overwrites
from decentsgd.engine.plan import OPTIMIZER_HOOKS
from decentsgd.engine.sliced_model import SlicedModel
from decentsgd.errors import InputError


class OptimizerHooks:
    def __init__(self, model: SlicedModel, given: Sequence[Optimizer]) -> None:
        self._model, self._step = model, 0
        rule = model.exchange.rule
        self.optimizers = Optimizers(given, model.module, self, rule.uses_rates)
        #: None where an overwrite could do no harm: nothing is remembered, and nothing is in flight.
        watches = model.plan.overlap or rule._has_own("after_overwrite")
        self.overwrites = Overwrites(model.flat) if watches else None
        self._noted = model.flat.slots, set[int]()  # the trainable parameters seen under this layout
        self._averaged: set[str] = set()  # the parameters whose gradients are common already
        self._has_averaged = False

    def begin_step(self, number: int) -> None:
        self._step, self._has_averaged = number, False
        self.optimizers.reset()

    def overwritten(self, in_step: bool, learn: bool = False) -> bool:
        """In a step, only an optimizer's hooks can tell the training that came before from an overwrite."""
        if self.overwrites is None or (in_step and not any(self.optimizers)):
            return False
        return self.overwrites.happened(learn)

    def mark(self) -> None:
        if self.overwrites:
            self.overwrites.mark(self._model.flat)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        self._note_trainable(optimizer)
        self.average_gradients(optimizer)
        if self.overwrites:
            self.overwrites.before_optimizer_step()
        self._call_rule("before_optimizer_step", optimizer)

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        self._averaged.clear()
        self._call_rule("after_optimizer_step", optimizer)
        if self.overwrites:
            self.overwrites.after_optimizer_step()

    def average_gradients(self, optimizer: Optimizer) -> None:
        """For a method that meets over the gradients. A call before clipping spares the one in the step."""
        model, exchange = self._model, self._model.exchange
        if not (isinstance(exchange, AllRanks) and exchange.on_gradients):
            return
        held = {id(parameter) for parameter in held_by(optimizer) if parameter.requires_grad}
        names = {name for name, p in model.module.named_parameters() if id(p) in held} - self._averaged
        with model.current(), self.optimizers.gradients(model.flat, names) as gradients:
            model.nodes.pool_(gradients, what := f"in step {self._step}")
            for part in model.slices:
                gradient, report = part.of(gradients), Exchanged(self._step, trips=exchange.trips)
                with model.events.blocking(report, gradient.device):
                    report.bytes = exchange.average_gradients(gradient, part, self._step, names)
            model.nodes.spread_(gradients, what)
        self._averaged |= names
        self._has_averaged = True

    def require_common_gradients(self) -> None:
        if self._model.exchange.on_gradients and self._model.flat.slots and not self._has_averaged:
            raise InputError(
                "at a period of 1 this method averages the gradients inside optimizer.step(), but no "
                f"optimizer stepped before step {self._step}; with a GradScaler or join(), give it a longer "
                "period"
            )

    def take_no_gradient(self) -> None:
        """For a rank that has run out of data. A rule that tracks gradients must not go on with its last."""
        model, rule = self._model, self._model.exchange.rule
        if any(map(rule._has_own, OPTIMIZER_HOOKS)):
            with model.current():
                for part in model.slices:
                    x, rates = part.of(model.buffers), self.optimizers.rates(model.flat, part)
                    step = Step(self._step, part.state, rates, gradient=torch.zeros_like(x))
                    rule.before_optimizer_step(x, step)
                    rule.after_optimizer_step(x, step)

    def _note_trainable(self, optimizer: Optimizer) -> None:
        """A GAN unfreezes each network only for its own step, so `Gossip.step` may never see it trainable."""
        trainable = {id(parameter) for parameter in held_by(optimizer) if parameter.requires_grad}
        if self._noted[0] is not self._model.flat.slots:
            self._noted = self._model.flat.slots, set()
        if new := trainable - self._noted[1]:
            self._model.trained.update(n for n, p in self._model.module.named_parameters() if id(p) in new)
            self._noted[1].update(new)

    def _call_rule(self, hook: str, optimizer: Optimizer) -> None:
        model, rule = self._model, self._model.exchange.rule
        if rule._has_own(hook):
            with model.current(), self.optimizers.gradients(model.flat) as gradients:
                for part in model.slices:
                    rates = self.optimizers.rates(model.flat, part, optimizer)
                    step = Step(self._step, part.state, rates, gradient=part.of(gradients))
                    getattr(rule, hook)(part.of(model.buffers), step)
