"""The fast path: x += Σ w (x_peer − x), in pieces, with buffers that are made once.

A piece is copied to an outbox (converted to the wire's type, or staged from a GPU, on the way). Peers on
other hosts get it as a message. Peers on this host get an empty message, read the outbox, and reply with
another. A few pieces are in flight at once, so conversion, copies, the wire and the arithmetic overlap.

Every path does the same IEEE operations in the same order, never a fused multiply-add with an inexact
product. So results do not depend on the piece size or on where the ranks run.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from decentsgd.transport.channel import Channel
from decentsgd.transport.messages import Transfer, host_empty
from decentsgd.transport.shared import Host

PIECE_BYTES = 2**19
CACHE_BYTES = 2**18  # several operations in a row on this much stay within a core's cache
_WINDOW = 4
_DATA, _READ = 0, 1  # tags


class _Piece(NamedTuple):
    x: Tensor
    sent: Tensor
    heard: dict[int, Tensor]
    receives: list[Transfer]
    sends: list[Transfer]


class Mixer:
    """Exchanges tensors with neighbours, and mixes them. `allocate` and `prepare` are collective."""

    def __init__(
        self, channel: Channel, wire_dtype: torch.dtype | None, piece_bytes: int | None, in_place: bool
    ) -> None:
        self.bytes_sent = 0
        self._channel = channel
        self._host = Host(channel)
        self._wire_dtype = wire_dtype
        self._piece_bytes = piece_bytes or PIECE_BYTES
        self._in_place = in_place and wire_dtype is None and not channel.stage_all
        self._token = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._models: dict[int, dict[int, Tensor]] = {}  # address of a shared buffer -> the host's copies
        self._outboxes: dict[int, Tensor] = {}
        self._memory: dict[tuple, Tensor] = {}

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A buffer for parameters: in shared memory, if a partner could mix it in place there."""
        blocks = self._host.share(numel * dtype.itemsize, self._in_place and device.type == "cpu")
        if not blocks:
            return torch.empty(numel, dtype=dtype, device=device)
        copies = {rank: block.view(dtype) for rank, block in blocks.items()}
        self._models[copies[self._channel.rank].data_ptr()] = copies
        return copies[self._channel.rank]

    def prepare(self, buffers: Sequence[Tensor]) -> None:
        """Size the outbox for these buffers, and let go of what served earlier ones."""
        largest = max((x.nbytes for x in buffers), default=0)
        self._slot_bytes = max(-(-min(self._piece_bytes, largest) // 16) * 16, 16)
        self._slots = min(_WINDOW, max(1, -(-largest // self._slot_bytes)))
        on_host = all(x.is_cpu and not self._channel.stages(x) for x in buffers)
        self._outboxes = self._host.share(self._slots * self._slot_bytes, on_host)
        self._models = {
            x.data_ptr(): self._models[x.data_ptr()] for x in buffers if x.data_ptr() in self._models
        }
        self._memory = {}

    def exchange(
        self, messages: Mapping[int, Tensor], sources: Sequence[int], like: Tensor, what: str
    ) -> dict[int, Tensor]:
        """Send each target its message, and return those of the live sources, until the next such call."""
        channel = self._channel
        heard = {
            source: self._buffer(("heard", index), like.numel(), like).view(like.shape)
            for index, source in enumerate(sources)
        }
        sends = [channel.isend(message, target, _DATA) for target, message in messages.items()]
        receives = [channel.irecv(tensor, source, _DATA) for source, tensor in heard.items()]
        channel.wait(receives + sends, what)
        self.bytes_sent += sum(message.nbytes for message in messages.values())
        return {transfer.peer: heard[transfer.peer] for transfer in receives if not transfer.lost}

    def mix_pair_(self, x: Tensor, partner: int, weight: float, what: str) -> None:
        """`mix_` for two ranks that hear only each other, with the same weight. Both must call this."""
        copies = self._models.get(x.data_ptr(), {})
        if partner not in copies or x.shape != copies[partner].shape:
            self.mix_(x, [partner], {partner: weight}, what)
            return
        # Each of the two updates one half of both models.
        low, high = sorted((self._channel.rank, partner))
        middle = len(x) // 128 * 64
        half = slice(0, middle) if partner == high else slice(middle, None)
        step = CACHE_BYTES * torch.get_num_threads() // x.element_size()
        chunks = zip(copies[low][half].split(step), copies[high][half].split(step), strict=True)
        self._meet(partner, what)
        for a, b in chunks:
            if weight == 0.5:
                b.copy_(a.lerp_(b, 0.5))
            else:
                for_a = torch.sub(b, a, out=self._buffer("a", step, x)[: len(a)]).mul_(weight)
                for_b = torch.sub(a, b, out=self._buffer("b", step, x)[: len(a)]).mul_(weight)
                a += for_a
                b += for_b
        self._meet(partner, what)
        self.bytes_sent += x.nbytes

    def mix_(self, x: Tensor, targets: Sequence[int], weights: Mapping[int, float], what: str) -> None:
        """Send x to the targets and mix in the sources that `weights` names. A dead source is left out."""
        if targets or weights:
            for _ in self.stream(x, targets, weights, what, change=False):
                pass

    def stream(
        self, x: Tensor, targets: Sequence[int], weights: Mapping[int, float], what: str, change: bool
    ) -> Iterator[int]:
        """`mix_`, yielding the length of each piece as it is done.

        With `change`, x is set to what would have been added to it.
        """
        narrow = self._wire_dtype is not None and self._wire_dtype.itemsize < x.element_size()
        wire = self._wire_dtype if narrow and self._wire_dtype else x.dtype
        window: deque[_Piece] = deque()
        for index, part in enumerate(x.split(self._slot_bytes // wire.itemsize)):
            if len(window) == self._slots:
                yield self._finish(window.popleft(), weights, what, change)
            window.append(self._start(part, index % self._slots, wire, targets, weights))
        for piece in window:
            yield self._finish(piece, weights, what, change)
        self.bytes_sent += len(targets) * len(x) * wire.itemsize

    def _start(
        self, x: Tensor, slot: int, wire: torch.dtype, targets: Sequence[int], weights: Mapping[int, float]
    ) -> _Piece:
        channel, start = self._channel, slot * self._slot_bytes

        def box(rank: int, key: object) -> Tensor:
            memory = self._outboxes[rank] if rank in self._outboxes else self._box(key, x)
            return memory[start : start + len(x) * wire.itemsize].view(wire)

        heard = {source: box(source, index) for index, source in enumerate(weights)}
        # A copy between a GPU and the host converts on the CPU, so conversions are done on the GPU.
        sent = box(channel.rank, "out").copy_(x if x.is_cpu else x.to(wire))
        if wire == torch.float16 != x.dtype:  # saturate: an infinity would destroy every model it reaches
            sent.clamp_(-65504, 65504)
        sends = [channel.isend(self._message(peer, sent), peer, _DATA) for peer in targets]
        receives = [channel.irecv(self._message(peer, heard[peer]), peer, _DATA) for peer in heard]
        sends += [channel.irecv(self._token, peer, _READ) for peer in targets if peer in self._outboxes]
        return _Piece(x, sent, heard, receives, sends)

    def _finish(self, piece: _Piece, weights: Mapping[int, float], what: str, change: bool) -> int:
        channel = self._channel
        channel.wait(piece.receives, what)
        live = {transfer.peer: weights[transfer.peer] for transfer in piece.receives if not transfer.lost}
        self._combine(piece, live, change)
        replies = [channel.isend(self._token, peer, _READ) for peer in piece.heard if peer in self._outboxes]
        channel.wait(piece.sends + replies, what)
        return len(piece.x)

    def _combine(self, piece: _Piece, weights: Mapping[int, float], change: bool) -> None:
        x = piece.x

        def scratch(name: str) -> Tensor:
            return self._buffer(name, self._slot_bytes // piece.sent.element_size(), x)[: len(x)]

        def beside_x(tensor: Tensor, name: str) -> Tensor:
            usable = tensor.dtype == x.dtype and not self._channel.stages(x)
            return tensor if usable else scratch(name).copy_(tensor.to(x.device))

        exact = piece.sent.dtype == x.dtype
        if exact and not change and list(weights.values()) == [0.5]:
            (peer,) = weights  # in rank order, so that both partners end with the same bits
            theirs = beside_x(piece.heard[peer], "sum")
            low, high = (x, theirs) if self._channel.rank < peer else (theirs, x)
            torch.lerp(low, high, 0.5, out=x)
            return
        mine = x if exact else beside_x(piece.sent, "mine")  # rounding one's own copy too keeps the mean
        total = scratch("sum") if weights else scratch("sum").zero_()
        for index, (peer, weight) in enumerate(weights.items()):
            name = "term" if index else "sum"
            term = torch.sub(beside_x(piece.heard[peer], name), mine, out=scratch(name)).mul_(weight)
            if index:
                total += term
        if change:
            x.copy_(total)
        else:
            x += total

    def _meet(self, partner: int, what: str) -> None:
        channel = self._channel
        channel.wait(
            [channel.irecv(self._token, partner, _DATA), channel.isend(self._token, partner, _DATA)], what
        )

    def _message(self, peer: int, data: Tensor) -> Tensor:
        return self._token if peer in self._outboxes else data

    def _box(self, name: object, near: Tensor) -> Tensor:
        key, shape = ("box", name, near.device), [self._slots * self._slot_bytes]
        if key not in self._memory:
            staged = self._channel.stages(near)
            self._memory[key] = (
                host_empty(shape, torch.uint8, near) if staged else near.new_empty(shape, dtype=torch.uint8)
            )
        return self._memory[key]

    def _buffer(self, name: object, numel: int, like: Tensor) -> Tensor:
        key = (name, like.dtype, like.device)
        if key not in self._memory or len(self._memory[key]) < numel:
            self._memory[key] = like.new_empty(numel)
        return self._memory[key][:numel]
