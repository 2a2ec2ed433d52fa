"""The fastest route, for two ranks on one host that mix only with each other.

Their models lie in shared memory, so nothing is copied: each rank computes one half of both models.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from decentsgd.comm import timing
from decentsgd.comm.channel import Channel
from decentsgd.comm.group import Message
from decentsgd.exchange.arithmetic import both_finite, is_finite, meet_halfway
from decentsgd.exchange.checks import Checks
from decentsgd.exchange.links import Links
from decentsgd.exchange.routes import DATA
from decentsgd.exchange.scratch import Scratch, cache_length
from decentsgd.exchange.shared import Host, Shared


class InPlace:
    def __init__(self, channel: Channel, host: Host, checks: Checks) -> None:
        self._channel = channel
        self._host = host
        self._checks = checks
        self._models: dict[int, Shared] = {}  # by the address of this rank's buffer
        self._scratch = Scratch()

    def allocate(self, numel: int, dtype: torch.dtype, wanted: bool) -> Tensor | None:
        """A buffer that the host's other ranks can reach, if all of them can have one. Collective."""
        shared = self._host.share(numel * dtype.itemsize, wanted, for_model=True)
        if not shared:
            return None
        buffer = shared[self._channel.rank].view(dtype)
        self._models[buffer.data_ptr()] = shared
        return buffer

    def keep_only(self, buffers: Sequence[Tensor]) -> None:
        kept = {x.data_ptr() for x in buffers}
        self._models = {address: shared for address, shared in self._models.items() if address in kept}

    def mix_(self, x: Tensor, links: Links) -> bool:
        """Mix x if it is a whole buffer that the partner can reach, and return whether it was."""
        ((partner, weight),) = links.weights.items()
        shared = self._models.get(x.data_ptr())
        if shared is None or partner not in shared or x.nbytes != shared[partner].nbytes:
            return False
        pair = low, high = sorted((self._channel.rank, partner))
        middle = len(x) // 128 * 64
        half = slice(0, middle) if partner == high else slice(middle, None)
        ones, others = (shared[rank].view(x.dtype)[half].split(cache_length(x)) for rank in (low, high))
        spoilt = bytearray(2)
        with shared.exposed():
            self._meet(partner, spoilt, links)
            for a, b in zip(ones, others, strict=True):
                if not both_finite(a, b):
                    spoilt[0] |= not is_finite(a)
                    spoilt[1] |= not is_finite(b)
                elif weight == 0.5:
                    meet_halfway(a, b, out=a)
                    b.copy_(a)
                else:
                    for_a = torch.sub(b, a, out=self._scratch.get("a", a)).mul_(weight)
                    for_b = torch.sub(a, b, out=self._scratch.get("b", a)).mul_(weight)
                    a += for_a
                    b += for_b
            in_other_half = self._meet(partner, spoilt, links)
        for rank, here, there in zip(pair, spoilt, in_other_half, strict=True):
            if here or there:
                self._checks.refuse(rank, links.step)
        return True

    def _meet(self, partner: int, news: bytearray, links: Links) -> bytearray:
        """Wait until the partner gets here too, and swap a few bytes with it."""
        group, reply = self._channel.group, bytearray(len(news))
        messages = Message(reply, partner, DATA, False), Message(news, partner, DATA, True)
        timing.wait_for(group, group.start(messages), links.what)
        return reply
