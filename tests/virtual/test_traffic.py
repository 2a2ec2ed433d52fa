"""The difference wire, outer momentum, drift correction and streaming, against dense recurrences."""

import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import dense
from decentsgd import Gossip, InputError, simulate
from decentsgd.algorithms import Outer
from decentsgd.algorithms.outer import CappedOuter
from decentsgd.codecs.lattice import Rotated
from decentsgd.graph_manager import Round, Schedule
from decentsgd.optim import QGM
from decentsgd.pipeline import Pipeline
from dense import Vector


def rate(t):
    return 0.0 if t < 2 else 0.2 / (1 + t / 10)


def train(gossip, model, optimizer, rank, ranks, until):
    for t in range(gossip.steps, until):
        optimizer.param_groups[0]["lr"] = rate(t)
        model.x.grad = model.x.detach() - torch.from_numpy(
            dense.pull(t, ranks, len(model.x))[rank] + rank
        ).to(model.x)
        optimizer.step()
        gossip.step()


def reference(schedule, ranks, steps, length, columns, lead=0, delay=0, outer=None, cycle=1, drift=0):
    """One slice's columns on all ranks. With a delay, what a round makes of them is added that late."""
    X = dense.start(ranks, length)[:, columns]
    theta, m, c, L, talked, period, pending = X, 0, 0, 0, 0, 0, None
    for t in range(steps):
        X = X - rate(t) * (X - dense.pull(t, ranks, length)[:, columns] - np.arange(ranks)[:, None])
        rounds = schedule.rounds_at(t + lead)
        if pending and (rounds or pending[0] == t):
            X, c, pending = X + pending[1], pending[2], None
        X, L = X + rate(t) / (max(map(rate, range(t + 1))) or 1) * c, L + 1
        if pending:
            continue
        Y, learnt = X, c
        for round_ in rounds:
            Y = dense.mix(Y, round_.arcs, t)
        if rounds:
            learnt, L, talked = c + drift * (Y - X) / L, 0, talked + len(rounds)
        now = talked // cycle if outer and outer.every is None else outer and (t + 1) // outer.every
        if outer and now > period:
            mu = np.interp(t + 1, [0, outer.warmup], [0, outer.momentum])
            m = mu * m + theta - Y
            way = outer.lr * (theta - Y + mu * m)
            if isinstance(outer, CappedOuter):
                most, length_ = np.linalg.norm(np.reshape([theta - Y, way], (2, ranks, -1, 1024)), axis=3)
                way *= np.minimum(1, most / (length_ + 1e-30)).repeat(1024, axis=1)
            theta = Y = theta - way
            period = now
        if delay and rounds:
            pending = t + delay, Y - X, learnt
        else:
            X, c = Y, learnt
    return X + (pending[1] if pending else 0)


PARTS = [
    {"outer": Outer(0.7, 0.6, warmup=12)},
    {"outer": Outer(0.9, 0.3, every=5)},
    {"outer": CappedOuter(1.0, 0.8, warmup=6)},
    {"drift": 0.1},
    {"outer": Outer(0.7, 0.5), "drift": 0.1},
]


@pytest.mark.virtual(4)
@pytest.mark.parametrize("parts", PARTS, ids=str)
@pytest.mark.parametrize("delay", [0, 1, 2, 5])
def test_outer_momentum_drift_and_streaming(comm, parts, delay):
    length = 3 * 4096
    optimizer = torch.optim.SGD((model := Vector(length)).parameters())
    late = {"overlap": True, "delay": delay} if delay else {}
    with Gossip(model, optimizer=optimizer, budget=0.3, **late, **parts) as gossip:
        train(gossip, model, optimizer, comm.rank, 4, 25)
    # A round every 3.3 steps: room for three slices, or with a longer delay for one, in the middle.
    leads = {0: [0], 1: [0, 1, 2]}.get(delay, [1])
    for lead, columns in zip(leads, np.split(np.arange(length), len(leads)), strict=True):
        X = reference(gossip.schedule, 4, 25, length, columns, lead, delay, cycle=2, **parts)
        np.testing.assert_allclose(model.x.detach()[columns], X[comm.rank], rtol=0, atol=1e-11)


@pytest.mark.virtual(5)
@pytest.mark.parametrize(("graph", "schedule"), [("star", "matcha"), ("ring", "fixed")])
def test_drift_correction_removes_the_disagreement_of_unlike_data_and_keeps_the_optimum(
    comm, graph, schedule
):
    """On the star, ranks sit rounds out, which is where a rank's own sum of rates would bias the optimum."""

    def settled(steps, **options):
        optimizer = torch.optim.SGD((model := Vector(3)).parameters(), lr=0.05)
        with Gossip(model, graph, schedule, optimizer=optimizer, budget=0.5, **options) as gossip:
            for _ in range(steps):
                model.x.grad = (1 + comm.rank) * (model.x.detach() - comm.rank)
                optimizer.step()
                gossip.step()
        return max(comm.allgather(abs(model.x[0].item() - 40 / 15)))

    assert settled(500, drift=0.2) < 1e-4 and settled(100) > 0.1


@pytest.mark.virtual(4)
@pytest.mark.parametrize("overlap", [False, True])
def test_the_difference_wire_adds_each_links_decoded_difference(comm, overlap):
    """test_lattice.py checks the codec itself."""
    X = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0))
    with Gossip(
        model := Vector(5000, torch.float32), "ring", "fixed", wire="diff3", overlap=overlap
    ) as gossip:
        model.x.data.copy_(X[comm.rank])
        gossip.step()
    rotated, expected = [Rotated(3, x, [(0,) * 6]) for x in X], X[comm.rank].clone()
    mine = rotated[comm.rank]
    for peer, weight in gossip.schedule.rounds_at(0)[0].receives(comm.rank):
        codes, scale = mine.encode(rotated[peer].probes)
        mine.add_difference_(expected, codes, rotated[peer].encode(mine.probes)[0], scale, weight)
    torch.testing.assert_close(model.x.detach(), expected, rtol=0, atol=1e-6)
    assert gossip.bytes_sent == pytest.approx(2 * 5000 * 3.2 / 8, rel=0.04)


@pytest.mark.virtual(4)
@pytest.mark.parametrize("wire", ["diff2", "diff3", "diff4", "diff8"])
def test_the_difference_wire_keeps_the_mean_and_has_no_floor(comm, wire):
    gossip = Gossip(model := Vector(2**18 + 777 if wire == "diff8" else 3000, torch.float32), wire=wire)
    model.x.data += 0.1 * torch.randn_like(model.x)
    mean = torch.stack(comm.allgather(model.x.detach())).double().mean(0)
    for _ in range(6 if wire == "diff8" else 70):
        gossip.step()
    assert (model.x - mean).square().mean().sqrt() < 1e-4  # bf16 would stop near 1e-3


@pytest.mark.virtual(3)
@pytest.mark.parametrize(
    "late", [{}, {"overlap": True}, {"overlap": True, "delay": 3, "average_every": 400}], ids=str
)
def test_looking_saving_and_resuming_change_no_bit(comm, late):
    def start():
        optimizer = torch.optim.AdamW((model := Vector(20_000, torch.float32)).parameters())
        return Gossip(model, "ring", optimizer=optimizer, traffic=0.03, **late), model, optimizer

    straight, first, second = start(), start(), start()
    train(*straight, comm.rank, 3, 30)
    train(*first, comm.rank, 3, 17)
    with first[0].averaged():
        assert first[0].disagreement() == 0
    torch.save([first[0].state_dict(), first[2].state_dict()], file := io.BytesIO())
    for part, state in zip(
        second[::2], torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True
    ):
        part.load_state_dict(state)
    for run in (first, second):
        train(*run, comm.rank, 3, 30)
    for gossip, model, _ in (straight, first, second):
        gossip.close()
        assert torch.equal(model.x, straight[1].x) and gossip.bytes_sent == straight[0].bytes_sent


@pytest.mark.parametrize(
    ("ranks", "traffic", "options", "least"),
    [
        (8, 0.01, {}, 0.9),
        (8, 0.001, {"overlap": True}, 0.9),
        (2, 0.05, {"wire": "bf16"}, 0.9),
        (5, 0.02, {"overlap": True}, 0.9),
        (4, 0.03, {"graph": "star", "average_every": 100}, 0.9),
        (6, 0.1, {"graph": "ring", "schedule": "matcha"}, 0.8),
        (4, 1, {}, 0.6),
    ],
)
def test_traffic_is_a_ceiling_that_is_nearly_reached_and_is_stable(ranks, traffic, options, least):
    steps = max(200, round(1.2 / traffic))

    def program(world):
        optimizer = torch.optim.SGD((model := Vector(9000, torch.float32)).parameters(), lr=0.1)
        with Gossip(model, optimizer=optimizer, traffic=traffic, algorithm="mix", **options) as gossip:
            model.x.data += torch.randn(9000)
            start, before = gossip.disagreement(), gossip.bytes_sent
            for _ in range(steps):
                gossip.step()
            gossip.finish()
            sent = gossip.bytes_sent - before
            assert gossip.disagreement() < start and f"traffic={traffic:g} chose the" in gossip.choice
        return sent / (steps * 2 * (ranks - 1) / ranks * 4 * 9000)

    with warnings.catch_warnings(action="error"):
        assert least * traffic < max(simulate(program, ranks)) < 1.05 * traffic


@pytest.mark.virtual(2)
def test_drift_correction_is_unbiased_after_unequal_rates_and_calm_after_tiny_ones(comm):
    optimizer = torch.optim.SGD((model := Vector(3)).parameters())
    with Gossip(model, optimizer=optimizer, budget=0.2, drift=0.1) as gossip:
        for t in range(900):
            spell = 0.005 if comm.rank else 0.05
            optimizer.param_groups[0]["lr"] = spell if 20 <= t < 100 else 1e-9 if 100 <= t < 150 else 0.05
            model.x.grad = model.x.detach() - (2 * comm.rank - 1)
            optimizer.step()
            gossip.step()
            assert t < 100 or model.x.abs().max() < 2
    assert model.x.abs().max() < 1e-4


@pytest.mark.parametrize(
    ("ranks", "options", "unstable"),
    [
        (8, {"outer": Outer(1, 0.8, every=1)}, True),
        (8, {"outer": Outer(0.7, 0.8)}, False),
        (24, {"drift": 0.6}, True),
        (24, {"drift": 0.2}, False),
    ],
)
def test_a_setting_by_hand_gets_a_warning_just_when_it_drives_the_ranks_apart(ranks, options, unstable):
    def program(world):
        optimizer = torch.optim.SGD((model := Vector(3)).parameters(), lr=0.1)
        gossip = Gossip(model, optimizer=optimizer, **options)
        model.x.data += torch.randn(3)
        for _ in range(120):
            gossip.step()
        return gossip.disagreement()

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert (simulate(program, ranks)[0] > 3) == unstable
    assert ["unstable" in str(each.message) for each in caught] == [True] * unstable


class OneWay(Schedule):
    def rounds_at(self, t):
        return [Round((rank, (rank + 1) % self.size, 0.5) for rank in range(self.size))]


@pytest.mark.virtual(4)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"drift": 0.1, "optimizer": None}, "drift needs to see the optimizer"),
        ({"traffic": 2}, "traffic must be a number from 0.001 to 1"),
        ({"traffic": 0.01, "algorithm": "choco"}, "Choco cannot be combined with traffic"),
        ({"wire": "diff4", "algorithm": "choco"}, "Choco cannot be combined with wire"),
        ({"drift": 0.1, "algorithm": "leader"}, "does not keep the ranks' mean"),
        ({"wire": "diff4", "schedule": OneWay()}, "needs links that go both ways"),
        ({"wire": "diff1"}, "wire must be one of"),
        ({"delay": 2}, "delay has no effect without overlap"),
        ({"outer": (0.7, 0.9)}, "outer must be"),
        ({"traffic": 0.01, "average_every": 50}, "more than traffic=0.01 allows"),
        ({"traffic": 0.001, "algorithm": "mix", "optimizer": QGM}, "no stable setting: quasi-global"),
        ({"budget": 0.02, "optimizer": QGM}, "quasi-global momentum drives the ranks apart"),
        ({"algorithm": "diloco", "optimizer": QGM}, "quasi-global momentum drives the ranks apart"),
        ({"budget": 0, "average_every": 5, "wire": "bf16"}, "wire has no effect here"),
    ],
)
def test_what_is_unsound_is_refused_by_name(comm, options, message):
    model, kind = Vector(9000), options.get("optimizer", torch.optim.SGD)
    with pytest.raises(InputError, match=message):
        Gossip(model, **options | {"optimizer": kind and kind(model.parameters(), lr=0.1)})


@pytest.mark.virtual(4)
@pytest.mark.parametrize(
    "options", [{"traffic": 0.1}, {"wire": "diff8"}, {"overlap": True, "drift": 0.1}], ids=str
)
def test_what_would_part_a_pipelines_tied_weights_is_refused(comm, options):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    with Pipeline(model, stages=2) as pipe, pytest.raises(InputError, match="ties weights across stages"):
        Gossip(
            pipe.module, optimizer=torch.optim.SGD(pipe.module.parameters()), comm=pipe.replicas, **options
        )
