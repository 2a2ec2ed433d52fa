"""SparseLoCo (Sarfi et al., arXiv 2508.15706)."""

import numpy as np
import torch
from torch import Tensor, nn

from decentsgd.codecs.packing import pack_bits, unpack_bits
from decentsgd.comm.channel import Channel
from decentsgd.errors import InputError
from decentsgd.training.methods.periodic import OuterStep, in_blocks, number

_CHUNK = 4096
_ENTRY_BITS = 14  # twelve for its place in the chunk, one for its sign, one for which of two sizes it has
_SIZES_BITS = 32


class SparseLoCo(OuterStep):
    """e ← β e + Δ;  q = the largest entries of each chunk of e, in two bits;  e ← e − q;  θ ← θ − lr mean q.

    Every rank sends its q to every other. `traffic` sets the density if the period is given, and else the
    period.
    """

    def __init__(
        self,
        module: nn.Module,
        channel: Channel,
        traffic: float | None,
        period: float | None = None,
        density: float | None = None,
        lr: float = 1.0,
        beta: float = 0.95,
    ) -> None:
        super().__init__(module, channel, lr, 0.0)
        self._beta = number("beta", beta, 0, 1)
        self._errors = self._remember([torch.zeros_like(in_blocks(x, _CHUNK)) for x in self._flat.parameters])
        chunks = sum(map(len, self._errors.values())) * max(1, channel.size - 1)  # that a rank sends
        self._kept = round(_CHUNK * number("density", 1 / 32 if density is None else density, 1 / _CHUNK, 1))
        if traffic and period and density is None:
            bits = 32 * self._values * self._ring * traffic * number("period", period, 1) / chunks
            self._kept, traffic = min(int((bits - _SIZES_BITS) / _ENTRY_BITS), _CHUNK), None
            if self._kept < 1 and channel.size > 1:
                raise InputError(
                    f"--traffic cannot pay for one entry a chunk every {period} steps; raise the period"
                )
        self._kept = max(self._kept, 1)
        self._set_period(traffic, period, chunks * (self._kept * _ENTRY_BITS + _SIZES_BITS) / 8, 15)
        self.choice = f"density {self._kept / _CHUNK:.3g}, {self.choice}"

    def _agree_(self, delta: Tensor, what: str) -> None:
        error, size = self._errors[delta.data_ptr()], self._channel.size
        error.mul_(self._beta).view(-1)[: len(delta)] += delta
        message, total = self._pack(error), torch.zeros_like(error)
        for rank, heard in enumerate(self._swap([message] * size, [message] * size, what)):
            places, values = self._unpack(heard, error)
            total.scatter_add_(1, places, values)
            if rank == self._channel.rank:
                error.scatter_add_(1, places, -values)
        delta.copy_(total.view(-1)[: len(delta)].div_(size))

    def _pack(self, error: Tensor) -> Tensor:
        error = error.cpu()
        places = torch.from_numpy(np.argpartition(error.abs().numpy(), -self._kept)[:, -self._kept :])
        values = error.gather(1, places)
        large = values.abs() > values.abs().mean(1, keepdim=True)
        sizes = [(values.abs() * among).sum(1) / among.sum(1).clamp(min=1) for among in (~large, large)]
        codes = (4 * places + 2 * (values < 0) + large).view(-1).int()
        return torch.cat(
            [torch.stack(sizes, 1).bfloat16().view(-1).view(torch.uint8), pack_bits(codes, _ENTRY_BITS)]
        )

    def _unpack(self, message: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        head = len(like) * _SIZES_BITS // 8
        sizes = message[:head].view(torch.bfloat16).view(-1, 2).float()
        codes = unpack_bits(message[head:], _ENTRY_BITS, len(like) * self._kept).view(len(like), -1).long()
        return (codes >> 2).to(like.device), (sizes.gather(1, codes & 1) * (1 - (codes & 2))).to(like)
