"""One rank of a job without the others, so that its own work can be timed on one core or one GPU.

The absent ranks agree with it at start-up, and afterwards send zeros. The mean's work does not depend on
the values that it hears. On a GPU the rank takes NCCL's route, and one kernel stands in for each NCCL batch.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

import decentsgd
from decentsgd.comm import transport
from decentsgd.comm.carriers import Carrier, Finish, Post
from decentsgd.comm.group import Group, Message, Transfer
from decentsgd.exchange.checks import Checks
from decentsgd.models.gpt import gpt_124m

RANKS = 8
SETTINGS: dict[str, Any] = {"traffic": 0.01, "overlap": True}
#: Layers, width, vocabulary and context. 124M is GPT-2.
GPTS = {
    "0.7M": (3, 128, 640, 128),
    "7M": (8, 256, 2048, 128),
    "70M": (21, 512, 4608, 128),
    "124M": (12, 768, 50304, 1024),
    "1.2B": (38, 1600, 46080, 1024),
}


def tied_gpt(size: str) -> nn.Module:
    layers, width, vocabulary, context = GPTS[size]
    return gpt_124m((context,), vocabulary, layers, width, heads=width // 64)


class _Absent(Group):
    description = "with absent ranks"

    def start(self, messages: Sequence[Message]) -> Sequence[Transfer]:
        if not all(message.outgoing for message in messages):
            raise RuntimeError("an absent rank was expected to send more than an exchange's messages")
        return [Transfer(message) for message in messages]

    def wait(self, transfers: Sequence[Transfer], what: str, timeout: float | None = None) -> None:
        pass

    def split(self, colour: int | None, key: int) -> Group:
        return self

    def _gather_bytes(self, mine: bytes, what: str, timeout: float | None, bounded: bool) -> dict[int, bytes]:
        return dict.fromkeys(range(self.size), mine)


class _Zeros(Carrier):
    def __init__(self, *_: object) -> None:
        pass

    def start(self, sends: Post, receives: Post, what: str) -> Finish:
        if receives:
            torch._foreach_zero_([tensor for tensor, _ in receives])
        return set


@contextmanager
def lone_gossip(model: nn.Module, optimizer: torch.optim.Optimizer) -> Iterator[decentsgd.Gossip]:
    with (
        mock.patch.multiple(transport, Carrier=_Zeros, Nccl=_Zeros, _objection=lambda reports: None),
        mock.patch.object(Checks, "refuse", lambda *_: None),  # a flag of zero says "not finite"
        decentsgd.Gossip(model, optimizer=optimizer, group=_Absent(0, range(RANKS)), **SETTINGS) as gossip,
    ):
        yield gossip
