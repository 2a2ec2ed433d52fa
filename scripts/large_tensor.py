"""Send a tensor of more than 2 GiB, where MPI's 32-bit counts end, by each path. It needs 16 GB of memory.

mpirun -np 2 python scripts/large_tensor.py
"""

import os

import torch

import decentsgd
from decentsgd.algorithms import Algorithm, Neighbours

ROWS, COLUMNS = 2**19 + 3, 1024  # 2 GiB and 12 KiB of float32


class OneMessage(Algorithm):
    def update(self, x: torch.Tensor, neighbours: Neighbours) -> None:
        for theirs in neighbours.exchange(x).values():
            x.lerp_(theirs, 0.5)


def check(world: decentsgd.World, path: str, algorithm: str | Algorithm, shared_memory: str) -> None:
    os.environ["DECENTSGD_SHARED_MEMORY"] = shared_memory
    rows = torch.arange(ROWS, dtype=torch.float32)[:, None]
    model = torch.nn.ParameterList([(rows + 7 * world.rank).repeat(1, COLUMNS)])
    with decentsgd.Gossip(model, algorithm=algorithm) as gossip:
        model[0].data += 2 * world.rank
        gossip.step()
    if not torch.equal(model[0].data, (rows + 1).expand(ROWS, COLUMNS)):
        raise RuntimeError(f"{path}: wrong values")
    if world.rank == 0:
        print(f"{path}: {gossip.bytes_sent:,} bytes, every value right")


if __name__ == "__main__":
    world = decentsgd.init(device="cpu")
    if world.size != 2:
        raise decentsgd.InputError(f"this needs 2 ranks, not {world.size}")
    check(world, "shared memory", "mix", "1")
    check(world, "messages in pieces", "mix", "0")
    check(world, "one message", OneMessage(), "0")
