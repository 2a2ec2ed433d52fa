"""Mixing a tensor with the neighbours', in pieces.

Several pieces are in flight at once, so that they share the latency, and so that conversion, copies, the wire
and the arithmetic overlap.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from decentsgd.comm.carriers import Carrier, Post
from decentsgd.comm.channel import Channel
from decentsgd.comm.transport import Transport
from decentsgd.comm.worker import Worker
from decentsgd.exchange.checks import Checks
from decentsgd.exchange.gpu_piece import GpuPiece
from decentsgd.exchange.in_place import InPlace
from decentsgd.exchange.links import Links
from decentsgd.exchange.routes import DATA, Piece, Routes
from decentsgd.exchange.scratch import Scratch
from decentsgd.exchange.shared import Host
from decentsgd.exchange.wires.base import Wire

PIECE_BYTES = 2**19  # stays in a core's cache
GPU_PIECE_BYTES = 2**24  # takes longer to copy than its kernels take to launch


class Mixer:
    """Carries out this rank's part of the rounds, and counts the bytes. It leaves out a source that has died.

    All ranks must construct it, and call `allocate` and `prepare`, together.
    """

    def __init__(self, channel: Channel, wire: Wire, piece_bytes: int | None, in_place: bool) -> None:
        self.bytes_sent = 0
        self.checks = Checks()
        #: How the tensors of GPUs travel, in words. It can still be read after `close`.
        self.route: str | None = None
        self._channel = channel
        self._wire = wire
        self._piece_bytes = piece_bytes
        self._transport: Transport | None = None
        self._host = Host(channel)
        self._may_share = in_place
        self._in_place = InPlace(channel, self._host, self.checks)
        self._scratch = Scratch()

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A buffer for parameters: in shared memory, if a partner could mix it in place there."""
        wanted = not self._channel.stage_all and device.type == "cpu" and self._wire.is_exact(dtype)
        shared = self._in_place.allocate(numel, dtype, wanted) if self._may_share else None
        return torch.empty(numel, dtype=dtype, device=device) if shared is None else shared

    def prepare(self, buffers: Sequence[Tensor]) -> None:
        """Set up the memory and the transport for mixing these buffers, and free those of earlier calls."""
        largest = max((x.nbytes for x in buffers), default=0)
        on_host = all(x.is_cpu and not self._channel.stages(x) for x in buffers)
        if self._transport is not None:
            self._transport.close()
        self._transport = transport = Transport(self._channel, DATA, (x.device for x in buffers))
        self.route = transport.route
        piece_bytes = self._piece_bytes or (GPU_PIECE_BYTES if transport.has_gpus else PIECE_BYTES)
        self._routes = Routes(self._channel, self._host, transport, largest, piece_bytes, on_host)
        self._in_place.keep_only(buffers)
        self._scratch = Scratch()

    def worker(self) -> Worker:
        """A worker that can run this mixer in the background. It is valid until the next `prepare`."""
        return self._routes.transport.worker()

    def close(self) -> None:
        """Let go of all memory. `bytes_sent` and `checks` stay."""
        self._routes.transport.close()
        del self._routes, self._transport, self._in_place, self._scratch

    def mix_(self, x: Tensor, links: Links) -> None:
        """Send x to the targets, and add Σ w (x_source − x) to it."""
        if links.paired and self._in_place.mix_(x, links):
            self.bytes_sent += x.nbytes
        elif links.targets or links.weights:
            deque(self.stream(x, links, change=False), maxlen=0)

    def stream(self, x: Tensor, links: Links, change: bool) -> Iterator[int]:
        """`mix_`, yielding the length of each piece as it is done.

        With `change`, x is set to what would have been added to it.
        """
        routes, wire = self._routes, self._wire
        masked, kind = routes.transport.has_gpus, GpuPiece if x.is_cuda else Piece
        parts = wire.cut(x, routes.slot_bytes, masked)

        def mix_piece(index: int, start: int) -> Iterator[None]:
            piece = kind(parts[index], index, start, links, change, routes, self._scratch, self.checks)
            yield from wire.mix(piece)
            piece.release()

        in_flight = [mix_piece(*each) for each in enumerate(accumulate(map(len, parts[:-1]), initial=0))]
        depth = min(len(parts), wire.pieces_per_trip(routes.slots, routes.slot_bytes, masked))
        # Each piece is a generator that pauses while its messages travel. It is resumed once `depth` later
        # pieces have started the same trip. The oldest is resumed first, which frees its slot for a new one.
        # Messages are matched by their order, so all ranks must keep this one.
        for newest in range(len(parts) + depth * wire.trips):
            for trips_done in range(wire.trips, -1, -1):
                if 0 <= (index := newest - depth * trips_done) < len(parts):
                    next(in_flight[index], None)
                    if trips_done == wire.trips:
                        yield len(parts[index])
        self.checks.start_reading(links.step)
        self.bytes_sent += len(links.targets) * self._wire.bytes_for(len(x), x.dtype)

    def exchange(
        self, messages: Mapping[int, Tensor], like: Tensor, finite: bool | Tensor, links: Links
    ) -> dict[int, Tensor]:
        """Send each target its message, and return the sources', which the next such call overwrites.

        All messages are shaped `like`. Packed bytes show no NaN, so `finite` travels beside each, and says
        whether the sender's model is finite. If it is not, the receiver gets `like` in place of the message.
        """
        mine = like.new_empty((), dtype=torch.bool).fill_(finite if like.is_cuda else bool(finite))
        flags = {peer: torch.empty_like(mine) for peer in links.weights}
        heard = {peer: self._scratch.get(("heard", k), like).view(like.shape) for k, peer in enumerate(flags)}
        self.bytes_sent += sum(message.nbytes for message in messages.values())
        lost = self._carry(
            [(part, peer) for peer, sent in messages.items() for part in (mine, sent.contiguous())],
            [(part, peer) for peer in heard for part in (flags[peer], heard[peer])],
            like.device,
            links,
        )
        heard = {peer: message for peer, message in heard.items() if peer not in lost}
        self._judge(self._channel.rank, mine, links)
        for peer, message in heard.items():
            self._judge(peer, flags[peer], links)
            if like.is_cuda or not flags[peer]:
                torch.where(flags[peer], message, like, out=message)
        self.checks.start_reading(links.step)
        return heard

    def exchange_varying(
        self, messages: Mapping[int, Tensor], like: Tensor, finite: bool, links: Links
    ) -> dict[int, Tensor]:
        """`exchange` for flat messages of any length. The lengths go first, which costs one more trip."""
        host = torch.device("cpu")
        sending = {
            peer: torch.tensor(len(sent) if finite else -1, device=host) for peer, sent in messages.items()
        }
        coming = {peer: torch.tensor(0, device=host) for peer in links.weights}
        lost = self._carry(_addressed(sending), _addressed(coming), host, links)
        lengths = {peer: int(length) for peer, length in coming.items() if peer not in lost}

        sends = {peer: sent.contiguous() for peer, sent in messages.items() if finite and len(sent)}
        inboxes = {peer: like.new_empty(length) for peer, length in lengths.items() if length > 0}
        self.bytes_sent += sum(part.nbytes for part in (*sending.values(), *sends.values()))
        lost = self._carry(_addressed(sends), _addressed(inboxes), like.device, links)
        heard = {}
        for peer, length in lengths.items():
            if length < 0:
                self.checks.refuse(peer, links.step)
                heard[peer] = like.clone()
            elif peer not in lost:
                heard[peer] = inboxes[peer] if length else like.new_empty(0)
        if not finite:
            self.checks.refuse(self._channel.rank, links.step)
        return heard

    def _carry(self, sends: Post, receives: Post, device: torch.device, links: Links) -> set[int]:
        """Send and receive tensors that lie on this device, and return the sources that have died."""
        on_gpu = device.type == "cuda"
        carrier = self._routes.transport.carrier(device) if on_gpu else Carrier(self._channel, DATA)
        return carrier.start(sends, receives, links.what)()

    def _judge(self, rank: int, finite: Tensor, links: Links) -> None:
        if finite.is_cuda:
            self.checks.note_finite(rank, finite)
        elif not finite:
            self.checks.refuse(rank, links.step)


def _addressed(tensors: Mapping[int, Tensor]) -> Post:
    return [(tensor, peer) for peer, tensor in tensors.items()]
