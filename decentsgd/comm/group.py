"""A group of ranks that can pass messages, whichever launcher started them. It needs no torch.

An implementation supplies `start`, `wait` and `split`. The other methods are built on those three, and an
implementation overrides one only where it has a faster way.
"""

from __future__ import annotations

import pickle
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

from decentsgd.comm import serialization
from decentsgd.comm.worker import Worker
from decentsgd.errors import InputError
from decentsgd.formatting import name_ranks

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Memory: TypeAlias = "Tensor | bytearray"  # contiguous

TIMEOUT_S = 600.0
COLLECTIVE_TAG, _VOTE_TAG = 10_000, 10_001  # callers have the tags below
TAGS = 2**14
SAME_CALLS = "all ranks must make the same calls and take the same number of steps"


class Message(NamedTuple):
    """Messages between two ranks with one tag arrive in the order in which they were started."""

    memory: Memory
    peer: int
    tag: int
    outgoing: bool


class Transfer:
    """A message on its way. `lost` is set if the peer died, which only a surviving group tolerates."""

    lost = False
    #: When it was seen to be over, by `timing.now`. A group that does not set it names no slow peer.
    ended = 0.0
    #: For the layer above: where a staged message goes once it has arrived.
    destination: Tensor | None = None

    def __init__(self, message: Message) -> None:
        self.message = message
        self.peer = message.peer

    def done(self) -> bool:
        """Poll once. Where a group cannot tell without blocking, this is False until `wait` has returned."""
        raise NotImplementedError

    def abandon(self) -> None:
        """Give up on it. Its memory lives on for as long as the transport may still use it."""


class Vote(Protocol):
    """A logical or over the ranks that is started now and read later. It advances by itself meanwhile."""

    def result(self, what: str, timeout: float | None = None) -> bool: ...


class Group(ABC):
    """Some ranks of a job, numbered from 0. All of them call each collective, in the same order."""

    #: How messages name this kind of group, as in "under torchrun".
    description: str
    #: Whether all ranks live in this process, so that `combine` works.
    in_one_process = False
    #: Whether the group goes on without ranks that die.
    survive = False
    #: Whether the job's ranks find each other at a meeting point, and may come and go.
    elastic = False

    def __init__(self, rank: int, job_ranks: Sequence[int], timeout: float = TIMEOUT_S) -> None:
        self.rank = rank
        self.size = len(job_ranks)
        #: Each rank's number in the whole job, by which messages name it.
        self.job_ranks = job_ranks
        self.timeout = timeout

    def barrier(self, *, timeout: float | None = None) -> None:
        """Return once all ranks have called this."""
        self.gather_live(None, "in barrier", timeout)

    def bcast(self, value: Any = None, root: int = 0, *, timeout: float | None = None) -> Any:
        """A copy of the root's picklable value, on every rank."""
        if root not in range(self.size):
            raise InputError(f"root is {root!r}, but the group's ranks are 0 to {self.size - 1}")
        mine = pickle.dumps(value) if self.rank == root else b""
        return pickle.loads(self._gather_bytes(mine, "in bcast", timeout, bounded=False)[root])

    def allgather(self, value: T, *, timeout: float | None = None) -> list[T]:
        """A copy of every rank's picklable value, in rank order, on every rank."""
        heard = self._gather_bytes(pickle.dumps(value), "in allgather", timeout, bounded=False)
        return [pickle.loads(each) for each in heard.values()]

    # The protocol. `what` reads like "in step 12".

    @abstractmethod
    def start(self, messages: Sequence[Message]) -> Sequence[Transfer]:
        """Start a batch of sends and receives. Their memory must be left alone until they are done."""

    @abstractmethod
    def wait(self, transfers: Sequence[Any], what: str, timeout: float | None = None) -> None:
        """Complete transfers that `start` gave, or raise PeerTimeout."""

    @abstractmethod
    def split(self, colour: int | None, key: int) -> Group | None:
        """The ranks that gave the same colour, ordered by key. Its messages never meet this group's."""

    # What an implementation may do better.

    def duplicate(self, timeout: float = TIMEOUT_S, survive: bool = False) -> Group:
        """The same ranks, with messages of their own."""
        if survive:
            raise InputError(
                f"survive needs MPI, and this job runs {self.description}; leave it out, or start the job "
                "with Open MPI 5's `mpirun --with-ft ulfm`"
            )
        before, self.timeout = self.timeout, timeout
        try:
            group = self.split(0, self.rank)
        finally:
            self.timeout = before
        assert group is not None
        return group

    @property
    def handle(self) -> Any:
        """What users are given to name these ranks: a communicator under MPI, and else the group."""
        return self

    @property
    def members(self) -> list[int]:
        """The ranks that all agree are alive."""
        return list(range(self.size))

    def confirm(self, complete: bool, what: str, timeout: float | None = None) -> bool:
        """Whether a collective was complete on every live rank. If not, the dead leave `members`."""
        return True

    def host_ranks(self) -> list[int]:
        """The ranks on this rank's host. Collective."""
        return list(range(self.size))

    def takes_cuda(self) -> bool:
        """Whether a message's memory may be on a GPU."""
        return False

    def worker(self) -> Worker:
        """Something that can use this group beside the rank itself."""
        return Worker()

    def listen(self, memory: bytearray, tag: int, cancelled: Callable[[], bool]) -> bool:
        """Receive from whichever rank sends next, however long that takes. Not `in_one_process`.

        A group that polls returns False once `cancelled()`.
        """
        raise NotImplementedError

    def vote(self, flag: bool) -> Vote:
        """Start asking whether any rank says True. Its `result` must be read."""
        return _ByteVote(self, flag, _VOTE_TAG)

    def combine(self, value: Any, function: Callable[[list[Any]], T], what: str) -> T:
        """`function` of all ranks' values, called once. Nothing is copied. Only `in_one_process`."""
        raise NotImplementedError

    def gather_live(self, value: T, what: str, timeout: float | None = None) -> dict[int, T]:
        """Every live rank's value, in rank order. `serialization.encode` says what a value may hold."""
        heard = self._gather_bytes(serialization.encode(value), what, timeout, bounded=True)
        return {rank: serialization.decode(message) for rank, message in heard.items()}

    def close(self) -> None:  # noqa: B027
        """Free what `split` or `duplicate` took."""

    def size_mismatch(self, message: Message) -> RuntimeError:
        memory = message.memory
        return RuntimeError(
            f"rank {self.job_ranks[message.peer]} sent a message of another size than the "
            f"{len(memory) if isinstance(memory, bytearray) else memory.nbytes} bytes expected; "
            "all ranks must make the same calls with the same shapes"
        )

    def _gather_bytes(self, mine: bytes, what: str, timeout: float | None, bounded: bool) -> dict[int, bytes]:
        """Bruck's all-gather: what a rank knows doubles with each hop."""
        while True:
            members = self.members
            place, count = members.index(self.rank), len(members)
            known = {self.rank: mine}
            for distance in (2**k for k in range((count - 1).bit_length())):
                target, source = members[(place - distance) % count], members[(place + distance) % count]
                known |= self._pass_on(known, target, source, what, timeout, bounded)
            if self.confirm(len(known) == count, what, timeout):
                return {rank: known[rank] for rank in members}

    def _pass_on(
        self,
        known: dict[int, bytes],
        target: int,
        source: int,
        what: str,
        timeout: float | None,
        bounded: bool,
    ) -> dict[int, bytes]:
        """One hop. A header gives the length of each rank's bytes, or -1, and then the bytes follow."""

        def receive(length: int) -> bytearray | None:
            (transfer,) = self.start([Message(memory := bytearray(length), source, COLLECTIVE_TAG, False)])
            self.wait([transfer], what, timeout)
            return None if transfer.lost else memory

        header = bytearray(array("q", (len(known[r]) if r in known else -1 for r in range(self.size))))
        body = bytearray().join([b".", *(known[rank] for rank in sorted(known))])  # gloo sends nothing empty
        sends = self.start([Message(part, target, COLLECTIVE_TAG, True) for part in (header, body)])
        heard: dict[int, bytes] = {}
        if their_header := receive(len(header)):
            lengths = {rank: length for rank, length in enumerate(array("q", their_header)) if length >= 0}
            for rank in lengths if bounded else ():
                serialization.checked_length(lengths[rank], self.job_ranks[rank])
            if their_body := receive(1 + sum(lengths.values())):
                ends = pairwise(accumulate(lengths.values(), initial=1))
                heard = {rank: bytes(their_body[a:b]) for rank, (a, b) in zip(lengths, ends, strict=True)}
        self.wait(sends, what, timeout)
        return heard


class ByteAllgather:
    """Every rank sends one byte straight to every other, so a busy rank has nothing to pass on."""

    def __init__(self, group: Group, byte: int, tag: int) -> None:
        self._group = group
        self._bytes = [bytearray([byte]) for _ in range(group.size)]
        others = [rank for rank in range(group.size) if rank != group.rank]
        sends = [Message(self._bytes[group.rank], rank, tag, True) for rank in others]
        self._transfers = group.start(sends + [Message(self._bytes[r], r, tag, False) for r in others])

    def read(self, what: str, timeout: float | None = None) -> list[int]:
        """Each rank's byte. Only the first call waits."""
        self._group.wait(self._transfers, what, timeout)
        self._transfers = ()
        return [each[0] for each in self._bytes]


class _ByteVote(ByteAllgather):
    def result(self, what: str, timeout: float | None = None) -> bool:
        return any(self.read(what, timeout))


def ranks_by_colour(choices: Sequence[tuple[int | None, int]]) -> dict[int | None, list[int]]:
    """The new groups of a `split`, from each rank's colour and key."""
    groups: dict[int | None, list[int]] = {}
    for rank in sorted(range(len(choices)), key=lambda rank: choices[rank][1]):
        groups.setdefault(choices[rank][0], []).append(rank)
    return groups


def timeout_message(rank: int, timeout: float, awaited: Collection[int], what: str) -> str:
    return (
        f"rank {rank} waited {timeout:g} s for {name_ranks(awaited) if awaited else 'the other ranks'} "
        f"{what}; {SAME_CALLS}, and a rank that is merely slow needs a longer timeout"
    )


def exit_message(rank: int, gone: Collection[int], what: str) -> str:
    return f"{name_ranks(gone)} exited while rank {rank} was waiting for it {what}; {SAME_CALLS}"
