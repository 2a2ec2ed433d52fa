"""A slow rank is named on real ranks. It is so late that a busy machine changes nothing."""

import json
import time

import pytest
from torch import nn

import toys
from decentsgd import Gossip
from decentsgd.algorithms import Mean
from decentsgd.comm.agreement import Agreement
from decentsgd.comm.attaching import attach
from decentsgd.comm.torch_dist.group import _connect
from decentsgd.comm.torch_dist.rendezvous import open_store


@pytest.mark.ranks(3)
@pytest.mark.parametrize("transport", ["mpi", "gloo"])
def test_both_peers_name_it_under_the_mean_and_one_trace_has_all(comm, shared_path, transport):
    path, group = shared_path / "trace.json", attach(comm)
    if transport == "gloo":
        group = _connect(open_store(Agreement(group), "gloo", True), comm.rank, [0, 1, 2])
    with Gossip(nn.Linear(128, 128), algorithm=Mean(period=1), group=group, trace=path) as gossip:
        gossip.step()
        time.sleep(3 * (comm.rank == 2))
        gossip.step()
        assert comm.rank == 2 or gossip.stats()["slowest_peer"] == 2
    assert len({event["pid"] for event in json.loads(path.read_text())["traceEvents"]}) == 3


@pytest.mark.ranks(2)
def test_train_names_it_in_its_progress_and_its_last_words(comm, shared_path, capsys, monkeypatch):
    monkeypatch.setattr("decentsgd.training.job.watch.FIRST_LOOK_S", 0)
    monkeypatch.setattr("decentsgd.training.job.console.SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("decentsgd.training.job.console.bar_can_move", lambda: False)
    with toys.watching(lambda number, x: time.sleep(5 * (comm.rank == number == 1)) or x):
        toys.train(comm, shared_path, "--epochs", "1")
    if comm.rank == 0:
        *lines, last = capsys.readouterr().out.splitlines()
        assert any(line.startswith("  step") and line.endswith("bound by rank 1") for line in lines)
        assert last.startswith("bound by rank 1: the others spent")
