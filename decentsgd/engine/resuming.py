"""Going on from a job's saved states on other ranks, or with other options.

ranks    options    parameters                              the rule's state
same     same       each rank's own                         kept
same     other      its own, plus what was in flight        kept where it still holds
other    any        the exact mean of those                 reset

Ranks are the same only if each has its state, and is in the same place of the same site.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

from decentsgd.algorithms import Everyone, GradientTracking, PushSum, identity
from decentsgd.engine import saving
from decentsgd.engine.engine import Engine
from decentsgd.engine.saved_states import WHAT, Found, Job, State, distribute
from decentsgd.engine.sliced_model import plain_tensors
from decentsgd.engine.slices import Slice
from decentsgd.errors import InputError
from decentsgd.formatting import counted, listed, name_ranks

T = TypeVar("T")

#: Rules whose state says nothing about who talks to whom.
_ON_ANY_SCHEDULE = (PushSum, GradientTracking)
#: The entries of a slice's state that are not the rule's own.
_WRAPPERS = {"_drift": "the drift correction", "_outer": "the outer momentum"}
_RULE = "the rule's state"
_OPTION_WORDS = {
    "outer": "outer step",
    "drift": "drift gain",
    "relaxation": "factor on the weights",
}


@dataclass
class _Sums:
    """Of the states that one rank has taken."""

    #: What each slice gives to the rule's exact average. Push-sum weighs it by its mass.
    terms: list[Tensor] = field(default_factory=list)
    #: The models as they are. Their plain mean serves when some ranks' terms are missing.
    models: list[Tensor] = field(default_factory=list)
    count: int = 0
    bytes_sent: int = 0


class Resumption:
    """One call of `Gossip.resume`. Its methods are collective."""

    def __init__(self, engine: Engine) -> None:
        self._channel, self._plan, self._engine = engine.nodes.channel, engine.plan, engine

    def take_up(self, states: State | Iterable[State]) -> str:
        """Returns what was kept and what was reset. Refused states change nothing."""
        site, own, sums = self._engine.nodes.place(), list[State](), _Sums()

        def take(state: State, is_own: bool) -> None:
            saving.require_model(state, self._engine)  # only here, since shards differ in their shapes
            if is_own:
                own.append(state)
            else:
                self._add(state, sums)

        def begin(job: Job) -> None:
            nonlocal own, sums
            own, sums = [], _Sums()
            self._engine.model.take_trained(job.trained)

        with plain_tensors():
            found = distribute(states, self._channel, site, self._checked, take, begin)
        with self._engine.model.current():
            if not all(self._heard(bool(own) and own[0].get("site") == site)):
                for state in own:
                    self._add(state, sums)
                said = self._start_from_mean(sums, found)
            elif self._loads(own[0]):
                said = f"resumed exactly after step {found.job.steps}: all was kept"
            else:
                said = self._go_on_with_own(own[0])
        if found.missing:
            said += f"; there was no state of that step for {name_ranks(found.missing)}"
        if found.outdated:
            said += f"; what {name_ranks(found.outdated)} saved at an earlier step was left out"
        return said

    def _checked(self, state: Any) -> State:
        state = saving.readable(state)
        rule, saved = self._plan.rule, state["options"]["algorithm"]
        # Giving or dropping `traffic` switches between these two, and neither has a state that must be kept.
        switched = all(each.partition("(")[0] in ("Mix", "Mean") for each in (saved, identity.describe(rule)))
        if not (identity.matches(rule, saved) or switched or state.get("replaced")):
            raise InputError(
                f"the state was saved with algorithm {saved}, but this Gossip has {identity.describe(rule)}; "
                "to change the rule, load each rank's model and start a Gossip with broadcast=False"
            )
        if (then := _sharding(state.get("site"))) != (now := _sharding(self._engine.nodes.place())):
            raise InputError(
                f"the model was saved {then}, but is now {now}; shard it as it was, or let the old job call "
                "average() and save the whole model"
            )
        return state

    def _loads(self, state: State) -> bool:
        try:
            self._channel.together(lambda: saving.load(state, self._engine), WHAT)
        except InputError:
            return False
        return True

    def _add(self, state: State, sums: _Sums) -> None:
        buffers = self._landed(state)
        sums.terms, sums.models = (each or self._zeros(torch.float64) for each in (sums.terms, sums.models))
        sums.count += 1
        sums.bytes_sent = max(sums.bytes_sent, state["bytes_sent"])
        for total, x in zip(sums.models, buffers, strict=True):
            total.add_(x)
        for part in self._saved_slices(state):
            x = part.of(buffers)
            alone = _Alone(saving.copied(part.state, x.device), False, self._channel, WHAT)
            if not state.get("replaced"):  # the rule was another, whose average was the plain one
                self._plan.rule.exact_average(x, alone)
            part.of(sums.terms).add_(x)

    def _start_from_mean(self, sums: _Sums, found: Found) -> str:
        nodes, job = self._engine.nodes, found.job
        holders = nodes.holders
        if found.missing:
            totals, count, kind = sums.models, sum(holders.gather(sums.count, WHAT).values()), "state"
        else:  # the slices of a site's ranks together cover its model once
            totals, count, kind = sums.terms, job.sites or len(found.ranks), "site" if job.sites else "rank"
        totals = totals or self._zeros(torch.float64)
        for total in totals:
            holders.sum_(total, WHAT)
            total.div_(count)
        self._engine.restart(totals, job.steps, max(self._heard(sums.bytes_sent)), equal=True, what=WHAT)
        then = counted(count, kind)
        now = counted(len(self._channel.members), "rank")
        if nodes.place():
            now += f" in {counted(nodes.count, 'site')}"
        return (
            f"resumed after step {job.steps} from the exact mean of {then}, now on {now}: the step count "
            f"and the highest count of bytes were kept; {_RULE} was reset"
        )

    def _go_on_with_own(self, state: State) -> str:
        engine, before = self._engine, self._saved_slices(state)
        changed = saving.differences(state, engine)
        engine.restart(self._landed(state), state["steps"], state["bytes_sent"], equal=False, what=WHAT)
        keys = self._heard({key for part in before for key in part.state})  # a site's rank may carry nothing
        had, kept = {_WRAPPERS.get(key, _RULE) for each in keys for key in each}, set()
        same_cut = all(self._heard(_spans(before) == _spans(engine.model.slices)))
        if _RULE in had and same_cut and "algorithm" not in changed:
            if "schedule" not in changed and engine.exchange.topology is not None:
                engine.exchange.topology.restore(state["schedule"])  # the weights that the state was built on
            if "schedule" not in changed or isinstance(self._plan.rule, _ON_ANY_SCHEDULE):
                self._keep_rule(before)
                kept.add(_RULE)
        # The outer momentum is a way covered in one period, so it does not fit another. The drift
        # correction is a property of the rank's data.
        if _WRAPPERS["_drift"] in had and self._plan.drift and not state.get("replaced"):
            self._keep_drift(before)
            kept.add(_WRAPPERS["_drift"])

        other = listed(_OPTION_WORDS.get(name, name) for name in changed) or "cut of the model"
        flying = any(self._heard(bool(state["flights"])))
        landed = " (with what was in flight applied)" * flying
        own = listed([f"its own parameters{landed}", "its step count", "its count of bytes", *sorted(kept)])
        return (
            f"resumed after step {state['steps']} with another {other}: each rank kept {own}; "
            f"{listed(sorted(had - kept)) or 'nothing'} {'were' if len(had - kept) > 1 else 'was'} reset"
        )

    def _keep_rule(self, before: list[Slice]) -> None:
        for old, new in zip(before, self._engine.model.slices, strict=True):
            own = {key: value for key, value in old.state.items() if key not in _WRAPPERS}
            new.state |= saving.copied(own, new.of(self._engine.model.buffers).device)

    def _keep_drift(self, before: list[Slice]) -> None:
        corrections = self._zeros()
        for part in before:
            part.of(corrections).copy_(part.state["_drift"]["c"])
        model, for_rate_1 = self._engine.model, any("highest" not in part.state["_drift"] for part in before)
        for part in model.slices:
            own = part.state["_drift"]
            own["c"].copy_(part.of(corrections))
            for where, lr in self._engine.hooks.optimizers.rates(model.flat, part) if for_rate_1 else ():
                own["c"][where] *= lr

    def _landed(self, state: State) -> list[Tensor]:
        """The state's parameters as flat buffers, with what was in flight added. That keeps their sum."""
        buffers, parts = self._zeros(), self._saved_slices(state)
        for slot in self._engine.model.flat.slots:
            slot.view(buffers).copy_(state["parameters"][slot.name])
        for flight in state["flights"]:
            change = flight["values"] - (0 if flight["before"] is None else flight["before"])
            parts[flight["slice"]].of(buffers).add_(change.cpu())
        return buffers

    def _saved_slices(self, state: State) -> list[Slice]:
        """The first release had one for each buffer."""
        whole = [[buffer, 0, len(x), 0] for buffer, x in enumerate(self._engine.model.buffers)]
        cuts = zip(state.get("slices", whole), state["algorithm"], strict=True)
        return [
            Slice(index, buffer, start, stop, (), lead, state=saved)
            for index, ((buffer, start, stop, lead), saved) in enumerate(cuts)
        ]

    def _heard(self, value: T) -> Iterable[T]:
        return self._channel.gather(value, WHAT).values()

    def _zeros(self, dtype: torch.dtype | None = None) -> list[Tensor]:
        return [torch.zeros_like(x, dtype=dtype, device="cpu") for x in self._engine.model.buffers]


class _Alone(Everyone):
    """Leaves a rank's term of the exact average as the rule has prepared it."""

    def mean_(self, tensor: Tensor) -> Tensor:
        return tensor


def _sharding(site: dict[str, Any] | None) -> str:
    return f"in {counted(site['size'], 'shard')}" if site and site["sharded"] else "whole"


def _spans(slices: Iterable[Slice]) -> list[tuple[int, int, int]]:
    return [(part.buffer, part.start, part.stop) for part in slices]
