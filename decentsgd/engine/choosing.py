"""From the options as given to the settings in force. The first rank does this for all."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn
from torch.optim import SGD, Optimizer

from decentsgd.engine import traffic
from decentsgd.engine.settings import Settings
from decentsgd.engine.stability import QuasiGlobal, is_stable
from decentsgd.engine.topology import Topology
from decentsgd.errors import InputError
from decentsgd.exchange.wires import build_wire
from decentsgd.graph_manager import Schedule, Solved, flaws
from decentsgd.graph_manager.analysis import weights
from decentsgd.graph_manager.analysis.sampling import WINDOW, window
from decentsgd.graph_manager.schedules.matrices import Matrices
from decentsgd.optim import QGM

_CHOSEN = ("wire", "budget", "outer", "drift", "lr_factor", "relaxation", "outer_steps", "cycle", "turns")


class Choice(NamedTuple):
    #: The fields of Settings that were decided here.
    fields: dict[str, Any]
    schedule: dict[str, Any] | None
    #: What `traffic` chose, in words.
    summary: str | None
    warnings: list[str]


def choose(given: Settings, topology: Topology, model: nn.Module, optimizers: Sequence[Optimizer]) -> Choice:
    qgm, summary, warnings = _quasi_global(optimizers), None, []
    if getattr(model, "_tied_across_stages", False) and len(topology.members) > 1:
        _require_ties_kept(given)
    if given.comm_seconds and not (given.rule.wrappable and "wire_dtype" in given.rule.supports):
        warnings.append(
            f"comm_seconds counts one model a round; if {type(given.rule).__name__} sends more or less than "
            "that, its steps take longer or shorter"
        )

    def solve(settings: Settings, budget: float) -> Schedule:
        if not topology.is_link_aware:
            return topology.solve(budget)
        return topology.solve_for(traffic.message_of(settings, model), given.comm_seconds, budget)

    if given.traffic is None:
        schedule = solve(given, 1.0 if given.budget is None else given.budget)
        _require_suited(given, schedule)
        settings = given.fitted_to(schedule)
    else:
        is_sgd = all(isinstance(each, SGD | QGM) for each in optimizers)
        spender = traffic.Spender(model, solve, is_sgd, qgm)
        settings, schedule = spender.choose(given, may_set_budget=topology.is_named)
        _require_suited(settings, schedule)
        share = spender.share(settings, schedule) + (1 / given.average_every if given.average_every else 0)
        summary = traffic.summary(settings, schedule, share)
        if share > 1.01 * given.traffic:
            warnings.append(
                f"the budget or schedule that was given sends {share:.3%} of DDP's bytes, more than "
                f"traffic={given.traffic:g}; leave it to traffic"
            )
    if build_wire(settings.wire).two_way:
        _require_two_way(schedule, settings.wire)
    if not is_stable(settings, schedule, qgm):
        warnings.append(_unstable(settings, qgm))
    fields = {name: getattr(settings, name) for name in _CHOSEN}
    # A rule that has judged the schedule for itself may not need the mean kept, as push-sum does not.
    keep_mean = given.rule.keeps_mean or not given.rule._has_own("objection_to_schedule")
    return Choice(fields, topology.offer(schedule), summary, warnings + flaws(schedule, keep_mean=keep_mean))


def _quasi_global(optimizers: Sequence[Optimizer]) -> QuasiGlobal | None:
    for group in (group for each in optimizers if isinstance(each, QGM) for group in each.param_groups):
        return QuasiGlobal(group["mu"], group["momentum"] ** (2 if group["nesterov"] else 1))
    return None


def _require_suited(settings: Settings, schedule: Schedule) -> None:
    if schedule.size == 1 or schedule.budget == 0:
        return
    rule = settings.rule
    if reason := rule.objection_to_schedule(schedule):
        usual = rule.usual_schedule
        advice = f"; its own schedule is {usual}" if usual and usual != schedule.name else ""
        raise InputError(
            f"{type(rule).__name__} cannot run on the {schedule.name} schedule: {reason}{advice}"
        )
    if settings.drift and _may_be_lopsided(schedule) and not weights.keeps_mean(schedule):
        raise InputError(
            f"drift cannot go with the {schedule.name} schedule: it does not keep the ranks' mean, so their "
            "corrections would not cancel"
        )


def _may_be_lopsided(schedule: Schedule) -> bool:
    return isinstance(schedule, Matrices) or not isinstance(schedule, Solved)


def _require_ties_kept(given: Settings) -> None:
    """Each stage mixes its own copy of a tied weight, at another place among other neighbours in memory."""
    causes = {
        "traffic": given.traffic,
        "comm_seconds, which paces each stage by its own size,": given.comm_seconds,
        f"the {given.wire} wire": not build_wire(given.wire).elementwise,
        "streaming (overlap with outer, drift or delay)": given.streams,
    }
    if cause := next((cause for cause, applies in causes.items() if applies), None):
        raise InputError(
            f"the pipeline ties weights across stages, and {cause} would let the copies part; untie them, "
            "keep them on one stage, or use a budget with the bf16 wire"
        )


def _require_two_way(schedule: Schedule, wire: str | None) -> None:
    for t, rounds in window(schedule, range(WINDOW)) if _may_be_lopsided(schedule) else ():
        for links in ({arc[:2] for arc in round_.arcs} for round_ in rounds):
            if one_way := next((link for link in links if link[::-1] not in links), None):
                raise InputError(
                    f"the {wire} wire needs links that go both ways, but in step {t} rank {one_way[0]} sends "
                    f"to rank {one_way[1]} and does not hear it; use bf16"
                )


def _unstable(settings: Settings, qgm: QuasiGlobal | None) -> str:
    cures = {
        "quasi-global momentum": qgm and "the optimizer's momentum",
        "outer momentum": settings.outer and "the outer lr and momentum",
        "drift correction": settings.drift and "the drift gain",
    }
    if not any(cures.values()):
        return (
            "corrections that come this late make the schedule unstable; lower the delay, or turn overlap off"
        )
    causes = [cause for cause, cure in cures.items() if cure]
    return (
        f"{' with '.join(causes)} drives the ranks apart when they mix this rarely: the setting is unstable, "
        f"so the run may diverge; raise the budget, or lower {' or '.join(str(cures[c]) for c in causes)}"
    )
