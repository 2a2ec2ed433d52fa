"""Completes a plan: finds the schedule, spends the traffic, and refuses what cannot work."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from decentsgd.algorithms import LocalSGD, Mix
from decentsgd.engine import traffic
from decentsgd.engine.all_ranks import AllRanks
from decentsgd.engine.exchange import Exchange
from decentsgd.engine.gossip_rounds import GossipRounds
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.plan import Plan
from decentsgd.engine.stability import QuasiGlobal, is_stable
from decentsgd.engine.topology import Topology
from decentsgd.errors import InputError
from decentsgd.exchange.wires import build_wire
from decentsgd.graph_manager import Schedule, Solved, build_schedule, flaws, load_graph
from decentsgd.graph_manager.analysis import weights
from decentsgd.graph_manager.analysis.sampling import WINDOW, window
from decentsgd.graph_manager.schedules.matrices import Matrices
from decentsgd.optim import QGM

_CHOSEN = ("wire", "budget", "outer", "drift", "choice", "relaxation", "outer_steps", "cycle", "turns")


def complete(
    plan: Plan, nodes: Nodes, graph: Any, schedule: Any, model: nn.Module, optimizers: Sequence[Optimizer]
) -> tuple[Plan, Exchange, list[str]]:
    """The plan in force, the exchange that carries it out, and any warnings. Collective."""
    plan, channel = replace(plan, stripes=nodes.stripes), nodes.channel
    if getattr(model, "_tied_across_stages", False) and nodes.count > 1:
        _require_ties_kept(plan)
    if not plan.gossips:
        return plan, AllRanks(plan, nodes), []
    with nodes.explaining():
        graph = "complete" if graph is None else graph
        topology = Topology(nodes, graph, plan.schedule_for(schedule), plan.budget, plan.seed)
    # Solvers differ in the last bit between hosts, so one rank decides for all.
    chosen, solution, warnings = channel.from_first(
        lambda: _choose(plan, topology, model, _quasi_global(optimizers)), "at start-up", channel.patience
    )
    topology.settle(solution)
    return (plan := replace(plan, **chosen)), GossipRounds(plan, nodes, topology), warnings


def require_stable_momentum(
    plan: Plan, nodes: Nodes, exchange: Exchange, optimizers: Iterable[Optimizer]
) -> None:
    """Quasi-global momentum learns from what an exchange adds, and diverges if that comes too rarely."""
    qgm = _quasi_global(optimizers)
    if qgm is None or exchange.on_gradients or nodes.count == 1:
        return
    if isinstance(exchange, AllRanks):  # an outer step would be fed back into the momentum
        means = Plan(Mix(), average_every=round(exchange.period))
        silence = build_schedule(load_graph("complete", 2), budget=0)
        stable = isinstance(plan.rule, LocalSGD) and is_stable(means, silence, qgm)
    else:
        assert exchange.topology is not None
        stable = is_stable(plan, exchange.topology.schedule, qgm)
    if not stable:
        raise InputError(
            "quasi-global momentum drives the ranks apart when they mix this rarely, so the run would "
            'diverge; gossip more often (algorithm="mix" with a higher budget), lower the momentum, or '
            "use SGD"
        )


def _choose(
    given: Plan, topology: Topology, model: nn.Module, qgm: QuasiGlobal | None
) -> tuple[dict[str, Any], dict[str, Any] | None, list[str]]:
    """The fields of the plan that are decided here, the schedule for `Topology.settle`, and warnings."""
    warnings = []
    if given.comm_seconds and not (given.rule.wrappable and "wire" in given.rule.supports):
        warnings.append(
            f"comm_seconds counts one model a round; if {type(given.rule).__name__} sends more or less than "
            "that, its steps take longer or shorter"
        )

    def solve(plan: Plan, budget: float) -> Schedule:
        if not topology.is_link_aware:
            return topology.solve(budget)
        return topology.solve_for(traffic.message_of(plan, model), given.comm_seconds, budget)

    if given.traffic is None:
        schedule = solve(given, 1.0 if given.budget is None else given.budget)
        _require_suited(given, schedule)
        plan = given.fitted_to(schedule)
    else:
        planner = traffic.TrafficPlanner(model, solve, qgm)
        plan, schedule = planner.choose(given, may_set_budget=topology.is_named)
        _require_suited(plan, schedule)
        share = planner.share(plan, schedule) + (1 / given.average_every if given.average_every else 0)
        plan = replace(plan, choice=traffic.summary(plan, schedule, share))
        if share > 1.01 * given.traffic:
            warnings.append(
                f"the budget or schedule that was given sends {share:.3%} of DDP's bytes, more than "
                f"traffic={given.traffic:g}; leave it to traffic"
            )
    if build_wire(plan.wire).two_way:
        _require_two_way(schedule, plan.wire)
    if not is_stable(plan, schedule, None):
        warnings.append(_unstable(plan))
    # A rule that has judged the schedule for itself may not need the mean kept, as push-sum does not.
    keep_mean = given.rule.keeps_mean or not given.rule._has_own("objection_to_schedule")
    chosen = {name: getattr(plan, name) for name in _CHOSEN}
    return chosen, topology.offer(schedule), warnings + flaws(schedule, keep_mean=keep_mean)


def _quasi_global(optimizers: Iterable[Optimizer]) -> QuasiGlobal | None:
    for group in (group for each in optimizers if isinstance(each, QGM) for group in each.param_groups):
        return QuasiGlobal(group["mu"], group["momentum"] ** (2 if group["nesterov"] else 1))
    return None


def _require_suited(plan: Plan, schedule: Schedule) -> None:
    if schedule.size == 1 or schedule.budget == 0:
        return
    rule = plan.rule
    if reason := rule.objection_to_schedule(schedule):
        usual = rule.usual_schedule
        advice = f"; its own schedule is {usual}" if usual and usual != schedule.name else ""
        raise InputError(
            f"{type(rule).__name__} cannot run on the {schedule.name} schedule: {reason}{advice}"
        )
    if plan.drift and _may_be_lopsided(schedule) and not weights.keeps_mean(schedule):
        raise InputError(
            f"drift cannot go with the {schedule.name} schedule: it does not keep the ranks' mean, so their "
            "corrections would not cancel"
        )


def _may_be_lopsided(schedule: Schedule) -> bool:
    return isinstance(schedule, Matrices) or not isinstance(schedule, Solved)


def _require_ties_kept(given: Plan) -> None:
    """Each stage mixes its own copy of a tied weight, at another place among other neighbours in memory."""
    causes = {
        "traffic": given.traffic and (given.gossips or not given.rule.elementwise),
        type(given.rule).__name__: not (given.gossips or given.rule.elementwise),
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


def _unstable(plan: Plan) -> str:
    cures = {
        "outer momentum": plan.outer and "the outer lr and momentum",
        "drift correction": plan.drift and "the drift gain",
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
