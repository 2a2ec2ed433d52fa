"""Programs written against the first release, and what it stored for them in fixtures/release-1.

Never edit the programs or record the fixtures again. They were made with commit bdbfcd3 on the path:

    mpirun -np 4 python tests/release_1.py

Everything is in float64 and draws from NumPy alone, so that other processors and versions of torch agree
with the stored results to many digits.
"""

import json
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

import decentsgd
from decentsgd import training
from decentsgd.algorithms import Algorithm, Choco, Leader
from decentsgd.graph_manager import Round, Schedule, build_schedule, load_graph

FOLDER = Path(__file__).parent / "fixtures/release-1"
RANKS, HALF, STEPS = 4, 7, 14
COMMON = "--dataset release_1:points --model release_1:network --batch-size 2 --epochs 3 --device cpu"
RUNS = {
    "plain": "--lr-schedule cosine --warmup-epochs 0.5",
    "matcha": "--graph ring --schedule matcha --budget 0.5 --overlap --wire bf16",
    "choco": "--graph ring --schedule fixed --algorithm choco --optimizer adam --lr 0.01",
    "pipeline": "--stages 2 --microbatches 1 --batch-size 4 --algorithm leader --leader-every 3",
    "own": "--schedule release_1:RandomPairs --algorithm release_1:HeavyBall --algorithm-option beta=0.3",
}
_stop_in = None


class RandomPairs(Schedule):
    def rounds_at(self, t):
        order = np.random.default_rng([self.seed, t]).permutation(self.size)
        return [Round.from_matchings([zip(order[::2], order[1::2], strict=False)], weight=0.5)]


@dataclass
class HeavyBall(Algorithm):
    beta: float = 0.2

    def initial_state(self, x, constant):
        return {"velocity": torch.zeros_like(x)}

    def update(self, x, neighbours):
        velocity = neighbours.state["velocity"].mul_(self.beta)
        for rank, theirs in neighbours.exchange(x).items():
            velocity.add_(theirs - x, alpha=neighbours.weights[rank])
        x += velocity


class Noisy(Algorithm):
    """No dataclass, and it uses the rest of what a rule is given."""

    supports = frozenset({"overlap", "wire"})

    def update(self, x, neighbours):
        neighbours.mix_(x, {rank: weight / 2 for rank, weight in neighbours.weights.items()})
        x[: neighbours.sizes[0]] += 0.01 * neighbours.random.normal() + 1e-3 * neighbours.step


GOSSIPS = {
    "mix": lambda: {},
    "overlapped": lambda: {"graph": "ring", "budget": 0.5, "overlap": True, "wire": "fp16"},
    "leader": lambda: {"graph": "star", "schedule": "fixed", "algorithm": Leader(0.3, 0.1), "seed": 3},
    "choco": lambda: {"graph": "ring", "schedule": "matcha", "budget": 0.7, "algorithm": Choco("randk:0.3")},
    "own": lambda: {"schedule": RandomPairs(), "algorithm": HeavyBall(), "overlap": True, "average_every": 5},
    "noisy": lambda: {"algorithm": Noisy(), "wire": "bf16"},
}
SCHEDULES = {
    "fixed": lambda: build_schedule(load_graph("ring", 5), "fixed", budget=0.5),
    "matcha": lambda: build_schedule(load_graph("graph0"), "matcha", budget=0.4, seed=2),
    "one-peer": lambda: build_schedule(load_graph("complete", 6), budget=0.3),
    "planned": lambda: build_schedule(load_graph("star", 4), "planned", budget=0.5),
    "rotation": lambda: build_schedule([load_graph("ring", 4), load_graph("star", 4)], "fixed", budget=0.5),
}


def points():
    random = np.random.default_rng(0)
    y = np.arange(110) % 3
    x = torch.from_numpy(random.normal(size=(3, 4))[y] + random.normal(size=(110, 4))).float()
    y = torch.from_numpy(y)
    return TensorDataset(x[:80], y[:80]), TensorDataset(x[80:], y[80:])


class Widen(nn.Module):
    """While the fixtures are recorded, it also stops the run."""

    batches = 0

    def forward(self, x):
        self.batches += self.training
        if self.batches == _stop_in:
            signal.raise_signal(signal.SIGUSR1)
        return x.double()


def network():
    model = nn.Sequential(Widen(), nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    random = np.random.default_rng(1)
    for parameter in model.parameters():
        parameter.data.copy_(torch.from_numpy(random.normal(0, 0.5, parameter.shape)))
    return model


def train(name, out, *flags, comm=None):
    return training.run([*COMMON.split(), *RUNS[name].split(), "--out", out, *flags], comm)


def advance(model, gossip, rank, until):
    for t in range(gossip.steps, until):
        random = np.random.default_rng([rank, t])
        for parameter in model.parameters():
            parameter.data.lerp_(torch.from_numpy(random.normal(size=parameter.shape)), 0.1)
        gossip.step(random.random())


def record():
    global _stop_in
    world = decentsgd.init(device="cpu")
    for name in RUNS:
        _stop_in = None
        assert train(name, FOLDER / name / "finished") == 0
        _stop_in = 11
        assert train(name, FOLDER / name / "stopped") == 75
        if world.rank == 0:
            shutil.rmtree(FOLDER / name / "finished/checkpoints")
            shutil.rmtree(min((FOLDER / name / "stopped/checkpoints").iterdir()))
            for lock in FOLDER.glob("*/*/.lock"):
                lock.unlink()
    states = {}
    for name, options in GOSSIPS.items():
        model = network()
        with decentsgd.Gossip(model, **options()) as gossip:
            advance(model, gossip, world.rank, HALF)
            half = gossip.state_dict()
            advance(model, gossip, world.rank, STEPS)
        end = {key: value.clone() for key, value in model.state_dict().items()}
        states[name] = world.comm.allgather({"half": half, "end": end, "bytes_sent": gossip.bytes_sent})
    if world.rank == 0:
        torch.save(states, FOLDER / "gossip.pt")
        schedules = {name: build() for name, build in SCHEDULES.items()}
        stored = {
            name: {
                "state": each.state_dict(),
                "arcs": [[r.arcs for r in each.rounds_at(t)] for t in range(12)],
            }
            for name, each in schedules.items()
        }
        (FOLDER / "schedules.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    import release_1  # the copy that `train` imports, so that it sees when to stop

    release_1.record()
