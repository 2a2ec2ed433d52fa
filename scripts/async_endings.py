"""Start and end AsyncGossip many times on odd rings, with random delays. A hang ends in a PeerTimeout.

mpirun -np 5 python scripts/async_endings.py
torchrun --nproc-per-node 5 scripts/async_endings.py --starts 200
"""

import argparse
import random
import threading
import time
from typing import Any

import torch

import decentsgd

LENGTH = 64


def start_and_end(group: Any, start: int) -> tuple[float, int]:
    """Returns how far the sum of the models is from what the steps added, and the number of exchanges."""
    shared, own = random.Random(start), random.Random(f"{start} {group.rank}")

    def dawdle() -> None:
        if delay := own.choice([0, 0, 0.0005, 0.003]):
            time.sleep(own.uniform(0, delay))

    model = torch.nn.ParameterList([torch.zeros(LENGTH, dtype=torch.float64)])
    added = 0.0
    dawdle()
    with decentsgd.AsyncGossip(model, "ring", seed=start, timeout=60, group=group) as gossip:
        for _ in range(shared.randint(1, 2)):
            for _ in range(own.randint(0, 8)):
                dawdle()
                model[0].data += (amount := own.random())
                added += amount
                gossip.step()
            dawdle()
            shared.choice([gossip.finish, gossip.average, gossip.state_dict, tuple, tuple])()
    heard = group.allgather((model[0][0].item() - added, gossip.bytes_sent))
    errors, sent = zip(*heard, strict=True)
    return abs(sum(errors)), sum(sent) // (2 * 8 * LENGTH)


def run(everyone: Any, starts: int) -> str:
    """The rings have 3, 5, ... ranks in turn, up to as many as there are."""
    rings = [
        everyone.split(0 if everyone.rank < size else None, everyone.rank)
        for size in range(3, everyone.size + 1, 2)
    ]
    if not rings:
        raise SystemExit("an odd ring needs 3 ranks or more")
    threads = threading.active_count()
    results = [start_and_end(ring, start) for start in range(starts) if (ring := rings[start % len(rings)])]
    everyone.barrier()
    for ring in filter(None, rings):
        ring.close()
    error, exchanges = max((error for error, _ in results), default=0), sum(count for _, count in results)
    left_over = threading.active_count() - threads
    text = f"{len(results)} starts and ends, {exchanges} exchanges; the sum was off by at most {error:.1e}"
    if error > 1e-10 or left_over > 0 or (results and not exchanges):
        raise SystemExit(f"{text}; {left_over} threads are left over")
    return text


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--starts", type=int, default=1000)
    starts, world = parser.parse_args().starts, decentsgd.init(device="cpu")
    summary = run(world.group, starts)
    if world.rank == 0:
        print(summary)
