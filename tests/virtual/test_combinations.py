"""Every pair of choices occurs in some case. A case matches its dense reference, or is refused at start."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch import nn

import dense
from decentsgd import Gossip, InputError
from decentsgd.pipeline import Pipeline

STEPS, WIDTH = 8, 10
CHOICES = {
    "graph": ["complete", "ring", "star", "torus", "exponential", "geometric"],
    "schedule": [None, "fixed", "matcha", "one-peer", "planned"],
    "algorithm": ["mix", "leader", "choco"],
    "overlap": [False, True],
    "wire": [None, "bf16", "fp16"],
    "budget": [1, 0.4],
    "stages": [1, 2],
    "resume": [False, True],
    "replicas": [1, 2, 3, 4],
}


def refusal(case):
    if case["algorithm"] == "choco" and case["wire"]:
        return "Choco cannot be combined with wire"
    complete_up_to = {"complete": 4, "exponential": 4, "ring": 3, "torus": 3, "star": 2, "geometric": 2}
    if case["schedule"] == "one-peer" and case["replicas"] > complete_up_to[case["graph"]]:
        return "one-peer"
    return None


@functools.cache
def pairwise():
    """Greedy cover. Pairs are covered by cases that run wherever such a case exists."""
    draw = random.Random(0)
    pool = [dict(zip(CHOICES, values, strict=True)) for values in itertools.product(*CHOICES.values())]
    # Whether a random graph is complete depends on the draw, so it is not paired with one-peer above 2.
    pool = [c for c in pool if (c["graph"], c["schedule"]) != ("geometric", "one-peer") or c["replicas"] < 3]
    draw.shuffle(pool)
    covered, cases = set(), []
    for refused in (False, True):
        candidates = [
            (c, set(itertools.combinations(c.items(), 2))) for c in pool[:3000] if bool(refusal(c)) == refused
        ]
        while candidates := [(case, pairs) for case, pairs in candidates if pairs - covered]:
            case, pairs = max(candidates[:200], key=lambda candidate: len(candidate[1] - covered))
            covered |= pairs
            cases.append(case)
    assert len(covered) == sum(len(a) * len(b) for a, b in itertools.combinations(CHOICES.values(), 2))
    return [*cases, next(case for case in pool if refusal(case) == "one-peer")]


def batch(t, replica):
    return np.random.default_rng([t, replica]).normal(size=(2, 6, WIDTH))


def initial_weights():
    return np.random.default_rng(0).normal(size=(2, WIDTH, WIDTH)) / 4


def on_ranks(comm, case):
    def start():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))).double()
        for layer, weight in zip(model, initial_weights(), strict=True):
            layer.weight.data = torch.tensor(weight)
        pipe = Pipeline(model, stages=case["stages"], microbatches=2, comm=comm)
        options = {
            name: value for name, value in case.items() if name not in ("stages", "resume", "replicas")
        }
        return pipe, Gossip(pipe.module, comm=pipe.replicas, **options)

    pipe, gossip = start()
    for t in range(STEPS):
        if case["resume"] and t == 3:
            state, (pipe, gossip) = gossip.state_dict(), start()
            gossip.load_state_dict(state)
        pipe.train_step(*torch.tensor(batch(t, pipe.replica_index)), nn.functional.mse_loss)
        for weight in pipe.module.parameters():
            weight.data -= 0.1 * weight.grad
            weight.grad = None
        gossip.step(None if t % 2 else dense.losses(t, case["replicas"])[pipe.replica_index])
    gossip.close()
    return pipe, gossip.schedule


def reference(case, schedule):
    """Weights by replica and layer. Each stage gossips its own layers as one vector."""
    replicas, stages, wire = (
        case["replicas"],
        case["stages"],
        dense.rounding_to(case["wire"]),
    )
    origins = initial_weights().reshape(stages, -1)
    rules = {
        "mix": lambda _: lambda X, arcs, t: dense.mix(X, arcs, t, wire),
        "leader": lambda _: dense.leader(rounding=wire),
        "choco": lambda origin: dense.choco(dense.top_tenth, origin=origin),
    }
    by_stage = [rules[case["algorithm"]](origin) for origin in origins]
    W, pending = np.tile(initial_weights(), (replicas, 1, 1, 1)), 0
    for t in range(STEPS):
        for replica, (first, second) in enumerate(W):
            x, y = batch(t, replica)
            error = 2 * (x @ first.T @ second.T - y) / y.size
            W[replica] -= 0.1 * np.array([(error @ second).T @ x, error.T @ x @ first.T])
        if rounds := schedule.rounds_at(t):
            W = W + pending
            Y = W.reshape(replicas, stages, -1).copy()
            for round_, (stage, rule) in itertools.product(rounds, enumerate(by_stage)):
                Y[:, stage] = rule(Y[:, stage], round_.arcs, t)
            W, pending = (W, Y.reshape(W.shape) - W) if case["overlap"] else (Y.reshape(W.shape), 0)
    return W + pending


@pytest.mark.virtual(1, 2, 3, 4, 6, 8)
def test_pairwise_sweep(comm):
    cases = [case for case in pairwise() if case["replicas"] * case["stages"] == comm.size]
    assert cases
    for case in cases:
        if reason := refusal(case):
            with pytest.raises(InputError, match=reason):
                on_ranks(comm, case)
            continue
        pipe, schedule = on_ranks(comm, case)
        expected = reference(case, schedule)[pipe.replica_index]
        for name, weight in pipe.module.named_parameters():
            np.testing.assert_allclose(
                weight.detach(), expected[int(name[0])], rtol=0, atol=1e-10, err_msg=str(case)
            )
