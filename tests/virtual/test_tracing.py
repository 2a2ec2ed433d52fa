"""`Gossip(trace=...)`, and the phases in torch.profiler."""

import json
from collections import Counter
from itertools import pairwise

import pytest
import torch
from torch import nn

import decentsgd
from decentsgd.comm import timing
from decentsgd.engine import tracing
from decentsgd.engine.events import MembersChanged

LATE_S = 1000


def traced(path, ranks=2, steps=4, end=decentsgd.Gossip.close, **options):
    """Rank 1 computes for LATE_S in each step. `path` may be a function of the rank."""

    def program(world):
        gossip = decentsgd.Gossip(
            nn.Linear(64, 64), trace=path(world.rank) if callable(path) else path, **options
        )
        for _ in range(steps):
            timing.set_clock(timing.now() + LATE_S * (world.rank == 1))
            gossip.step()
        end(gossip)

    decentsgd.simulate(program, ranks)


def events(path, kind="X"):
    """With the rank in place of the process."""
    everything = json.loads(path.read_text())["traceEvents"]
    ranks = {
        e["pid"]: int(e["args"]["name"].removeprefix("rank "))
        for e in everything
        if e["name"] == "process_name"
    }
    assert 0 not in ranks and len({event["tid"] for event in everything}) == 2 * len(ranks)  # for Perfetto
    return [event | {"pid": ranks[event["pid"]]} for event in everything if event["ph"] == kind]


def ranks_in(path):
    return {event["pid"] for event in events(path)}


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"algorithm": "allreduce"}], ids=str)
def test_the_timeline_shows_one_rank_compute_while_the_other_waits(tmp_path, options):
    traced(path := tmp_path / "new/trace.json", **options)
    seconds = Counter()
    for event in events(path):
        seconds[event["pid"], event["name"]] += event["dur"] / 1e6
    long = {key: round(total / LATE_S) for key, total in seconds.items() if total > LATE_S / 2}
    assert long == {(1, "compute"): 4, (0, "waiting"): 4, (0, "transfer"): 4}
    assert seconds[0, "encoding"] and seconds[1, "encoding"]
    late = [each for each in events(path) if each["name"] == "transfer" and each["dur"] > 1e5 * LATE_S]
    assert [each["args"] for each in late] == [{"step": step, "last to come": 1} for step in range(4)]
    for track in {(event["pid"], event["tid"]) for event in events(path)}:  # Perfetto drops what overlaps
        spans = sorted(
            (each["ts"], each["dur"]) for each in events(path) if (each["pid"], each["tid"]) == track
        )
        assert all(start + length <= following for (start, length), (following, _) in pairwise(spans))


def test_a_long_run_keeps_its_latest_events(tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_EVENTS", 60)
    traced(path := tmp_path / "trace.json", steps=40)
    steps = [event["args"]["step"] for event in events(path)]
    assert len(steps) == 60 and min(steps) > 30 and max(steps) == 39


def test_ranks_that_have_gone_make_room_when_the_file_is_full(monkeypatch):
    lines = [json.dumps({"pid": rank, "name": "x" * 100}) for rank in (0, 1, 2, 0)]
    monkeypatch.setattr(tracing, "MOST_BYTES", 350)
    text = tracing._merged(lines)
    assert len(text) <= 350 and [each["pid"] for each in json.loads(text)["traceEvents"]] == [2, 0]


def test_a_file_without_ranks_can_be_added_to(tmp_path):
    file = tracing._File(path := tmp_path / "trace.json")
    file.write()
    file.write(['{"pid":1,"ph":"M"}'])
    assert len(json.loads(path.read_text())["traceEvents"]) == 1


@pytest.mark.parametrize("end", [decentsgd.Gossip.close, decentsgd.Gossip.average])
def test_without_a_shared_disk_the_first_rank_gets_all(tmp_path, end):
    traced(lambda rank: tmp_path / f"{rank}/trace.json", ranks=3, end=end)
    assert ranks_in(tmp_path / "0/trace.json") == {0, 1, 2}


def test_an_error_in_a_step_leaves_a_trace_that_shows_who_waited(tmp_path):
    def program(world):
        gossip = decentsgd.Gossip(nn.Linear(4, 4), trace=tmp_path / "trace.json")
        for _ in range(2 + world.rank):
            gossip.step()

    with pytest.raises(decentsgd.PeerTimeout):
        decentsgd.simulate(program, 2)
    last = max(
        (each for each in events(tmp_path / "trace.json") if each["name"] == "waiting"), key=lambda e: e["ts"]
    )
    assert (last["pid"], last["args"]) == (1, {"step": 2})


def test_a_change_of_members_is_marked(tmp_path):
    def end(gossip):
        gossip._engine.events.emit(MembersChanged(4, (0, 1), (0,)))
        gossip.close()

    traced(tmp_path / "trace.json", end=end)
    marks = [event["args"] for event in events(tmp_path / "trace.json", "i")]
    assert marks == [{"step": 4, "left": "[1]", "joined": "[]"}] * 2


def test_an_earlier_trace_is_replaced_but_only_by_a_run_that_takes_steps(tmp_path):
    traced(path := tmp_path / "trace.json", ranks=3, end=decentsgd.Gossip.average)
    traced(path, steps=0)
    assert ranks_in(path) == {0, 1, 2}
    traced(path)
    assert ranks_in(path) == {0, 1}


def test_bad_paths_are_refused_and_nothing_is_lost(tmp_path):
    (other := tmp_path / "other.json").write_text('{"traceEvents": []}')
    for path, said in [
        (other, "is not a trace of decentsgd"),
        (tmp_path, "is not a trace of decentsgd"),
        (other / "trace.json", "cannot write the trace"),
        (True, "must be the name of a file"),
        (lambda rank: None if rank else tmp_path / "trace.json", "the ranks differ in their trace"),
    ]:
        with pytest.raises(decentsgd.InputError, match=said):
            traced(path)
    assert other.read_text() == '{"traceEvents": []}'


def test_a_trace_that_cannot_be_written_warns_once_and_the_run_goes_on(tmp_path, caplog):
    def end(gossip):
        (tmp_path / "trace.json").write_text("mine")
        gossip.average()
        gossip.close()

    traced(tmp_path / "trace.json", end=end)
    assert caplog.text.count("could not be written") == 1 and (tmp_path / "trace.json").read_text() == "mine"


def test_a_wrong_clock_is_set_to_the_first_ranks_and_a_right_one_is_left():
    class Ranks:
        def __init__(self, ahead):
            self.ahead, self.barrier = ahead, lambda what: None

        def gather(self, own, what):
            return {0: own - self.ahead, 1: own}

    assert [round(tracing._clock_correction(Ranks(ahead))) for ahead in (0, 500, -500)] == [0, -500, 500]


def test_the_phases_show_in_torch_profiler():
    def program(world):
        with decentsgd.Gossip(nn.Linear(4, 4)) as gossip:
            if world.rank:
                return gossip.step()
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
                gossip.step()
            return {event.name for event in profile.events() if event.name.startswith("decentsgd")}

    names = decentsgd.simulate(program, 2)[0]
    assert names == {f"decentsgd.{phase}" for phase in ("encoding", "waiting", "exchange", "transfer")}
