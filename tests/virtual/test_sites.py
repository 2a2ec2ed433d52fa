"""Sites, against dense recurrences with a row for each site, and against plain gossip among as many ranks."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import dense
import toys
from decentsgd import Gossip, InputError, NonFinite, simulate, training
from decentsgd.algorithms import Outer
from decentsgd.comm.local.group import LocalGroup
from dense import Vector

EQUAL, UNEQUAL = [0, 0, 1, 1, 2, 2], [2, 0, 1, 0, 2, 0]


def site_pull(t, labels, length=dense.LENGTH):
    """Where the data of each site's ranks pulls it, on average."""
    pulls = dense.pull(t, len(labels), length)
    return np.stack([pulls[np.equal(labels, site)].mean(axis=0) for site in sorted(set(labels))])


def descend(gossip, model, optimizer, pull, until):
    for t in range(gossip.steps, until):
        model.x.grad = model.x.detach() - torch.from_numpy(pull(t)).to(model.x)
        optimizer.step()
        gossip.step()


@pytest.mark.virtual(6)
@pytest.mark.parametrize("labels", [EQUAL, UNEQUAL], ids=str)
@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"average_every": 4}], ids=str)
@pytest.mark.parametrize("length", [2, 203])
def test_a_site_is_one_row_of_the_recurrence(comm, labels, options, length):
    model, site = Vector(length), labels[comm.rank]
    gossip = Gossip(model, "star", "matcha", budget=0.6, site=site, group=comm, **options)
    dense.train(gossip, model, comm, range(10))
    gossip.finish()

    X, pending = dense.start(3, length), 0
    for t in range(10):
        X = X - 0.1 * (X - site_pull(t, labels, length))
        if (t + 1) % options.get("average_every", 99) == 0:
            X = np.tile(X.mean(axis=0), (3, 1))
        elif rounds := gossip.schedule.rounds_at(t):
            X = Y = X + pending
            for round_ in rounds:
                Y = dense.mix(Y, round_.arcs, t)
            X, pending = (X, Y - X) if "overlap" in options else (Y, 0)
    X = X + pending
    dense.assert_row(model, X, SimpleNamespace(rank=site))
    assert gossip.disagreement() == pytest.approx(((X - X.mean(axis=0)) ** 2).sum() / 3, abs=1e-12)
    with gossip.averaged():
        np.testing.assert_allclose(model.x.detach(), X.mean(axis=0), atol=1e-12)
    dense.assert_row(model, X, SimpleNamespace(rank=site))
    gossip.average()
    np.testing.assert_allclose(model.x.detach(), X.mean(axis=0), atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [
        {"outer": Outer(0.7, 0.5), "drift": 0.1, "budget": 0.5},
        {"outer": Outer(0.7, 0.5), "drift": 0.1, "overlap": True, "delay": 2},
        {"algorithm": "push-sum", "graph": "star"},
        {"algorithm": "relay"},
        {"algorithm": "exact-diffusion", "graph": "star"},
    ],
    ids=str,
)
def test_every_rule_treats_a_site_as_it_would_a_rank(options):
    def program(world):
        model, sited = Vector(), world.size == 6
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)
        site = UNEQUAL[world.rank] if sited else None
        gossip = Gossip(model, optimizer=optimizer, site=site, **options)
        pull = (lambda t: dense.pull(t, 6)) if sited else (lambda t: site_pull(t, UNEQUAL))
        descend(gossip, model, optimizer, lambda t: pull(t)[world.rank], 12)
        gossip.close()
        return model.x.detach().numpy()

    np.testing.assert_allclose(simulate(program, 6), np.array(simulate(program, 3))[UNEQUAL], atol=1e-12)


def test_a_site_leads_by_its_mean_loss():
    def program(world):
        model, sited = Vector(), world.size == 4
        site = world.rank // 2 if sited else world.rank
        gossip = Gossip(model, algorithm="leader", site=site if sited else None)
        model.x.data += site
        gossip.step([0.0, 5.0, 2.0, 2.0][world.rank] if sited else [2.5, 2.0][site])
        return model.x.detach().numpy()

    np.testing.assert_allclose(simulate(program, 4)[::2], simulate(program, 2), atol=1e-12)


@pytest.mark.parametrize("labels", ["aaaabbbb", "abbb", "bbaaa"])
def test_one_model_crosses_the_link_and_each_rank_carries_its_share(labels, monkeypatch):
    crossed, start = dict.fromkeys("ab", 0), LocalGroup.start

    def counting(group, messages):
        here = labels[group.job_ranks[group.rank]]
        for memory, peer, _, outgoing in messages:
            if outgoing and labels[group.job_ranks[peer]] != here:
                crossed[here] += len(memory) if isinstance(memory, bytearray) else memory.nbytes
        return start(group, messages)

    def program(world):
        model = Vector(60_000)
        model.x.data += world.rank
        gossip = Gossip(model, site=labels[world.rank])
        assert model.x[0] == -1
        dense.train(gossip, model, world, range(3))
        return gossip.bytes_sent

    monkeypatch.setattr(LocalGroup, "start", counting)
    sent = simulate(program, len(labels))
    assert crossed == {
        site: (3 + (site == labels[0])) * 480_000 for site in "ab"
    }  # and rank 0's at the start
    assert sent == pytest.approx([3 * 480_000 / labels.count(site) for site in labels], rel=0.01)


@pytest.mark.virtual(6)
@pytest.mark.parametrize("overlap", [False, True])
def test_traffic_keeps_each_site_one_model_within_its_bytes_and_resumes_exactly(comm, overlap):
    def build():
        model = Vector(40_000, torch.float32)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"traffic": 0.03, "overlap": overlap, "site": UNEQUAL[comm.rank], "group": comm}
        return Gossip(model, optimizer=optimizer, **options), model, optimizer

    def pull(t):
        return dense.pull(t, 1, 40_000)[0] + comm.rank

    descend(*(first := build()), pull, 11)
    torch.save(first[0].state_dict(), saved := io.BytesIO())
    (second := build())[0].load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    for each in first, second:
        descend(*each, pull, 30)
        each[0].finish()
    assert torch.equal(first[1].x, second[1].x)
    heard = comm.allgather((first[1].x.detach(), first[0].bytes_sent))
    mates = [each for each, site in zip(heard, UNEQUAL, strict=True) if site == UNEQUAL[comm.rank]]
    assert all(torch.equal(x, first[1].x) for x, _ in mates)
    busiest = max(comm.allgather(sum(sent for _, sent in mates)))
    assert 0.027 < busiest / (30 * 4 / 3 * 160_000) < 0.033


@pytest.mark.virtual(4)
def test_a_layer_may_be_frozen_while_its_correction_is_in_flight(comm):
    model = nn.ModuleList([Vector(), Vector()])
    gossip = Gossip(model, site=comm.rank // 2, overlap=True, group=comm)
    for each in model:
        each.x.data += comm.rank // 2
    gossip.step()
    model[0].requires_grad_(False)
    gossip.finish()
    for each in model:
        np.testing.assert_allclose(each.x.detach(), dense.start(1)[0] + 0.5, atol=1e-12)


@pytest.mark.virtual(4)
def test_nan_stays_in_its_site(comm):
    model = Vector()
    gossip = Gossip(model, site=comm.rank // 2, group=comm)
    if comm.rank == 1:
        model.x.data.fill_(float("nan"))
    with pytest.raises(NonFinite):
        gossip.step()
    assert model.x.isfinite().all() == (comm.rank >= 2)


@pytest.mark.virtual(4)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            lambda rank: {"site": rank or None},
            "differ in their site: rank 0 has none, but rank 1 has a label",
        ),
        (lambda rank: {"site": 0.5}, 'site must be "host"'),
        (lambda rank: {"site": rank // 2, "graph": "graph0"}, "the graph's nodes are the 2 sites"),
        (lambda rank: {"site": rank // 2, "algorithm": "gradient-tracking"}, "cannot be combined with site"),
    ],
)
def test_what_cannot_work_is_refused(comm, options, message):
    optimizer = torch.optim.SGD((model := Vector()).parameters(), 0.1)
    with pytest.raises(InputError, match=message):
        Gossip(model, optimizer=optimizer, group=comm, **options(comm.rank))


@pytest.mark.virtual(4)
def test_a_state_of_other_sites_is_refused(comm):
    state = Gossip(Vector(), site=comm.rank // 2, group=comm).state_dict()
    with pytest.raises(InputError, match=r"saved as rank . of 2 in site . of 2, but .* without sites"):
        Gossip(Vector(), group=comm).load_state_dict(state)


def test_a_single_site_is_pointed_out():
    with pytest.warns(UserWarning, match="all 2 ranks are in one site"):
        simulate(lambda _: Gossip(Vector(), site="host"), 2)


def test_train_in_one_site_is_all_reduce_and_in_two_resumes_exactly(tmp_path, capsys):
    def run(out, *flags, expect=0):
        argv = [*toys.FLAGS, "--virtual", 4, "--out", tmp_path / out, *flags]
        assert training.run(argv) == expect
        return expect or torch.load(tmp_path / out / "model.pt")

    torch.testing.assert_close(run("one", "--sites", 1), run("all", "--algorithm", "allreduce"))
    flags = ["--sites", 2, "--traffic", 0.1, "--overlap"]
    run("parts", *flags, "--epochs", 1)
    torch.testing.assert_close(run("parts", *flags, "--resume"), run("whole", *flags), rtol=0, atol=0)
    assert "sites: 2" in json.loads((tmp_path / "whole/config.json").read_text())["method"]
    run("odd", "--sites", 3, expect=2)
    assert "--sites 3 does not divide 4 ranks" in capsys.readouterr().err
