"""From the options to the thing that keeps the replicas together, and the name that it is published under."""

from __future__ import annotations

import inspect
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import networkx as nx
import torch

from decentsgd import algorithms, graph_manager
from decentsgd.errors import InputError
from decentsgd.factories import call_factory, is_factory, load_factory
from decentsgd.gossip import Gossip
from decentsgd.training.baselines import BASELINES
from decentsgd.training.command_line import show
from decentsgd.training.learners import Learner
from decentsgd.training.options import Options

WIRE_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}

BASELINE_NAMES = {
    "allreduce": "all-reduce",
    "ring-allreduce": "ring all-reduce",
    "ps": "parameter server",
    "ddp": "PyTorch DDP",
}
PLAIN_NAMES = {"fixed": "D-PSGD", "matcha": "MATCHA"}
RULE_NAMES = {"leader": "AL-DSGD", "choco": "CHOCO-SGD"}


class Mixer(Protocol):
    """The part of `Gossip` that the training loop uses."""

    @property
    def bytes_sent(self) -> int: ...
    def step(self, loss: float | None = None) -> None: ...
    def averaged(self) -> AbstractContextManager[Any]: ...
    def disagreement(self) -> float: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Method:
    """Replicas below `first_trainer` do not train."""

    mixer: Mixer
    first_trainer: int = 0

    @property
    def gossip(self) -> Gossip | None:
        return self.mixer if isinstance(self.mixer, Gossip) else None

    def leads(self, index: int, count: int, every: int) -> bool:
        """Whether the rule gets the loss in the coming step, which is number `index` of an epoch's `count`.

        A leader step that the schedule keeps silent is made up for on the next step that communicates.
        """
        gossip = self.gossip
        if gossip is None or not gossip.algorithm.uses_loss:
            return False
        since_due = range(gossip.steps - index % every, gossip.steps)
        return index == count - 1 or not any(map(gossip.schedule.rounds_at, since_due))


def build_rule(options: Options) -> algorithms.Algorithm | None:
    """The update rule, or None for a baseline. Not collective."""
    if not options.gossips:
        return None
    rule = algorithms.build(options.algorithm, **dict(options.algorithm_option))
    if "leader_every" in options.given and not rule.uses_loss:
        raise InputError(f"--leader-every has no effect with {options.algorithm}, which uses no loss")
    if options.wire != "fp32" and "wire_dtype" not in rule.supports:
        raise InputError(f"--wire cannot go with --algorithm {options.algorithm}, which takes no narrow wire")
    return rule


def build_schedule(options: Options, graph: nx.Graph | None) -> graph_manager.Schedule | str | None:
    """A user's schedule, from a factory that is given the facts it names; else the name. Not collective."""
    name = options.schedule
    if graph is None or name is None or not is_factory(name):
        return name
    if options.rotate > 1:
        raise InputError(f"--rotate has no effect with the schedule factory {name}; leave it out")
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
    graph: nx.Graph | None,
    rule: algorithms.Algorithm | None,
    schedule: graph_manager.Schedule | str | None,
    piece_bytes: int | None,
) -> Method:
    """Collective. Afterwards all replicas hold the first one's parameters."""
    elementwise = options.algorithm == "allreduce" if rule is None else rule.elementwise
    if learner.ties_span_ranks and learner.replicas > 1 and not elementwise:
        raise InputError(
            f"{options.model} ties weights across stages, and --algorithm {options.algorithm} would let the "
            "copies part; use mix or allreduce"
        )
    if rule is None or graph is None:
        baseline = BASELINES[options.algorithm](
            learner.module, learner.comm, options.timeout, options.survive
        )
        return Method(baseline, first_trainer=baseline.first_trainer)
    where: dict[str, Any] = {"graph": graph}
    if not isinstance(schedule, graph_manager.Schedule):
        graphs = (
            graph_manager.relabelled(graph, options.rotate, options.seed) if options.rotate > 1 else graph
        )
        where = {"graph": graphs, "budget": options.budget}
    gossip = Gossip(
        learner.module,
        schedule=schedule,
        algorithm=rule,
        overlap=options.overlap,
        wire_dtype=WIRE_TYPES[options.wire],
        average_every=options.average_every,
        piece_bytes=piece_bytes,
        seed=options.seed,
        timeout=options.timeout,
        survive=options.survive,
        comm=learner.comm,
        **where,
    )
    return Method(gossip)


def method_name(options: Options) -> str:
    """The published name where there is one, then whatever departs from the publication."""
    if not options.gossips:
        name = BASELINE_NAMES[options.algorithm]
    elif options.algorithm == "mix":
        name = PLAIN_NAMES.get(options.schedule or "", f"{options.schedule} gossip")
        if options.schedule == "fixed" and options.budget < 1:
            name = f"periodic {name}"
    else:
        name = RULE_NAMES.get(options.algorithm, options.algorithm)
        if options.schedule != "fixed":
            name += f" on {PLAIN_NAMES.get(options.schedule or '', options.schedule)}"
    additions = {
        show(dict(options.algorithm_option)): options.algorithm_option,
        f"{options.rotate} graphs in rotation": options.rotate > 1,
        "quasi-global momentum": options.optimizer == "qgm",
        f"global average every {options.average_every} steps": options.average_every,
        "overlapped": options.overlap,
        f"{options.wire} wire": options.wire != "fp32",
    }
    return ", ".join([name, *(text for text, applies in additions.items() if applies)])
