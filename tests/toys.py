"""Tiny factories for `train`, with a probe that sees every training batch and can inject a fault there."""

import contextlib
import json
import os
import signal
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

from decentsgd import algorithms, graph_manager, training
from decentsgd.training import signals

FEATURES, CLASSES, TRAIN, TEST = 6, 3, 120, 31
FLAGS = ["--dataset", "toys:blobs", "--model", "toys:noisy", "--batch-size", "4", "--epochs", "2"]

_watchers = []


def blobs():
    generator = torch.Generator().manual_seed(1)
    y = torch.arange(TRAIN + TEST) % CLASSES
    centres = torch.randn(CLASSES, FEATURES, generator=generator)
    x = centres[y] + torch.randn(len(y), FEATURES, generator=generator)
    return TensorDataset(x[:TRAIN], y[:TRAIN]), TensorDataset(x[TRAIN:], y[TRAIN:])


def labels_of(x):
    inputs, labels = blobs()[0].tensors
    return labels[torch.cdist(x, inputs).argmin(1)]


class Probe(nn.Module):
    """Passes its input on. TOY_FAULT=RANK:BATCH:SIGNAL[,...] makes a rank signal itself in that batch.

    BATCH counts training batches from 1, or, as in `test5`, the batches seen in evaluation mode.
    """

    def __init__(self):
        super().__init__()
        self.batches = {True: 0, False: 0}

    def forward(self, x):
        self.batches[self.training] += 1
        number = self.batches[self.training]
        for watcher in _watchers if self.training else ():
            x = watcher(number, x)
        for fault in filter(None, os.environ.get("TOY_FAULT", "").split(",")):
            if fault.startswith(f"{_world_rank()}:{'' if self.training else 'test'}{number}:"):
                os.kill(os.getpid(), signal.Signals[fault.split(":")[2]])
        return x


def _world_rank():
    from mpi4py import MPI

    return MPI.COMM_WORLD.rank


@contextlib.contextmanager
def watching(watcher):
    """`watcher(number, x)` sees each training batch, counted from 1, and returns the one to use."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def signalling(batch, enabled=True, number=signal.SIGUSR1):
    def watcher(count, x):
        if enabled and count == batch:
            signal.raise_signal(number)
            while not signals.received():  # by the main thread, which a virtual rank is not
                time.sleep(0.001)
        return x

    return watching(watcher)


def hold_still(monkeypatch):
    """From now on the learning rate is 0, so that a resumed run's model shows where it started."""
    monkeypatch.setattr("decentsgd.training.job.steps.learning_rate", lambda *_: 0.0)


def plain():
    return nn.Sequential(Probe(), nn.Linear(FEATURES, 7), nn.Tanh(), nn.Linear(7, CLASSES))


def normed():
    return nn.Sequential(Probe(), nn.Linear(FEATURES, 7), nn.BatchNorm1d(7), nn.Tanh(), nn.Linear(7, CLASSES))


def noisy():
    return nn.Sequential(
        Probe(), nn.Linear(FEATURES, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.ReLU(), nn.Linear(8, CLASSES)
    )


def for_images():
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 16), nn.ReLU(), nn.Linear(16, 10))


def dawdling():
    """Until Slurm restarts the job, it crawls after 20 batches, and so is still there to be interrupted."""
    if "SLURM_RESTART_COUNT" not in os.environ:
        _watchers.append(lambda batch, x: time.sleep(0.5 * (batch > 20)) or x)
    return noisy()


def tied():
    first, second = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, FEATURES)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Linear(FEATURES, CLASSES))


def half_unused():
    model = plain()
    model[0].spare = nn.Parameter(torch.ones(2))
    return model


def two_outputs():
    return nn.Linear(FEATURES, 2)


def wrong_inputs():
    return nn.Linear(FEATURES + 1, CLASSES)


class Ring(graph_manager.Schedule):
    def __init__(self, size):
        self.size = size
        self._round = graph_manager.Round([(rank, (rank + 1) % size, 0.5) for rank in range(size)])

    def rounds_at(self, t):
        return [self._round]


def timid_leader(pull=0.1):
    return algorithms.Leader(c1=pull)


def train(comm, out, *flags, expect=0):
    """Run `train` on the toy data, with `flags` overriding FLAGS, and return the run's folder."""
    code = training.run([*FLAGS, "--device", "cpu", "--out", out, *flags], comm)
    assert code == expect
    return out


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def untimed(out):
    return [{key: value for key, value in line.items() if not key.endswith("_s")} for line in metrics(out)]


def weights(out):
    return torch.load(out / "model.pt", weights_only=True)


def assert_same_run(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
    assert untimed(one) == untimed(other)


def checkpoints(out):
    return sorted((out / "checkpoints").iterdir())


def manifest(folder):
    return json.loads((folder / "checkpoint.json").read_text())


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def on_first(comm, action):
    """Change files while no rank is using them."""
    comm.barrier()
    if comm.rank == 0:
        action()
    comm.barrier()


def printed(comm, capsys):
    """What all ranks together have printed since the last call: (stdout, stderr)."""
    return ["".join(parts) for parts in zip(*comm.allgather(tuple(capsys.readouterr())), strict=True)]
