"""A meeting played again by a rank that was not there, from what one who was there heard.

The common model is the same on all ranks, so it depends only on what they hear. A newcomer who replays the
meetings since its copy was taken therefore has the same bits, for no more bytes than the meetings took.
"""

from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from decentsgd.algorithms.meeting import Meeting


class Record(NamedTuple):
    slice: int
    step: int
    #: The recording rank's number in the meeting, and how many met.
    place: int
    size: int
    #: What each call gave. Where it is None, zeros will do.
    heard: list[list[Tensor] | None]


class Recording(Meeting):
    """With `sparing`, it leaves out what was meant for this rank alone, which only shaped its own answer."""

    def __init__(self, *arguments: Any, sparing: bool) -> None:
        super().__init__(*arguments)
        self._sparing, self._seat = sparing, (self.index, self.size)
        self._heard: list[list[Tensor] | None] = []

    def record(self, part: int) -> Record:
        return Record(part, self.step, *self._seat, self._heard)

    def mean_(self, tensor: Tensor) -> Tensor:
        self._heard.append([super().mean_(tensor).to("cpu", copy=True)])
        return tensor

    def all_to_all(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        super().all_to_all(sends, receives)
        own = list(sends.values())
        if self._sparing and not all(torch.equal(own[0], each) for each in own[1:]):
            self._heard.append(None)
        else:
            self._heard.append([each.to("cpu", copy=True) for each in receives.values()])

    def who_says(self, flag: bool) -> list[int]:
        self._heard[-1] = [torch.tensor(ranks := super().who_says(flag), device="cpu")]
        return ranks


class Replay(Meeting):
    def __init__(self, *arguments: Any, record: Record) -> None:
        super().__init__(*arguments)
        self._record, self._heard = record, deque(record.heard)

    @property
    def size(self) -> int:
        return self._record.size

    @property
    def index(self) -> int:
        return self._record.place

    def mean_(self, tensor: Tensor) -> Tensor:
        self.all_to_all({}, {0: tensor})
        return tensor

    def all_to_all(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> None:
        heard = self._heard.popleft() or map(torch.zeros_like, receives.values())
        for tensor, values in zip(receives.values(), heard, strict=True):
            tensor.copy_(values)

    def confirm(self) -> bool:
        return True

    def report(self, index: int, finite: bool | Tensor) -> None:
        """The ranks that met have dealt with that."""

    def who_says(self, flag: bool) -> list[int]:
        return [rank for ranks in self._heard.popleft() or () for rank in ranks.tolist()]
