"""Gossip between two ranks on GPUs, beside what the hardware allows.

It times a round beside bare transfers, and training steps beside compute alone and DDP. With one GPU the
ranks share it, and NCCL is left out.
"""

import argparse
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import decentsgd
from benchmarks.common import harness, reporting
from benchmarks.common.harness import Job, Row
from decentsgd import models
from decentsgd.comm import devices
from decentsgd.comm.channel import Channel
from decentsgd.comm.torch_dist.process_group import NCCL_OR_GLOO, agree_on_backend, close_group, open_group
from decentsgd.exchange.mixer import GPU_PIECE_BYTES
from decentsgd.models.gpt import gpt

ROUNDS = 10
WARM_UP = 5
COPIES, LINK, STAGED = "pinned copies, both ways at once", "the link, host to host", "a staged round"
BARE, NCCL = "a bare NCCL send and receive", "an NCCL round"
ALONE, GOSSIP, DDP = "compute alone", "gossip, traffic=0.01, overlapped", "DDP"


def resnet50(batch_size: int) -> tuple[nn.Module, Tensor, Tensor]:
    model = models.build("resnet50", (3, 224, 224), 1000).to(memory_format=torch.channels_last)
    return model, torch.randn(batch_size, 3, 224, 224), torch.randint(1000, [batch_size])


def gpt_124m(batch_size: int) -> tuple[nn.Module, Tensor, Tensor]:
    model = gpt((1024,), 50304, layers=12, width=768)
    model[-1].weight = model[0].tokens
    return model, *torch.randint(50304, [2, max(1, batch_size // 16), 1024])


WORKLOADS = {"ResNet-50": resnet50, "GPT, 124 M": gpt_124m}


def timed(label: str, work: Callable[[], object], count: int, channel: Channel, gpu: torch.device) -> Row:
    """The mean time on the slower rank, and how much of it passed before the last call returned."""
    for _ in range(WARM_UP):
        work()
    devices.synchronize(gpu)
    channel.barrier("before a timing")
    start = time.perf_counter()
    for _ in range(count):
        work()
    queued = time.perf_counter()
    devices.synchronize(gpu)
    ms, host_ms = (1e3 * (end - start) / count for end in (time.perf_counter(), queued))
    ms, host_ms = max(channel.gather((ms, host_ms), "after a timing").values())
    return {"label": label, "ms": ms, "host_ms": host_ms}


def a_round(label: str, x: Tensor, channel: Channel, **environment: str) -> Row:
    with (
        mock.patch.dict(os.environ, environment),
        decentsgd.Gossip(nn.ParameterList([x]), group=channel.group) as gossip,
    ):
        return timed(label, gossip.step, ROUNDS, channel, x.device) | {"route": gossip.route}


def staged_rows(x: Tensor, channel: Channel) -> Iterator[Row]:
    gpu, peer, inbox = x.device, 1 - channel.rank, torch.empty_like(x)
    down, up = (devices.host_empty(x.shape, x.dtype, near=x).zero_() for _ in range(2))
    stream = devices.side_stream(gpu)

    def copy() -> None:
        stream.wait_event(devices.mark(gpu))
        with torch.cuda.stream(stream):
            down.copy_(x, non_blocking=True)
            done = devices.mark(gpu)
        inbox.copy_(up, non_blocking=True)
        devices.follow(done, gpu)

    sends, receives = ([(part, peer) for part in t.split(GPU_PIECE_BYTES // 4)] for t in (down, up))
    yield timed(COPIES, copy, ROUNDS, channel, gpu)
    yield timed(
        LINK, lambda: channel.wait(channel.start(sends, receives), "on the link"), ROUNDS, channel, gpu
    )
    yield a_round(STAGED, x, channel, DECENTSGD_STAGING="1")


def nccl_rows(x: Tensor, channel: Channel) -> Iterator[Row]:
    gpu, peer, inbox = x.device, 1 - channel.rank, torch.empty_like(x)
    if agree_on_backend(channel, NCCL_OR_GLOO, gpu) != "nccl":
        return
    group = open_group(channel.group, "nccl", device=gpu)

    def swap() -> None:
        group._start_coalescing(gpu)
        group.send([x], peer, 0)
        group.recv([inbox], peer, 0)
        group._end_coalescing(gpu).wait()

    yield timed(BARE, swap, ROUNDS, channel, gpu)
    close_group(group)
    yield a_round(NCCL, x, channel)


def a_step(name: str, way: str, channel: Channel, gpu: torch.device, options: argparse.Namespace) -> Row:
    torch.manual_seed(channel.rank)
    model, inputs, targets = (each.to(gpu) for each in WORKLOADS[name](options.batch_size))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    network, gossip = model, None
    with ExitStack() as stack:
        if way == GOSSIP:
            settings = {"optimizer": optimizer, "traffic": 0.01, "overlap": True, "group": channel.group}
            gossip = stack.enter_context(decentsgd.Gossip(model, **settings))
        elif way == DDP:
            stack.callback(close_group, group := open_group(channel.group, NCCL_OR_GLOO, device=gpu))
            network = DistributedDataParallel(model, process_group=group, gradient_as_bucket_view=True)

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast(gpu.type, dtype=torch.bfloat16):
                loss = nn.functional.cross_entropy(network(inputs).flatten(0, -2), targets.flatten())
            loss.backward()
            optimizer.step()
            if gossip is not None:
                gossip.step()

        return timed(f"{name}: {way}", step, options.steps, channel, gpu) | {"route": gossip and gossip.route}


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    devices.tune(job.device, deterministic=False)
    with closing(Channel(decentsgd.init(job.comm, job.device).group, staging=False)) as channel:
        for label, rows in ((STAGED, staged_rows), (NCCL, nccl_rows)):
            if harness.wanted(label, options):
                yield from rows(torch.randn(options.parameters, device=job.device), channel)
        for name in (name for name in WORKLOADS if harness.wanted(name, options)):
            for way in (ALONE, GOSSIP, DDP):
                yield a_step(name, way, channel, job.device, options)


def paragraphs(rows: list[Row], options: argparse.Namespace) -> list[str]:
    ms = {row["label"]: row["ms"] for row in rows}

    def share(what: str, ours: str, *bounds: str) -> str:
        value = 100 * max(ms[bound] for bound in bounds) / ms[ours] if ours in ms else None
        return reporting.finding(what, value, " %")

    shares = [
        share("a staged round's speed beside the slower of the copies and the link", STAGED, COPIES, LINK),
        share("an NCCL round's speed beside a bare send and receive", NCCL, BARE),
        *(
            share(f"{name}: gossip's speed beside compute alone", f"{name}: {GOSSIP}", f"{name}: {ALONE}")
            for name in WORKLOADS
        ),
    ]
    lines = (
        [row["label"], f"{row['ms']:.1f}", f"{row['host_ms']:.1f}", row.get("route") or ""] for row in rows
    )
    return [
        f"A round mixes {options.parameters:,} float32 parameters. A step is the mean of {options.steps}, in "
        f"bf16 with AdamW, on {options.batch_size} images, or on 1,024 tokens for each 16 of them.",
        reporting.table(["work", "ms", "ms until the host returns", "route"], lines),
        "\n".join(shares),
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=60, help="timed steps of each kind (60)")
    parser.add_argument("--batch-size", type=int, default=32, help="images a rank; 16 count as a text (32)")
    parser.add_argument("--parameters", type=int, default=10**8, help="in a timed round (100 million)")
    parser.add_argument("--device", default="cuda", help="cuda:N puts both ranks on that GPU (cuda)")
    options = parser.parse_args()
    harness.check_choice([STAGED, NCCL, *WORKLOADS], options)
    if (
        not options.device.startswith("cuda")
        or min(options.steps, options.batch_size, options.parameters) < 1
    ):
        parser.error("--device must be cuda or cuda:N, and the counts at least 1")
    if not torch.cuda.is_available():
        print("There is no GPU here, so the GPU benchmark was not run.")
        return
    rows = harness.run(measure, options, ranks=2, one_host=True, device=options.device)
    count = "two" if options.device == "cuda" and torch.cuda.device_count() > 1 else "one"
    title = f"Two ranks on {count} {torch.cuda.get_device_name(options.device)}"
    reporting.publish("gpu_pair", title, paragraphs(rows, options), rows)


if __name__ == "__main__":
    main()
