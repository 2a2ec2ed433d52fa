"""What keeps the replicas together: a method of the engine, or a baseline that only `train` has."""

from typing import NamedTuple

from decentsgd.algorithms import RULES


class Baseline(NamedTuple):
    #: The class in `centralized.py`.
    kind: str
    title: str
    #: Ranks below this one do not train.
    first_trainer: int = 0


BASELINES = {
    "ps": Baseline("ParameterServer", "parameter server", first_trainer=1),
    "ddp": Baseline("Ddp", "PyTorch DDP"),
}


def gossips(algorithm: str | None) -> bool:
    """Whether it has a graph. A user's own rule does."""
    return RULES[algorithm].gossips if algorithm in RULES else algorithm not in BASELINES
