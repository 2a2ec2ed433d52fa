"""Are the profiler's measurements right, and are its plans any good?

    python -m benchmarks.planning.profiler [network] [layers] [steps] [stages]

network  the limit of two hosts at 100 Mbit/s and 1 Gbit/s, and how long the command takes to find it
layers   the layer times added up, against steps timed here
steps    ResNet-18 on two hosts at 1 Gbit/s: predicted and measured step times, and the choice of buckets
stages   ResNet-50 in 4 stages: the slowest stage under planned cuts, and cuts by layers or parameters

`network` and `steps` need root and Open MPI (see common/hosts.py).
"""

import argparse
import copy
import json
import sys
import tempfile
import time
from collections import defaultdict
from functools import cache
from itertools import accumulate, pairwise
from pathlib import Path
from statistics import median

from benchmarks.common.hosts import Hosts, unavailable
from benchmarks.common.reporting import RESULTS, publish, table

SHAPE, CLASSES = (3, 32, 32), 10
PROFILE = ["-m", "decentsgd.profile", "--model", "resnet18", "--dataset", "cifar10", "--device", "cpu"]
COLUMNS = ("what", "found", "against", "ratio")
RATES = {"100mbit": 100e6 / 8, "1gbit": 1e9 / 8}


def row(what, found, against="", ratio=None):
    return dict(zip(COLUMNS, (what, found, against, "" if ratio is None else f"{ratio:.3f}"), strict=True))


def beside(what, found_s, against_s):
    return row(what, ms(found_s), ms(against_s), found_s / against_s)


def ms(seconds):
    return f"{1000 * seconds:.1f} ms"


def run_on(hosts, arguments):
    done = hosts.run(arguments, timeout=600)
    if done.returncode:
        sys.exit(f"the job failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@cache
def profile_at(rate, batch_size):
    """Run the command on two hosts. Returns the plan's path and the seconds it took, launch included."""
    path = RESULTS / f"planning-{rate}.json"
    with Hosts(2, rate=rate) as hosts:
        start = time.perf_counter()
        flags = ["--batch-size", batch_size, "--out", path, "--plot", path.with_suffix(".png")]
        path.with_suffix(".txt").write_text(run_on(hosts, [*PROFILE, *flags]))
        seconds = time.perf_counter() - start
        if min(hosts.bytes_sent()) < 2**24:
            sys.exit("the traffic bypassed the limited links")
    return path, seconds


def setting(name, batch_size):
    import torch

    from decentsgd import models

    torch.manual_seed(0)
    torch.set_num_threads(1)
    return (
        models.build(name, SHAPE, CLASSES),
        torch.randn(batch_size, *SHAPE),
        torch.randint(CLASSES, (batch_size,)),
    )


def backward(model, x, y):
    from torch.nn.functional import cross_entropy

    model.zero_grad()
    cross_entropy(model(x), y).backward()


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def network(options):
    for rate, limit in RATES.items():
        path, seconds = profile_at(rate, options.batch_size)
        for kind in ("exchange", "allreduce"):
            found = json.loads(path.read_text())["network"][kind]["bandwidth_bytes_per_s"]
            cells = f"{found / 1e6:.2f} MB/s", f"{limit / 1e6:.2f} MB/s", found / limit
            yield row(f"{rate}: {kind} bandwidth / limit", *cells)
        yield row(f"{rate}: the whole command", f"{seconds:.0f} s")


def layers(options):
    from decentsgd.profiling import profile_layers

    for name in ("lenet", "mlp", "res", "VGG", "resnet18", "resnet50"):
        model, x, y = setting(name, options.batch_size)
        sums, steps = [], []
        for _ in range(5):  # in turns, so that a change of the machine's speed reaches both
            profile = profile_layers(model, x, y)
            sums.append(profile.layer_sum_s)
            steps += [timed(backward, model, x, y) for _ in range(max(3, int(1 / profile.step_s)))]
        yield beside(f"{name}: layer sum / unprofiled step", median(sums), median(steps))


def steps(options):
    path, _ = profile_at("1gbit", options.batch_size)
    with Hosts(2, rate="1gbit") as hosts, tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "steps.json"
        flags = ["--batch-size", options.batch_size, "--repeats", options.repeats]
        run_on(hosts, ["-m", __spec__.name, *flags, "--worker", path, out])
        measured, plan = json.loads(out.read_text()), json.loads(path.read_text())
    gossip = plan["gossip"]
    for name, label, predicted in (
        ("alone", "compute alone", plan["model"]["step_s"] + plan["model"]["optimizer_s"]),
        ("planned", "DDP", plan["ddp"]["step_s"]),
        ("blocking", "blocking gossip", gossip["blocking_step_s"]),
        ("overlapped", "overlapped gossip", gossip["overlapped_step_s"]),
        ("budget", f"overlapped gossip at budget {gossip['budget']}", gossip["budget_step_s"]),
    ):
        if name in measured:
            yield beside(f"{label}: predicted / measured", predicted, measured[name])
    for rival in ("one bucket", "one a layer", "DDP's default"):
        yield beside(f"buckets: planned / {rival}", measured["planned"], measured[rival])


def time_steps(plan_path, out, batch_size, repeats):
    """One rank of `steps`. The DDP contenders take turns, so that a change of load reaches all of them."""
    import torch
    from torch.nn.parallel import DistributedDataParallel

    import decentsgd
    from decentsgd.comm.torch_dist.process_group import close_group, open_group
    from decentsgd.profiling import load_plan

    world = decentsgd.init(device="cpu")
    model, x, y = setting("resnet18", batch_size)
    plan = load_plan(plan_path, model)

    def trainer(module, after=lambda: None):
        optimizer = torch.optim.SGD(module.parameters(), lr=1e-3, momentum=0.9)
        return lambda: (backward(module, x, y), optimizer.step(), after())

    # A layer here is a module that holds parameters: a convolution, a BatchNorm, a linear map.
    layer_mb = defaultdict(float)
    for gradient in plan.model.gradients:
        layer_mb[gradient.name.rpartition(".")[0]] += gradient.size_bytes / 2**20
    group = open_group(world.group, "gloo", timeout=600, device=world.device)
    contenders = {
        name: trainer(DistributedDataParallel(copy.deepcopy(model), process_group=group, **options))
        for name, options in {
            "planned": plan.ddp_options(),
            "one bucket": {"bucket_cap_mb": 1024},
            "one a layer": {"bucket_cap_mb_list": list(layer_mb.values())},
            "DDP's default": {},
        }.items()
    }
    contenders["alone"] = trainer(model)  # shows how far the machine's speed has moved since the profile
    samples = defaultdict(list)
    for _ in range(2 + repeats):  # DDP settles on its buckets in the second step
        for name, step in contenders.items():
            world.comm.Barrier()
            samples[name].append(timed(step))
    measured = {name: median(times[2:]) for name, times in samples.items()}
    contenders.clear()
    close_group(group)

    runs = {"blocking": {}, "overlapped": {"overlap": True}}
    if plan.budget < 1:
        runs["budget"] = {"overlap": True, "budget": plan.budget}
    for name, options in runs.items():
        with decentsgd.Gossip(model, piece_bytes=plan.piece_bytes, **options) as gossip:
            step = trainer(model, gossip.step)
            warm_up, count = 2, round(repeats / options.get("budget", 1))
            measured[name] = sum([timed(step) for _ in range(warm_up + count)][warm_up:]) / count
    if world.rank == 0:
        Path(out).write_text(json.dumps(measured))


def stages(options):
    import torch

    from decentsgd.cuts import best_cuts
    from decentsgd.profiling import partition, profile_layers

    model, x, y = setting("resnet50", options.batch_size)
    balances = {
        "planned": partition(profile_layers(model, x, y)).balance(4),
        "layer count": [len(part) for part in torch.arange(len(model)).tensor_split(4)],
        "parameter count": best_cuts([sum(p.numel() for p in layer.parameters()) for layer in model], 4),
    }
    with torch.no_grad():
        activations = list(accumulate(model, lambda value, layer: layer(value.clone()), initial=x))

    def run_stage(begin, end):
        output = model[begin:end](activations[begin].detach().requires_grad_(begin > 0).clone())
        output.backward(torch.ones_like(output))

    spans = {name: list(pairwise(accumulate(balance, initial=0))) for name, balance in balances.items()}
    samples = {span: [] for each in spans.values() for span in each}
    for _ in range(options.repeats):
        for span, times in samples.items():
            model.zero_grad()
            times.append(timed(run_stage, *span))
    slowest = {name: max(median(samples[span]) for span in each) for name, each in spans.items()}
    for rival in ("layer count", "parameter count"):
        what = f"slowest stage: planned {balances['planned']} / by {rival} {balances[rival]}"
        yield beside(what, slowest["planned"], slowest[rival])


PARTS = {"network": network, "layers": layers, "steps": steps, "stages": stages}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all four")
    parser.add_argument("--batch-size", type=int, default=8, help="default: 8")
    parser.add_argument("--repeats", type=int, default=9, help="timed steps for each contender (default: 9)")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return time_steps(*options.worker, options.batch_size, options.repeats)
    parts = options.parts or list(PARTS)
    if unknown := [part for part in parts if part not in PARTS]:
        parser.error(f"unknown part {unknown[0]}; choose from {', '.join(PARTS)}")
    if {"network", "steps"} & set(parts) and (reason := unavailable()):
        parser.error(reason)
    RESULTS.mkdir(exist_ok=True)
    for part in parts:
        rows = list(PARTS[part](options))
        publish(
            f"planning-{part}",
            f"Planning: {part}, batch {options.batch_size}",
            [table(COLUMNS, map(dict.values, rows))],
            rows,
        )


if __name__ == "__main__":
    main()
