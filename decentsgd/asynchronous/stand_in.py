"""What a thread exchanges in place of the model, which it must not touch while the rank computes."""

import threading
from collections import Counter, deque

import torch
from torch import Tensor

from decentsgd.comm import devices
from decentsgd.comm.channel import Channel
from decentsgd.exchange.links import Links
from decentsgd.exchange.mixer import Mixer
from decentsgd.exchange.wires import build_wire


class StandIn:
    """The parameters of the last step, plus what exchanges have added since. Collective to construct.

    So a rank that is slow to step still keeps up with its neighbours, and each exchange builds on the one
    before. The three copies lie in host memory, because NCCL cannot serve pairs that form by chance.
    """

    def __init__(self, buffers: list[Tensor], channel: Channel, wire: str | None, seed: int) -> None:
        self._last, self.owed, self._sent = (
            [devices.host_empty(x.shape, x.dtype, near=x).zero_() for x in buffers] for _ in range(3)
        )
        self.mixer = Mixer(channel, build_wire(wire), None, in_place=False)
        self.mixer.prepare(self._sent)
        self._rank, self._seed = channel.rank, seed
        self._lock = threading.Lock()  # held for a pass over the copies, and never while waiting for a peer
        self._owes = False
        self._exchanges = Counter[int]()
        self._spoilt = set[int]()
        self.catch_up(buffers)

    def catch_up(self, buffers: list[Tensor]) -> None:
        """Add to the parameters what they are owed, and stand in for the result."""
        with self._lock:
            for x, last, owed in zip(buffers, self._last, self.owed, strict=True):
                if self._owes:
                    x += owed.to(x.device)
                    owed.zero_()
                last.copy_(x)
            self._owes = False

    def exchange(self, peer: int) -> None:
        """Meet the peer's stand-in halfway. One gains what the other loses, so the sum is kept."""
        with self._lock:
            for last, owed, sent in zip(self._last, self.owed, self._sent, strict=True):
                torch.add(last, owed, out=sent)
        self._exchanges[peer] += 1
        key = (self._seed, *sorted((self._rank, peer)), self._exchanges[peer])
        for index, sent in enumerate(self._sent):
            links = Links((peer,), {peer: 0.5}, True, self._exchanges.total(), (*key, index))
            deque(self.mixer.stream(sent, links, change=True), maxlen=0)
        with self._lock:
            for owed, change in zip(self.owed, self._sent, strict=True):
                owed += change
            self._owes = True
            self._spoilt.update(self.mixer.checks.not_finite)
            self.mixer.checks.not_finite.clear()

    def take_spoilt(self) -> set[int]:
        """The ranks whose values were not finite, and so were left out, since the last call."""
        with self._lock:
            spoilt, self._spoilt = self._spoilt, set()
        return spoilt

    def close(self) -> None:
        self.mixer.close()
        del self._last, self.owed, self._sent
