"""Collectives on control data. Bad input on one rank is raised on all, so that none is left waiting."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from decentsgd.comm.group import TIMEOUT_S, Group, Vote
from decentsgd.errors import Explained, InputError

T = TypeVar("T")


class Difference(NamedTuple):
    """The first thing in which two ranks differ. The ranks are numbered as in the job."""

    name: str
    rank: int
    value: Any
    other_rank: int
    other_value: Any

    def __str__(self) -> str:
        return (
            f"the ranks differ in their {self.name}: rank {self.rank} has {self.value}, but rank "
            f"{self.other_rank} has {self.other_value}; give all ranks the same"
        )


class Agreement:
    """Collectives on small Python values, on a private duplicate of a group. It needs no torch.

    All live ranks construct it and call its methods. `what` reads like "in step 12", and says in a timeout
    where the rank was waiting. With `survive`, dead ranks are left out.
    """

    def __init__(self, group: Group, *, timeout: float = TIMEOUT_S, survive: bool = False) -> None:
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise InputError(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.group = group.duplicate(timeout, survive)
        self.survive = survive

    @property
    def job_ranks(self) -> Sequence[int]:
        return self.group.job_ranks

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def size(self) -> int:
        """Every rank's number is below this."""
        return self.group.size

    @property
    def timeout(self) -> float:
        return self.group.timeout

    @property
    def members(self) -> list[int]:
        """The ranks that all agree are alive."""
        return self.group.members

    @property
    def is_first(self) -> bool:
        """Whether this rank is the one that prints and writes. Rank 0 may be dead."""
        return self.rank == self.members[0]

    @property
    def patience(self) -> float:
        """The timeout for downloads, solvers and large files, which take far longer than a step."""
        return max(self.timeout, 3600.0)

    def vote(self, flag: bool) -> Vote:
        return self.group.vote(flag)

    def gather(self, value: T, what: str, timeout: float | None = None) -> dict[int, T]:
        """Every live rank's value, in rank order. `serialization.encode` says what a value may hold."""
        return self.group.gather_live(value, what, timeout)

    def hosts(self, what: str) -> list[int]:
        """For each live rank, the lowest rank on its host."""
        return list(self.gather(min(self.group.host_ranks()), what).values())

    def barrier(self, what: str, timeout: float | None = None) -> None:
        self.gather(None, what, timeout)

    def collect(self, function: Callable[[], T], what: str, timeout: float | None = None) -> dict[int, T]:
        """Every live rank's `function()`. If it raises an Explained error on any rank, all raise one."""
        return collect(function, lambda value: self.gather(value, what, timeout), self.job_ranks)

    def together(self, function: Callable[[], T], what: str, timeout: float | None = None) -> T:
        """As `collect`, but each rank keeps its own result, which can be any object."""
        kept: list[T] = []
        self.collect(lambda: kept.append(function()), what, timeout)
        return kept[0]

    def from_first(self, function: Callable[[], T], what: str, timeout: float | None = None) -> T:
        """Call `function` on the first live rank; return its result, or raise its error, on all ranks."""
        while True:
            first = self.members[0]
            result, failure, outcome = None, None, None
            if self.rank == first:
                try:
                    result = function()
                except Exception as error:
                    failure = error
                outcome = result, failure
            if (outcome := self.gather(outcome, what, timeout).get(first)) is not None:
                shared, shared_failure = outcome
                if shared_failure is not None:
                    raise failure or shared_failure
                return shared  # type: ignore[return-value]

    def require_same(
        self, facts: Mapping[str, Sequence[Any]], what: str, explain: Callable[[Difference], str] = str
    ) -> None:
        """Compare each named list between the ranks, and raise InputError for the first item that differs."""
        digests = self.gather(digest(facts.items()), what)
        first = next(iter(digests))
        suspects = {theirs: rank for rank, theirs in reversed(digests.items())}.values()
        if len(suspects) == 1:
            return
        # Equal values may be written differently, as 1 and 1.0 are, so the values themselves decide.
        heard = self.gather(facts if self.rank in suspects else {}, what)
        for other in sorted(heard.keys() & suspects):
            for name in facts:
                pairs = zip_longest(heard[first][name], heard[other][name], fillvalue="nothing more")
                for one, another in pairs:
                    if one != another:
                        found = Difference(name, self.job_ranks[first], one, self.job_ranks[other], another)
                        raise InputError(explain(found))

    def close(self) -> None:
        self.group.close()


def collect(
    function: Callable[[], T], gather: Callable[[Any], Mapping[int, Any]], names: Sequence[int] = ()
) -> dict[int, T]:
    """`Agreement.collect` over any all-gather. `names` gives each rank's number in the job."""
    mine: Any
    try:
        mine = function()
    except Explained as error:
        mine = error
    results = dict(gather(mine))
    failed = [rank for rank, result in results.items() if isinstance(result, Explained)]
    if len(failed) == len(results):
        raise mine
    if failed:
        first = results[failed[0]]
        raise type(first)(f"on rank {names[failed[0]] if names else failed[0]}: {first}")
    return results


def digest(items: Iterable[object]) -> str:
    return hashlib.sha256(repr(list(items)).encode()).hexdigest()[:12]
