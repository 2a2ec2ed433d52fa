"""Going on from a job's saved states on other ranks, or with other options.

ranks    options    parameters                              the rule's state
same     same       each rank's own                         kept
same     other      its own, plus what was in flight        kept where it still holds
other    any        the exact mean of those                 reset
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms import Everyone, GradientTracking, PushSum, identity
from decentsgd.comm.channel import Channel
from decentsgd.engine import saving
from decentsgd.engine.engine import Engine
from decentsgd.engine.handover import WHAT, State, each_once
from decentsgd.engine.itinerary import Itinerary
from decentsgd.engine.settings import Settings
from decentsgd.engine.slices import Slice
from decentsgd.errors import InputError
from decentsgd.formatting import counted, listed

#: Rules whose state says nothing about who talks to whom.
_ON_ANY_SCHEDULE = (PushSum, GradientTracking)
#: The entries of a slice's state that are not the rule's own.
_WRAPPERS = {"_drift": "the drift correction", "_outer": "the outer momentum"}
_RULE = "the rule's state"
_OPTION_WORDS = {"wire_dtype": "wire", "schedule": "schedule or budget", "outer": "outer step"}


class Resumption:
    """One call of `Gossip.resume`. Its methods are collective, and run inside `engine.current()`."""

    def __init__(self, channel: Channel, settings: Settings, itinerary: Itinerary, engine: Engine) -> None:
        self._channel, self._settings, self._itinerary, self._engine = channel, settings, itinerary, engine

    def take_up(self, states: State | Iterable[State]) -> str:
        """Returns what was kept and what was reset. Refused states change nothing."""
        own, totals = None, []

        def take(state: State, is_own: bool) -> None:
            nonlocal own, totals
            if is_own:
                own = state
            else:
                totals = totals or self._zeros(torch.float64)
                self._add_term(state, totals)

        job = each_once(states, self._channel, self._checked, take)
        if own is None:
            self._start_from_mean(totals or self._zeros(torch.float64), len(job.alive), job.steps)
            return (
                f"resumed after step {job.steps} from the exact mean of {counted(len(job.alive), 'rank')}, "
                f"now on {len(self._channel.members)}: the step count was kept; {_RULE} and the count of "
                "bytes were reset"
            )
        if self._loads(own):
            return f"resumed exactly after step {job.steps}: all was kept"
        return self._go_on_with_own(own)

    def _checked(self, state: Any) -> State:
        state = saving.readable(state)
        saving.require_model(state, self._engine)
        rule, saved = self._settings.rule, state["options"]["algorithm"]
        if not identity.matches(rule, saved):
            raise InputError(
                f"the state was saved with algorithm {saved}, but this Gossip has {identity.describe(rule)}; "
                "to change the rule, load each rank's model and start a Gossip with broadcast=False"
            )
        return state

    def _loads(self, state: State) -> bool:
        try:
            self._channel.together(
                lambda: saving.load(state, self._channel, self._settings, self._itinerary, self._engine), WHAT
            )
        except InputError:
            return False
        return True

    def _add_term(self, state: State, totals: list[Tensor]) -> None:
        """Add what this state gives to the mean. Under push-sum that is its model weighed by its mass."""
        buffers = self._landed(state)
        for part in self._saved_slices(state):
            x = part.of(buffers)
            self._settings.rule.exact_average(
                x, _Alone(saving.copied(part.state, x.device), False, self._channel, WHAT)
            )
            part.of(totals).add_(x)

    def _start_from_mean(self, totals: list[Tensor], count: int, steps: int) -> None:
        for total in totals:
            self._channel.sum_(total, WHAT)
            total.div_(count)
        self._engine.restart(totals, steps, 0, equal=True, what=WHAT)

    def _go_on_with_own(self, state: State) -> str:
        engine, before = self._engine, self._saved_slices(state)
        changed = saving.differences(state, self._settings, self._itinerary)
        engine.restart(self._landed(state), state["steps"], state["bytes_sent"], equal=False, what=WHAT)
        had = {_WRAPPERS.get(key, _RULE) for part in before for key in part.state}
        kept = set()
        if _RULE in had and _spans(before) == _spans(engine.slices):
            if "schedule" not in changed and state["schedule"] is not None:
                self._itinerary.restore(state["schedule"])  # the very weights that the state was built on
            if "schedule" not in changed or isinstance(self._settings.rule, _ON_ANY_SCHEDULE):
                self._keep_rule(before)
                kept.add(_RULE)
        # The outer momentum is a way covered in one period, so it does not fit another. The drift
        # correction is a property of the rank's data.
        if _WRAPPERS["_drift"] in had and self._settings.drift:
            self._keep_drift(before)
            kept.add(_WRAPPERS["_drift"])

        other = listed(_OPTION_WORDS.get(name, name) for name in changed) or "cut of the model"
        landed = " with what was in flight applied" * bool(state["correction"] or state.get("flights"))
        own = listed([f"its own parameters{landed}", "its counts of steps and bytes", *sorted(kept)])
        return (
            f"resumed after step {state['steps']} with another {other}: each rank kept {own}; "
            f"{listed(sorted(had - kept)) or 'nothing'} {'were' if len(had - kept) > 1 else 'was'} reset"
        )

    def _keep_rule(self, before: list[Slice]) -> None:
        for old, new in zip(before, self._engine.slices, strict=True):
            own = {key: value for key, value in old.state.items() if key not in _WRAPPERS}
            new.state |= saving.copied(own, new.of(self._engine.flat.parameters).device)

    def _keep_drift(self, before: list[Slice]) -> None:
        corrections = self._zeros()
        for part in before:
            part.of(corrections).copy_(part.state["_drift"]["c"])
        for part in self._engine.slices:
            part.state["_drift"]["c"].copy_(part.of(corrections))

    def _landed(self, state: State) -> list[Tensor]:
        """The state's parameters as flat buffers, with what was in flight added. That keeps their sum."""
        buffers, parts = self._zeros(), self._saved_slices(state)
        for slot in self._engine.flat.slots:
            slot.view(buffers).copy_(state["parameters"][slot.name])
        for x, correction in zip(buffers, state["correction"] or (), strict=False):
            x.add_(correction.cpu())
        for flight in state.get("flights", ()):
            parts[flight["slice"]].of(buffers).add_((flight["mixed"] - flight["snapshot"]).cpu())
        return buffers

    def _saved_slices(self, state: State) -> list[Slice]:
        """The first release had one for each buffer."""
        whole = [[buffer, 0, len(x), 0] for buffer, x in enumerate(self._engine.flat.parameters)]
        cuts = zip(state.get("slices", whole), state["algorithm"], strict=True)
        return [
            Slice(index, buffer, start, stop, (), lead, saved)
            for index, ((buffer, start, stop, lead), saved) in enumerate(cuts)
        ]

    def _zeros(self, dtype: torch.dtype | None = None) -> list[Tensor]:
        return [torch.zeros_like(x, dtype=dtype, device="cpu") for x in self._engine.flat.parameters]


class _Alone(Everyone):
    """Leaves a rank's term of the exact average as the rule has prepared it."""

    def mean_(self, tensor: Tensor) -> Tensor:
        return tensor


def _spans(slices: Iterable[Slice]) -> list[tuple[int, int, int]]:
    return [(part.buffer, part.start, part.stop) for part in slices]
