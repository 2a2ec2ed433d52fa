"""Micro-batch schedules: the order in which one stage works. Pure functions of three integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple


class Action(NamedTuple):
    """One pass of one micro-batch through a stage."""

    direction: Literal["forward", "backward"]
    microbatch: int


def forward_only(stage: int, stages: int, microbatches: int) -> list[Action]:
    """Inference: every micro-batch once, in order."""
    return [Action("forward", index) for index in range(microbatches)]


def gpipe(stage: int, stages: int, microbatches: int) -> list[Action]:
    """All forward passes, then all backward passes (Huang et al., arXiv 1811.06965)."""
    backwards = [Action("backward", index) for index in range(microbatches)]
    return forward_only(stage, stages, microbatches) + backwards


def one_f_one_b(stage: int, stages: int, microbatches: int) -> list[Action]:
    """One forward, one backward, with a flush (Narayanan et al., arXiv 2006.09503).

    It takes as long as GPipe, but a stage holds at most `stages - stage` micro-batches at once.
    """
    # stage 0:  F0 F1 F2       B0 F3 B1    B2    B3
    # stage 1:     F0 F1    B0 F2 B1 F3 B2    B3
    # stage 2:        F0 B0 F1 B1 F2 B2 F3 B3
    lead = min(stages - 1 - stage, microbatches)
    warm_up = [Action("forward", index) for index in range(lead)]
    steady = [
        action
        for index in range(lead, microbatches)
        for action in (Action("forward", index), Action("backward", index - lead))
    ]
    cool_down = [Action("backward", index) for index in range(microbatches - lead, microbatches)]
    return warm_up + steady + cool_down


SCHEDULES: dict[str, Callable[[int, int, int], list[Action]]] = {"1f1b": one_f_one_b, "gpipe": gpipe}
