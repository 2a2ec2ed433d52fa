"""The mean as a rule: how often a share of DDP's bytes affords a meeting, and with how many bits."""

import copy
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from decentsgd import codecs
from decentsgd.algorithms.mean import turn
from decentsgd.algorithms.mean.formats import Coded, Floats, Format
from decentsgd.algorithms.mean.fused import Fused
from decentsgd.algorithms.mean.layout import Seat
from decentsgd.algorithms.mean.tiles import slice_starts, slices_of
from decentsgd.algorithms.mean.tree import Tree
from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.algorithms.periodic import Fit, Periodic, check_number, fit_period
from decentsgd.codecs.hadamard import SPACING
from decentsgd.errors import InputError
from decentsgd.graph_manager import load_graph

BY_WIRE: dict[str, Format] = {f"diff{bits}": Fused(bits) for bits in SPACING} | {
    "fp16": Coded(Floats(torch.float16), "float16"),
    "bf16": Coded(Floats(torch.bfloat16), "bfloat16"),
    "fp32": Coded(Floats(torch.float32), "float32"),
}
_USUAL_TRAFFIC = 0.01
_OFTEN_ENOUGH = 1.25  # steps between meetings. What is left at this period goes into more bits
_LADDER = ("diff2", "diff3", "diff4", "diff6", "diff8", "bf16", "fp32")
_SHORTEST_MESSAGE = 2**14  # values. Cutting a model into more slices would spend too much on headers
_LONG_SLICE = 2**21  # values. Even without overlap, a large model goes in slices, which saves memory


@dataclass
class Mean(Periodic):
    """All ranks' mean movement, in two trips of a few bits a value, with an outer step between them.

    θ is the last common model, which is bit for bit the same on all ranks, and Q is the code. Each tile of
    the model has one rank as its owner. Once in a period:

        each rank    d = x − θ;   q = Q(d + e);   e += d − q           and sends q to the owner
        the owner    step = outer_step(mean q);   u = Q(step + e′);   e′ += step − u      and sends u to all
        each rank    θ += u;   x = θ

    The step is as long as one rank's movement, so it follows any optimizer and schedule without seeing them.
    Where the ranks have moved alike, as after all of them loaded other weights, x stays and θ catches up.

    `traffic` sets the period and the bits; without it or `period`, it is 0.01. `codec` replaces the code
    by a `decentsgd.codecs.Codec`, or by one's name. With `graph`, a built-in name or a file, messages use
    only its edges: they are relayed along a spanning tree, which takes two trips for each of its levels.
    """

    period: float | None = None
    momentum: float = 0.5
    codec: codecs.Codec | str | None = None
    graph: str | os.PathLike[str] | None = None

    supports = frozenset({"overlap", "wire", "traffic", "survive"})
    gives_change = True

    def __post_init__(self) -> None:
        check_number("period", self.period, 1, optional=True)
        check_number("momentum", self.momentum, 0, below=1)
        if not isinstance(self.graph, str | os.PathLike | None):
            raise InputError(f"the option graph must be a graph's name or file, not {self.graph!r}")
        if self.graph is not None:  # a death would cut the tree
            self.supports -= {"survive"}
        self._format, self._ranks = BY_WIRE["diff2"], 1
        self._tree: Tree | None = None
        self._seats: dict[tuple[Any, ...], Seat] = {}
        if self.codec is not None:
            name = self.codec if isinstance(self.codec, str) else type(self.codec).__name__
            self._format = Coded(codecs.build(self.codec), f"the codec {name}")
        self.stays_on_device = self.codec is None

    def fit(self, tensors: Sequence[Part], ranks: int, traffic: float | None, wire: str | None) -> Fit:
        if wire and self.codec is not None:
            raise InputError("the codec and wire both say what travels; leave one of them out")
        traffic = traffic or (None if self.period else _USUAL_TRAFFIC)
        rule = copy.copy(self)
        rule._ranks, rule._tree = ranks, None if self.graph is None else Tree(load_graph(self.graph, ranks))
        best = rule._fitted(BY_WIRE[wire] if wire else self._format, tensors, traffic)
        for wider in _LADDER[1:] if traffic and not wire and self.codec is None else ():
            if (fit := rule._fitted(BY_WIRE[wider], tensors, traffic)).period > _OFTEN_ENOUGH:
                break
            best = fit
        return best

    def trips(self, ranks: int) -> int:
        return 2 * (self._tree.depth if self._tree else 1) * (1 if self._format.has_fixed_lengths else 2)

    def cut(self, tensors: Sequence[Part], count: int) -> list[int]:
        total = sum(part.size for part in tensors)
        count = count if count > 1 else min(8, total // _LONG_SLICE)
        return slice_starts(tensors, min(count, total // (self._ranks * _SHORTEST_MESSAGE)))

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        return {"theta": x.to(torch.promote_types(x.dtype, torch.float32), copy=True)}

    def update(self, x: Tensor, everyone: Meeting) -> None:  # type: ignore[override]
        if everyone.size == 1:
            everyone.state["theta"].copy_(x)
            if everyone.as_change:
                x.zero_()
            return
        route, key = self._tree or turn, (everyone.index, everyone.size, x.device, *everyone.tensors)
        if key not in self._seats:  # those of other members are dropped
            self._seats = {old: seat for old, seat in self._seats.items() if old[:2] == key[:2]}
            self._seats[key] = route.seat_in(everyone, x.device)
        with torch.autocast(x.device.type, enabled=False):
            route.take_turn(x, everyone, self._seats[key], self._format, self.momentum)

    def _fitted(self, code: Format, tensors: Sequence[Part], traffic: float | None) -> Fit:
        """The period holds for the slices of a blocking run, and for those of a streamed one."""
        rule = copy.copy(self)
        rule._format, rule._seats = code, {}
        ddp = 8 * (self._ranks - 1) / self._ranks * sum(part.size for part in tensors) or math.inf
        blocking = rule._busiest(tensors, 1) / ddp
        turns = round(fit_period(rule, blocking, traffic, self.period, 1).period)
        fit = fit_period(rule, max(blocking, rule._busiest(tensors, turns) / ddp), traffic, self.period, 1)
        along = f" along a tree of depth {self._tree.depth}" if self._tree else ""
        return fit._replace(words=f"the mean{along} with {code}, {fit.words}")

    def _busiest(self, tensors: Sequence[Part], count: int) -> int:
        """The most bytes that a rank sends in one meeting over every slice."""
        buffers = [index for index, part in enumerate(tensors) if part.offset == 0]
        sent, route = np.zeros(self._ranks, int), self._tree or turn
        for first, last in pairwise([*buffers, len(tensors)]):
            for piece in slices_of(tensors[first:last], self.cut(tensors[first:last], count)):
                sent += route.bytes_by_rank(self._format, piece, self._ranks)
        return int(sent.max())
