"""The built-in rules by name. It needs no torch."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any, NamedTuple

from decentsgd.errors import InputError
from decentsgd.factories import is_factory, load_factory

if TYPE_CHECKING:
    from decentsgd.algorithms.base import Algorithm


class Entry(NamedTuple):
    module: str
    kind: str
    #: The name that the method is published under, if that does not depend on the schedule.
    title: str | None = None
    uses_loss: bool = False
    #: The rule's `usual_schedule`.
    schedule: str | None = None
    #: Whether it has a graph. Otherwise all ranks meet.
    gossips: bool = True


RULES = {
    "mix": Entry("mix", "Mix"),
    "leader": Entry("leader", "Leader", "AL-DSGD", uses_loss=True),
    "choco": Entry("choco", "Choco", "CHOCO-SGD"),
    "push-sum": Entry("push_sum", "PushSum", "SGP", schedule="directed"),
    "gradient-tracking": Entry(
        "gradient_tracking", "GradientTracking", "gradient tracking", schedule="metropolis"
    ),
    "exact-diffusion": Entry("exact_diffusion", "ExactDiffusion", "exact diffusion", schedule="metropolis"),
    "relay": Entry("relay", "Relay", "RelaySGD", schedule="spanning-tree"),
    "mean": Entry("mean", "Mean", "mean", gossips=False),
    "allreduce": Entry("local_sgd", "AllReduce", "all-reduce", gossips=False),
    "ring-allreduce": Entry("local_sgd", "RingAllReduce", "ring all-reduce", gossips=False),
    "local-sgd": Entry("local_sgd", "LocalSGD", "local SGD", gossips=False),
    "diloco": Entry("diloco", "DiLoCo", "DiLoCo", gossips=False),
    "sparseloco": Entry("sparseloco", "SparseLoCo", "SparseLoCo", gossips=False),
    "powersgd": Entry("powersgd", "PowerSGD", "PowerSGD", gossips=False),
}


def usual_algorithm(traffic: float | None, wire: str | None, asks_for_gossip: bool) -> str:
    """The rule when none is named. `asks_for_gossip`: a graph, or another option of gossip, was given."""
    return "mean" if traffic and not asks_for_gossip else "mix"


def build(name: str, /, **options: Any) -> Algorithm:
    """The rule with this name, or the one that `package.module:factory` returns."""
    from decentsgd.algorithms.base import Algorithm

    if name not in RULES and not is_factory(name):
        raise InputError(f"unknown algorithm {name!r}; use {', '.join(RULES)} or package.module:factory")
    entry = RULES.get(name)
    factory = load_factory(f"{__package__}.{entry.module}:{entry.kind}" if entry else name)
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise InputError(f"algorithm {name}: {error}; its options are: {known}") from None
    rule = factory(**options)
    if not isinstance(rule, Algorithm):
        raise InputError(f"{name} returned a {type(rule).__name__}, not a decentsgd.algorithms.Algorithm")
    return rule
