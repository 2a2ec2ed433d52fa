"""Gossip for a long time, and fail if memory or open files grow.

mpirun -np 16 python scripts/soak.py
"""

import argparse
import os
import resource
from pathlib import Path

import torch

import decentsgd

ALLOWED_BYTES = 2**20


def usage() -> tuple[int, int]:
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resident, len(os.listdir("/proc/self/fd"))


def main(steps: int) -> None:
    world = decentsgd.init()
    models = [torch.nn.Linear(64, 64).to(world.device) for _ in range(2)]
    gossips = [
        decentsgd.Gossip(models[0], average_every=500),
        decentsgd.Gossip(models[1], "torus", "matcha", budget=0.3, overlap=True, wire="bf16"),
    ]
    for step in range(steps):
        if step == steps // 5:  # by now every buffer has been made
            early = usage()
        for model, gossip in zip(models, gossips, strict=True):
            model.bias.data.normal_()
            gossip.step()
            if step % 1000 == 0:
                with gossip.averaged():
                    gossip.disagreement()
    growth = world.comm.allgather([now - then for now, then in zip(usage(), early, strict=True)])
    memory, files = (max(column) for column in zip(*growth, strict=True))
    if world.rank == 0:
        print(f"steps {steps // 5} to {steps}: a rank grew by at most {memory // 1024} KiB and {files} files")
    if memory > ALLOWED_BYTES or files > 0:
        raise SystemExit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=20_000)
    main(parser.parse_args().steps)
