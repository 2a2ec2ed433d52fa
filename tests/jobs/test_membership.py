"""Gossip at a meeting point, with ranks that come and go. They are threads, and their sockets are real."""

import asyncio
import io
import threading
import time

import pytest
import torch

import decentsgd
from decentsgd.algorithms import DiLoCo, LocalSGD, Mean, Outer
from decentsgd.comm.elastic import arbiter
from decentsgd.comm.elastic.attempt import Attempt
from decentsgd.comm.elastic.group import Alone
from decentsgd.comm.elastic.member import Member
from decentsgd.comm.elastic.network import Network, Settings
from decentsgd.comm.elastic.presence import Presence
from decentsgd.comm.group import COLLECTIVE_TAG, TAGS
from meeting import Job, Point, new_model, until

pytestmark = pytest.mark.any_mpi


@pytest.fixture
def point(monkeypatch):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with monkeypatch.context() as patch:  # no earlier job has to be waited for
        patch.setattr(arbiter, "START_S", 0)
        yield (point := Point())
    point.stop()
    torch.set_num_threads(threads)


@pytest.fixture
def new_job(point):
    jobs = []
    yield lambda **options: jobs.append(Job(point, **options)) or jobs[-1]
    for job in jobs:
        job.abort()


def assert_one_job(*ranks):
    """At each step, all who count themselves members saw the same members and the same common model."""
    seen = {}
    for rank in ranks:
        for step, *state in rank.history:
            assert seen.setdefault(step, state) == state, f"after step {step}"
    first, *others = (rank.final["parameters"] for rank in ranks)
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


METHODS = {
    "mean": {"algorithm": Mean(period=3)},
    "mean, overlapped": {"traffic": 0.1, "overlap": True},
    "mean with a codec": {"algorithm": Mean(period=2, codec="topk:0.2")},
    "diloco, overlapped": {"algorithm": DiLoCo(period=4, momentum=0.5), "overlap": True},
    "diloco in four bits": {"algorithm": DiLoCo(period=3, momentum=0.5, bits=4)},
    "local sgd": {"algorithm": LocalSGD(period=2)},
    "gossip on a ring": {"graph": "ring", "drift": 0.2, "outer": Outer(1.0, 0.3), "wire": "diff8"},
    "gossip, overlapped": {"overlap": True},
}


@pytest.mark.parametrize("options", METHODS.values(), ids=METHODS)
def test_a_rank_joins_while_the_others_train_and_one_dies(new_job, options, caplog):
    job = new_job(min_ranks=3, **options)
    first, second, third = job.start(3)

    def while_fetching(step):
        until(lambda: first.steps > step + 6)
        third.kill()  # the meetings that are to be replayed change their size
        job.await_members(first, second)

    newcomer = job.add(while_fetching=while_fetching)
    until(lambda: newcomer.history or newcomer.raise_error())
    job.await_members(first, second, newcomer)
    assert [rank.gossip.shard for rank in (first, newcomer)] == [(0, 3), (2, 3)]
    first.kill()
    job.await_members(second, newcomer)
    job.finish(second, newcomer)
    assert_one_job(second, newcomer)
    assert "rank 3 joined; training goes on from step" in caplog.text
    assert "rank 0 died; training goes on from step" in caplog.text


def test_the_last_rank_trains_on_while_it_brings_a_newcomer_up_to_date(new_job):
    job = new_job(min_ranks=1, algorithm=Mean(period=2))
    (first,), models = job.start(1), {}

    def while_fetching(step):
        models["copied"] = newcomer.model[2].weight.detach().clone()
        until(lambda: first.steps > step + 30)
        for rank in (first, newcomer):
            rank.hook = lambda rank=rank: models.setdefault(
                (rank, rank.gossip.steps), rank.model[2].weight.clone()
            )

    newcomer = job.add(while_fetching=while_fetching)
    job.await_members(first, newcomer)
    job.finish(first, newcomer)
    assert_one_job(first, newcomer)
    theirs, own = (models[rank, newcomer.history[0][0] - 1] for rank in (first, newcomer))
    assert (own - theirs).norm() < 0.2 * (models["copied"] - theirs).norm()


def test_a_newcomer_waits_until_its_network_thread_has_taken_in_the_whole_view(new_job, monkeypatch):
    """On a busy machine the program can get its turn just after the view has come."""
    job = new_job(min_ranks=1, algorithm=Mean(period=2))
    (first,), install, await_view = job.start(1), Member._install, Presence._await_view

    def await_view_late(presence, attempt):
        until(lambda: attempt.member.view)
        await_view(presence, attempt)

    monkeypatch.setattr(Member, "_install", lambda *arguments: (install(*arguments), time.sleep(0.3)))
    monkeypatch.setattr(Presence, "_await_view", await_view_late)
    newcomer = job.add()
    job.await_members(first, newcomer)
    job.finish(first, newcomer)
    assert_one_job(first, newcomer)


def test_a_newcomer_whose_giver_dies_asks_another(new_job):
    job = new_job(algorithm=Mean(period=2), overlap=True)
    first, second = job.start(2)
    newcomer = job.add(while_fetching=lambda step: first.kill())
    until(lambda: newcomer.history or newcomer.raise_error())
    job.await_members(second, newcomer)
    job.finish(second, newcomer)
    assert_one_job(second, newcomer)


def test_a_rank_that_takes_no_more_steps_is_dropped_and_comes_back_as_a_newcomer(new_job, caplog):
    job = new_job(algorithm=Mean(period=2))
    first, second = job.start(2)
    woken = threading.Event()
    for lane in second.gossip._channel.group.lanes:  # not from the start, since it also limits silence
        lane.timeout = 1
    job.await_steps([second], 2)
    first.hook = woken.wait
    job.await_members(second)
    for lane in second.gossip._channel.group.lanes:
        lane.timeout = 600
    woken.set()
    job.await_members(first, second)
    job.finish(first, second)
    assert first.history[-1][1] == (1, 2)
    assert "rank 0 stopped taking steps; training goes on" in caplog.text
    first.history = [each for each in first.history if each[1] == (1, 2)]
    assert_one_job(first, second)


def test_a_job_starts_without_a_rank_whose_program_sticks_while_it_fetches(new_job, monkeypatch, caplog):
    job, woken, drop = new_job(algorithm=Mean(period=2)), threading.Event(), Attempt.drop_stalled
    first = job.add()
    until(job.point.rows)

    def stick(step):
        with monkeypatch.context() as patch:  # a short timeout of Gossip's would also limit silence
            patch.setattr(Attempt, "drop_stalled", lambda self, ranks, timeout: drop(self, ranks, 1))
            woken.wait()

    second = job.add(while_fetching=stick)
    job.await_members(first)
    woken.set()
    job.await_members(first, second)
    job.finish(first, second)
    assert "rank 1 is out of the job, since it stopped taking steps" in caplog.text


def test_ranks_that_differ_are_refused_and_the_job_does_not_notice(new_job):
    job = new_job(algorithm=Mean(period=2))
    ranks = job.start(2)
    for changes, words in [
        ({"width": 96}, r"model: it has 0.weight torch.float32 \[96, 16\].* the job has .*\[160, 16\]"),
        ({"algorithm": Mean(period=3)}, "algorithm: it has Mean.period=3.* the job has Mean.period=2"),
        ({"settings": {"min_ranks": 3}}, "min_ranks: it has 3, but the job has 2"),
        ({"settings": {"secret": b"a guess"}}, "another secret; give DECENTSGD_SECRET the same value"),
    ]:
        with pytest.raises(decentsgd.InputError, match=words):
            raise job.add(**changes).wait()
    job.finish(*ranks)
    assert {members for rank in ranks for _, members, _ in rank.history} == {(0, 1)}


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_one_ranks_state_restarts_the_job_and_the_newest_wins_whenever_it_comes(new_job):
    job, states = new_job(algorithm=DiLoCo(period=4, momentum=0.5)), {}
    _, second = job.start(2)
    second.hook = lambda: states.update({second.gossip.steps: second.gossip.state_dict()})
    until(lambda: len(states) > 16)
    job.abort()
    oldest, *_, newest = (stored(state) for step, state in states.items() if step % 4 == 0)

    job = new_job(algorithm=DiLoCo(period=4, momentum=0.5))
    job.ranks.append(second)  # so that none of the new ranks has sound weights
    go, starts = threading.Event(), []
    empty = job.add(hook=go.wait)
    until(lambda: any(row.state == "waiting" for row in job.point.rows()))
    old = job.add(saved=oldest, hook=go.wait)
    until(lambda: empty.gossip and old.gossip)
    assert empty.gossip.steps == old.gossip.steps == oldest["steps"]
    late = job.add(saved=newest, hook=lambda: starts.append(late.gossip.state_dict()))
    until(lambda: starts)
    go.set()
    job.await_members(empty, old, late)
    job.finish(empty, old, late)
    torch.testing.assert_close(starts[0]["algorithm"], newest["algorithm"], rtol=0, atol=0)
    for part in ("untrained", "optimizers"):
        first, saved = (each["meet"][part] for each in (starts[0], newest))
        pick = (lambda state: state[0]["state"]) if part == "optimizers" else dict
        torch.testing.assert_close(pick(first), pick(saved), rtol=0, atol=0)
    assert starts[0]["steps"] == newest["steps"]
    assert all(step > newest["steps"] for rank in (empty, old) for step, *_ in rank.history[1:])


def test_a_newcomer_learns_that_the_job_has_finished(new_job):
    job = new_job(min_ranks=1, algorithm=LocalSGD(period=2))
    (first,) = job.start(1)
    left = job.add(while_fetching=lambda step: job.finish(first)).wait()
    assert isinstance(left, decentsgd.Left) and left.code == 0


def test_a_newcomer_that_is_welcomed_after_the_last_step_keeps_no_model_of_its_own(new_job):
    job = new_job(min_ranks=1, algorithm=Mean(period=1000))
    (first,) = job.start(1)

    def end(rank):
        if len(rank.gossip.alive) == 2:
            rank.gossip.average()
            rank.gossip.close()
            raise StopIteration

    first.hook = lambda: end(first)
    newcomer = job.add(hook=lambda: end(newcomer))
    assert isinstance(first.wait(), StopIteration)
    assert isinstance(left := newcomer.wait(), decentsgd.Left) and left.code == 0


def test_a_rank_that_has_left_frees_its_port_though_a_peer_does_not_hang_up(new_job):
    job = new_job(algorithm=LocalSGD(period=2))
    first, second = job.start(2)
    attempt = second.attempt
    with first.attempt.changed:  # which freezes its network thread
        attempt.leave("left")
        until(lambda: not attempt._server.is_serving())
        assert attempt.thread.is_alive()
    job.await_members(first, second)


def test_a_newcomer_that_cannot_reach_a_member_names_its_address(new_job, monkeypatch):
    job = new_job(min_ranks=1, algorithm=LocalSGD(period=2))
    (first,) = job.start(1)
    monkeypatch.setattr(Network, "_dial_peer", lambda self, rank: asyncio.sleep(0))
    with pytest.raises(decentsgd.PeerTimeout, match=f"rank 0 at {job.point.rows()[0].address}"):
        raise job.add(settings={"timeout": 4}).wait()
    job.await_members(first)


def test_a_newcomer_tries_again_if_a_member_was_out_of_reach_only_once(new_job, monkeypatch, caplog):
    job = new_job(min_ranks=1, algorithm=LocalSGD(period=2))
    (first,) = job.start(1)
    dial = Network._dial_peer

    def dial_after_a_failure(self, rank):
        return dial(self, rank) if "it joins again" in caplog.text else asyncio.sleep(0)

    monkeypatch.setattr(Network, "_dial_peer", dial_after_a_failure)
    job.await_members(first, job.add(settings={"timeout": 4}))
    assert "it cannot reach rank 0" in caplog.text


@pytest.mark.parametrize("fault", ["another size", "no message of ours", "too much"])
def test_a_peer_that_sends_what_no_rank_should_is_dropped(new_job, fault, caplog):
    job = new_job(algorithm=LocalSGD(period=1))
    first, second = job.start(2)
    first.attempt._most_bytes = 2**20
    stream, data = {
        "another size": (2 * TAGS + COLLECTIVE_TAG, b"?"),
        "no message of ours": (0, b'["Vote",[]]'),
    }.get(fault, (99, bytes(2**21)))
    second.attempt.send(0, stream, memoryview(data))
    until(lambda: first.raise_error() or first.history[-1][1] == (0, 2))
    job.await_members(first, second)
    assert "rank 1 sent a damaged message" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"broadcast": False}, "leave out site and broadcast"),
        ({"graph": "graph0"}, "must exist for any number of ranks"),
        ({"graph": "ring", "schedule": "one-peer"}, "must suit any number of ranks"),
        ({"algorithm": "choco"}, "cannot run at a meeting point"),
        ({"carry": {"rate": 0.1}}, "objects with state_dict"),
        ({"saved": {"model": {}}}, "not a state that Gossip.state_dict"),
    ],
)
def test_what_cannot_work_is_refused_before_the_job_is_asked(options, words):
    with pytest.raises(decentsgd.InputError, match=words):
        decentsgd.Gossip(new_model(), group=Alone(Settings(None, b"", 2, 30)), **options)
