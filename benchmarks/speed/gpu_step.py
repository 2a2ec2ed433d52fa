"""What `gossip.step()` costs one of 8 ranks on a GPU, at traffic=0.01 and overlapped, without the wire.

The rank is alone on the GPU, and its peers are absent. Each figure is printed as soon as it is known.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.autograd import DeviceType

from benchmarks.common import reporting
from benchmarks.common.harness import Row
from benchmarks.speed.lone_rank import GPTS, lone_gossip, tied_gpt
from benchmarks.speed.step_cost import WARM_UP, growth, ready_to_step

SIZES = {"cuda": ("124M", "1.2B"), "cpu": ("0.7M", "7M")}
_ROUNDS = 2


def drain(device: torch.device) -> float:
    """The time at which all streams are idle."""
    getattr(torch, device.type).synchronize()
    return time.perf_counter()


def mean_ms(work: Callable[[], object], steps: int, device: torch.device) -> float:
    start = drain(device)
    for _ in range(steps):
        work()
    return 1e3 * (drain(device) - start) / steps


def step_row(size: str, steps: int, device: torch.device) -> Row:
    """Each `gossip.step()` starts on an idle GPU and is timed to its last kernel, so nothing hides it."""
    with device:
        model, optimizer = ready_to_step(size)
    adamw = min(mean_ms(optimizer.step, steps, device) for _ in range(_ROUNDS))
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    before, host, whole = torch.cuda.memory_allocated(), list[float](), list[float]()
    with lone_gossip(model, optimizer) as gossip:
        for _ in range(WARM_UP + steps):
            optimizer.step()
            start = drain(device)
            gossip.step()
            host.append(time.perf_counter() - start)
            whole.append(drain(device) - start)
        row = {
            "ms": 1e3 * sum(whole[WARM_UP:]) / steps,
            "host_ms": 1e3 * sum(host[WARM_UP:]) / steps,
            "adamw_ms": adamw,
            "mb": (torch.cuda.max_memory_allocated() - before) / 1e6 or None,
            "parameters": sum(parameter.numel() for parameter in model.parameters()),
        }
    return row


def training_row(size: str, steps: int, texts: int, device: torch.device) -> Row:
    _, _, vocabulary, context = GPTS[size]
    with device:
        inputs, targets = torch.randint(vocabulary, [2, texts, context])
        models = [tied_gpt(size) for _ in range(2)]
    optimizers = [torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True) for model in models]

    def train(which: int) -> None:
        optimizers[which].zero_grad()
        with torch.autocast(device.type, dtype=torch.bfloat16):
            loss = nn.functional.cross_entropy(models[which](inputs).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizers[which].step()

    with lone_gossip(models[1], optimizers[1]) as gossip:
        ways = {"alone_ms": lambda: train(0), "ms": lambda: (train(1), gossip.step())}
        counts = (WARM_UP, *[steps] * _ROUNDS)
        _, *rounds = ({key: mean_ms(way, count, device) for key, way in ways.items()} for count in counts)
    return {key: sum(each[key] for each in rounds) / _ROUNDS for key in ways}


def kernel_lines(size: str, steps: int, device: torch.device) -> Iterator[str]:
    """What the profiler sees of `gossip.step()`. The weights stand still, which changes no kernel."""
    with device:
        model, optimizer = ready_to_step(size)
    with lone_gossip(model, optimizer) as gossip:
        mean_ms(gossip.step, WARM_UP, device)
        with torch.profiler.profile() as profiler:
            mean_ms(gossip.step, steps, device)
    events = (each for each in profiler.key_averages() if not each.is_user_annotation)
    kernels = [each for each in events if each.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda each: -each.device_time_total)
    launches, busy = sum(each.count for each in kernels), sum(each.device_time_total for each in kernels)
    yield f"- {size}: {launches / steps:.1f} kernels and copies a step take {busy / steps / 1e3:.3f} ms"
    for each in kernels[:10]:
        yield f"  - {each.device_time_total / steps:.0f} µs in {each.count / steps:.1f} of `{each.key[:70]}`"


def findings(options: argparse.Namespace, rows: list[Row]) -> Iterator[str]:
    device, steps = torch.device(options.device), options.steps
    small, large = SIZES[device.type]

    def of_a_step(size: str) -> str:
        rows.append(row := {"label": size} | step_row(size, steps, device))
        return (
            f"- {size}: `gossip.step()` takes {row['ms']:.2f} ms, which is {row['ms'] / row['adamw_ms']:.2f} "
            f"fused AdamW steps of {row['adamw_ms']:.2f} ms. The host returns after {row['host_ms']:.2f} ms."
        ) + (f" Gossip adds {row['mb']:.0f} MB to the peak." if row["mb"] else "")

    yield of_a_step(small)
    rows.append(row := {"label": "training"} | training_row(small, steps, options.texts, device))
    yield (
        f"- {small}: a training step on {options.texts} texts in bf16 takes {row['ms']:.2f} ms, which is "
        f"{row['ms'] / row['alone_ms']:.3f} times the {row['alone_ms']:.2f} ms of compute alone."
    )
    yield of_a_step(large)
    yield from growth(rows[0], rows[-1])
    yield from kernel_lines(small, steps, device)  # last, because the profiler slows later launches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--steps", type=int, default=25, help="timed steps (25, which is four periods)")
    parser.add_argument("--texts", type=int, default=16, help="of 1,024 tokens in a training step (16)")
    parser.add_argument("--device", choices=SIZES, default="cuda", help="cpu rehearses it on small models")
    options = parser.parse_args()
    if min(options.steps, options.texts) < 1:
        parser.error("the counts must be at least 1")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU here; --device cpu rehearses the benchmark")
    rows, lines = list[Row](), []
    for line in findings(options, rows):
        print(line, flush=True)
        lines.append(line)
    name = torch.cuda.get_device_name() if options.device == "cuda" else "a CPU, as a rehearsal"
    reporting.publish("gpu_step", f"The cost of a step on {name}", ["\n".join(lines)], rows)


if __name__ == "__main__":
    main()
