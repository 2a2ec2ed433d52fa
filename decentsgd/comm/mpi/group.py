"""A group of ranks on an MPI communicator. Only this kind can go on without a rank that has died."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from decentsgd.comm.group import TIMEOUT_S, Group, Message, Transfer
from decentsgd.comm.mpi import library
from decentsgd.comm.mpi.library import fault_tolerant, is_death, load_mpi, ranks_in
from decentsgd.comm.mpi.membership import Membership, MpiVote
from decentsgd.comm.mpi.waiting import Waiter
from decentsgd.comm.worker import Worker
from decentsgd.errors import InputError

_MAX_BYTES = 2**30  # MPI counts are 32-bit


class MpiTransfer(Transfer):
    def __init__(self, group: MpiGroup, message: Message) -> None:
        super().__init__(message)
        self._group = group
        self._requests: list[tuple[Any, int]] = []
        memory, peer, tag, outgoing = message
        if peer in group.dead:
            self.lost = True
            return
        MPI, post = group.MPI, group.comm.Isend if outgoing else group.comm.Irecv
        if isinstance(memory, bytearray):
            address, total = MPI.buffer(memory).address, len(memory)
        else:
            address, total = memory.data_ptr(), memory.nbytes
            if memory.is_cuda:  # MPI knows nothing of streams: kernels may still be using this memory
                from decentsgd.comm.devices import synchronize

                synchronize(memory.device)
        try:
            for offset in range(0, max(total, 1), _MAX_BYTES):
                count = min(_MAX_BYTES, total - offset)
                buffer = MPI.buffer.fromaddress(address + offset, count)
                self._requests.append((post([buffer, MPI.BYTE], peer, tag), count))
        except MPI.Exception as error:
            self._fail(error)

    def done(self) -> bool:
        MPI = self._group.MPI
        while self._requests:
            request, count = self._requests[0]
            status = None if self.message.outgoing else MPI.Status()
            try:
                if not request.Test(status):
                    return False
            except MPI.Exception as error:
                self._fail(error)
                break
            if status is not None and status.Get_count() != count:
                raise self._group.size_mismatch(self.message)
            del self._requests[0]
            self.ended = time.perf_counter()
        return True

    def abandon(self) -> None:
        self.lost = True
        if self._requests:
            self._group.waiter.abandoned.append((self._requests, self.message))
            self._requests = []

    def _fail(self, error: Any) -> None:
        if error.Get_error_class() == self._group.MPI.ERR_TRUNCATE:
            raise self._group.size_mismatch(self.message) from None
        if not (self._group.survive and is_death(error)):
            raise error
        self._group.dead.add(self.peer)
        self.abandon()


class MpiGroup(Group):
    description = "under MPI"

    def __init__(self, comm: Any, waiter: Waiter, timeout: float = TIMEOUT_S, survive: bool = False) -> None:
        self.MPI = load_mpi()
        super().__init__(comm.rank, ranks_in(self.MPI.COMM_WORLD, comm.Get_group()), timeout)
        self.comm = comm
        self.waiter = waiter
        self.survive = survive
        self.dead: set[int] = set()  # as far as this rank knows
        self._membership = Membership(comm, waiter, survive)

    def start(self, messages: Sequence[Message]) -> list[MpiTransfer]:
        return [MpiTransfer(self, message) for message in messages]

    def wait(self, transfers: Sequence[MpiTransfer], what: str, timeout: float | None = None) -> None:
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
            self.waiter.until(
                done, timeout or self.timeout, what, lambda: [self.job_ranks[each.peer] for each in pending]
            )
        except BaseException:
            for transfer in pending:
                transfer.abandon()
            raise

    def split(self, colour: int | None, key: int) -> MpiGroup | None:
        self._await_everyone(self.timeout)
        comm = self.comm.Split(self.MPI.UNDEFINED if colour is None else colour, key)
        return None if colour is None else MpiGroup(comm, self.waiter, self.timeout)

    def duplicate(self, timeout: float = TIMEOUT_S, survive: bool = False) -> MpiGroup:
        if survive and not fault_tolerant():
            raise InputError(
                "surviving a dead rank needs a fault-tolerant MPI; "
                "start the job with Open MPI 5's `mpirun --with-ft ulfm`"
            )
        self._await_everyone(timeout)
        comm = self.comm.Dup()
        comm.Set_errhandler(self.MPI.ERRORS_RETURN)
        group = MpiGroup(comm, self.waiter, timeout, survive)
        if not survive:  # a duplicate that is forgotten must not use up MPI's communicators
            weakref.finalize(group, _free, comm).atexit = False
        return group

    @property
    def handle(self) -> Any:
        return self.comm

    @property
    def members(self) -> list[int]:
        return self._membership.members

    def confirm(self, complete: bool, what: str, timeout: float | None = None) -> bool:
        return self._membership.confirm(complete, what, timeout or self.timeout)

    def listen(self, memory: bytearray, tag: int, cancelled: Callable[[], bool]) -> bool:
        request, start = self.comm.Irecv(memory, self.MPI.ANY_SOURCE, tag), time.monotonic()
        while not (request.Test() or request.Test()):  # the first call may only fetch the message
            if cancelled():
                request.Cancel()
                self.waiter.abandoned.append((request, memory))
                return False
            time.sleep(min(max((time.monotonic() - start) / 8, 2e-4), 2e-2))
        return True

    def vote(self, flag: bool) -> MpiVote:
        return self._membership.vote(flag, self.timeout)

    def host_ranks(self) -> list[int]:
        return library.host_ranks(self.comm)

    def takes_cuda(self) -> bool:
        return library.cuda_aware()

    def worker(self) -> Worker:
        """Over TCP a large message moves only while its sender is inside MPI, so a thread has to poll."""
        if not library.allows_threads():
            raise InputError(
                "overlap needs MPI_THREAD_MULTIPLE, which MPI did not grant; leave mpi4py.rc.thread_level at "
                "its default, use a thread-safe MPI, or turn overlap off"
            )
        return Worker()

    def close(self) -> None:
        if not self.survive:  # freeing is collective, so it could wait for a dead rank
            _free(self.comm)

    def _await_everyone(self, timeout: float) -> None:
        """MPI cannot time out while it makes a communicator."""
        others = [rank for rank in self.job_ranks if rank != self.job_ranks[self.rank]]
        self.waiter.until(self.comm.Ibarrier().Test, timeout, "at start-up", lambda: others)

    def _give_up_on_the_dead(self, transfers: list[MpiTransfer]) -> None:
        # A transfer that was half way when its peer died may never report an error.
        self.dead.update(ranks_in(self.comm, self.comm.Get_failed()))
        for transfer in transfers:
            if transfer.peer in self.dead:
                transfer.abandon()


def _free(comm: Any) -> None:
    if comm and not load_mpi().Is_finalized():
        comm.Free()
