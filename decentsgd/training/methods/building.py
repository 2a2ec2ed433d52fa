"""From the options to the thing that keeps the replicas together, and the name that it is published under."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import networkx as nx
import torch

from decentsgd import algorithms, graph_manager
from decentsgd.asynchronous.gossip import NOT_REPRODUCIBLE
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.errors import InputError
from decentsgd.factories import call_factory, is_factory, load_factory
from decentsgd.training.job.learners import Learner
from decentsgd.training.methods import BASELINES, centralized
from decentsgd.training.methods.asynchronous import CountedGossip
from decentsgd.training.methods.quiet_gossip import QuietGossip
from decentsgd.training.options.command_line import show
from decentsgd.training.options.declared import FLAGS
from decentsgd.training.options.resolved import Options

PLAIN_NAMES = {"fixed": "D-PSGD", "matcha": "MATCHA"}
#: For the flags of the outer step that are not given.
OUTER = algorithms.Outer(0.7, 0.85)


class Combiner(Protocol):
    """The part of `Gossip` that the training loop uses."""

    @property
    def bytes_sent(self) -> int: ...
    def step(self, loss: float | None = None) -> None: ...
    def averaged(self) -> AbstractContextManager[Any]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Method:
    combiner: Combiner
    after_backward: Callable[[], None] = lambda: None
    #: Its settings, in words, if it chose any.
    choice: str | None = None
    #: What the run says of it at the start.
    notes: tuple[str, ...] = ()

    @property
    def gossip(self) -> QuietGossip | None:
        return self.combiner if isinstance(self.combiner, QuietGossip) else None

    @property
    def asynchronous(self) -> CountedGossip | None:
        return self.combiner if isinstance(self.combiner, CountedGossip) else None

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Gives the block this name in the trace, where it would otherwise pass for compute."""
        return self.gossip.events.phase(name) if self.gossip else nullcontext()

    def take_notes(self) -> tuple[str, ...]:
        if (gossip := self.gossip) is None:
            return ()
        notes, gossip.notes = gossip.notes, ()
        return notes

    def steps_in_flight(self, options: Options) -> float:
        """How long an exchange may last. A whole model's is meant to last until the next."""
        return (options.delay or 1 / options.budget) if options.overlap and options.budget else 1

    def leads(self, index: int, count: int, every: int) -> bool:
        """Whether the rule gets the loss in the coming step, which is number `index` of an epoch's `count`.

        A leader step that the schedule keeps silent is made up for on the next step that communicates.
        """
        gossip = self.gossip
        if gossip is None or gossip.schedule is None or not gossip.algorithm.uses_loss:
            return False
        since_due = range(gossip.steps - index % every, gossip.steps)
        return index == count - 1 or not any(map(gossip.schedule.rounds_at, since_due))


def build_rule(options: Options) -> algorithms.Algorithm | None:
    """The update rule, or None for a baseline. Not collective."""
    if options.algorithm in BASELINES:
        return None
    rule = algorithms.build(options.algorithm, **dict(options.algorithm_option))
    if "leader_every" in options.given and not rule.uses_loss:
        raise InputError(f"--leader-every has no effect with {options.algorithm}, which uses no loss")
    if options.wire != "fp32" and "wire" not in rule.supports:
        raise InputError(f"--wire cannot go with --algorithm {options.algorithm}, which takes no narrow wire")
    return rule


def build_schedule(options: Options, graph: nx.Graph | None) -> graph_manager.Schedule | str | None:
    """A user's schedule, from a factory that is given the facts it names; else the name. Not collective."""
    name = options.schedule
    if graph is None or name is None or name in graph_manager.SCHEDULES:
        return name
    if options.rotate > 1:
        raise InputError(f"--rotate has no effect with the schedule {name}; leave it out")
    if not is_factory(name):  # a matrix's file
        return name
    if options.budget < 1 and "budget" not in inspect.signature(load_factory(name)).parameters:
        raise InputError(f"--budget has no effect: the schedule factory {name} takes no `budget`")
    facts = {"graph": graph, "size": len(graph), "budget": options.budget, "seed": options.seed}
    schedule = call_factory(name, facts)
    if not isinstance(schedule, graph_manager.Schedule):
        raise InputError(f"{name} returned {type(schedule).__name__}, not a graph_manager.Schedule")
    return schedule


def build_method(
    options: Options,
    learner: Learner,
    optimizer: torch.optim.Optimizer | None,
    graph: nx.Graph | None,
    rule: algorithms.Algorithm | None,
    schedule: graph_manager.Schedule | str | None,
    piece_bytes: int | None,
    make_gossip: Callable[..., QuietGossip] = QuietGossip,
) -> Method:
    """Collective. Afterwards all replicas hold the first one's parameters."""
    if rule is None:
        channel = Channel(attach(learner.group), timeout=options.timeout)
        return Method(getattr(centralized, BASELINES[options.algorithm].kind)(learner.module, channel))
    if learner.ties_span_ranks and learner.replicas > 1 and not rule.elementwise:
        raise InputError(
            f"{options.model} ties weights across stages, and --algorithm {options.algorithm} would let the "
            "copies part; use mix or allreduce"
        )
    if options.asynchronous and graph is not None:
        return _asynchronous(options, learner, graph)
    record, named = options.record(), not isinstance(schedule, graph_manager.Schedule)
    outer = None
    if any(record[name] is not None for name in ("outer_lr", "outer_momentum", "outer_every")):
        momentum = OUTER.momentum if options.outer_momentum is None else options.outer_momentum
        outer = algorithms.Outer(options.outer_lr or OUTER.lr, momentum, options.outer_every)
    gossip = make_gossip(
        learner.module,
        graph_manager.relabelled(graph, options.rotate, options.seed, directed=graph.is_directed())
        if graph is not None and options.rotate > 1
        else graph,
        schedule,
        optimizer=optimizer,
        traffic=options.traffic,
        comm_seconds=options.comm_seconds,
        budget=record["budget"] if named else None,
        algorithm=rule,
        overlap=options.overlap,
        delay=options.delay,
        wire=record["wire"] if options.traffic or options.wire != "fp32" else None,
        outer=outer,
        drift=options.drift,
        average_every=options.average_every,
        site=_site(options.sites, learner),
        piece_bytes=piece_bytes,
        seed=options.seed,
        timeout=options.timeout,
        trace=Path(options.out or "", "trace.json") if options.trace is True else options.trace or None,
        survive=options.survive,
        group=learner.group,
    )
    if optimizer is None:
        return Method(gossip, choice=gossip.choice)
    return Method(gossip, partial(gossip.average_gradients, optimizer), gossip.choice)


def _asynchronous(options: Options, learner: Learner, graph: nx.Graph) -> Method:
    wire = None if options.wire == "fp32" else options.wire
    gossip = CountedGossip(
        learner.module, graph, wire=wire, seed=options.seed, timeout=options.timeout, group=learner.group
    )
    counting = "steps and epochs count the mean over the ranks, and a fast rank's data weighs more"
    choice = f"each rank steps at its own pace, on the graph {options.graph}"
    return Method(gossip, choice=choice, notes=(counting, NOT_REPRODUCIBLE))


def _site(sites: str | None, learner: Learner) -> str | int | None:
    return sites if sites in (None, "host") else learner.replica * int(sites) // learner.replicas


def method_name(options: Options) -> str:
    """The published name where there is one, then whatever departs from the publication."""
    schedule = options.schedule or ""
    if schedule not in graph_manager.SCHEDULES and not is_factory(schedule):
        schedule = Path(schedule).name
    if not options.gossips:
        name = (BASELINES.get(options.algorithm) or algorithms.RULES[options.algorithm]).title or ""
    elif options.asynchronous:
        name = "asynchronous gossip"
    elif options.budget == 0:
        name = "local SGD" if options.average_every else "no communication"
    elif options.algorithm == "mix":
        name = PLAIN_NAMES.get(schedule, f"{schedule} gossip")
        if schedule == "fixed" and options.budget < 1:
            name = f"periodic {name}"
    else:
        rule = algorithms.RULES.get(options.algorithm)
        name = (rule and rule.title) or options.algorithm
        if schedule != ((rule and rule.schedule) or "fixed"):
            name += f" on {PLAIN_NAMES.get(schedule, schedule)}"
    record, additions = options.record(), []
    for field in sorted(
        FLAGS, key=lambda field: field.name != "algorithm_option"
    ):  # the rule's own come first
        if field.metadata["label"] and getattr(options, field.name) != field.default:
            additions.append(field.metadata["label"].format(show(record[field.name])))
    return ", ".join([name, *additions, *["quasi-global momentum"] * (options.optimizer == "qgm")])
