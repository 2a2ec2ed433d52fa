"""Programs written against the second release, and what it stored for them in fixtures/release-2.

Never edit the programs or record a fixture again. This records those that are missing:

    python tests/release_2.py

The model and the data are those of release_1.py. A run's folder is the finished run's, but holds only the
checkpoint from the middle of its last epoch.
"""

import json
import os
import shutil
from pathlib import Path

import networkx as nx
import numpy as np
import torch

import decentsgd
from decentsgd import training
from decentsgd.algorithms import Outer
from decentsgd.graph_manager import build_schedule, load_graph
from release_1 import network

FOLDER = Path(__file__).parent / "fixtures/release-2"
RANKS, HALF, STEPS = 4, 7, 14
COMMON = "--dataset release_1:points --model release_1:network --batch-size 4 --device cpu --virtual 2"
LENGTH = "--steps 16 --checkpoint-every 13"
RUNS = {
    "traffic": "--traffic 0.2 --overlap --optimizer adamw --log-every 2 --compute-ms 5 --link-mbit 0.01",
    "changed": "--budget 0.5 --drift 0.1",
    "diloco": "--algorithm diloco --algorithm-option period=3",
    "sparseloco": "--algorithm sparseloco --algorithm-option period=3 --algorithm-option density=0.002",
    "powersgd": "--algorithm powersgd",
    "linked-sites": "--virtual 4 --sites 2 --graph {link} --comm-seconds 0.002",
}
#: What a run was begun with, before it went on with its own flags.
BEGINNINGS = {"changed": "--steps 4"}
GOSSIPS = {
    "traffic": lambda: {"traffic": 0.1},
    "streamed": lambda: {
        "overlap": True,
        "delay": 2,
        "wire": "diff4",
        "outer": Outer(0.7, 0.5),
        "drift": 0.1,
    },
    "outer": lambda: {"graph": "ring", "budget": 0.5, "outer": Outer(0.9, 0.5, every=3, warmup=10)},
    "sites": lambda: {"site": min(decentsgd.init().rank, 1), "overlap": True, "drift": 0.1},
    "push-sum": lambda: {"graph": "star", "algorithm": "push-sum"},
    "gradient-tracking": lambda: {"graph": "ring", "algorithm": "gradient-tracking"},
    "exact-diffusion": lambda: {"graph": "ring", "algorithm": "exact-diffusion"},
    "relay": lambda: {"graph": "ring", "algorithm": "relay"},
    "link-aware": lambda: {"graph": _unequal_ring(), "comm_seconds": 0.002, "wire": "diff8", "drift": 0.1},
}
SCHEDULES = {
    "metropolis": lambda: build_schedule(load_graph("star", 5), "metropolis", budget=0.5),
    "random-peer": lambda: build_schedule(load_graph("ring", 6), "random-peer", budget=0.7, seed=2),
    "spanning-tree": lambda: build_schedule(load_graph("ring", 5), "spanning-tree"),
    "directed": lambda: build_schedule(load_graph("star", 4), "directed", budget=0.5),
    "matrix": lambda: build_schedule(load_graph("complete", 3), np.eye(3) / 4 + 1 / 4),
    "islands": lambda: build_schedule([_pairs((0, 1), (2, 3)), _pairs((1, 2), (3, 0))], "planned"),
    "link-aware": lambda: build_schedule(_unequal_ring(), "link-aware", seconds=0.002, message_bytes=1000),
}


def _pairs(*edges):
    graph = nx.empty_graph(4)
    graph.add_edges_from(edges)
    return graph


def _unequal_ring():
    graph = nx.empty_graph(4)
    graph.add_edges_from([(0, 1), (2, 3)], bandwidth_mbit=1000, latency_ms=0.5)
    graph.add_edges_from([(1, 2), (0, 3)], bandwidth_mbit=10, latency_ms=2)
    return graph


def train(flags, out):
    words = [word.format(link=os.path.relpath(FOLDER / "link.csv")) for word in flags.split()]
    return training.run([*COMMON.split(), *words, "--out", out, "--resume"])


def start(name):
    """A model, its optimizer, which has no state, and its Gossip."""
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.1)
    return model, optimizer, decentsgd.Gossip(model, optimizer=optimizer, **GOSSIPS[name]())


def advance(model, optimizer, gossip, rank, until):
    for t in range(gossip.steps, until):
        random = np.random.default_rng([rank, t])
        for parameter in model.parameters():
            parameter.grad = parameter.detach() - torch.from_numpy(random.normal(rank, size=parameter.shape))
        optimizer.step()
        gossip.step()


def record_run(name, out):
    if name in BEGINNINGS:
        assert train(BEGINNINGS[name], out) == 0
    assert train(f"{RUNS[name]} {LENGTH}", out) == 0
    for folder in (out / "checkpoints").iterdir():
        if folder.name != "step-00000013":
            shutil.rmtree(folder)
    (out / ".lock").unlink()


def record_gossip(name, path):
    def program(world):
        model, optimizer, gossip = start(name)
        with gossip:
            advance(model, optimizer, gossip, world.rank, HALF)
            half = gossip.state_dict()
            advance(model, optimizer, gossip, world.rank, STEPS)
        return {"half": half, "end": dict(model.state_dict()), "bytes_sent": gossip.bytes_sent}

    torch.save(decentsgd.simulate(program, RANKS), path)


def record_asynchronous(name, path):
    """On one rank, since its ranks cannot be virtual."""
    from mpi4py import MPI

    with decentsgd.AsyncGossip(model := network(), group=MPI.COMM_SELF) as gossip:
        for _ in range(HALF):
            for parameter in model.parameters():
                parameter.data += 0.1
            gossip.step()
        torch.save({"state": gossip.state_dict(), "model": dict(model.state_dict())}, path)


def record_schedule(name, path):
    schedule = SCHEDULES[name]()
    arcs = [[each.arcs for each in schedule.rounds_at(t)] for t in range(12)]
    path.write_text(json.dumps({"state": schedule.state_dict(), "arcs": arcs}) + "\n")


if __name__ == "__main__":
    os.chdir(FOLDER)  # a run stores its folder's path
    for names, place, record in (
        (RUNS, "runs/{}", record_run),
        (GOSSIPS, "gossip/{}.pt", record_gossip),
        (["asynchronous"], "gossip/{}.pt", record_asynchronous),
        (SCHEDULES, "schedules/{}.json", record_schedule),
    ):
        for name in names:
            if not (path := Path(place.format(name))).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                record(name, path)
