"""The schedule that Gossip settles on: shared in one process, and known again by what it holds."""

import itertools
import json
import warnings

import networkx as nx
import numpy as np
import pytest
import torch

import dense
import toys
from decentsgd import Gossip, InputError, training
from decentsgd.comm.agreement import digest
from decentsgd.comm.channel import Channel
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.topology import Topology
from dense import Vector, assert_row, train

W = (2 * np.eye(4) + np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), 2, 0)) / 4


@pytest.mark.virtual(1, 2, 12)
def test_ranks_in_one_process_share_a_schedule_that_keeps_its_released_identity(comm):
    gossip = Gossip(Vector(), nx.complete_graph(comm.size), comm=comm)
    gossip.load_state_dict(state := gossip.state_dict())
    assert len(set(comm.allgather(id(gossip.schedule)))) == 1
    edges = digest(itertools.combinations(range(comm.size), 2))
    assert state["options"]["schedule"] == f"one-peer at budget 1 with seed 0 on graph ({edges})"


@pytest.mark.virtual(4)
def test_a_list_of_matrices_is_applied_in_turn_and_compared_by_content(comm):
    gossip, X = Gossip(model := Vector(), schedule=[W, W.T], comm=comm), dense.start(4)
    train(gossip, model, comm, range(3))
    for t, matrix in enumerate([W, W.T, W]):
        X = matrix @ (0.9 * X + 0.1 * dense.pull(t, 4))
    assert_row(model, X, comm)
    Gossip(Vector(), schedule=torch.tensor(np.array([W, W.T])), comm=comm).load_state_dict(
        gossip.state_dict()
    )
    with pytest.raises(InputError, match="saved with schedule the mixing matrix"):
        Gossip(Vector(), schedule=[W.T, W], comm=comm).load_state_dict(gossip.state_dict())
    with pytest.raises(InputError, match="differ in their schedule"):
        Gossip(Vector(), schedule=W.T if comm.rank else W, comm=comm)


@pytest.mark.virtual(3)
@pytest.mark.parametrize("rule", ["mix", "relay", "exact-diffusion"])
def test_at_budget_0_each_rank_trains_alone(comm, rule):
    gossip = Gossip(model := Vector(), budget=0, algorithm=rule, comm=comm)
    train(gossip, model, comm, range(2))
    assert_row(model, 0.81 * dense.start(3) + 0.09 * dense.pull(0, 3) + 0.1 * dense.pull(1, 3), comm)
    assert gossip.bytes_sent == 0


def trains(out, *flags):
    return training.run([*toys.FLAGS, "--model", "toys:plain", "--virtual", 4, "--out", out, *flags])


def test_train_resumes_on_a_matrix_file_that_moved_but_not_on_one_that_changed(tmp_path, capsys):
    for name, matrix in {"first": W, "moved": W, "changed": W.T}.items():
        np.savetxt(tmp_path / name, matrix)
    out = tmp_path / "run"
    assert trains(out, "--schedule", tmp_path / "first", "--epochs", 1) == 0
    assert trains(out, "--schedule", tmp_path / "changed", "--resume") == 2
    assert "mixing matrix" in capsys.readouterr().err
    assert trains(out, "--schedule", tmp_path / "moved", "--resume") == 0


@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("--algorithm push-sum --graph one-way.txt --rotate 2", "SGP, 2 graphs in rotation"),
        ("--algorithm gradient-tracking", "gradient tracking"),
        ("--algorithm relay --graph ring", "RelaySGD"),
        ("--budget 0 --overlap", "no communication, overlapped"),
    ],
)
def test_train_gives_a_rule_its_usual_schedule(tmp_path, monkeypatch, capsys, flags, method):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one-way.txt").write_text("0 1\n1 2\n2 3\n3 0\n0 2\n")
    with warnings.catch_warnings(action="error"):
        assert trains("run", "--epochs", 1, *flags.split()) == 0
    assert json.loads((tmp_path / "run" / "config.json").read_text())["method"] == method
    assert "note:" not in "".join(capsys.readouterr())


@pytest.mark.virtual(4)
@pytest.mark.parametrize(("schedule", "name"), [("directed", "directed"), (W, "matrix")])
def test_a_schedule_that_cannot_be_planned_again_refuses_survive(comm, schedule, name):
    topology = Topology(Nodes(channel := Channel(comm)), "complete", schedule, None, 0)
    channel.survive = True  # virtual ranks cannot be asked for it
    with pytest.raises(InputError, match=f"survive cannot go with the {name} schedule"):
        topology.offer(topology.solve(1))
