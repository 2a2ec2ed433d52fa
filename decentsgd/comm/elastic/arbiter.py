"""The meeting point's side of the protocol. It knows nothing of threads or networks, and is told the time.

It alone changes the view, so there is one job however the network is cut. It removes a rank only when another
has lost it, never just because it cannot hear that rank itself. It keeps nothing on disk: after a restart it
takes the newest view that a rank reports, and ends that view's epoch only with half of its ranks present.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from decentsgd.comm.elastic import messages as m
from decentsgd.comm.elastic.messages import Dismissal, Entry, Hello, Loss, Report, Row, View

GRACE_S = 3.0  # in which a rank that lives finds the meeting point again
START_S = GRACE_S  # so for this long after its own start, it starts no job
_NO_REPORT = Report(None, 0, False, False, [], [], "")
_NO_VIEW = View("", 0, 0, [], [], [])


@dataclass
class _Rank:
    heard: float
    #: None for a rank that only a reported view has named.
    hello: Hello | None = None
    report: Report = _NO_REPORT
    closed: bool = False
    #: Whether it has been in a view, or was turned away.
    spent: bool = False
    #: The last message of each kind, so that none is repeated.
    told: dict[type, Any] = field(default_factory=dict)


class Arbiter:
    """Call `advance` before each other method, and a few times a second. `born` rises with each restart."""

    def __init__(self, born: int, now: float, send: Callable[[str, Any], None], say: Callable[[str], None]):
        self.view = _NO_VIEW
        self._send, self._say = send, say
        self._ranks: dict[str, _Rank] = {}  # by token, in the order of their coming
        self._epoch, self._now, self._since = born, now, now
        self._sure = True  # that no rank of the view knows a later one
        self._finished: set[str] = set()
        # The epochs that the job has come through. A rank from one of these is at most a few steps ahead.
        # One from any other may hold progress that the job lacks, even if the job's name is the same.
        self._origins: set[str] = set()
        self._notice = ""

    def advance(self, now: float) -> None:
        if now - self._now > GRACE_S:  # it was frozen, so the silence was its own
            self._since = now
            for rank in self._ranks.values():
                rank.heard = now
        self._now = now

    def hear(self, token: str, message: Any) -> None:
        rank = self._ranks.setdefault(token, _Rank(self._now))
        rank.heard = self._now
        if isinstance(message, Hello):
            rank.hello, rank.closed, rank.told = message, False, {}
        elif isinstance(message, m.Beat):
            rank.report = (
                rank.report if rank.report is _NO_REPORT else rank.report._replace(steps=message.steps)
            )
            self._send(token, message)
        elif isinstance(message, Report):
            rank.report = message
            if message.view is not None:
                rank.spent = True
                self._consider(message.view)
            self.settle()

    def close(self, token: str) -> None:
        """The connection to this rank has ended."""
        if rank := self._ranks.get(token):
            rank.closed, rank.heard = True, self._now
            self.settle()

    def settle(self) -> None:
        """Do whatever is due. Call it a few times a second."""
        self._sure |= all(rank.report is not _NO_REPORT for rank in self._members().values())
        if not (changing := self._needs_change() and not self._change()):
            self._admit()
        inside = {entry.token for entry in self.view.entries}
        for token, rank in list(self._ranks.items()):
            if token in inside and rank.report is not _NO_REPORT:
                self._tell(token, self.view)
                if changing:
                    self._tell(token, m.Halt(self.view.epoch))
            elif token not in inside and rank.closed:
                del self._ranks[token]
            elif token not in inside and rank.spent and self._sure:
                self._dismiss(token, m.DROPPED, "the job has gone on without it")

    def listing(self) -> list[Row]:
        rows = [
            self._row(entry.rank, "training" if rank.report.training else "fetching", rank, entry)
            for entry, rank in zip(self.view.entries, self._members().values(), strict=True)
        ]
        return rows + [
            self._row(None, "waiting", self._ranks[t], hello) for t, hello in self._waiting().items()
        ]

    def _consider(self, view: View) -> None:
        later = view.job == self.view.job and view[1:3] > self.view[1:3]
        if self.view is _NO_VIEW or (later and not self._sure):
            self.view, self._sure, self._epoch = view, False, max(self._epoch, view.epoch)
            self._origins.add(view.origin)
            for entry in view.entries:
                self._ranks.setdefault(entry.token, _Rank(self._now)).spent = True

    def _needs_change(self) -> bool:
        members = self._members()
        return (
            not self._sure and bool(self._waiting()) and any(map(self._has_lapsed, members.values()))
        ) or any(
            rank.report.goodbye
            or self._has_halted(rank)
            or any(peer in members for peer, _ in rank.report.lost)
            for rank in members.values()
        )

    def _change(self) -> bool:
        """End the epoch, if every rank has halted or is known to be absent."""
        members = self._members()
        blamed = {
            peer: why for rank in members.values() if rank.report.training for peer, why in rank.report.lost
        }
        gone = {
            number: rank.report.goodbye or blamed.get(number, m.DIED if rank.closed else m.SILENT)
            for number, rank in members.items()
            if rank.report.goodbye or self._has_lapsed(rank, number in blamed)
        }
        present = {number: rank for number, rank in members.items() if number not in gone}
        if not all(map(self._has_halted, present.values())):
            return False
        unexplained = sum(why == m.SILENT for why in gone.values())
        if not self._sure and present and len(present) + len(self._waiting()) < unexplained:
            self._note(
                f"only {len(present)} of the job's {len(members)} ranks are here; waiting for the others, "
                "which may still be training, or for ranks that take their place"
            )
            return False
        gone |= _resolve({number: rank.report for number, rank in present.items()})
        outcomes = sorted(each for rank in members.values() for each in rank.report.outcomes)
        last = {each.vote.lane: each for each in outcomes}
        ends = [gone.get(number) for number, rank in members.items() if rank.report.training]
        if all(ends) and m.FINISHED in ends:
            self._finished.add(self.view.job)
        for entry in self.view.entries:
            if entry.rank in gone:
                self._say(f"rank {entry.rank} {gone[entry.rank]} at step {members[entry.rank].report.steps}")
                self._dismiss(entry.token, m.DROPPED, f"it {gone[entry.rank]}")
        entries = [entry for entry in self.view.entries if entry.rank not in gone]
        losses = [Loss(*each) for each in gone.items()]
        self._issue(self.view._replace(entries=entries, losses=losses, outcomes=list(last.values())))
        return True

    def _admit(self) -> None:
        """Start a job, or add those who wait to the one that runs."""
        live = {number: rank for number, rank in self._members().items() if not self._has_lapsed(rank)}
        if not (waiting := self._waiting()) or (live and not self._sure):
            return
        model = next((rank.hello for rank in live.values() if rank.hello), next(iter(waiting.values())))
        for token, hello in waiting.items():
            if hello.was_in in self._finished:
                self._dismiss(token, m.FINISHED, "the job has finished")
            elif difference := _difference(hello, model):
                self._say(f"refused a rank at {hello.host}: {difference}")
                self._dismiss(token, m.REFUSED, difference)
            else:
                continue
            return self._admit()

        steps = {token: self._ranks[token].report.steps for token in waiting}
        newest = max(steps, key=steps.__getitem__)
        givers = [number for number, rank in live.items() if rank.report.training and not rank.closed]
        if not live and (len(waiting) < model.min_ranks or self._now < self._since + START_S):
            for token in waiting:
                self._tell(token, m.Waiting(len(waiting)))
        elif not live or (
            givers
            and waiting[newest].origin not in self._origins
            and steps[newest] > max(rank.report.steps for rank in live.values())
        ):
            self._say(f"a job starts from step {steps[newest]}")
            for entry in self.view.entries:
                self._dismiss(entry.token, m.DROPPED, f"the job has started anew from step {steps[newest]}")
            self._origins.clear()
            self._issue(View(newest, 0, 0, [], [], []))
            self._add([waiting.pop(newest), *waiting.values()], [0])
        elif givers:
            self._add(waiting.values(), givers)

    def _add(self, hellos: Iterable[Hello], givers: list[int]) -> None:
        for hello in hellos:
            view, members = self.view, self._members()
            busy = Counter(entry.giver for entry in view.entries if not members[entry.rank].report.training)
            entry = Entry(
                view.next_rank, hello.token, hello.host, hello.port, min(givers, key=busy.__getitem__)
            )
            self.view = view._replace(next_rank=view.next_rank + 1, entries=[*view.entries, entry])
            self._ranks[hello.token].spent = True
            self._say(f"rank {entry.rank} joins from {hello.host}")

    def _issue(self, view: View) -> None:
        self._epoch += 1
        self.view, self._sure, self._notice = view._replace(epoch=self._epoch), True, ""
        self._origins.add(self.view.origin)

    def _members(self) -> dict[int, _Rank]:
        return {entry.rank: self._ranks[entry.token] for entry in self.view.entries}

    def _waiting(self) -> dict[str, Hello]:
        return {
            token: rank.hello
            for token, rank in self._ranks.items()
            if rank.hello and rank.report is not _NO_REPORT
            if not (rank.spent or rank.report.goodbye or self._has_lapsed(rank, blamed=True))
        }

    def _has_halted(self, rank: _Rank) -> bool:
        return (
            rank.report.halted and rank.report.view is not None and rank.report.view.epoch == self.view.epoch
        )

    def _has_lapsed(self, rank: _Rank, blamed: bool = False) -> bool:
        """A rank that another has lost too gets less time to be heard."""
        if rank.closed:
            return blamed or self._now - rank.heard > GRACE_S
        hellos = [rank.hello] if rank.hello else [each.hello for each in self._ranks.values() if each.hello]
        timeout = max((hello.timeout for hello in hellos), default=0)
        return self._now - rank.heard > min(timeout, GRACE_S if blamed else math.inf)

    def _dismiss(self, token: str, kind: str, reason: str) -> None:
        self._ranks[token].spent = True
        if Dismissal not in self._ranks[token].told:
            self._tell(token, Dismissal(kind, reason))

    def _tell(self, token: str, message: Any) -> None:
        told = self._ranks[token].told
        if told.get(type(message)) != message:
            told[type(message)] = message
            self._send(token, message)

    def _note(self, text: str) -> None:
        if text != self._notice:
            self._notice = text
            self._say(text)

    def _row(self, number: int | None, state: str, rank: _Rank, where: Entry | Hello) -> Row:
        return Row(number, state, rank.report.steps, self._now - rank.heard, f"{where.host}:{where.port}")


def _resolve(reports: dict[int, Report]) -> dict[int, str]:
    """Who must go, and why, so that none of the rest has lost another."""
    broken = {frozenset((a, b)) for a in reports for b, _ in reports[a].lost if b in reports}
    at_fault = {b: why for each in reports.values() for b, why in each.lost if why in (m.STALLED, m.DAMAGED)}
    gone = {}
    while broken:
        links = Counter(rank for link in broken for rank in link)
        rank = max(links, key=lambda rank: (not reports[rank].training, rank in at_fault, links[rank], rank))
        gone[rank] = at_fault.get(rank, m.CUT_OFF)
        broken = {link for link in broken if rank not in link}
    return gone


def _difference(hello: Hello, model: Hello) -> str | None:
    ours, theirs = ({"min_ranks": [str(each.min_ranks)], **each.facts} for each in (hello, model))
    for name in ours | theirs:
        for one, other in zip_longest(ours.get(name, []), theirs.get(name, []), fillvalue="nothing more"):
            if one != other:
                return f"it differs from the job in its {name}: it has {one}, but the job has {other}"
    return None
