"""The methods without a graph, against a few lines of NumPy each."""

import io

import numpy as np
import pytest
import torch
from torch import nn

from decentsgd import Gossip, InputError, NonFinite
from decentsgd.algorithms import DiLoCo, LocalSGD, PowerSGD, SparseLoCo

RANKS, SHAPE, STEPS = 3, (64, 128), 6
on_ranks = pytest.mark.virtual(RANKS)


def gradients(t):
    return np.random.default_rng(t).normal(size=(RANKS, *SHAPE)).astype(np.float32)


def start(rule, **options):
    nn.init.zeros_((model := nn.Linear(*SHAPE[::-1], bias=False)).weight)
    return model, torch.optim.SGD(model.parameters(), lr=0.1), Gossip(model, algorithm=rule, **options)


def train(model, optimizer, gossip, node, until):
    for t in range(gossip.steps, until):
        model.weight.grad = torch.from_numpy(gradients(t)[node])
        optimizer.step()
        gossip.step()
    return model.weight.detach().numpy(), gossip.bytes_sent


def run(comm, kind, traffic=None, steps=STEPS, wire=None, **options):
    return train(*start(kind(**options), traffic=traffic, wire=wire), comm.rank, steps)


def outer_steps(mean, period, lr=1.0, momentum=0.0, warmup=0):
    theta, m = np.zeros(SHAPE), 0
    for start in range(0, STEPS, period):
        delta = mean(0.1 * sum(map(gradients, range(start, start + period))))
        mu = np.interp(start + period, [0, warmup], [0, momentum])
        m = mu * m + delta
        theta = theta - lr * (delta + mu * m)
    return theta


def bf16(values):
    return torch.tensor(values).bfloat16().double().numpy()


def assert_mostly_close(found, expected):
    """A value on the edge between two codes may round either way."""
    assert np.mean(np.abs(found - expected) > 1e-5) < 0.002


@on_ranks
def test_local_sgd_and_diloco(comm):
    mean = lambda deltas: deltas.mean(0)  # noqa: E731
    np.testing.assert_allclose(run(comm, LocalSGD, period=3)[0], outer_steps(mean, 3), atol=1e-6)
    np.testing.assert_allclose(run(comm, DiLoCo, period=2)[0], outer_steps(mean, 2, 0.7, 0.9), atol=1e-6)
    warmed = run(comm, DiLoCo, period=2, warmup=5)[0]
    np.testing.assert_allclose(warmed, outer_steps(mean, 2, 0.7, 0.9, 5), atol=1e-6)


@on_ranks
def test_diloco_in_four_bits(comm):
    def rounded(values):
        blocks = values.reshape(-1, 256)
        scale = bf16(np.abs(blocks).max(1, keepdims=True) / 7.5)
        return ((np.clip(np.floor(blocks / scale), -8, 7) + 0.5) * scale).reshape(values.shape)

    expected = outer_steps(lambda deltas: rounded(rounded(deltas).mean(0)), 2, 0.7, 0.9)
    assert_mostly_close(run(comm, DiLoCo, period=2, bits=4)[0], expected)


@on_ranks
def test_sparseloco(comm):
    errors = np.zeros((RANKS * 2, 4096))

    def mean(deltas):
        errors[:] = 0.9 * errors + deltas.reshape(errors.shape)
        sent = np.zeros_like(errors)
        for row, error in zip(sent, errors, strict=True):
            top = np.argsort(-np.abs(error))[:128]
            sizes = np.abs(error[top])
            large = sizes > sizes.mean()
            row[top] = np.sign(error[top]) * bf16(np.where(large, sizes[large].mean(), sizes[~large].mean()))
        errors[:] -= sent
        return sent.reshape(deltas.shape).mean(0)

    assert_mostly_close(run(comm, SparseLoCo, period=2, beta=0.9, lr=1.5)[0], outer_steps(mean, 2, 1.5))


@on_ranks
@pytest.mark.parametrize("outer", [{}, {"period": 2, "lr": 0.7, "momentum": 0.5}], ids=str)
def test_powersgd(comm, outer):
    state = {"errors": 0, "q": np.random.default_rng(0).normal(size=(SHAPE[1], 2))}

    def mean(deltas):
        matrices = state["errors"] + deltas
        p = np.linalg.qr(matrices.mean(0) @ state["q"]).Q
        state["q"] = matrices.mean(0).T @ p
        state["errors"] = matrices - p @ state["q"].T
        return p @ state["q"].T

    expected = outer_steps(mean, **{"period": 1} | outer)
    np.testing.assert_allclose(run(comm, PowerSGD, rank=2, **outer)[0], expected, atol=1e-4)


@on_ranks
@pytest.mark.parametrize(
    ("kind", "traffic", "options"),
    [
        (LocalSGD, 0.25, {}),
        (LocalSGD, 0.25, {"wire": "bf16"}),
        (DiLoCo, 0.1, {"wire": "fp16"}),
        (DiLoCo, 0.05, {"bits": 4}),
        (SparseLoCo, 0.01, {"period": 4}),
        (SparseLoCo, 0.01, {}),
        (PowerSGD, 0.02, {"rank": 2}),
    ],
)
def test_each_sends_the_traffic_that_it_is_given(comm, kind, traffic, options):
    sent = sum(comm.allgather(run(comm, kind, traffic, 60, **options)[1]))
    assert 0.93 * traffic < sent / (60 * 2 * (RANKS - 1) * 4 * np.prod(SHAPE)) < 1.01 * traffic


@on_ranks
@pytest.mark.parametrize("kind", [PowerSGD, SparseLoCo])
def test_a_streamed_method_keeps_to_its_traffic(comm, kind):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    gossip = Gossip(model, algorithm=kind(), traffic=0.004, overlap=True)
    for _ in range(60):
        gossip.step()
    gossip.finish()
    sent, values = sum(comm.allgather(gossip.bytes_sent)), sum(p.numel() for p in model.parameters())
    assert sent / (60 * 2 * (RANKS - 1) * 4 * values) == pytest.approx(0.004, rel=0.1)


RULES = [
    LocalSGD(3),
    DiLoCo(3),
    DiLoCo(3, bits=4),
    SparseLoCo(3),
    PowerSGD(2, 3, momentum=0.5),
]


@on_ranks
@pytest.mark.parametrize(("kind", "momentum"), [(LocalSGD, {}), (DiLoCo, {"lr": 0.7, "momentum": 0.9})])
def test_a_narrow_wire_changes_little(comm, kind, momentum):
    expected = outer_steps(lambda deltas: deltas.mean(0), 3, **momentum)
    np.testing.assert_allclose(run(comm, kind, wire="bf16", period=3)[0], expected, atol=0.01)


@on_ranks
@pytest.mark.parametrize(("delay", "leads"), [(1, [1, 3]), (3, [2])])
def test_streaming_diloco(comm, delay, leads):
    """Each slice meets every four steps, `lead` steps early, and the result arrives `delay` steps late."""
    found = train(*start(DiLoCo(4), overlap=True, delay=delay), comm.rank, 14)[0]
    for lead, rows in zip(leads, np.split(np.arange(SHAPE[0]), len(leads)), strict=True):
        X, theta, m, late = 0, 0, 0, {}
        for t in range(14):
            X = X - 0.1 * gradients(t)[:, rows] + late.pop(t, 0)
            if (t + lead + 1) % 4 == 0:
                delta = theta - X.mean(0)
                m = 0.9 * m + delta
                theta = theta - 0.7 * (delta + 0.9 * m)
                late[t + delay] = theta - X
        np.testing.assert_allclose(found[rows], X[comm.rank], atol=1e-5)


@on_ranks
@pytest.mark.parametrize("rule", [*RULES, PowerSGD()], ids=str)
def test_a_saved_run_goes_on_bit_for_bit(comm, rule):
    options = {"overlap": True, "delay": 2} if rule.period else {}
    straight, first, second = (start(rule, **options) for _ in range(3))
    train(*first, comm.rank, 5)
    torch.save(first[2].state_dict(), file := io.BytesIO())
    second[2].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for each in (straight, second):
        train(*each, comm.rank, 11)
        each[2].close()
    assert torch.equal(straight[0].weight, second[0].weight)
    assert straight[2].bytes_sent == second[2].bytes_sent > 0


@pytest.mark.virtual(6)
def test_sites_meet_as_ranks_would(comm):
    site = [0, 1, 1, 2, 2, 2][comm.rank]
    found = train(*start(DiLoCo(2), site=site), site, STEPS)[0]
    np.testing.assert_allclose(found, outer_steps(lambda deltas: deltas.mean(0), 2, 0.7, 0.9), atol=1e-6)


@on_ranks
@pytest.mark.parametrize("rule", [*RULES, "ring-allreduce"], ids=str)
def test_a_nan_stays_on_its_rank_and_all_hear_whose_it_is(comm, rule):
    model, optimizer, gossip = start(rule)
    model.weight.data[5, 5] = torch.nan if comm.rank == 1 else 0
    with pytest.raises(NonFinite, match="rank 1 had NaN"):
        train(model, optimizer, gossip, comm.rank, 3)
    assert model.weight.isfinite().all() == (comm.rank != 1)


@pytest.mark.virtual(2)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"algorithm": "diloco", "graph": "ring"}, "DiLoCo cannot be combined with graph"),
        ({"algorithm": "diloco", "wire": "diff4"}, "cannot travel as diff4"),
        ({"algorithm": "sparseloco", "wire": "bf16"}, "SparseLoCo cannot be combined with wire"),
        ({"algorithm": LocalSGD(5), "traffic": 0.1}, "traffic sets the period"),
        ({"algorithm": "powersgd", "overlap": True}, "averages the gradients, which cannot overlap"),
    ],
)
def test_an_option_without_effect_is_refused(comm, options, message):
    with pytest.raises(InputError, match=message):
        Gossip(nn.Linear(64, 64), **options)
