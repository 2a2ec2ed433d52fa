"""AsyncGossip and `train --async`. Who meets whom is left to chance, so these test what holds anyway."""

import json
import math
import threading
import time

import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn

import async_checks
import release_2
import toys
from async_checks import eventually, models
from decentsgd import AsyncGossip, InputError, NonFinite, PeerTimeout, init
from decentsgd.asynchronous.shadow import Shadow
from dense import Vector, start
from launching import ROOT
from pretend_gpu import pretending


def push(gossip, model, rank, steps):
    """Each step of a rank adds its number plus one."""
    for _ in range(steps):
        model.x.data += rank + 1
        gossip.step()
        time.sleep(0.001)


@pytest.mark.ranks(5)
def test_starts_and_ends_on_odd_rings(comm):
    async_checks.check_endings(init(comm).group, 12)


@pytest.mark.ranks(2)
def test_one_step_brings_one_exchange_that_meets_halfway(comm):
    model = Vector()
    model.x.data += 4 * comm.rank
    with AsyncGossip(model, broadcast=False, group=comm) as gossip:
        if comm.rank == 0:
            gossip.step()
            eventually(lambda: gossip.bytes_sent)
            time.sleep(0.1)  # ranks that take no steps have no reason for another
        gossip.finish()
        assert (gossip.steps, gossip.total_steps) == (1 - comm.rank, 1)
        assert gossip.bytes_sent == model.x.nbytes
    np.testing.assert_allclose(model.x.detach(), start(1)[0] + 2, atol=1e-14)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wire", [None, "bf16", "diff4"])
def test_the_sum_is_kept_when_ranks_take_different_numbers_of_steps(comm, wire):
    model, counts = Vector(), [25, 0, 7]
    mean = start(1)[0] + sum((rank + 1) * count for rank, count in enumerate(counts)) / comm.size
    with AsyncGossip(model, "ring", wire=wire, group=comm) as gossip:
        push(gossip, model, comm.rank, counts[comm.rank])
        eventually(lambda: gossip.bytes_sent or comm.rank)
        distance = gossip.disagreement()
        own = models(comm, model)
        np.testing.assert_allclose(own.mean(0), mean, atol=1e-5 if wire == "diff4" else 1e-12)
        # The bound is finer than float64 resolves here, so the squares must be added in torch's order.
        squares = torch.from_numpy((own - own.mean(0)) ** 2)
        assert distance == pytest.approx(sum(row.sum().item() for row in squares) / comm.size, abs=1e-12)
        with gossip.averaged():
            np.testing.assert_allclose(model.x.detach(), own.mean(0), atol=1e-12)
            assert gossip.disagreement() < 1e-20
        assert np.array_equal(models(comm, model), own) and gossip.total_steps == sum(counts)
        gossip.average()
        push(gossip, model, -1, 5 * (comm.rank == 0))  # which meets no model from before the average
    np.testing.assert_allclose(model.x.detach(), own.mean(0), atol=1e-5)


def impatient(comm, graph):
    gossip = AsyncGossip(Vector(), graph, group=comm)
    comm.Barrier()
    gossip._channel.group.timeout = 4  # not before, since a busy machine may take that long to start up
    return gossip


@pytest.mark.ranks(2)
def test_steps_go_on_while_a_peer_is_stuck_and_a_timeout_names_it(comm, monkeypatch):
    stuck, exchange = threading.Event(), Shadow.exchange
    if comm.rank == 1:
        monkeypatch.setattr(Shadow, "exchange", lambda *_: stuck.wait())
    else:
        monkeypatch.setattr(Shadow, "exchange", lambda self, peer: (stuck.set(), exchange(self, peer)))
    gossip = impatient(comm, "complete")
    gossip.step()
    if comm.rank == 0:
        eventually(stuck.is_set, gossip.step)
        for _ in range(50):
            gossip.step()
        with pytest.raises(PeerTimeout, match="rank 0 waited in vain for rank 1 in an exchange"):
            eventually(lambda: False, gossip.step)
    comm.Barrier()
    stuck.set()


@pytest.mark.ranks(3)
def test_a_collective_call_outwaits_the_timeout_only_for_a_rank_that_steps(comm):
    gossip = impatient(comm, nx.path_graph(3))  # rank 0 is no neighbour of the one that steps
    end = time.monotonic() + 8.4
    eventually(lambda: comm.rank < 2 or time.monotonic() > end, gossip.step)
    gossip.finish()
    if comm.rank < 2:
        with pytest.raises(PeerTimeout, match=r"for rank 2 to take a step, or to join it in close\(\)"):
            gossip.close()
    comm.Barrier()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wire", [None, "diff4"])
def test_nan_stays_on_its_rank(comm, wire):
    model = Vector()
    gossip = AsyncGossip(model, wire=wire, group=comm)
    if comm.rank == 1:
        model.x.data[5] = math.nan
        with pytest.raises(NonFinite, match="rank 1 had NaN"):
            eventually(lambda: False, gossip.step)
    for call in (gossip.state_dict, gossip.average):
        with pytest.raises(NonFinite, match="rank 1 had NaN"):
            call()
    gossip.close()
    assert np.isfinite(models(comm, model)).all(1).tolist() == [True, False, True]


@pytest.mark.ranks(3)
def test_a_saved_state_has_the_whole_sum_though_ranks_step_on(comm, shared_path):
    model, path = Vector(), shared_path / f"{comm.rank}.pt"
    with AsyncGossip(model, group=comm) as gossip:
        push(gossip, model, comm.rank, 4 + 3 * comm.rank)
        early = gossip.state_dict()
        push(gossip, model, comm.rank, 2)
        torch.save(gossip.state_dict(), path)
        push(gossip, model, comm.rank, 3 * comm.rank)
    model, state = Vector(), torch.load(path, weights_only=True)
    with AsyncGossip(model, "ring", group=comm) as gossip:
        for wrong, message in [
            (early if comm.rank else state, "different calls"),
            (state | {"rank": 0}, "state of rank 0 of 3, not of rank 1"),
            (state | {"parameters": {"x": torch.zeros(2)}}, "another model's"),
            (state | {"format_version": 99}, "upgrade decentsgd"),
            (model.state_dict(), "not a state"),
        ]:
            with pytest.raises(InputError, match=message):
                gossip.load_state_dict(wrong)
        gossip.load_state_dict(state)
        assert (gossip.steps, gossip.bytes_sent) == (6 + 3 * comm.rank, state["bytes_sent"])
        comm.Barrier()
        push(gossip, model, comm.rank, 5)
    np.testing.assert_allclose(models(comm, model).sum(0), start(3).sum(0) + 11 + 2 * 14 + 3 * 17, atol=1e-12)


@pytest.mark.ranks(3)
def test_any_of_the_states_are_enough_to_resume_and_bytes_never_fall(comm):
    model = Vector()
    with AsyncGossip(model, group=comm) as gossip:
        push(gossip, model, comm.rank, 5)
        states = comm.allgather(gossip.state_dict())
        saved = np.array([state["parameters"]["x"] for state in states])
        eventually(lambda: gossip.bytes_sent > states[comm.rank]["bytes_sent"] or comm.rank, gossip.step)
        gossip.finish()
        sent = gossip.bytes_sent
        for given, expected, text in [
            (states, saved[comm.rank], "its own state"),
            ([[], states[1], states[1:]][comm.rank], saved[1:].mean(0), "no rank has a state of rank 0"),
        ]:
            assert text in gossip.resume(given)
            np.testing.assert_allclose(model.x.detach(), expected, atol=1e-13)
            assert gossip.total_steps == 15 and gossip.bytes_sent >= sent
        with pytest.raises(InputError, match="no rank was given"):
            gossip.resume([])
    if pair := init(comm).group.split(0 if comm.rank < 2 else None, comm.rank):
        with AsyncGossip(model := Vector(), group=pair) as gossip:
            gossip.resume(states if pair.rank else [])
            assert (gossip.steps, gossip.total_steps) == (7 + pair.rank, 15)
        np.testing.assert_allclose(model.x.detach(), saved.mean(0), atol=1e-13)


@pytest.mark.ranks(2)
def test_loaded_weights_are_not_averaged_with_those_that_a_slower_rank_still_has(comm):
    model = Vector()
    with AsyncGossip(model, group=comm) as gossip:
        for loaded in (100.0, -7.0):  # after the start, and after a call of all ranks
            time.sleep(0.2 * comm.rank)
            model.x.data.fill_(loaded)
            for _ in range(20):
                gossip.step()
                assert model.x.eq(loaded).all()
                time.sleep(0.002)
            gossip.finish()


@pytest.mark.ranks(2)
def test_what_is_trained_is_mixed_whatever_requires_grad_says_at_the_step(comm):
    """One network is trainable only between steps, one is unfrozen on one rank, and one is never trained."""
    model = nn.ParameterList(torch.zeros(5).double() for _ in range(4)).requires_grad_(False)
    always, between, late, never = model
    always.requires_grad_()
    never += comm.rank
    with AsyncGossip(model, broadcast=False, group=comm) as gossip:
        between.requires_grad_().sum().backward()
        between.requires_grad_(False).grad = None
        late.requires_grad_(comm.rank == 1)
        always.requires_grad_(comm.rank == 1)
        for each in (always, between, late):
            each.data += 2 * comm.rank
        eventually(lambda: all(each.eq(1).all() for each in (always, between, late)), gossip.step)
        gossip.finish()
        between.data += 2 * comm.rank
        assert gossip.disagreement() == 5 and never.eq(comm.rank).all()
        assert list(gossip.state_dict()["parameters"]) == ["0", "1", "2"]
        gossip.average()
    assert between.eq(2).all() and [each.requires_grad for each in model] == [comm.rank, 0, comm.rank, 0]


@pytest.mark.ranks(2)
def test_a_state_of_format_1_loads(comm):
    """It was saved from Vector(4), after 3 steps of `push` on rank 0 and 5 on rank 1."""
    model = Vector(4)
    with AsyncGossip(model, group=comm) as gossip:
        gossip.load_state_dict(
            torch.load(ROOT / f"tests/fixtures/async-v1/rank-{comm.rank}.pt", weights_only=True)
        )
        assert (gossip.steps, gossip.total_steps) == (3 + 2 * comm.rank, 8)
        gossip.average()
    np.testing.assert_allclose(model.x.detach(), start(1, 4)[0] + 6.5, atol=1e-14)


@pytest.mark.ranks(2)
def test_misuse_gets_a_message_on_all_ranks(comm):
    for options, message in [
        ({"wire": "int4"}, "wire must be"),
        ({"seed": comm.rank}, "differ in their seed"),
        ({"graph": "graph0"}, "8 nodes"),
        ({"model": Vector(3 + comm.rank)}, "differ in their model"),
        ({"model": None}, "nn.Module"),
    ]:
        with pytest.raises(InputError, match=message):
            AsyncGossip(**{"model": Vector()} | options, group=comm)
    model = nn.Linear(1, 1)
    model.weight.data.fill_(2 * comm.rank)
    with AsyncGossip(model, broadcast=False, group=comm) as gossip:
        with pytest.raises(InputError, match=r"rank 0 called finish\(\) while rank 1 called average\(\)"):
            (gossip.average if comm.rank else gossip.finish)()
        with pytest.raises(AttributeError):
            gossip.wire = "bf16"
        gossip.step()
        eventually(lambda: gossip.bytes_sent)
        model.double()
        with pytest.raises(InputError, match="close this AsyncGossip"):
            gossip.step()
    assert model.weight.item() == 1  # what was owed has reached the cast model
    with pytest.raises(RuntimeError, match="closed"):
        gossip.step()


@pytest.mark.ranks(2)
def test_a_model_on_a_gpu_keeps_the_sum(comm):
    with pretending():
        model = Vector().to("cuda")
        with AsyncGossip(model, group=comm) as gossip:
            push(gossip, model, comm.rank, 5)
            eventually(lambda: gossip.bytes_sent)
            push(gossip, model, comm.rank, 1)
        assert model.x.is_cuda
        np.testing.assert_allclose(models(comm, model).sum(0), start(2).sum(0) + 18, atol=1e-12)


def slowed(enabled):
    return toys.watching(lambda _, x: (time.sleep(0.25 * enabled), x)[1])


@pytest.mark.ranks(3)
def test_train_lets_fast_ranks_do_a_slow_ones_share_across_epochs(comm, shared_path):
    with slowed(comm.rank == 1):
        toys.train(comm, shared_path, "--async", "--graph", "ring", "--epochs", "4", "--log-every", "15")
    lines = toys.metrics(shared_path)
    assert [(line["epoch"], line["step"]) for line in lines] == [(1, 10), (2, 20), (3, 30), (4, 40)]
    assert [json.loads(text)["step"] for text in (shared_path / "steps.jsonl").open()] == [15, 30]
    taken = torch.load(toys.checkpoints(shared_path)[-1] / "rank-0.pt", weights_only=True)["mixer"]["steps"]
    assert (lines[-1]["fewest_steps"], lines[-1]["most_steps"]) == (taken[1], max(taken))
    assert taken[1] < 30 and 120 <= sum(taken) < 170
    assert lines[-1]["test_acc"] > 60
    assert json.loads((shared_path / "config.json").read_text())["method"] == "asynchronous gossip"


@pytest.mark.ranks(3)
def test_train_stops_on_a_signal_and_resumes_also_on_fewer_ranks(comm, shared_path, capsys):
    flags = ["--async", "--wire", "diff8", "--epochs", "500"]
    with toys.signalling(3, enabled=comm.rank == 2):
        toys.train(comm, shared_path, *flags, expect=75)
    assert "not reproducible" in toys.printed(comm, capsys)[0]
    stopped = toys.manifest(toys.checkpoints(shared_path)[-1])
    flags[-1] = str(epochs := stopped["epoch"] + 1)
    comm.Barrier()
    toys.train(comm, shared_path, *flags, "--resume")
    last = toys.metrics(shared_path)[-1]
    assert last["step"] == 10 * epochs <= last["most_steps"]
    flags[-1] = str(epochs + 1)
    if pair := init(comm).group.split(0 if comm.rank < 2 else None, comm.rank):
        toys.train(pair, shared_path, *flags, "--resume")
        last = toys.metrics(shared_path)[-1]
        assert last["step"] == 10 * epochs + 15 <= last["most_steps"]


@pytest.mark.ranks(3)
def test_train_names_the_rank_that_diverged(comm, shared_path, capsys):
    with toys.watching(lambda count, x: x * math.inf if comm.rank == 1 and count == 1 else x):
        toys.train(comm, shared_path, "--async", expect=1)
    assert "training diverged: rank 1 had NaN" in toys.printed(comm, capsys)[1]


@pytest.mark.ranks(1)
def test_a_state_of_the_second_release_opens(comm):
    stored = torch.load(release_2.FOLDER / "gossip/asynchronous.pt", weights_only=True)
    with AsyncGossip(model := release_2.network(), group=comm) as gossip:
        gossip.load_state_dict(stored["state"])
    assert gossip.steps == release_2.HALF
    torch.testing.assert_close(dict(model.state_dict()), stored["model"], rtol=0, atol=0)
