import numpy as np
import pytest
import torch

from decentsgd.algorithms import Mix
from decentsgd.engine import stability
from decentsgd.engine.plan import Plan
from decentsgd.graph_manager import build_schedule, load_graph
from decentsgd.optim import QGM


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("every", [None, 45])
def test_growth_is_that_of_the_optimizer_under_dense_mixing(nesterov, overlap, every):
    schedule = build_schedule(load_graph("ring", 6), "matcha", budget=0.1)
    x = torch.nn.Parameter(torch.from_numpy(np.random.default_rng(0).standard_normal(6)))
    x.grad, in_flight, start = torch.zeros_like(x), 0, x.detach().std()
    optimizer = QGM([x], lr=0.1, momentum=0.8, nesterov=nesterov)
    for t in range(100):
        optimizer.step()
        matrix = torch.from_numpy(schedule.matrix(t))
        if every and t % every == every - 1:
            x.data, in_flight = (x.data + in_flight).mean().repeat(6), 0
        elif not overlap:
            x.data = matrix @ x.data
        elif schedule.rounds_at(t):
            x.data += in_flight
            in_flight = matrix @ x.data - x.data
    settings, qgm = (
        Plan(Mix(), overlap, average_every=every),
        stability.QuasiGlobal(0.8, 0.8 ** (1 + nesterov)),
    )
    assert stability.growth(settings, schedule, qgm, 100) == pytest.approx(
        float(x.detach().std() / start), rel=1e-6
    )


@pytest.mark.parametrize(
    ("graph", "ranks", "budget", "settings", "warned"),
    [
        ("complete", 8, 1 / 16, {}, True),
        ("complete", 8, 1 / 16, {"overlap": True}, True),
        ("complete", 8, 1 / 16, {"momentum": 0.5}, False),
        ("complete", 8, 1 / 16, {"optimizer": "sgd"}, False),
        ("complete", 8, 1 / 4, {}, False),
        ("complete", 1, 1, {}, False),
        ("graph0", 8, 0.1, {}, False),
        ("ring", 64, 1, {}, False),
    ],
)
def test_only_rare_mixing_gets_the_note(graph, ranks, budget, settings, warned):
    schedule = build_schedule(load_graph(graph, ranks), budget=budget)
    momentum = settings.get("momentum", 0.9)
    qgm = None if "optimizer" in settings else stability.QuasiGlobal(momentum, momentum)
    assert stability.is_stable(Plan(Mix(), "overlap" in settings), schedule, qgm) != warned
