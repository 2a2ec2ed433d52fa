"""The meeting point's and the ranks' protocol on a simulated network, under seeded random misfortunes.

The ranks run a small likeness of the engine: each step is an exchange that a vote confirms, and the common
model is a hash of all that went into it. Messages take random times, and are in order only within a link.
"""

import heapq
import random
from collections import defaultdict, deque
from itertools import count
from types import SimpleNamespace

import pytest

from decentsgd.comm.elastic import messages as m
from decentsgd.comm.elastic.arbiter import Arbiter
from decentsgd.comm.elastic.member import Member

TIMEOUT, TICK, POINT = 4.0, 0.5, "point"
CENSUS, EXCHANGE = 0, 1


class Simulation:
    def __init__(self, seed, machines, min_ranks=2):
        self.random, self.min_ranks, self.now = random.Random(seed), min_ranks, 0.0
        self._events, self._order = [], count()
        self.cuts, self.frozen, self.links = set(), set(), []
        self.log, self.restarts = [], -1
        #: By job and step: each common model, and the attempts that went on from it.
        self.models = defaultdict(dict)
        self.start_point()
        self.machines = [Machine(self, index) for index in range(machines)]
        self._tick()

    def after(self, seconds, call, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), call, arguments))

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self._events[0][0] < end and not until():
            self.now, _, call, arguments = heapq.heappop(self._events)
            call(*arguments)

    def start_point(self):
        self.restarts += 1
        self.point_links = links = {}
        send = lambda token, message: token in links and links[token].send(POINT, message)  # noqa: E731
        self.arbiter = Arbiter(1000 * self.restarts, self.now, send, self.log.append)

    def kill_point(self, quietly):
        self.arbiter = None
        for link in self.point_links.values():
            link.close(POINT, quietly, abruptly=True)

    def hear_at_point(self, token, link, message):
        self.arbiter.advance(self.now)
        if isinstance(message, m.Hello):
            self.point_links[token] = link
        if self.point_links.get(token) is link:
            self.arbiter.close(token) if message is None else self.arbiter.hear(token, message)

    def cut_off(self, some):
        everyone = {POINT, *range(len(self.machines))}
        self.cuts |= {frozenset((a, b)) for a in some for b in everyone - set(some)}

    def is_whole(self):
        return all(len(each.members) == len(self.machines) and each.run > 3 for each in self.machines)

    def forks(self):
        """A rank that is about to be dropped may have taken one step that the others have not, but no two."""
        return [key for key, models in self.models.items() if len(models) > 1]

    def _tick(self):
        self.links = [link for link in self.links if len(link.closed) < 2]
        for link in self.links:
            link.deliver()
        if self.arbiter and POINT not in self.frozen:
            self.arbiter.advance(self.now)
            self.arbiter.settle()
        self.after(TICK, self._tick)


class Link:
    """Like TCP: a cut or a frozen end only delays what is sent. None stands for the end of the connection."""

    def __init__(self, sim, ends):
        self.sim, self.ends, self.closed = sim, ends, set()
        self.queues = {end: deque() for end in ends}  # by sender
        sim.links.append(self)

    def send(self, sender, message):
        if sender not in self.closed:
            delay = self.sim.random.expovariate(25 if self.sim.random.random() < 0.95 else 3)
            self.queues[sender].append((self.sim.now + delay, message))
            self.sim.after(delay, self.deliver)

    def close(self, end, quietly=False, abruptly=False):
        while abruptly and self.queues[end] and self.sim.random.random() < 0.7:
            self.queues[end].pop()
        if not quietly:
            self.send(end, None)
        self.closed.add(end)

    def deliver(self):
        for sender, receiver in (self.ends, reversed(self.ends)):
            queue = self.queues[sender]
            while queue and queue[0][0] <= self.sim.now and receiver not in self.closed | self.sim.frozen:
                if frozenset(self.ends) in self.sim.cuts:
                    return
                self.ends[receiver](self, queue.popleft()[1])


class Machine:
    def __init__(self, sim, index):
        self.sim, self.index = sim, index
        self.disk = self.member = None
        self.members, self.run = [], 0
        self.start()
        sim.after(sim.random.random() * TICK, self._tick)

    def start(self):
        if self.member is None:
            self.steps, self.theta, self.origin = self.disk or (0, self.sim.random.random(), "")
            self._program = self._live()
            self._go_on()

    def kill(self, quietly=False, loses_disk=False):
        if self.member is not None:
            self._hang_up(quietly, abruptly=True)
        self.disk = None if loses_disk else self.disk
        self.member, self.members, self.run = None, [], 0

    def leave(self):
        if self.member is not None:
            self.member.leave(m.LEFT)
            self._hang_up()
            self.kill()

    # What the network's thread does.

    def _apply(self):
        hello = m.Hello(
            f"{self.index} {self.sim.random.random()}",
            "",
            0,
            self.sim.min_ranks,
            TIMEOUT,
            {},
            self.origin,
            "",
        )
        self.point, self.links, self.inbox, self.point_heard = None, {}, defaultdict(deque), 0
        self.members, self.run, self.votes, self.learners = [], 0, [0, 0], {}
        self.member = Member(
            hello, self.steps, lambda message: self.point and self.point.send(self.index, message), self._send
        )

    def _send(self, rank, message):
        if rank in self.links:
            self.links[rank].send(self.index, message)

    def _tick(self):
        sim, member = self.sim, self.member
        sim.after(TICK, self._tick)
        if member is None or self.index in sim.frozen:
            return
        member.advance(sim.now)
        if self.point and sim.now - self.point_heard > TIMEOUT:
            self._hear_point(self.point, None)
        if not self.point and sim.arbiter and self._can_dial(POINT):
            at_point = lambda link, message: sim.hear_at_point(member.hello.token, link, message)  # noqa: E731
            self.point = Link(sim, {self.index: self._hear_point, POINT: at_point})
            self.point_heard, sim.point_links[member.hello.token] = sim.now, self.point
            member.introduce()
        for rank in member.heard.keys() - self.links.keys():
            other = sim.machines[int(member.entries[rank].token.split()[0])]
            is_it = other.member and other.member.hello.token == member.entries[rank].token
            if is_it and member.rank in other.member.heard and self._can_dial(other.index):
                ends = {self.index: self._listener(rank), other.index: other._listener(member.rank)}
                self.links[rank] = other.links[member.rank] = Link(sim, ends)
        member.beat(0)
        self._go_on()

    def _can_dial(self, other):
        return other not in self.sim.frozen and frozenset((self.index, other)) not in self.sim.cuts

    def _hear_point(self, link, message):
        self.member.advance(self.sim.now)
        self.point_heard = self.sim.now
        if message is None:
            link.close(self.index)
            self.point = None
        else:
            self.member.hear_point(message)
        self._go_on()

    def _listener(self, rank):
        def hear(link, message):
            self.member.advance(self.sim.now)
            if message is None:
                self.member.lose(rank, m.DIED)
            elif type(message) is tuple and rank in self.member.heard:
                self.inbox[rank, message[0]].append(message[1])
                self.member.hear_peer(rank)
            else:
                self.member.hear_peer(rank, message)
            self._go_on()

        return hear

    def _go_on(self):
        if self.member is None or self.member.end or self._awaited():
            self._awaited = next(self._program)
        for rank, link in self.links.items():
            if rank not in self.member.heard:
                link.close(self.index)
        if self.member.end or self._awaited():
            self._go_on()

    def _hang_up(self, quietly=False, abruptly=False):
        for link in filter(None, [self.point, *self.links.values()]):
            link.close(self.index, quietly, abruptly)

    # The program. It yields what it waits for.

    def _live(self):
        while True:
            self._apply()
            for awaited in self._take_part():
                yield awaited
                if self.member.end:
                    break
            self.member.leave(m.LEFT)
            self._hang_up()

    def _take_part(self):
        member = self.member
        yield lambda: member.view
        if member.rank == 0:
            self.members, self.origin = [0], member.view.origin
        elif not (yield from self._catch_up(member.entries[member.rank].giver)):
            return
        member.begin_training()
        census = False
        while True:
            yield from self._step()
            for entry in member.entries.values():
                is_new = entry.rank not in self.members and entry.rank not in self.learners
                if entry.giver == member.rank and is_new and entry.rank in self.links:
                    self.learners[entry.rank] = None
                    self._send(entry.rank, ("state", ("copy", self.steps, self.theta)))
            admitted = []
            if census:
                yield lambda: member.outcome(CENSUS)
                admitted, kept = member.outcome(CENSUS).vote.ready, member.outcome(CENSUS).members
                self.members = sorted(kept + admitted)
            for rank in self.learners.keys() & admitted:
                self._send(rank, ("state", ("welcome",)))
                del self.learners[rank]
            if admitted:
                lanes = [kept, member.outcome(EXCHANGE).members]
                member.offer(m.Seat(self.members, [], lanes, list(self.votes), 0))
            if census := not admitted:
                ready = [rank for rank in self.learners if self.inbox[rank, "ready"]]
                self._vote(CENSUS, False, self.members, ready)

    def _catch_up(self, giver):
        member, news = self.member, self.inbox[giver, "state"]
        while True:
            yield lambda: news or giver not in member.entries
            if not news:
                return False
            kind, *content = news.popleft()
            if kind == "welcome":
                yield lambda: member.seat() is not None
                if seat := member.seat():
                    self.members, self.votes = seat.members, list(seat.votes)
                return bool(seat)
            if kind == "copy":
                (self.steps, self.theta), self.origin = content, member.view.origin
                yield from self._pause(2)
                yield lambda: not member.lost and self.links.keys() >= member.heard.keys()
                self._send(giver, ("ready", True))
            else:
                self.steps, self.theta = self.steps + 1, hash((self.theta, *content))

    def _step(self):
        member, members = self.member, self.members
        yield from self._pause(0.4)
        while True:
            heard = {member.rank: (self.steps, self.theta, self.sim.random.random())}
            for rank in members:
                self._send(rank, ("step", heard[member.rank]))
            for rank in set(members) - {member.rank}:
                yield lambda rank=rank: self.inbox[rank, "step"] or rank not in member.heard
                if self.inbox[rank, "step"]:
                    heard[rank] = self.inbox[rank, "step"].popleft()
            self._vote(EXCHANGE, len(heard) < len(members), members, [])
            yield lambda: member.outcome(EXCHANGE)
            asked, (vote, members) = members, member.outcome(EXCHANGE)
            if members == asked and not vote.flag:
                break
        assert {heard[rank][:2] for rank in members} == {(self.steps, self.theta)}, "the members have parted"
        self.sim.models[member.view.job, self.steps].setdefault(self.theta, member.hello.token)
        parts = [heard[rank][2] for rank in members]
        self.steps, self.theta, self.run = self.steps + 1, hash((self.theta, *parts)), self.run + 1
        self.origin = member.view.origin
        member.steps, self.disk = self.steps, (self.steps, self.theta, self.origin)
        for rank in self.learners:
            self._send(rank, ("state", ("meeting", *parts)))

    def _vote(self, lane, flag, members, ready):
        self.member.vote(m.Vote(lane, self.votes[lane], flag, 0, ready), members)
        self.votes[lane] += 1

    def _pause(self, most):
        timer, member = SimpleNamespace(is_over=False), self.member

        def end():
            timer.is_over = True
            if self.member is member and self.index not in self.sim.frozen:
                member.advance(self.sim.now)
                self._go_on()

        self.sim.after(self.sim.random.random() * most, end)
        yield lambda: timer.is_over


def strike(sim, point_may_die):
    """One misfortune, which ends after a while."""
    choose, chance = sim.random.choice, sim.random.random
    machine, lasts = choose(sim.machines), choose([0.3, 2, 6, 12]) * (0.5 + chance())
    places = [POINT, *range(len(sim.machines))]
    kind = choose(
        ["kill", "kill", "leave", "freeze", "cut", "cut one link"] + ["kill the point"] * 2 * point_may_die
    )
    if kind in ("kill", "leave"):
        machine.kill(quietly=chance() < 0.4, loses_disk=chance() < 0.5) if kind == "kill" else machine.leave()
        sim.after(lasts, machine.start)
    elif kind == "freeze":
        sim.frozen.add(place := choose(places))
        sim.after(lasts, sim.frozen.discard, place)
    elif kind == "kill the point" and sim.arbiter:
        sim.kill_point(quietly=chance() < 0.3)
        sim.after(lasts, sim.start_point)
    elif kind.startswith("cut"):
        some = sim.random.sample(places, 2 if kind == "cut one link" else choose([1, 1, 2]))
        sim.cuts.add(frozenset(some)) if kind == "cut one link" else sim.cut_off(some)
        sim.after(lasts, sim.cuts.clear)


def trial(seed):
    sim, point_may_die = Simulation(seed, machines=2 + seed % 4, min_ranks=1 + seed % 2), seed % 3 == 0
    for _ in range(10):
        sim.run(sim.random.choice([0.03, 0.2, 1, 4, 8]) * sim.random.random() * 2)
        strike(sim, point_may_die)
    sim.run(18)
    for machine in sim.machines:
        machine.run = 0
    sim.run(40, until=sim.is_whole)
    assert sim.is_whole(), f"seed {seed} hangs"
    assert len({machine.member.view.job for machine in sim.machines}) == 1
    assert point_may_die or not sim.forks(), f"seed {seed}"
    return sim


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_whatever_happens_the_members_hold_one_model_and_all_come_back(first):
    for seed in range(first, first + 30):
        trial(seed)


def whole(machines, min_ranks=2):
    sim = Simulation(0, machines, min_ranks)
    sim.run(60, until=sim.is_whole)
    assert sim.is_whole()
    return sim


def steps_taken(sim, seconds):
    before = [machine.steps for machine in sim.machines]
    sim.run(seconds)
    return [machine.steps - steps for machine, steps in zip(sim.machines, before, strict=True)]


def test_training_needs_no_meeting_point_but_a_change_of_members_does():
    sim = whole(3)
    sim.kill_point(quietly=False)
    assert min(steps_taken(sim, 20)) > 10
    sim.machines[0].kill()
    sim.run(1)
    assert steps_taken(sim, 20) == [0, 0, 0]
    sim.start_point()
    assert min(steps_taken(sim, 10)[1:]) > 5


def test_a_rank_that_only_the_meeting_point_cannot_hear_stays():
    sim = whole(3)
    sim.cuts.add(frozenset((0, POINT)))
    assert min(steps_taken(sim, 20)) > 10 and sim.is_whole()


@pytest.mark.parametrize("machine", range(4))
def test_a_rank_that_reaches_only_the_meeting_point_goes_and_the_others_stay(machine):
    sim = whole(4)
    others = [each for each in sim.machines if each.index != machine]
    tokens = [each.member.hello.token for each in others]
    sim.cuts |= {frozenset((machine, each.index)) for each in others}
    sim.run(TIMEOUT + 3)
    assert [each.member.hello.token for each in others] == tokens
    assert {len(each.members) for each in others} == {3}


def test_a_minority_does_not_go_on_even_beside_a_meeting_point_that_has_forgotten_the_majority():
    sim = whole(5)
    sim.cut_off([3, 4])
    sim.run(TIMEOUT + 3)
    sim.kill_point(quietly=False)
    sim.cuts.clear()
    sim.cut_off([3, 4, POINT])
    sim.start_point()
    *majority, fourth, fifth = steps_taken(sim, 40)
    assert min(majority) > 20 and fourth == fifth == 0
    assert any("only 2 of the job's 5 ranks" in line for line in sim.log)
    sim.cuts.clear()
    sim.run(40, until=sim.is_whole)
    assert sim.is_whole() and not sim.forks()


def test_the_newest_checkpoint_wins_even_if_it_comes_late():
    sim = whole(3)
    newest = sim.machines[2]
    for machine in sim.machines:
        machine.kill(loses_disk=True)
    newest.disk = 1000, 42, "an earlier job"
    for machine in sim.machines[:2]:
        machine.start()
    assert min(steps_taken(sim, 20)[:2]) > 10
    newest.start()
    sim.run(40, until=sim.is_whole)
    assert sim.is_whole() and list(sim.models[newest.member.view.job, 1000]) == [42]
    assert min(machine.steps for machine in sim.machines) > 1000


def test_a_rank_that_was_left_behind_does_not_take_the_job_back_after_the_meeting_point_is_restarted():
    sim = whole(2)
    ahead, behind = sim.machines
    sim.cut_off([behind.index])
    sim.run(120)
    ahead.kill()
    sim.kill_point(quietly=False)
    sim.cuts.clear()
    sim.start_point()
    assert steps_taken(sim, 10)[behind.index] > 0
    saved = ahead.steps
    assert behind.steps < saved - 200
    ahead.start()
    sim.run(40, until=sim.is_whole)
    assert sim.is_whole() and behind.steps > saved
