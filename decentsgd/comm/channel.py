"""Tensors of any dtype, layout and device between ranks: messages, and collectives built from them.

A library's own collectives cannot name a silent peer, go on without a dead one, or promise the same bits
however the ranks are started and placed.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from decentsgd.comm import devices, timing
from decentsgd.comm.agreement import Agreement
from decentsgd.comm.environment import switch
from decentsgd.comm.group import COLLECTIVE_TAG, TIMEOUT_S, Group, Message, Transfer
from decentsgd.errors import PeerTimeout

_BLOCK_BYTES = 16 * 2**20  # bounds a reduction's scratch memory

Post = Iterable[tuple[Tensor, int]]  # tensors, each with its peer


class Channel(Agreement):
    """Messages and collectives that time out. All live ranks construct it and call its collectives.

    `staging` True sends every tensor through a host copy, False hands device pointers to the group, and None
    follows DECENTSGD_STAGING or else asks the group. A collective with `among` is of those ranks alone.
    """

    def __init__(
        self, group: Group, *, timeout: float = TIMEOUT_S, survive: bool = False, staging: bool | None = None
    ) -> None:
        super().__init__(group, timeout=timeout, survive=survive)
        staging = switch("DECENTSGD_STAGING") if staging is None else staging
        direct = group.takes_cuda() if staging is None else not staging
        self.stages_cuda = not all(self.gather(direct, "at start-up").values())
        self.stage_all = bool(staging)
        self.bytes_sent = 0

    def stages(self, tensor: Tensor) -> bool:
        """Whether this tensor travels by way of a copy in host memory."""
        return self.stage_all or (not tensor.is_cpu and (self.stages_cuda or not tensor.is_cuda))

    def start(self, sends: Post = (), receives: Post = (), tag: int = 0) -> Sequence[Transfer]:
        """Start one batch; its transfers are listed with the sends first. Leave the tensors alone till done.

        The sends also start first. Otherwise this rank's announcement, or the go-ahead for it, queues behind
        bulk data, and over TCP the two directions take turns.
        """
        messages, staged = [], {}
        last = memory = None
        for tensor, peer in sends:
            if tensor is not last:  # one copy serves a row of peers
                last, memory = tensor, self._memory_for(tensor)
                if memory is not tensor:
                    memory.copy_(tensor.detach())
            assert memory is not None
            self.bytes_sent += memory.nbytes
            messages.append(Message(memory, peer, tag, True))
        for tensor, peer in receives:
            if (memory := self._memory_for(tensor)) is not tensor:
                staged[len(messages)] = tensor.detach()
            messages.append(Message(memory, peer, tag, False))
        transfers = self.group.start(messages)
        for index, tensor in staged.items():
            transfers[index].destination = tensor
        return transfers

    def isend(self, tensor: Tensor, peer: int, tag: int = 0) -> Transfer:
        return self.start(sends=[(tensor, peer)], tag=tag)[0]

    def irecv(self, tensor: Tensor, peer: int, tag: int = 0) -> Transfer:
        return self.start(receives=[(tensor, peer)], tag=tag)[0]

    def wait(self, transfers: Sequence[Transfer], what: str, timeout: float | None = None) -> bool:
        """Complete the transfers, or raise PeerTimeout. Returns whether none was lost with a dead peer."""
        timing.wait_for(self.group, transfers, what, timeout)
        complete = True
        for transfer in transfers:
            if transfer.lost:
                complete = False
            elif transfer.destination is not None:
                transfer.destination.copy_(transfer.message.memory)  # type: ignore[arg-type]
                transfer.destination = None
        return complete

    def broadcast_(self, tensor: Tensor, root: int, what: str, among: Sequence[int] | None = None) -> None:
        """Give every rank the root's tensor, along a binomial tree."""
        members = list(among or self.members)
        order = members[members.index(root) :] + members[: members.index(root)]
        place = order.index(self.rank)
        if place:
            parent = order[place - 2 ** (place.bit_length() - 1)]
            if not self.wait([self.irecv(tensor, parent, COLLECTIVE_TAG)], what):
                raise PeerTimeout(f"rank {self.job_ranks[parent]} died while this rank was waiting {what}")
        distances = (2**k for k in range(place.bit_length(), (len(order) - place - 1).bit_length()))
        self.wait(self.start([(tensor, order[place + d]) for d in distances], tag=COLLECTIVE_TAG), what)

    def sum_(self, tensor: Tensor, what: str) -> None:
        """Set the tensor to its sum over the ranks, added in 64 bits and rounded once."""
        self._reduce(tensor, what, mean=False)

    def mean_(self, tensor: Tensor, what: str, among: Sequence[int] | None = None) -> None:
        """Set the tensor to its mean over the ranks, computed in 64 bits and rounded once."""
        self._reduce(tensor, what, mean=True, among=among)

    def reduce_scatter_(self, parts: Mapping[int, Tensor], what: str, mean: bool) -> bool:
        """Among the ranks that `parts` names, each adds up its own part. Returns whether none died."""
        mine, others = parts[self.rank], self._staggered(list(parts))
        heard = {rank: mine if rank == self.rank else torch.empty_like(mine) for rank in parts}
        transfers = self.start(
            [(parts[r], r) for r in others], [(heard[r], r) for r in others], COLLECTIVE_TAG
        )
        complete = self.wait(transfers, what)
        mine.copy_(_total(list(heard.values()), mean))
        return complete

    def all_gather_(self, parts: Mapping[int, Tensor], what: str) -> bool:
        """Among the ranks that `parts` names, each gives all its own part. Returns whether none died."""
        mine, others = parts[self.rank], self._staggered(list(parts))
        return self.wait(
            self.start([(mine, r) for r in others], [(parts[r], r) for r in others], COLLECTIVE_TAG), what
        )

    def _staggered(self, ranks: list[int]) -> list[int]:
        """The others, in an order in which no rank is everyone's first."""
        place = ranks.index(self.rank)
        return ranks[place + 1 :] + ranks[:place]

    def _memory_for(self, tensor: Tensor) -> Tensor:
        if self.stages(tensor):
            return devices.host_empty(tensor.shape, tensor.dtype, near=tensor)
        if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def _reduce(self, tensor: Tensor, what: str, mean: bool, among: Sequence[int] | None = None) -> None:
        tensor = tensor.detach()
        dense = tensor.contiguous()
        at_once = self.group.in_one_process and among is None
        reduce_block = self._reduce_in_place if at_once else partial(self._reduce_block, among=among)
        for block in dense.view(-1).split(_BLOCK_BYTES // tensor.element_size()):
            while True:
                work = block.clone() if self.survive else block  # an attempt may have to be repeated
                if self.group.confirm(reduce_block(work, what, mean), what):
                    break
            block.copy_(work)
        tensor.copy_(dense)

    def _reduce_block(self, block: Tensor, what: str, mean: bool, among: Sequence[int] | None) -> bool:
        """Each rank adds up one slice for everybody, so the traffic equals a ring all-reduce's."""
        members = among or self.members
        parts = dict(zip(members, block.tensor_split(len(members)), strict=True))
        complete = self.reduce_scatter_(parts, what, mean)
        return self.all_gather_(parts, what) and complete

    def _reduce_in_place(self, block: Tensor, what: str, mean: bool) -> bool:
        """The same bits and the same count of bytes, without a message for each pair of virtual ranks."""
        self.group.combine(block, partial(_share_total, mean=mean), what)
        mine = len(block) // self.size + (self.rank < len(block) % self.size)
        self.bytes_sent += (len(block) + (self.size - 2) * mine) * block.element_size()
        return True


def _total(parts: list[Tensor], mean: bool) -> Tensor:
    like = parts[0]
    wide = torch.promote_types(like.dtype, torch.float64 if like.is_floating_point() else torch.int64)
    total = torch.zeros_like(like, dtype=torch.complex128 if like.is_complex() else wide)
    for part in parts:
        total += part.to(like.device)
    return total.div_(len(parts)) if mean else total


def _share_total(blocks: list[Tensor], mean: bool) -> None:
    total = _total(blocks, mean).to(blocks[0].dtype)
    for block in blocks:
        block.copy_(total)
