"""The interface of an update rule."""
# ruff: noqa: B027 (the hooks are optional)

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.algorithms.step import Everyone, Step
from decentsgd.graph_manager import Schedule
from decentsgd.graph_manager.analysis.weights import needs_mass


class Algorithm(ABC):
    """An update rule. A subclass supplies `update`, and whichever of the other methods it needs.

    A training step calls them in this order:

        optimizer.step()    before_optimizer_step, after_optimizer_step
        gossip.step()       before_rounds, then `update` for each round or else `exact_average`, after_rounds

    Each is called for every slice `x` of the flat parameters, and may change x in place. A slice has one
    dtype and device, and a state of its own. Under overlap `update` runs in another thread, on a snapshot,
    so the other methods must then leave alone the entries of the state that it uses.
    """

    #: The options of Gossip that the rule supports; the others are refused. Add "wire" if the
    #: model travels by `mix_`, and "survive" if the rule copes with a source missing from `exchange`.
    supports: frozenset[str] = frozenset({"overlap"})
    #: Whether the rule reads `neighbours.loss`. `train` then passes the loss to `Gossip.step`.
    uses_loss: bool = False
    #: Whether the rule reads `step.rates`. That needs `Gossip(optimizer=...)`, as the optimizer hooks do.
    uses_rates: bool = False
    #: Whether each element's result depends on that element alone, so that tied copies stay equal.
    elementwise: bool = False
    #: Whether a round leaves the sum of the ranks' models as it was, as drift correction needs.
    keeps_mean: bool = True
    #: Whether outer momentum and drift correction, and so `traffic`, may be put around the rule.
    wrappable: bool = True
    #: The name of the schedule that it takes when none is given. None leaves that to the graph.
    usual_schedule: str | None = None

    @property
    def needs_streaming(self) -> bool:
        """Whether, under overlap, a result must land a fixed number of steps after its exchange began."""
        return self._has_own("after_rounds")

    def objection_to_schedule(self, schedule: Schedule) -> str | None:
        """Why the rule would be wrong on this schedule, if it would. Gossip then refuses to start."""
        if needs_mass(schedule):
            return "only the columns of its matrix sum to 1, not the rows, and that takes the push-sum rule"
        return None

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        """The first `state`. `x` is the same on all ranks; copy it to keep it.

        `constant` says whether every round has the same weights.
        """
        return {}

    @abstractmethod
    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        """Carry out one round. All ranks must make the same sequence of calls on `neighbours`."""

    def before_optimizer_step(self, x: Tensor, step: Step) -> None:
        """What the rule writes into `step.gradient` is what the optimizer steps along."""

    def after_optimizer_step(self, x: Tensor, step: Step) -> None:
        """Neither hook is called in a step that a GradScaler skips.

        On a rank that has finished in `join()`, both get a gradient of zero, and no optimizer steps.
        """

    def before_rounds(self, x: Tensor, step: Step) -> None:
        """Called in every step, silent ones too."""

    def after_rounds(self, x: Tensor, step: Step) -> None:
        """Called in every step, with x from before the rounds as `step.before`.

        Under overlap, x is the mixed snapshot, and the call comes when that arrives; for the steps in
        between there is none.
        """

    def after_overwrite(self, x: Tensor, step: Step) -> None:
        """The user has replaced this rank's weights, as by loading a model. Forget where x used to be.

        Other ranks may not have done so, so this must send nothing. What was in flight has been dropped.
        """

    def exact_average(self, x: Tensor, everyone: Everyone) -> None:
        """Set x to the model that all ranks together stand for."""
        everyone.mean_(x)

    def after_deaths(self, x: Tensor, everyone: Everyone) -> None:
        """Under `survive`, called on the remaining ranks once they have agreed on who they are."""

    def _share_of_mixing(self, sizes: tuple[int, ...]) -> float:
        """How much of the weighted average a round carries out. The estimate of the disagreement needs it."""
        return 1.0

    def _has_own(self, hook: str) -> bool:
        """Gossip does the work that a hook needs only for rules that have it."""
        return getattr(type(self), hook) is not getattr(Algorithm, hook)
