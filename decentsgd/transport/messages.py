"""Point-to-point tensor messages of any dtype, layout, size and device."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from decentsgd.errors import InputError
from decentsgd.transport.mpi import is_death, load_mpi, ranks_in
from decentsgd.transport.waiting import wait_until

_MAX_BYTES = 2**30  # MPI counts are 32-bit
_abandoned: list[Any] = []  # requests that MPI never completed keep their memory


class Transfer:
    """One tensor on its way. `lost` is set if the peer died, which only a surviving channel tolerates."""

    def __init__(self, owner: Messages, peer: int, memory: Tensor, destination: Tensor | None) -> None:
        self.peer = peer
        self.lost = False
        self._owner = owner
        self._memory = memory
        self._destination = destination  # None for a send
        self._requests: list[tuple[Any, int]] = []

    def post(self, operation: Callable[..., Any], tag: int) -> Transfer:
        MPI = self._owner.MPI
        address, total = self._memory.data_ptr(), self._memory.nbytes
        try:
            for offset in range(0, max(total, 1), _MAX_BYTES):
                count = min(_MAX_BYTES, total - offset)
                buffer = MPI.buffer.fromaddress(address + offset, count)
                self._requests.append((operation([buffer, MPI.BYTE], self.peer, tag), count))
        except MPI.Exception as error:
            self._fail(error)
        return self

    def done(self) -> bool:
        MPI = self._owner.MPI
        status = None if self._destination is None else MPI.Status()
        while self._requests:
            request, count = self._requests[0]
            try:
                if not request.Test(status):
                    return False
            except MPI.Exception as error:
                self._fail(error)
                break
            if status is not None and status.Get_count() != count:
                raise self._mismatch()
            del self._requests[0]
        destination, self._destination = self._destination, None
        if destination is not None and destination is not self._memory and not self.lost:
            destination.copy_(self._memory)
        return True

    def abandon(self) -> None:
        self.lost = True
        if self._requests:
            _abandoned.append((self._requests, self._memory))
            self._requests = []

    def _fail(self, error: Any) -> None:
        if error.Get_error_class() == self._owner.MPI.ERR_TRUNCATE:
            raise self._mismatch() from None
        if not (self._owner.survive and is_death(error)):
            raise error
        self._owner.dead.add(self.peer)
        self.abandon()

    def _mismatch(self) -> RuntimeError:
        return RuntimeError(
            f"rank {self._owner.job_ranks[self.peer]} sent a message of another size than the "
            f"{self._memory.nbytes} bytes expected; all ranks must make the same calls with the same shapes"
        )


class Messages:
    """Sends and receives on a private duplicate of a communicator. Collective to construct."""

    def __init__(self, comm: Any, timeout: float, survive: bool) -> None:
        if not timeout > 0:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.MPI = load_mpi()
        self.job_ranks = ranks_in(self.MPI.COMM_WORLD, comm.Get_group())
        others = [rank for rank in self.job_ranks if rank != self.MPI.COMM_WORLD.rank]
        wait_until(comm.Ibarrier().Test, timeout, "at start-up", lambda: others)  # Dup itself cannot time out
        self.comm = comm.Dup()
        self.comm.Set_errhandler(self.MPI.ERRORS_RETURN)
        self.rank: int = comm.rank
        self.size: int = comm.size
        self.timeout = timeout
        self.survive = survive
        self.dead: set[int] = set()  # as far as this rank knows
        self.bytes_sent = 0
        self.stage_all = False
        self.stage_cuda = True

    def stages(self, tensor: Tensor) -> bool:
        """Whether this tensor travels by way of a copy in host memory."""
        return self.stage_all or (not tensor.is_cpu and (self.stage_cuda or not tensor.is_cuda))

    def isend(self, tensor: Tensor, peer: int, tag: int = 0) -> Transfer:
        """Start sending. The tensor must stay unchanged until the transfer is done."""
        tensor = tensor.detach()
        memory = self._memory_for(tensor)
        if memory is not tensor:
            memory.copy_(tensor)
        self.bytes_sent += memory.nbytes
        return self._post(Transfer(self, peer, memory, None), memory, self.comm.Isend, tag)

    def irecv(self, tensor: Tensor, peer: int, tag: int = 0) -> Transfer:
        """Start receiving. The tensor holds the message once the transfer is done.

        In a two-way exchange, send first. Otherwise this rank's announcement, or the go-ahead for it, queues
        behind bulk data, and over TCP the two directions take turns.
        """
        tensor = tensor.detach()
        memory = self._memory_for(tensor)
        return self._post(Transfer(self, peer, memory, tensor), memory, self.comm.Irecv, tag)

    def wait(self, transfers: Iterable[Transfer], what: str, timeout: float | None = None) -> None:
        """Complete the transfers, or raise PeerTimeout. `what` reads like "in step 12"."""
        pending = [transfer for transfer in transfers if not transfer.done()]
        if not pending:
            return
        started = time.monotonic()

        def done() -> bool:
            if self.survive and time.monotonic() - started > 0.5:
                self._give_up_on_the_dead(pending)
            pending[:] = [transfer for transfer in pending if not transfer.done()]
            return not pending

        try:
            wait_until(done, timeout or self.timeout, what, lambda: [self.job_ranks[t.peer] for t in pending])
        except BaseException:
            for transfer in pending:
                transfer.abandon()
            raise

    def _memory_for(self, tensor: Tensor) -> Tensor:
        if self.stages(tensor):
            return host_empty(tensor.shape, tensor.dtype, near=tensor)
        if tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)

    def _post(self, transfer: Transfer, memory: Tensor, operation: Callable[..., Any], tag: int) -> Transfer:
        if transfer.peer in self.dead:
            transfer.abandon()
            return transfer
        if memory.is_cuda:  # MPI knows nothing of streams: kernels may still be using this memory
            torch.cuda.current_stream(memory.device).synchronize()
        return transfer.post(operation, tag)

    def _give_up_on_the_dead(self, transfers: list[Transfer]) -> None:
        # A transfer that was half way when its peer died may never report an error.
        self.dead.update(ranks_in(self.comm, self.comm.Get_failed()))
        for transfer in transfers:
            if transfer.peer in self.dead:
                transfer.abandon()


def host_empty(shape: Iterable[int], dtype: torch.dtype, near: Tensor) -> Tensor:
    """Host memory for staging: pinned when the tensor it serves is on a GPU."""
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=near.is_cuda)
