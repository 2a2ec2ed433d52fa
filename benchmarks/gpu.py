"""A training step of ResNet-18 with two ranks on one GPU: gossip staged through the host, and DDP on gloo."""

import argparse
from collections.abc import Iterator

import torch

import harness
import reporting
from contenders import DDP, Contender, Gossip
from harness import Job, Row
from training_step import resnet18, step_ms

CONTENDERS = [
    Contender(),
    *(Gossip(bf16=bf16, overlap=overlap) for bf16 in (False, True) for overlap in (False, True)),
    *(DDP(fp16=fp16, bucket_mb=bucket_mb) for fp16 in (False, True) for bucket_mb in (25, 5)),
]


def measure(job: Job, options: argparse.Namespace) -> Iterator[Row]:
    for contender in harness.chosen(CONTENDERS, options):
        contender.start(resnet18().to(job.device))
        job.barrier()
        ms = step_ms(job, contender, options.steps, options.batch_size)
        contender.close()
        yield {**harness.describe(contender), "ms": ms}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--steps", type=int, default=50, help="timed steps of each contender (50)")
    parser.add_argument("--batch-size", type=int, default=128, help="32x32 images a rank (128)")
    parser.add_argument("--device", default="cuda:0", help="the device that both ranks use (cuda:0)")
    options = parser.parse_args()
    harness.check_contenders(CONTENDERS, options)
    on_gpu = options.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        print("There is no GPU here, so the GPU benchmark was not run.")
        return
    staged = {"DECENTSGD_STAGING": "1"}
    rows = harness.run(measure, options, ranks=2, one_host=True, device=options.device, env=staged)
    paragraphs = [
        f"Mean of {options.steps} steps, batch {options.batch_size}.",
        reporting.table(["contender", "ms a step"], ([row["label"], f"{row['ms']:.1f}"] for row in rows)),
    ]
    device = torch.cuda.get_device_name(options.device) if on_gpu else "CPU"
    title = f"A training step of ResNet-18, 2 ranks on one {device}, staged"
    reporting.publish("gpu", title, paragraphs, rows, reporting.bars(rows, "ms", "ms a step"))


if __name__ == "__main__":
    main()
