"""Collectives built from point-to-point messages.

MPI's own cannot name a silent peer, go on without a dead one, or promise the same bits however the ranks
are placed on hosts.
"""

import pickle
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from decentsgd.errors import Explained, InputError
from decentsgd.transport.membership import Membership, Vote
from decentsgd.transport.messages import Messages, Transfer
from decentsgd.transport.mpi import cuda_aware, fault_tolerant, load_mpi, switch
from decentsgd.transport.waiting import name_ranks

T = TypeVar("T")

_TAG = 10_000  # callers have the tags below
_BLOCK_BYTES = 16 * 2**20  # bounds a reduction's scratch memory


class Channel(Messages):
    """Messages and collectives that time out. All live ranks construct it and call its collectives.

    `staging` True sends every tensor through a host copy, False hands device pointers to MPI, and None
    follows DECENTSGD_STAGING or else asks the library. With `survive`, collectives leave out dead ranks.
    """

    def __init__(
        self, comm: Any, *, timeout: float = 600.0, survive: bool = False, staging: bool | None = None
    ) -> None:
        if survive and not fault_tolerant():
            raise InputError(
                "surviving a dead rank needs a fault-tolerant MPI; "
                "start the job with Open MPI 5's `mpirun --with-ft ulfm`"
            )
        super().__init__(comm, timeout, survive)
        self._membership = Membership(self.comm, timeout, survive)
        # Freeing is collective, so it could wait for a dead rank.
        self._free = weakref.finalize(self, _free, None if survive else self.comm)
        self._free.atexit = False
        staging = switch("DECENTSGD_STAGING") if staging is None else staging
        direct = cuda_aware() if staging is None else not staging
        self.stage_cuda = not all(self.gather(direct, "at start-up").values())
        self.stage_all = bool(staging)

    @property
    def members(self) -> list[int]:
        """The ranks that all agree are alive."""
        return self._membership.members

    def vote(self, flag: bool) -> Vote:
        """Start asking whether any rank says True. Its `result` must be read."""
        return self._membership.vote(flag)

    def gather(self, value: T, what: str, timeout: float | None = None) -> dict[int, T]:
        """Every live rank's value, on every rank, in rank order. Values are pickled."""
        while True:
            members = self.members
            place, count = members.index(self.rank), len(members)
            known = {self.rank: pickle.dumps(value)}
            for distance in (2**k for k in range((count - 1).bit_length())):
                target, source = members[(place - distance) % count], members[(place + distance) % count]
                known |= self._pass_on(known, target, source, what, timeout)
            if self._membership.confirm(len(known) == count, what, timeout):
                return {rank: pickle.loads(known[rank]) for rank in members}

    def barrier(self, what: str, timeout: float | None = None) -> None:
        self.gather(None, what, timeout)

    def collect(self, function: Callable[[], T], what: str, timeout: float | None = None) -> dict[int, T]:
        """Every live rank's `function()`. If it raises an Explained error on any rank, all raise one."""
        mine: Any
        try:
            mine = function()
        except Explained as error:
            mine = error
        results = self.gather(mine, what, timeout)
        failed = [rank for rank, result in results.items() if isinstance(result, Explained)]
        if len(failed) == len(results):
            raise mine
        if failed:
            first = results[failed[0]]
            raise type(first)(f"on rank {self.job_ranks[failed[0]]}: {first}")
        return results

    def together(self, function: Callable[[], T], what: str, timeout: float | None = None) -> T:
        """As `collect`, but each rank keeps its own result, which need not be picklable."""
        kept: list[T] = []
        self.collect(lambda: kept.append(function()), what, timeout)
        return kept[0]

    def from_first(self, function: Callable[[], T], what: str, timeout: float | None = None) -> T:
        """Call `function` on the first live rank; return its result, or raise its error, on all ranks."""
        while True:
            first = self.members[0]
            result, failure = None, None
            if self.rank == first:
                try:
                    result = function()
                except Exception as error:
                    failure = error
            outcomes = self.gather((result, _portable(failure)), what, timeout)
            if first in outcomes:
                shared, shared_failure = outcomes[first]
                if shared_failure is not None:
                    raise failure or shared_failure
                return shared  # type: ignore[return-value]

    def broadcast_(self, tensor: Tensor, root: int, what: str) -> None:
        """Give every rank the root's tensor, along a binomial tree."""
        members = self.members
        order = members[members.index(root) :] + members[: members.index(root)]
        place = order.index(self.rank)
        if place:
            parent = order[place - 2 ** (place.bit_length() - 1)]
            if not self._complete([self.irecv(tensor, parent, _TAG)], what):
                raise RuntimeError(f"{name_ranks([self.job_ranks[parent]])} died {what}")
        distances = (2**k for k in range(place.bit_length(), (len(order) - place - 1).bit_length()))
        self.wait([self.isend(tensor, order[place + distance], _TAG) for distance in distances], what)

    def sum_(self, tensor: Tensor, what: str) -> None:
        """Set the tensor to its sum over the ranks, added in 64 bits and rounded once."""
        self._reduce(tensor, what, mean=False)

    def mean_(self, tensor: Tensor, what: str) -> None:
        """Set the tensor to its mean over the ranks, computed in 64 bits and rounded once."""
        self._reduce(tensor, what, mean=True)

    def close(self) -> None:
        self._free()

    def _complete(self, transfers: list[Transfer], what: str, timeout: float | None = None) -> bool:
        self.wait(transfers, what, timeout)
        return not any(transfer.lost for transfer in transfers)

    def _pass_on(
        self, known: dict[int, bytes], target: int, source: int, what: str, timeout: float | None
    ) -> dict[int, bytes]:
        message = torch.frombuffer(bytearray(pickle.dumps(known)), dtype=torch.uint8)
        sends = [
            self.isend(part, target, _TAG) for part in (torch.tensor(len(message), device="cpu"), message)
        ]
        length = torch.tensor(0, device="cpu")
        heard = {}
        if self._complete([self.irecv(length, source, _TAG)], what, timeout):
            reply = bytearray(int(length))
            if self._complete(
                [self.irecv(torch.frombuffer(reply, dtype=torch.uint8), source, _TAG)], what, timeout
            ):
                heard = pickle.loads(reply)
        self.wait(sends, what, timeout)
        return heard

    def _reduce(self, tensor: Tensor, what: str, mean: bool) -> None:
        tensor = tensor.detach()
        dense = tensor.contiguous()
        for block in dense.view(-1).split(_BLOCK_BYTES // tensor.element_size()):
            while True:
                work = block.clone() if self.survive else block  # an attempt may have to be repeated
                if self._membership.confirm(self._reduce_block(work, what, mean), what):
                    break
            block.copy_(work)
        tensor.copy_(dense)

    def _reduce_block(self, block: Tensor, what: str, mean: bool) -> bool:
        """Each rank adds up one slice for everybody, so the traffic equals a ring all-reduce's."""
        members = self.members
        slices = dict(zip(members, block.tensor_split(len(members)), strict=True))
        mine = slices[self.rank]
        place = members.index(self.rank)
        others = members[place + 1 :] + members[:place]  # staggered, so that no rank is everyone's first
        parts = {rank: mine if rank == self.rank else torch.empty_like(mine) for rank in members}
        transfers = [self.isend(slices[rank], rank, _TAG) for rank in others]
        transfers += [self.irecv(parts[rank], rank, _TAG) for rank in others]
        complete = self._complete(transfers, what)

        wide = torch.promote_types(block.dtype, torch.float64 if block.is_floating_point() else torch.int64)
        total = torch.zeros_like(mine, dtype=torch.complex128 if block.is_complex() else wide)
        for part in parts.values():
            total += part
        mine.copy_(total.div_(len(members)) if mean else total)

        transfers = [self.isend(mine, rank, _TAG) for rank in others]
        transfers += [self.irecv(slices[rank], rank, _TAG) for rank in others]
        return self._complete(transfers, what) and complete


def _portable(error: Exception | None) -> Exception | None:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _free(comm: Any) -> None:
    if comm is not None and not load_mpi().Is_finalized():
        comm.Free()
