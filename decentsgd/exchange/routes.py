"""How a piece reaches a neighbour: as a message, or through shared memory. `gpu_piece.py` has a GPU's way.

A piece is written to a slot of this rank's outbox. Peers on other hosts get it as a message. Peers on this
host get an empty message, read the outbox, and reply with another.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from decentsgd.comm.channel import Channel
from decentsgd.comm.group import Transfer
from decentsgd.comm.transport import Transport
from decentsgd.exchange.arithmetic import finite_mask
from decentsgd.exchange.checks import Checks
from decentsgd.exchange.links import Links
from decentsgd.exchange.scratch import Scratch
from decentsgd.exchange.shared import Host

DATA, _READ = 0, 1  # tags
_WINDOW = 4


class Routes:
    """The outbox and the inboxes, for tensors of up to `largest` bytes. All ranks must construct it together.

    Each box is a ring of a few slots, and a slot holds one piece.
    """

    def __init__(
        self, channel: Channel, host: Host, transport: Transport, largest: int, piece_bytes: int, shared: bool
    ) -> None:
        self.channel, self.transport = channel, transport
        self.slot_bytes = max(-(-min(piece_bytes, largest) // 16) * 16, 16)
        self.slots = min(_WINDOW, max(1, -(-largest // self.slot_bytes)))
        self.outboxes = host.share(self.slots * self.slot_bytes, shared)
        self.token = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._boxes: dict[tuple[object, torch.device], Tensor] = {}

    def box(self, rank: int, name: object, near: Tensor) -> Tensor:
        """The memory for that rank's pieces: its outbox if that is shared, or else a box on near's device."""
        if rank in self.outboxes:
            return self.outboxes[rank]
        key, shape = (name, near.device), [self.slots * self.slot_bytes]
        if key not in self._boxes:
            self._boxes[key] = near.new_empty(shape, dtype=torch.uint8)
        return self._boxes[key]


class Piece:
    """A part `x` of a tensor, on its way through one round. This is all that a wire is given.

    It is piece number `index`, and begins at the tensor's element `start`. With `change`, the wire must
    replace x by the change that mixing would make, and not apply that change.
    """

    def __init__(
        self,
        x: Tensor,
        index: int,
        start: int,
        links: Links,
        change: bool,
        routes: Routes,
        scratch: Scratch,
        checks: Checks,
    ) -> None:
        self.x, self.index, self.start, self.links, self.change = x, index, start, links, change
        self.scratch, self.checks = scratch, checks
        self.rank = routes.channel.rank
        #: Whether any rank has a GPU. A wire must then read no value on the host, but mask bad ones out.
        self.masked = routes.transport.has_gpus
        self._routes = routes
        self._heard: dict[int, Tensor] = {}
        self._sends: list[Transfer] = []
        self._receives: Sequence[Transfer] = ()
        self._borrowed_from: list[int] = []

    def offer(self, dtype: torch.dtype) -> Tensor:
        """x's values in this type, to be given to `post`. In x's own type they must not be changed."""
        return self._slot(self.rank, "out", dtype).copy_(self.x)

    def post(self, outbox: Tensor) -> None:
        """Start sending the outbox to all targets, and receiving the sources'."""
        routes, targets = self._routes, self.links.targets
        near, token = routes.outboxes, routes.token
        self._heard = {peer: self._slot(peer, k, outbox.dtype) for k, peer in enumerate(self.links.weights)}
        self._borrowed_from = [peer for peer in self._heard if peer in near]
        self._start(
            [(token if peer in near else outbox, peer) for peer in targets],
            [(token if peer in near else inbox, peer) for peer, inbox in self._heard.items()],
        )
        if readers := [(token, peer) for peer in targets if peer in near]:
            self._sends += routes.channel.start(receives=readers, tag=_READ)

    def post_each(self, messages: Mapping[int, Tensor], longest: int | None = None) -> None:
        """Start sending each peer its own flat message, and receiving one of the same size from that peer.

        A message of more than `longest` elements travels in parts. A GPU's piece cannot split its messages.
        """

        def parts(wholes: Mapping[int, Tensor]) -> list[tuple[Tensor, int]]:
            return [
                (part, peer)
                for peer, whole in wholes.items()
                for part in (whole.split(longest) if longest and len(whole) > longest else [whole])
            ]

        self._heard = {peer: torch.empty_like(message) for peer, message in messages.items()}
        self._start(parts(messages), parts(self._heard))

    def hear(self) -> dict[int, Tensor]:
        """Wait for what was last posted, and return the live sources' messages."""
        if self._routes.channel.wait(self._receives, self.links.what):
            return self._heard
        lost = {each.peer for each in self._receives if each.lost}
        return {peer: message for peer, message in self._heard.items() if peer not in lost}

    def refuse(self, rank: int) -> None:
        """Note that this rank's values are not finite."""
        self.checks.refuse(rank, self.links.step)

    def check(self, rank: int, values: Tensor) -> Tensor:
        """A mask of whether that rank's values are finite. If not, it is refused, on a GPU a bit later."""
        finite = finite_mask(values)
        if self.masked:
            self.checks.note_finite(rank, finite)
        elif not finite:
            self.refuse(rank)
        return finite

    def release(self) -> None:
        """Tell neighbours on this host that their piece has been read, and wait until ours has been too."""
        channel = self._routes.channel
        if self._borrowed_from:
            self._sends += channel.start(
                [(self._routes.token, peer) for peer in self._borrowed_from], tag=_READ
            )
        channel.wait(self._sends, self.links.what)

    def _start(self, sends: list[tuple[Tensor, int]], receives: list[tuple[Tensor, int]]) -> None:
        transfers = self._routes.channel.start(sends, receives, DATA)
        self._sends += transfers[: len(sends)]
        self._receives = transfers[len(sends) :]

    def _slot(self, rank: int, name: object, dtype: torch.dtype) -> Tensor:
        routes = self._routes
        start = self.index % routes.slots * routes.slot_bytes
        return routes.box(rank, name, self.x)[start : start + self.x.numel() * dtype.itemsize].view(dtype)
