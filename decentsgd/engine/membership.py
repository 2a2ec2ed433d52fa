"""A rank in a job at a meeting point: it joins, holds a census with the others now and then, and leaves.

Every rank builds its engine alone, and all get in the same way. The one with the newest state starts the job,
and brings the others up to date as it would any newcomer (`newcomers.py`).

A census is a vote that the members start about twice a second, and read when the next one is due. It tells
them all at the same step who has gone, and which newcomers are ready. A ready newcomer gets in by two stages:

    welcome    at the end of that step it is told to start, and computes its next step while the others do
    seat       in the next `Gossip.step`, every rank adds it to the groups in which they exchange and vote

Between the two it is still alone, so the members' loops may evaluate or gather there without it.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.optim import Optimizer

from decentsgd.algorithms import identity
from decentsgd.comm.elastic import messages
from decentsgd.comm.elastic.attempt import PATIENCE_S, Attempt
from decentsgd.comm.elastic.group import Alone, Ballot, Lane
from decentsgd.comm.elastic.messages import Seat
from decentsgd.comm.elastic.presence import Presence
from decentsgd.comm.group import Group
from decentsgd.engine import saving
from decentsgd.engine.all_ranks import AllRanks
from decentsgd.engine.belongings import Belongings, check_carry
from decentsgd.engine.engine import Engine
from decentsgd.engine.layout import describe_model
from decentsgd.engine.newcomers import Fetching, GiverLost, Giving
from decentsgd.engine.plan import Plan
from decentsgd.engine.replay import Record
from decentsgd.engine.resuming import Resumption
from decentsgd.errors import InputError
from decentsgd.formatting import counted, listed, name_ranks

_CENSUS_S = 0.5  # so that a vote has crossed the network by the time that it is read
_MOST_CENSUS_STEPS = 64

_log = logging.getLogger("decentsgd")


def check_options(ranks: Group, carry: Any, saved: Any, site: Any, broadcast: bool) -> None:
    if not ranks.elastic and (carry is not None or saved is not None):
        raise InputError(
            "carry and saved are for a job at a meeting point, which decentsgd.init(meet=...) joins; in this "
            "job each rank saves its own objects, and goes on with load_state_dict()"
        )
    if ranks.elastic and (site is not None or not broadcast):
        raise InputError(
            "at a meeting point each rank joins alone and gets the job's model; leave out site and broadcast"
        )
    check_carry(carry)


def surviving(plan: Plan) -> Plan:
    if "survive" not in plan.rule.supports:
        raise InputError(
            f"{identity.describe(plan.rule)} cannot run at a meeting point, since it cannot go on without "
            "a rank that dies; use mean without a graph, diloco, local-sgd or mix"
        )
    return replace(plan, survive=True)


class Membership:
    _attempt: Attempt

    def __init__(
        self, engine: Engine, alone: Alone, optimizers: Sequence[Optimizer], carry: Mapping[str, Any]
    ) -> None:
        lane, settings = engine.nodes.channel.group, alone.settings
        assert isinstance(lane, Lane)
        self._engine, self._lane, self._alone = engine, lane, alone
        self._belongings = Belongings(engine, optimizers, carry)
        self._presence = Presence(settings._replace(timeout=min(settings.timeout, max(1.0, lane.timeout))))
        #: The ranks that take the next step, and this one's number.
        self.rank = 0
        self.members: tuple[int, ...] = (0,)
        self._origin = ""  # the job and the epoch that this rank's state comes from
        self._awaits_seat = False
        self._givings: dict[int, Giving] = {}
        self._admitted: list[int] = []  # until they have seats
        self._census: Ballot | None = None
        self._last_census, self._interval = (0, 0.0), 1  # its step and time

    def enter(self, saved: Any, options: dict[str, list[str]]) -> None:
        """Load this rank's saved state, if it has one, and join."""
        engine = self._engine
        if saved is not None:
            if own := saving.readable(saved).get("meet"):
                self._belongings.require_fit(own)
            Resumption(engine).take_up(saved)
            engine.finish()
            if own:
                self._belongings.load_state_dict(saving.copied(own))
                self._origin = own["job"]
        topology = engine.exchange.topology
        self._facts = options | describe_model(engine.model.module, engine.model.trained)
        self._facts |= self._belongings.facts()
        self._facts["method"] = [
            str(engine.exchange.choice),
            topology.identity if topology else "no schedule",
        ]
        with self._presence.kept():
            self._join()
        self._alone.shard = lambda: (self.members.index(self.rank), len(self.members))

    def stop_waiting_if(self, must_stop: Callable[[], object]) -> None:
        """Once it is true, `after_step` raises Left rather than wait for the meeting point or join again."""
        self._presence.must_stop = must_stop

    def leave(self, finished: bool) -> None:
        self._presence.leave(messages.FINISHED if finished else messages.LEFT, in_haste=not finished)
        if finished:
            self._presence.heed_sigterm()

    def state_dict(self) -> dict[str, Any]:
        """It is marked as the state of a job of one rank, so that any rank can restart the job from it."""
        alone = {"rank": 0, "size": 1, "dead": [], "schedule": None, "schedule_sample": None}
        own = saving.copied(self._belongings.state_dict()) | {"job": self._origin}
        return saving.save(self._engine) | alone | {"meet": own}

    def before_step(self) -> None:
        if self._awaits_seat:
            self._take_seat()
        elif self._admitted:
            self._give_seats()

    def after_step(self) -> None:
        attempt, steps = self._attempt, self._engine.steps
        attempt.member.steps, attempt.active = steps, time.monotonic()
        self._note_origin()
        if attempt.member.end is None:
            self._give()
            if steps >= self._last_census[0] + self._interval:
                self._hold_census()
        if attempt.member.end is not None:
            with self._presence.kept():
                self._presence.settle()
                self._join()

    def before_average(self) -> None:
        """A newcomer without a seat averages alone. If the job ends here, it must not keep that model."""
        if self._awaits_seat and not self._await_seat():
            member = self._attempt.member
            if member.causes.get(member.entries[member.rank].giver) == messages.FINISHED:
                self._presence.exit_too_late()

    def _join(self) -> None:
        engine = self._engine
        size = sum(each.nbytes for each in engine.model.module.parameters())
        while True:
            self._stand_alone()
            self._attempt = self._presence.apply(self._facts, self._origin, engine.steps, size)
            member = self._attempt.member
            if member.rank == 0:
                self._note_origin()
                return self._start_job()
            fetching = Fetching(engine, self._belongings, self._attempt)
            try:
                self.members = fetching.catch_up()
                break
            except GiverLost:
                self._presence.settle()
            finally:
                if fetching.has_copy:
                    self._note_origin()
        self._awaits_seat, self.rank, member.steps = True, member.rank, engine.steps
        self._say(f"this is rank {self.rank}, which has joined")

    def _note_origin(self) -> None:
        view = self._attempt.member.view
        assert view is not None
        self._origin = view.origin

    def _stand_alone(self) -> None:
        self._engine.model.loop.wait()
        self._awaits_seat, self._givings, self._admitted, self._census = False, {}, [], None
        self.members = (self.rank,)
        self._follow_meetings()
        for lane in self._lane.lanes:
            lane.seat(None, self.members, 0)

    def _start_job(self) -> None:
        """Become rank 0, and wait until the ranks that came with it are ready, so that all start together."""
        attempt = self._attempt
        self._engine.finish()
        self.rank = 0
        self._sit(self._lone_seat())
        _log.warning(f"rank 0 starts the job from step {self._engine.steps}")
        while attempt.member.end is None and not self._give():
            time.sleep(0.02)
            attempt.active = time.monotonic()
        self._welcome(list(self._givings))

    def _give(self) -> bool:
        """Look after the newcomers that the meeting point has sent here. Returns whether all are ready."""
        engine, attempt = self._engine, self._attempt
        entries = attempt.member.entries.values()
        wanted = [e.rank for e in entries if e.giver == self.rank and e.rank not in engine.members]
        attempt.drop_stalled(wanted, self._lane.timeout)
        givings = {}
        for rank in filter(attempt.reaches, wanted):
            if rank not in self._givings:
                engine.model.loop.wait()
            givings[rank] = self._givings.get(rank) or Giving(engine, self._belongings, attempt, rank)
        self._givings = givings
        self._follow_meetings()
        for giving in givings.values():
            giving.poll()
        return all(giving.is_ready for giving in givings.values())

    def _follow_meetings(self) -> None:
        if isinstance(exchange := self._engine.exchange, AllRanks):
            exchange.follower = self._forward if self._givings else None

    def _forward(self, record: Record | None) -> None:
        for giving in self._givings.values():
            giving.forward(record)

    def _hold_census(self) -> None:
        engine, lane, admitted = self._engine, self._lane, []
        if self._census is not None:
            outcome = self._census.read(f"in step {engine.steps - 1}").vote
            self._census, self._interval, admitted = None, max(1, outcome.interval), outcome.ready
        if tuple(lane.members) != engine.members and self._attempt.member.end is None:
            causes = self._attempt.member.causes
            gone = [
                f"rank {r} {causes.get(r, messages.LEFT)}" for r in engine.members if r not in lane.members
            ]
            engine.set_members(lane.members)
            self.members = engine.members
            self._attempt.forget(kept=self.members)
            self._say(listed(gone))
        (step, began), self._last_census = self._last_census, (engine.steps, time.monotonic())
        if admitted:
            self._welcome(admitted)
        else:
            pace = (engine.steps - step) / max(time.monotonic() - began, 1e-6)
            ready = [rank for rank, giving in self._givings.items() if giving.is_ready]
            self._census = lane.vote(False, min(int(pace * _CENSUS_S), _MOST_CENSUS_STEPS), ready)

    def _welcome(self, admitted: list[int]) -> None:
        self._engine.model.loop.wait()
        self._admitted, self.members = admitted, tuple(sorted({*self._engine.members, *admitted}))
        for rank in self._givings.keys() & admitted:
            self._givings[rank].welcome(self.members)
        if admitted:
            self._say(f"{name_ranks(admitted)} joined")

    def _give_seats(self) -> None:
        lanes, admitted, self._admitted = self._lane.lanes, self._admitted, []
        members, before = sorted({*self._lane.members, *admitted}), list(self._engine.members)
        votes = [lane.votes for lane in lanes]
        seat = Seat(members, before, [lane.members for lane in lanes], votes, self._interval)
        with self._attempt.acting() as member:
            member.offer(seat)
        self._givings = {rank: giving for rank, giving in self._givings.items() if rank not in admitted}
        self._follow_meetings()
        self._sit(seat)

    def _await_seat(self) -> Seat | bool:
        attempt = self._attempt
        return attempt.until(attempt.member.seat, list, "for the others to take their step", PATIENCE_S)

    def _take_seat(self) -> None:
        self._awaits_seat, seat = False, self._await_seat()
        if not isinstance(seat, Seat):  # it takes this step alone, and then joins again
            self._attempt.leave(messages.LEFT)
            seat = self._lone_seat()
        self._sit(seat)

    def _lone_seat(self) -> Seat:
        return Seat([self.rank], [self.rank], [], [0] * len(self._lane.lanes), 1)

    def _sit(self, seat: Seat) -> None:
        engine = self._engine
        with self._attempt.acting() as member:
            member.begin_training()
        for lane, votes in zip(self._lane.lanes, seat.votes, strict=True):
            lane.seat(self._attempt, seat.members, votes)
        if engine.exchange.topology is not None:
            engine.exchange.topology.forget_members()
        self._last_census, self._interval = (engine.steps, time.monotonic()), seat.interval
        engine.members = tuple(seat.before)
        engine.set_members(seat.members)

    def _say(self, news: str) -> None:
        steps, ranks = self._engine.steps, counted(len(self.members), "rank")
        _log.warning(f"{news}; training goes on from step {steps} on {ranks}")
