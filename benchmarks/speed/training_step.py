"""A training step of ResNet-18 on 32x32 images, batch 16, on two hosts. Most families get two settings."""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch
import torchvision

from benchmarks.common import harness, reporting
from benchmarks.common.contenders import DDP, Contender, DecentDP, Gossip, PowerSGD, Traffic
from benchmarks.common.diloco_peers import TorchftDiLoCo
from benchmarks.common.harness import Job, Row
from benchmarks.common.hosts import interface_bytes

CONTENDERS = [
    Contender(),
    Traffic(0.01, overlap=True),
    TorchftDiLoCo(period=100, lr=0.7, momentum=0.9),  # the same bytes, since it sends float32
    *(
        Gossip(bf16=bf16, overlap=overlap, piece_kb=piece_kb)
        for bf16 in (False, True)
        for overlap in (False, True)
        for piece_kb in (None, 4096)
    ),
    *(DDP(fp16=fp16, bucket_mb=bucket_mb) for fp16 in (False, True) for bucket_mb in (25, 5)),
    *(PowerSGD(rank=rank) for rank in (1, 4)),
    *(DecentDP(bucket_mb=bucket_mb) for bucket_mb in (25, 5)),
]
WARM_UP = 3  # DDP rebuilds its buckets after one step, and PowerSGD compresses from its third


def resnet18() -> torch.nn.Module:
    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=10)


def step_ms(job: Job, contender: Contender, steps: int, batch_size: int) -> float:
    """The mean step on the slower rank. Nothing is drained at either end, so it is the steady rate."""

    def clock() -> float:
        if job.device.type == "cuda":
            torch.cuda.current_stream(job.device).synchronize()
        return time.perf_counter()

    generator = torch.Generator().manual_seed(job.rank)
    images = torch.randn(WARM_UP + steps, batch_size, 3, 32, 32, generator=generator).to(job.device)
    labels = torch.randint(10, images.shape[:2], generator=generator).to(job.device)
    for index in range(WARM_UP):
        contender.step(images[index], labels[index])
    start = clock()
    for index in range(WARM_UP, WARM_UP + steps):
        contender.step(images[index], labels[index])
    seconds = clock() - start
    contender.settle()
    return 1e3 * max(job.gather(seconds)) / steps


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    times: dict[Contender, list[float]] = {contender: [] for contender in harness.chosen(CONTENDERS, options)}
    for _ in range(options.rounds):  # in turns, so that one slow spell decides nothing
        for contender, samples in times.items():
            period = getattr(contender, "period", 1)  # whole periods, or its rare exchange would be missed
            timed = -(-options.steps // period) * period
            steps = WARM_UP + timed
            contender.start(resnet18())
            job.barrier()
            counter = interface_bytes()
            samples.append(step_ms(job, contender, timed, batch_size=16))
            sent = job.traffic_since(counter)
            job.check_traffic(contender, steps, sent)
            contender.close()
            if len(samples) == options.rounds:
                ms = statistics.median(samples)
                yield {**harness.describe(contender), "ms": ms, "mb": sent / steps / 1e6}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=10, help="timed steps of each contender (10)")
    parser.add_argument("--rounds", type=int, default=3, help="turns of each contender (3)")
    parser.add_argument("--rate", default="1gbit", help="of each link, as tc writes it (1gbit)")
    options = parser.parse_args()
    harness.check_contenders(CONTENDERS, options)
    rows = harness.run(measure, options, ranks=2, rate=options.rate)

    def speed(ours: str, peer: str) -> float | None:
        return reporting.ratio(reporting.least(rows, "ms", peer), reporting.least(rows, "ms", ours))

    fp32, bf16 = "gossip overlapped", "gossip bf16 overlapped"
    findings = [
        reporting.finding(
            "`traffic=0.01` overlapped, time over compute alone",
            speed("compute alone", "traffic 0.01 overlapped"),
        ),
        reporting.finding(
            "Its speed over torchft's DiLoCo", speed("traffic 0.01 overlapped", "torchft DiLoCo")
        ),
        reporting.finding("Overlapped, speed over Decent-DP's", speed(fp32, "Decent-DP")),
        reporting.finding("With bf16, speed over Decent-DP's", speed(bf16, "Decent-DP")),
        reporting.finding("With bf16, speed over DDP's", speed(bf16, "DDP")),
    ]
    paragraphs = [
        f"Mean of {options.steps} steps after {WARM_UP} to warm up; the median of {options.rounds} turns. "
        "DiLoCo is timed over whole periods. "
        "Bytes are the interface's count for a rank, with the warm-up, in which PowerSGD sends two whole "
        "gradients. Ratios compare each family's best setting.",
        reporting.table(
            ["contender", "ms a step", "MB a step"],
            ([row["label"], f"{row['ms']:.0f}", f"{row['mb']:.1f}"] for row in rows),
        ),
        "\n".join(findings),
    ]
    title = f"A training step of ResNet-18, 2 hosts at {options.rate}"
    reporting.publish("training_step", title, paragraphs, rows, reporting.bars(rows, "ms", "ms a step"))


if __name__ == "__main__":
    main()
