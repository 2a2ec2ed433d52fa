"""The mean, against the dense reference, and under what users do to their models and rates."""

import copy
import math
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import dense_mean as dense
from decentsgd import Gossip, InputError, NonFinite, simulate
from decentsgd.algorithms import Mean
from decentsgd.algorithms.mean import kernels
from decentsgd.codecs import Codec
from decentsgd.comm.local.group import LocalGroup
from decentsgd.graph_manager import load_graph


def advance(gossip, model, row, until, ranks=3):
    for t in range(gossip.steps, until):
        dense.add(model, dense.push(t, ranks)[row])
        gossip.step()


def assert_equal_on_all(comm, model):
    own = dense.values(model).tobytes().hex()
    assert comm.allgather(own) == [own] * comm.size


@pytest.mark.virtual(3)
@pytest.mark.parametrize(
    ("options", "delay", "lead"),
    [({}, 0, 0), ({"overlap": True}, 1, 1), ({"overlap": True, "delay": 2}, 2, 1)],
    ids=str,
)
def test_it_follows_the_dense_recurrence(comm, options, delay, lead):
    model = dense.model()
    gossip = Gossip(model, algorithm=Mean(period=3), wire="fp32", group=comm, **options)
    advance(gossip, model, comm.rank, 14)
    gossip.finish()
    dense.assert_near(dense.values(model), dense.train(14, 3, delay, lead=lead)[comm.rank])


@pytest.mark.virtual(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_two_bits_follow_it_too_and_leave_all_ranks_equal_under_autocast_on_one(comm, dtype):
    model = dense.model(dtype)
    gossip = Gossip(model, algorithm=Mean(period=2), group=comm)
    with torch.autocast("cpu", enabled=comm.rank == 1):
        advance(gossip, model, comm.rank, 4)
    # A value on the border between two levels may go either way. Without error feedback, 0.3 is missed.
    dense.assert_near(dense.values(model), dense.train(4, 2, bits=2)[0], share=0.08)
    assert_equal_on_all(comm, model)


@pytest.mark.parametrize("wire", ["diff2", "diff7"])
def test_ranks_with_and_without_kernels_end_with_the_same_bits(wire, monkeypatch):
    usual, here = kernels.for_slice, threading.local()

    def program(world):
        model, here.rank = dense.model(), world.rank
        advance(Gossip(model, algorithm=Mean(period=2), wire=wire), model, world.rank, 8)
        return dense.values(model)

    monkeypatch.setattr(kernels, "for_slice", lambda x: usual(x) if here.rank else None)
    first, *others = simulate(program, ranks=3)
    np.testing.assert_array_equal(others, [first] * 2)
    assert np.corrcoef(first, dense.train(8, 2)[0])[0, 1] > 0.9


@pytest.mark.parametrize("labels", [[0, 1, 2, 0, 1, 2], [0, 1, 2, 1]], ids=str)
def test_a_site_counts_as_one_rank(labels):
    def program(world):
        model, site = dense.model(), labels[world.rank]
        gossip = Gossip(model, algorithm=Mean(period=2), site=site)
        advance(gossip, model, site, 8)
        return dense.values(model)

    first, *others = simulate(program, ranks=len(labels))
    np.testing.assert_array_equal(others, [first] * len(others))
    assert np.corrcoef(first, dense.train(8, 2)[0])[0, 1] > 0.8  # a site's ranks divide the tiles anew


@pytest.mark.parametrize(("graph", "ranks"), [("ring", 8), ("graph0", 8), ("star", 4)])
def test_along_a_tree_it_uses_only_the_graphs_edges_and_finds_the_mean(graph, ranks, monkeypatch):
    used, start, vector = set(), LocalGroup.start, slice(-dense.VECTOR, None)

    def watching(group, messages):
        used.update((group.rank, each[1]) for each in messages)
        return start(group, messages)

    def program(world, wire, steps):
        model = dense.model()
        gossip = Gossip(model, algorithm=Mean(period=2, graph=graph), wire=wire)
        world.group.barrier()
        monkeypatch.setattr(LocalGroup, "start", watching)
        advance(gossip, model, world.rank, steps, ranks)
        return dense.values(model)

    d = (dense.push(0, ranks) + dense.push(1, ranks))[:, vector]
    wanted = d.mean(0) * np.sqrt(np.linalg.norm(d) / np.sqrt(ranks) / np.linalg.norm(d.mean(0)))
    dense.assert_near(simulate(lambda world: program(world, "fp32", 2), ranks)[0][vector], wanted)
    assert used and all(load_graph(graph, ranks).has_edge(*pair) for pair in used)
    exact, rounded = (simulate(lambda w, wire=wire: program(w, wire, 16), ranks) for wire in ("fp32", None))
    np.testing.assert_array_equal(rounded, [rounded[0]] * ranks)
    dense.assert_near(rounded[0], exact[0], share=0.3)


@pytest.mark.virtual(3)
def test_a_finished_rank_goes_on_as_an_owner_that_does_not_move(comm):
    model, lengths = dense.model(), np.array([6, 2, 9])
    gossip = Gossip(model, algorithm=Mean(period=3), wire="fp32", group=comm)
    with gossip.join():
        advance(gossip, model, comm.rank, lengths[comm.rank])
    wanted = dense.train(9, 3, push=lambda t: dense.push(t) * (t < lengths)[:, None])
    dense.assert_near(dense.values(model), wanted[0])


@pytest.mark.parametrize("overlap", [False, True])
def test_it_resumes_exactly_and_on_other_ranks_from_the_mean(overlap):
    def program(world, states=None):
        model = dense.model()
        gossip = Gossip(model, traffic=0.04, overlap=overlap)
        if states:
            gossip.resume(states)
        advance(gossip, model, world.rank, 8)
        state = copy.deepcopy(gossip.state_dict())
        with gossip.averaged():
            mean = dense.values(model)
        advance(gossip, model, world.rank, 20)
        return state, mean, dense.values(model)

    states, means, ends = zip(*simulate(program, ranks=3), strict=True)
    np.testing.assert_array_equal([each[2] for each in simulate(lambda w: program(w, states), ranks=3)], ends)
    (_, mean, end), _ = simulate(lambda world: program(world, states), ranks=2)
    dense.assert_near(mean, means[0], share=1e-6)
    assert np.corrcoef(end, ends[0])[0, 1] > 0.7


@pytest.mark.virtual(6)
@pytest.mark.parametrize(
    ("dtype", "overlap", "graph"),
    [(torch.float32, False, None), (torch.bfloat16, True, None), (torch.float32, True, "ring")],
)
def test_weights_that_all_ranks_load_stay_and_training_goes_on_from_them(comm, dtype, overlap, graph):
    model = dense.model(dtype)
    gossip = Gossip(model, algorithm=Mean(period=2, graph=graph), overlap=overlap, group=comm)
    advance(gossip, model, comm.rank, 6, ranks=6)
    gossip.finish()
    for seed, wait in ((1, 2), (2, 24)):  # the second comes while θ is still far from the first
        for p in model:
            p.data.copy_(torch.randn(p.shape, generator=torch.Generator().manual_seed(seed)))
        loaded = dense.values(model)
        for _ in range(wait):
            gossip.step()
        np.testing.assert_array_equal(dense.values(model), loaded)
    advance(gossip, model, comm.rank, gossip.steps + 4, ranks=6)
    assert 0.01 < (dense.values(model) - loaded).std() < 0.05


@pytest.mark.virtual(3)
def test_a_run_can_go_from_gossip_to_the_mean_and_back(comm):
    model, state = dense.model(), None
    for options in ({"budget": 0.5}, {"traffic": 0.04}, {}):
        before = dense.values(model)
        with Gossip(model := dense.model(), group=comm, **options) as gossip:
            if state:
                gossip.resume(state)
            np.testing.assert_array_equal(dense.values(model), before)
            advance(gossip, model, comm.rank, gossip.steps + 5)
            state = copy.deepcopy(gossip.state_dict())
    assert gossip.steps == 15


@pytest.mark.virtual(3)
def test_nothing_moves_once_the_ranks_stand_still(comm):
    model = dense.model()
    gossip = Gossip(model, algorithm=Mean(period=2), group=comm)
    advance(gossip, model, comm.rank, 6)
    before = dense.values(model)
    for _ in range(6):
        gossip.step()
    np.testing.assert_array_equal(dense.values(model), before)


@pytest.mark.virtual(2)
@pytest.mark.parametrize("steps", [5, 30])
def test_ranks_that_agree_go_exactly_as_far_as_each_alone(comm, steps):
    model = dense.model()
    gossip = Gossip(model, traffic=0.01, overlap=True, group=comm)
    for _ in range(steps):
        dense.add(model, np.full(dense.LENGTH, 0.25))
        gossip.step()
    gossip.average()
    np.testing.assert_array_equal(dense.values(model), steps / 4)


@pytest.mark.virtual(3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.complex64])
def test_other_types_and_a_pull_of_rank_one_reach_the_common_optimum(comm, dtype):
    model = nn.ParameterList([torch.zeros(40, 40, dtype=dtype), torch.zeros((), dtype=dtype)])
    optimum = 1 + 2j if dtype.is_complex else 1
    gossip = Gossip(model, algorithm=Mean(period=2), group=comm)
    for _ in range(120):
        for p in model:
            p.data -= 0.1 * (p.data - optimum - 0.3 * (comm.rank - 1))
        gossip.step()
    for p in model:
        assert (p - optimum).abs().mean() < 0.04


@pytest.mark.virtual(5)
@pytest.mark.parametrize("length", [10, 5000])  # one rank owns all, or each owns some
@pytest.mark.parametrize("options", [{}, {"wire": "fp16"}, {"overlap": True}, {"graph": "ring"}], ids=str)
def test_a_nan_stays_on_its_rank_and_all_hear_whose_it_is(comm, length, options):
    model = nn.ParameterList([torch.zeros(length)])
    rule, options = Mean(period=1, graph=options.get("graph")), options | {"graph": None}
    gossip = Gossip(model, algorithm=rule, group=comm, **options)
    model[0].data += torch.randn(length)
    model[0].data[7] = math.nan if comm.rank == 3 else 1
    with pytest.raises(NonFinite, match="rank 3"):
        gossip.step()
        gossip.finish()
    assert model[0].isfinite().all() == (comm.rank != 3)


@pytest.mark.parametrize(
    ("ranks", "traffic", "options"),
    [
        (2, 0.001, {}),
        (8, 0.01, {}),
        (3, 0.1, {}),
        (3, 0.25, {}),
        (3, 1, {}),
        (3, 0.2, {"wire": "bf16"}),
        (3, 0.05, {"wire": "diff5"}),
        (5, 0.02, {"algorithm": Mean(graph="star")}),
    ],
    ids=str,
)
def test_the_busiest_rank_spends_the_traffic_with_its_headers(ranks, traffic, options, monkeypatch):
    sent, start, steps = [0] * ranks, LocalGroup.start, 12 + round(0.8 / traffic)

    def counting(group, messages):
        sent[group.rank] += sum(100 + each[0].nbytes for each in messages if each.outgoing)
        return start(group, messages)

    def program(world):
        model = nn.Sequential(nn.Linear(300, 128), nn.Linear(128, 250), nn.Linear(250, 10))
        gossip = Gossip(model, traffic=traffic, overlap=True, **options)
        sent[world.rank] = 0
        for _ in range(steps):
            gossip.step()
        gossip.finish()
        return sent[world.rank] / (
            steps * 8 * (ranks - 1) / ranks * sum(p.numel() for p in model.parameters())
        )

    monkeypatch.setattr(LocalGroup, "start", counting)
    assert 0.9 * traffic < max(simulate(program, ranks=ranks)) < 1.05 * traffic


@dataclass
class AboveMean(Codec):
    """Its messages differ in size."""

    def encode(self, x, random):
        places = (x.abs() > x.abs().mean()).nonzero()[:, 0]
        return places.short(), x[places].half()

    def decode(self, message, like):
        return torch.zeros_like(like).index_put_((message[0].long(),), message[1].float())


@pytest.mark.virtual(3)
@pytest.mark.parametrize("codec", [AboveMean(), "topk:0.3", "blocks"], ids=str)
def test_any_codec_can_carry_it(comm, codec):
    model = dense.model()
    gossip = Gossip(model, algorithm=Mean(period=2, codec=codec), group=comm)
    advance(gossip, model, comm.rank, 16)
    assert_equal_on_all(comm, model)
    assert np.corrcoef(dense.values(model), dense.train(16, 2)[0])[0, 1] > 0.85


@pytest.mark.virtual(2)
@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        ({"period": 0.5}, {}, "period must be a number of at least 1"),
        ({"momentum": 1}, {}, "momentum must be a number of at least 0 and below 1"),
        ({"codec": "zip"}, {}, "unknown compressor 'zip'"),
        ({"codec": "sign"}, {"wire": "bf16"}, "codec and wire both say what travels"),
        ({"graph": 3}, {}, "graph must be a graph's name or file"),
        ({"graph": "graph0"}, {}, "8 nodes"),
        ({"period": 4}, {"traffic": 0.1}, "traffic sets the period"),
    ],
)
def test_bad_options_are_refused(comm, rule, options, message):
    with pytest.raises(InputError, match=message):
        Gossip(dense.model(), algorithm=Mean(**rule), group=comm, **options)
