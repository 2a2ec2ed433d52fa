"""Update rules: what a rank does with what it hears. Subclass `Algorithm` for your own.

The classes load on first use, so that the commands can list the rules without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from decentsgd.algorithms.catalog import RULES, build, usual_algorithm  # noqa: F401

if TYPE_CHECKING:
    from decentsgd.algorithms.base import Algorithm
    from decentsgd.algorithms.choco import Choco
    from decentsgd.algorithms.diloco import DiLoCo
    from decentsgd.algorithms.exact_diffusion import ExactDiffusion
    from decentsgd.algorithms.gradient_tracking import GradientTracking
    from decentsgd.algorithms.leader import Leader
    from decentsgd.algorithms.local_sgd import LocalSGD
    from decentsgd.algorithms.mean import Mean
    from decentsgd.algorithms.mix import Mix
    from decentsgd.algorithms.neighbours import Neighbours
    from decentsgd.algorithms.outer import Outer
    from decentsgd.algorithms.powersgd import PowerSGD
    from decentsgd.algorithms.push_sum import PushSum
    from decentsgd.algorithms.relay import Relay
    from decentsgd.algorithms.sparseloco import SparseLoCo
    from decentsgd.algorithms.step import Everyone, Step

__all__ = [
    "Algorithm",
    "Choco",
    "DiLoCo",
    "Everyone",
    "ExactDiffusion",
    "GradientTracking",
    "Leader",
    "LocalSGD",
    "Mean",
    "Mix",
    "Neighbours",
    "Outer",
    "PowerSGD",
    "PushSum",
    "Relay",
    "SparseLoCo",
    "Step",
]

_MODULES = {
    "Algorithm": "base",
    "Neighbours": "neighbours",
    "Step": "step",
    "Everyone": "step",
    "Outer": "outer",
}


def __getattr__(name: str) -> Any:
    modules = _MODULES | {rule.kind: rule.module for rule in RULES.values()}
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{modules[name]}"), name)
