"""What every schedule offers, and what the built-in ones share."""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property
from math import ceil
from operator import itemgetter
from typing import Any, ClassVar

import networkx as nx
import numpy as np

from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs.loading import pack_graph, unpack_graph
from decentsgd.graph_manager.graphs.matchings import Matching
from decentsgd.graph_manager.schedules.rounds import Round
from decentsgd.storage import Format

FORMAT = Format("schedule")
SAMPLED_STEPS = 240


class Schedule(ABC):
    """Who talks at each step, and with which weights. A subclass supplies `rounds_at` and nothing else."""

    #: The number of ranks. Gossip fills it in when a subclass leaves it None.
    size: int | None = None
    name: str = "custom"
    budget: float = 1.0
    seed: int = 0
    #: Whether all rounds of all steps are one and the same matrix.
    constant: bool = False

    @abstractmethod
    def rounds_at(self, t: int) -> Sequence[Round]:
        """The rounds of step ``t`` (from 0), which run one after another; none on a silent step.

        It must be a pure function of ``t``: every rank asks it separately, and asks again after a resume.
        """

    @cached_property
    def graphs(self) -> tuple[nx.Graph, ...]:
        """The graphs that the schedule was built for; none for a user's own."""
        return ()

    @cached_property
    def matchings_per_step(self) -> float:
        """The long-run mean; for a user's own schedule, the mean over its first 240 steps."""
        return sum(len(self.matchings_at(t)) for t in range(SAMPLED_STEPS)) / SAMPLED_STEPS

    def matchings_at(self, t: int) -> list[Matching]:
        """The matchings that step ``t`` uses, in order."""
        return [matching for round_ in self.rounds_at(t) for matching in round_.matchings]

    def matrix(self, t: int) -> np.ndarray:
        """The dense W for which step ``t`` is ``x <- W x``."""
        if self.size is None:
            raise InputError(f"{type(self).__name__} does not know the number of ranks; set its `size`")
        matrix = np.eye(self.size)
        for round_ in self.rounds_at(t):
            matrix = round_.matrix(self.size) @ matrix
        return matrix

    def state_dict(self) -> dict[str, Any] | None:
        """What `restore_schedule` needs, in Python's builtin types; None for a user's own schedule."""
        return None


class Solved(Schedule):
    """A built-in schedule. It is made from its state alone, so a restored one is the same by construction."""

    #: What a state calls the class that replays it.
    kind: ClassVar[str]
    size: int
    #: Rounds a step, if they come at an even pace.
    rate = Fraction(0)

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        self.name, self.size = state["name"], state["size"]
        self.budget, self.seed = state["budget"], state["seed"]
        #: Its `graphs` as `pack_graph` gives them.
        self.packed_graphs: list[dict[str, Any]] = state["graphs"]

    @cached_property
    def graphs(self) -> tuple[nx.Graph, ...]:
        # Made on demand: a large complete graph takes far more memory than its schedule.
        return tuple(unpack_graph(packed, self.size) for packed in self.packed_graphs)

    @abstractmethod
    def usage(self) -> list[tuple[Round, float]]:
        """The pieces that its rounds are made of, each with the times a step that it runs in the long run."""

    def first_uses(self, start: int = 0) -> Iterator[tuple[int, Round]]:
        """Each piece with the first step from ``start`` on that runs it, in order of the steps.

        This default gives the step by which to expect it.
        """
        uses = [(start + ceil(1 / Fraction(times)) - 1, piece) for piece, times in self.usage() if times]
        return iter(sorted(uses, key=itemgetter(0)))

    def state_dict(self) -> dict[str, Any]:
        return pickle.loads(pickle.dumps(self._state))  # a deep copy, and far quicker than deepcopy

    def has_state(self, state: dict[str, Any]) -> bool:
        return state == self._state

    def __repr__(self) -> str:
        return f"<{self.name} schedule for {self.size} ranks at budget {self.budget:g}>"


def header(kind: str, name: str, graphs: Sequence[nx.Graph], budget: float, seed: int) -> dict[str, Any]:
    """The part of a state that every built-in schedule has. ``kind`` names the class that replays it."""
    return {
        "format_version": FORMAT.version,
        "kind": kind,
        "name": name,
        "size": len(graphs[0]),
        "budget": budget,
        "seed": seed,
        "graphs": [pack_graph(graph) for graph in graphs],
    }
