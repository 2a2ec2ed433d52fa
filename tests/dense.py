"""The recurrences of decentralized SGD on one dense matrix, a row for each rank. NumPy only."""

import numpy as np
import torch
from torch import nn

LENGTH = 203


class Vector(nn.Module):
    """A model that is nothing but its parameters."""

    def __init__(self, length=LENGTH, dtype=torch.float64):
        super().__init__()
        self.x = nn.Parameter(torch.linspace(-1, 1, length, dtype=dtype))


def start(ranks, length=LENGTH):
    return np.tile(torch.linspace(-1, 1, length, dtype=torch.float64).numpy(), (ranks, 1))


def pull(t, ranks, length=LENGTH):
    """Where step t's data pulls each rank."""
    return np.random.default_rng(t).normal(size=(ranks, length))


def losses(t, ranks):
    """With ties, and a NaN now and then."""
    return np.random.default_rng([1, t]).choice([0.5, 1.0, 2.0, 3.0, np.nan], size=ranks)


def local_step(model, t, comm):
    x = model.x.detach()
    x -= 0.1 * (x - torch.from_numpy(pull(t, comm.size, len(x))[comm.rank]).to(x))


def train(gossip, model, comm, steps, loss=False):
    for t in steps:
        local_step(model, t, comm)
        gossip.step(losses(t, comm.size)[comm.rank] if loss and t % 2 == 0 else None)


def mix(X, arcs, t, rounding=lambda x: x):
    sent, Y = rounding(X), X.copy()
    for source, target, weight in arcs:
        Y[target] += weight * (sent[source] - sent[target])
    return Y


def rounding_to(wire):
    dtype = {None: torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16}[wire]
    return lambda X: torch.from_numpy(X).to(dtype).double().numpy()


def leader(c1=0.3, c2=0, p1=0, p2=0, rounding=lambda x: x, present=True):
    def rule(X, arcs, t):
        Z = mix(X, arcs, t, rounding)
        if t % 2:
            return Z
        loss, sent = np.nan_to_num(np.where(present, losses(t, len(X)), np.nan), nan=np.inf), rounding(X)
        near = [[i] + [source for source, target, _ in arcs if target == i] for i in range(len(X))]
        for i, ranks in enumerate(near):
            best = X[i] + sent[ranks[np.argmin(loss[ranks])]] - sent[i]
            busiest = X[i] + sent[ranks[np.argmax([len(near[j]) for j in ranks])]] - sent[i]
            y = (1 - c1 - c2) * Z[i] + c1 * best + c2 * busiest
            Z[i] = y - p1 * (y - best) - p2 * (y - busiest)
        return Z

    return rule


def top_tenth(v):
    return np.where(np.abs(v) >= np.sort(np.abs(v))[-(len(v) // 10)], v, 0)


def scaled_sign(v):
    return np.abs(v).mean() * np.where(v < 0, -1, 1)


def choco(compress, gamma=0.1, origin=None):
    """An estimate for each end of each edge. On constant weights a rank's estimates all coincide."""
    estimates = {}

    def rule(X, arcs, t):
        for source, target, _ in arcs:
            known = estimates.get((source, target), start(1)[0] if origin is None else origin)
            estimates[source, target] = known + compress(X[source] - known)
        Y = X.copy()
        for source, target, weight in arcs:
            Y[target] += gamma * weight * (estimates[source, target] - estimates[target, source])
        return Y

    return rule


def recurrence(schedule, ranks, steps, rule=mix, overlap=False, average_every=None, length=LENGTH):
    """All ranks' vectors after `steps` steps and a final `finish()`."""
    X, pending = start(ranks, length), 0
    for t in range(steps):
        X = X - 0.1 * (X - pull(t, ranks, length))
        if average_every and (t + 1) % average_every == 0:
            X, pending = np.tile((X + pending).mean(axis=0), (ranks, 1)), 0
        elif rounds := schedule.rounds_at(t):
            X = Y = X + pending
            for round_ in rounds:
                Y = rule(Y, round_.arcs, t)
            X, pending = (X, Y - X) if overlap else (Y, 0)
    return X + pending


def assert_row(model, X, comm, tolerance=1e-12):
    np.testing.assert_allclose(model.x.detach().cpu().numpy(), X[comm.rank], rtol=0, atol=tolerance)
