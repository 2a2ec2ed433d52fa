"""`trace` and `stats` in a job whose members change."""

import json
import time

import pytest

from decentsgd.algorithms import Mean
from decentsgd.comm.elastic import arbiter
from meeting import Job, Point, until

pytestmark = pytest.mark.any_mpi


def test_the_trace_keeps_a_rank_that_died_and_all_name_a_slow_newcomer(tmp_path, monkeypatch):
    monkeypatch.setattr(arbiter, "START_S", 0)
    job = Job(point := Point(), algorithm=Mean(period=2), trace=(path := tmp_path / "trace.json"))
    try:
        first, second, dead = job.start(3)
        dead.kill()
        job.await_members(first, second)
        job.await_members(first, second, slow := job.add())
        slow.hook = lambda: time.sleep(0.2)
        until(lambda: {rank.gossip.stats()["slowest_peer"] for rank in (first, second)} == {3})
        job.finish(first, second, slow)
    finally:
        job.abort()
        point.stop()
    events = json.loads(path.read_text())["traceEvents"]
    names = {event["args"]["name"]: event["pid"] for event in events if event["name"] == "process_name"}
    assert sorted(names) == ["rank 0", "rank 1", "rank 2", "rank 3"]
    *_, death, arrival = (e["args"] for e in events if e["ph"] == "i" and e["pid"] == names["rank 0"])
    assert death["left"] in ("[1]", "[2]") and arrival["joined"] == "[3]"


def test_members_stay_in_step_through_an_average_though_only_one_has_a_trace(tmp_path, monkeypatch):
    monkeypatch.setattr(arbiter, "START_S", 0)
    job = Job(point := Point())
    try:
        traced = job.add(trace=(path := tmp_path / "trace.json"))
        until(point.rows)
        job.await_members(traced, other := job.add())
        due = None
        for rank in (traced, other):
            rank.hook = lambda gossip=rank.gossip: gossip.steps == due and gossip.average()
        due = traced.steps + 50
        job.await_steps([traced, other], 70)
        job.finish(traced, other)
    finally:
        job.abort()
        point.stop()
    assert {members for step, members, _ in traced.history + other.history if step > due} == {(0, 1)}
    assert json.loads(path.read_text())["traceEvents"]
