"""ResNet-50 in six stages on six ranks, checked against the same six parts in one process.

    mpirun -np 6 python examples/resnet50_pipeline.py

Both train on the same random images, in the same micro-batches. The single process spreads its parts over
the GPUs that it sees, if any. The exit code is 1 if the two losses part.
"""

import argparse
import math
import sys
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.models import resnet50

import decentsgd
from decentsgd.pipeline import Pipeline

STAGES = 6


def six_parts():
    torch.manual_seed(0)
    net = resnet50()
    stem = nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
    head = nn.Sequential(net.avgpool, nn.Flatten(), net.fc)
    blocks = [stem, *net.layer1, *net.layer2, *net.layer3, *net.layer4, head]
    return nn.Sequential(*(nn.Sequential(*blocks[start : start + 3]) for start in range(0, 18, 3)))


def train(module, backward, options):
    """Each step's loss and seconds. `backward(x, y)` fills in the gradients and returns the loss."""
    optimizer = torch.optim.SGD(module.parameters(), lr=1e-3, momentum=0.9)
    generator = torch.Generator().manual_seed(1)
    history = []
    for _ in range(options.steps):
        x = torch.randn(options.batch_size, 3, options.image_size, options.image_size, generator=generator)
        y = torch.randint(1000, (options.batch_size,), generator=generator)
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = backward(x, y)
        optimizer.step()
        for device in {parameter.device for parameter in module.parameters() if parameter.is_cuda}:
            torch.cuda.synchronize(device)
        history.append((loss, time.perf_counter() - start))
    return history


def in_one_process(options):
    gpus = torch.cuda.device_count()
    devices = [f"cuda:{index * gpus // STAGES}" if gpus else "cpu" for index in range(STAGES)]
    parts = nn.ModuleList(part.to(device) for part, device in zip(six_parts(), devices, strict=True))

    def backward(x, y):
        total = 0.0
        count = min(options.microbatches, len(x))
        for hidden, targets in zip(x.tensor_split(count), y.tensor_split(count), strict=True):
            for part, device in zip(parts, devices, strict=True):
                hidden = part(hidden.to(device))
            loss = cross_entropy(hidden, targets.to(hidden.device)) * (len(targets) / len(y))
            loss.backward()
            total += loss.item()
        return total

    return train(parts, backward, options)


def main(argv=None, comm=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for flag, default in {"--steps": 3, "--batch-size": 32, "--microbatches": 8, "--image-size": 128}.items():
        parser.add_argument(flag, type=int, default=default, help=f"default: {default}")
    options = parser.parse_args(argv)
    if min(vars(options).values()) < 1:
        parser.error("every option must be at least 1")
    world = decentsgd.init(comm)
    torch.backends.cudnn.deterministic = True

    with Pipeline(six_parts(), STAGES, options.microbatches, comm=world.comm) as pipe:
        piped = train(pipe.module, lambda x, y: pipe.train_step(x, y, cross_entropy), options)
    if world.rank > 0:
        return 0

    alone = in_one_process(options)
    print(f"CPU threads in each process: {torch.get_num_threads()}")
    print("step   pipeline loss   one-process loss   pipeline s   one-process s")
    agree = True
    for step, ((loss, seconds), (expected, expected_seconds)) in enumerate(zip(piped, alone, strict=True)):
        print(f"{step:4} {loss:15.6f} {expected:18.6f} {seconds:12.2f} {expected_seconds:15.2f}")
        agree &= math.isclose(loss, expected, rel_tol=1e-4)
    print("The losses agree." if agree else "The losses have parted.", flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
