"""Mixing a tensor with the neighbours', in pieces.

Several pieces are in flight at once, so that they share the latency, and so that conversion, copies, the wire
and the arithmetic overlap.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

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
    """Its construction, `allocate` and `prepare` are collective. A dead source is always left out."""

    def __init__(self, channel: Channel, wire: Wire, piece_bytes: int | None, in_place: bool) -> None:
        self.bytes_sent = 0
        self.checks = Checks()
        #: The transport's, which outlives `close`.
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
        """Size the outbox for these buffers, and let go of what served earlier ones."""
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
        """What can run this mixer beside the compute, until the next `prepare`."""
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

        def journey(index: int, start: int) -> Iterator[None]:
            piece = kind(parts[index], index, start, links, change, routes, self._scratch, self.checks)
            yield from (wire.mix_masked if masked else wire.mix)(piece)
            piece.release()

        journeys = [journey(*each) for each in enumerate(accumulate(map(len, parts[:-1]), initial=0))]
        depth = min(len(parts), wire.pieces_per_trip(routes.slots, routes.slot_bytes, masked))
        # A piece goes on once `depth` later ones have set out on the same trip. The oldest goes first, and
        # so frees its slot. All ranks keep this order, by which their messages are matched.
        for newest in range(len(parts) + depth * wire.trips):
            for trips_done in range(wire.trips, -1, -1):
                if 0 <= (index := newest - depth * trips_done) < len(parts):
                    next(journeys[index], None)
                    if trips_done == wire.trips:
                        yield len(parts[index])
        if masked:
            self.checks.start_reading(links.step)
        self.bytes_sent += len(links.targets) * self._wire.bytes_for(len(x), x.dtype)

    def exchange(
        self, messages: Mapping[int, Tensor], like: Tensor, finite: bool | Tensor, links: Links
    ) -> dict[int, Tensor]:
        """Send each target its message, and return the sources', until the next such call.

        A message may be packed bytes, so `finite` travels beside it and speaks for the model that it came
        from. `like` stands in for a message that is not sound for, since the rule expects one.
        """
        channel, sources = self._channel, list(links.weights)
        heard = {
            peer: self._scratch.get(("heard", k), like).view(like.shape) for k, peer in enumerate(sources)
        }
        self.bytes_sent += sum(message.nbytes for message in messages.values())
        if like.is_cuda:
            return self._exchange_masked(messages, heard, like, finite, links)
        flags = torch.full([1 + len(sources)], bool(finite), device="cpu")
        mine, *theirs = flags.split(1)
        transfers = channel.start(
            [(part, peer) for peer, message in messages.items() for part in (mine, message)],
            [
                (part, peer)
                for peer, flag in zip(sources, theirs, strict=True)
                for part in (flag, heard[peer])
            ],
            DATA,
        )
        channel.wait(transfers, links.what)
        lost = {each.peer for each in transfers if each.lost and not each.message.outgoing}
        for rank, sound in zip([channel.rank, *sources], flags.tolist(), strict=True):
            if not sound and rank not in lost:
                self.checks.refuse(rank, links.step)
                if rank in heard:
                    heard[rank].copy_(like)
        return {peer: message for peer, message in heard.items() if peer not in lost}

    def _exchange_masked(
        self,
        messages: Mapping[int, Tensor],
        heard: dict[int, Tensor],
        like: Tensor,
        finite: bool | Tensor,
        links: Links,
    ) -> dict[int, Tensor]:
        """The same messages as on a CPU, but the flags stay on the GPU."""
        mine = like.new_empty((), dtype=torch.bool).fill_(finite)
        flags = {peer: torch.empty_like(mine) for peer in heard}
        lost = self._routes.transport.carrier(like.device).start(
            [(part, peer) for peer, sent in messages.items() for part in (mine, sent.contiguous())],
            [(part, peer) for peer in heard for part in (flags[peer], heard[peer])],
            links.what,
        )()
        heard = {peer: message for peer, message in heard.items() if peer not in lost}
        self.checks.note_finite(self._channel.rank, mine)
        for peer, message in heard.items():
            torch.where(self.checks.note_finite(peer, flags[peer]), message, like, out=message)
        self.checks.start_reading(links.step)
        return heard
