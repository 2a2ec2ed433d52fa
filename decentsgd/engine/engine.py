"""A step, an exact average and a change of members, on a model in slices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial

from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.algorithms import Algorithm, Step
from decentsgd.comm import timing
from decentsgd.engine import averaging
from decentsgd.engine.events import ENCODING, WAITING, Events, Exchanged, MembersChanged
from decentsgd.engine.exchange import Exchange
from decentsgd.engine.hooks import OptimizerHooks
from decentsgd.engine.masters import MasterWeights
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.plan import Plan
from decentsgd.engine.planner import require_stable_momentum
from decentsgd.engine.sketch import sketched
from decentsgd.engine.sliced_model import SlicedModel, plain_tensors
from decentsgd.engine.slices import Slice
from decentsgd.engine.stats import Counters


class Engine:
    """Runs a plan on a model. All ranks construct it together; `equal` says if their parameters are equal."""

    def __init__(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        nodes: Nodes,
        plan: Plan,
        exchange: Exchange,
        equal: bool,
    ) -> None:
        self.nodes, self.plan, self.exchange = nodes, plan, exchange
        self.steps = 0
        #: The ranks that take part. It changes only between steps, and on all of them alike.
        self.members = tuple(nodes.channel.members)
        self.counters = Counters()
        self.events = Events(self.counters.count)
        self.model = SlicedModel(module, nodes, plan, exchange, self.events, equal)
        self.hooks = OptimizerHooks(self.model, optimizers)
        self.masters = MasterWeights(module, self.hooks.optimizers)
        self._optimizers = list(map(id, optimizers))
        nodes.channel.from_first(
            lambda: require_stable_momentum(plan, nodes, exchange, optimizers),
            "at start-up",
            nodes.channel.patience,
        )
        acts_when_silent = any(map(self.rule._has_own, ("before_rounds", "after_rounds")))
        self._in_every_step = acts_when_silent or nodes.diverges or self.hooks.overwrites is not None
        self._around_exchanges = WAITING if nodes.place() else ENCODING  # a site's ranks wait for each other

    @property
    def rule(self) -> Algorithm:
        """The user's rule, inside those that the plan adds."""
        return self.exchange.rule

    def step(self, loss: float | Tensor | None) -> None:
        t, every = self.steps, self.plan.average_every
        what, self.events.step = f"in step {t}", t
        loss = loss.detach() if isinstance(loss, Tensor) else loss
        loss = loss if self.plan.gossips else None  # no meeting takes it, and reading it would wait for a GPU
        if loss is not None and self.plan.rule.uses_loss:
            loss = self.nodes.pooled_loss(loss, what)
        self.hooks.require_common_gradients()
        self._meet_new_optimizers()
        if every is not None and (t + 1) % every == 0:
            with self.events.phase(self._around_exchanges), self._changing(what, in_step=True):
                self._average_in_step(what)
        elif self._in_every_step or self.model.loop.is_due(t):
            with self.events.phase(self._around_exchanges), self._changing(what, in_step=True):
                self.model.loop.step(t, self._describe, loss)
        self.set_steps(t + 1)

    def set_steps(self, steps: int) -> None:
        self.steps = steps
        self.hooks.begin_step(steps)

    def finish(self) -> None:
        with self._changing("to finish"):
            self.model.loop.finish()

    def average(self, lasts: bool) -> None:
        """Set the parameters to the rule's exact average of them, with whatever is in flight added."""
        model, what = self.model, "to average the model"
        with self.events.phase("averaging"), self._changing(what) if lasts else self._as_one_node(what):
            for part, change in model.loop.changes():
                part.of(model.buffers).add_(change)
            averaging.require_finite({"parameters": model.buffers}, self.nodes.channel, what)
            for part in model.slices:
                self.rule.exact_average(part.of(model.buffers), model.everyone(part, lasts, what))
        averaging.mean_(self.masters.for_evaluation(), self.nodes.holders, what)

    def disagreement(self, exact: bool, counts: bool) -> float:
        """The mean over nodes of the squared distance to their mean. `counts`: its bytes are reported."""
        model, nodes, mine = self.model, self.nodes, 0.0
        with model.current(), model.counting() if counts else nullcontext():
            for stripe in sorted({part.stripe for part in model.slices}):
                values = [part.of(model.buffers) for part in model.slices if part.stripe == stripe]
                values = values if exact else sketched(values)
                mine += averaging.distance(values, nodes.channel, nodes.carriers(stripe))
        totals = nodes.channel.gather(mine, averaging.MEASURING)
        return sum(totals.values()) / (nodes.count if nodes.place() else len(totals))

    def restart(self, values: Sequence[Tensor], steps: int, bytes_sent: int, equal: bool, what: str) -> None:
        """Go on from these flat parameters, with nothing in flight and the rule's first state. Collective.

        Only the values in this rank's slices count.
        """
        model = self.model
        model.loop.discard()
        for x, value in zip(model.buffers, values, strict=True):
            x.copy_(value)
        self.nodes.spread_(model.buffers, what)
        model.start_states(model.buffers if equal else None, what)
        self.go_on_from(steps, bytes_sent)

    def go_on_from(self, steps: int, bytes_sent: int) -> None:
        """Call it once the parameters and the slices' states have been loaded."""
        self.set_steps(steps)
        self.counters.bytes_sent = bytes_sent
        self.exchange.checks.not_finite.clear()
        self.hooks.mark()

    def set_members(self, members: Sequence[int]) -> None:
        """Go on among these ranks. All of them call it before the same step."""
        model, what = self.model, "after a death"
        model.loop.wait()
        self.exchange.set_members(members)
        before, self.members = self.members, tuple(members)
        self.events.emit(MembersChanged(self.steps, before, self.members))
        if self.rule._has_own("after_deaths") and not set(before) <= set(members):
            with self._changing(what, in_step=True), model.counting():
                model.loop.finish()
                for part in model.slices:
                    self.rule.after_deaths(part.of(model.buffers), model.everyone(part, True, what))

    def close(self) -> None:
        with plain_tensors():
            if self.model.flat.fits():
                self.finish()
            self.model.release()
        self.exchange.close()
        self.hooks.optimizers.close()
        del self.model, self.hooks, self.masters

    @contextmanager
    def _as_one_node(self, what: str) -> Iterator[None]:
        """What the block does to this rank's slices is done to its whole site's model."""
        with self.model.current():
            self.nodes.pool_(self.model.buffers, what)
            yield
            self.nodes.spread_(self.model.buffers, what)

    @contextmanager
    def _changing(self, what: str, in_step: bool = False) -> Iterator[None]:
        """As `_as_one_node`, for a block whose changes last. It respects weights that the user wrote."""
        model = self.model
        with plain_tensors(), self.masters.following(), model.current():
            overwritten = self.hooks.overwritten(in_step, learn=True)
            self.nodes.pool_(model.buffers, what)
            if overwritten:
                model.loop.discard()
                for part in model.slices:
                    self.rule.after_overwrite(part.of(model.buffers), Step(self.steps, part.state))
            yield
            self.nodes.spread_(model.buffers, what)
            self.hooks.mark()

    def _meet_new_optimizers(self) -> None:
        self.masters.look()
        if (optimizers := list(map(id, self.hooks.optimizers))) != self._optimizers:
            require_stable_momentum(self.plan, self.nodes, self.exchange, self.hooks.optimizers)
            self._optimizers = optimizers

    def _describe(self, part: Slice) -> Step:
        rates = self.hooks.optimizers.rates(self.model.flat, part) if self.rule.uses_rates else []
        return Step(self.steps, part.state, rates)

    def _average_in_step(self, what: str) -> None:
        model = self.model
        model.loop.finish()
        with self.events.blocking(Exchanged(self.steps, trips=1)), timing.waiting_for_all():
            averaging.require_finite({"parameters": model.buffers}, self.nodes.channel, what)
        with model.counting():
            for part in model.slices:
                step, everyone = self._describe(part), model.everyone(part, True, what)
                step.averages = True
                self.rule.before_rounds(part.of(model.buffers), step)
                model.loop.average(part, step, partial(self.rule.exact_average, everyone=everyone))
