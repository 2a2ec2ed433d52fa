"""Gossip at a meeting point, with ranks that come and go. They are threads, and their sockets are real."""

import pytest
import torch

from decentsgd.algorithms import DiLoCo, LocalSGD, Mean, Outer
from decentsgd.comm.elastic import arbiter
from meeting import Job, Point, until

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
