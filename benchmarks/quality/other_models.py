"""`traffic` in a loop of one's own, on other optimizers and models, beside DDP with and without Muon.

Ranks are virtual and all methods take the same batches. DDP is one model that adds up the ranks' gradients.
Results are kept under results/quality/: a second start does only what is missing, and several processes may
share the work.
"""

import argparse
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import decentsgd
from benchmarks.common.reporting import Row, publish, table
from benchmarks.quality import trials
from decentsgd import data, models
from decentsgd.muon import Muon


@dataclass(frozen=True)
class Work:
    """Under Muon, AdamW still trains all but the hidden matrices.

    Only the AdamW rates of `gpt` are known to be the best for DDP. Tune the others with `--rates`.
    """

    model: str
    dataset: str
    steps: int
    batch: int
    lr: float
    muon_lr: float = 0.02
    ranks: int = 8
    sgd: bool = False


_GPT = Work("gpt", "text-sample", 1000, 4, 0.003)
WORKS = {
    "speeches": _GPT,
    "library": Work("gpt", "library", 1000, 4, 0.004),
    "gpt-wide": Work("gpt-wide", "library", 300, 1, 0.001, 0.01),
    "2-ranks": replace(_GPT, ranks=2, batch=16),
    "32-ranks": replace(_GPT, ranks=32, batch=1),
    "recurrent": Work("benchmarks.quality.models:Recurrent", "text-sample", 500, 4, 0.02),
    "convolutional": Work(
        "benchmarks.quality.models:convolutional", "fashion-mnist", 1000, 32, 0.1, sgd=True
    ),
}
#: Gossip's arguments beside `traffic`. DDP has none.
METHODS = {
    "DDP": None,
    "decentsgd": {},
    "only the final average": {"budget": 0, "traffic": None, "overlap": False},
}
METHODS |= {f"{name}, Muon": METHODS[name] for name in ("DDP", "decentsgd")}


def optimizers_for(model: nn.Module, work: Work, muon: bool, rate: float) -> list[torch.optim.Optimizer]:
    matrices = [p for name, p in model.named_parameters() if p.ndim == 2 and "weight" in name]
    tables = {layer.weight for layer in model.modules() if isinstance(layer, nn.Embedding)}
    hidden = {p: None for p in matrices[:-1] if muon and p not in tables}
    rest = [p for p in model.parameters() if p not in hidden]
    if work.sgd:
        return [torch.optim.SGD(rest, rate * work.lr, momentum=0.9)]
    if not muon:
        return [torch.optim.AdamW(rest, rate * work.lr, fused=True)]
    # Steps as long as torch.optim.Muon's at this rate. That one takes bfloat16, which most CPUs emulate.
    muons = [Muon([p], rate * work.muon_lr * 5 / p.shape[1] ** 0.5, weight_decay=0.01) for p in hidden]
    return [torch.optim.AdamW(rest, work.lr, fused=True), *muons]


def loss_of(model: nn.Module, batch: Sequence[torch.Tensor], device: str) -> torch.Tensor:
    inputs, targets = (each.to(device) for each in batch)
    return cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def train(trial: Row, options: argparse.Namespace) -> Row:
    work, arguments, seed = WORKS[trial["work"]], METHODS[trial["method"]], trial["seed"]
    if work.sgd:
        loaded = data.load(work.dataset, options.data_root)
    else:
        loaded = data.load_text(trials.library_text() if work.dataset == "library" else work.dataset, 64)
    order = np.random.default_rng(seed).integers(len(loaded.train), size=(work.steps, work.ranks, work.batch))

    def program(world: decentsgd.World) -> Row:
        torch.manual_seed(seed)
        model = models.build(work.model, loaded.shape, loaded.classes).to(options.device)
        optimizers = optimizers_for(model, work, "Muon" in trial["method"], trial["rate"])
        after = [
            *optimizers,
            *(torch.optim.lr_scheduler.CosineAnnealingLR(o, work.steps) for o in optimizers),
        ]
        if arguments is not None:
            given = {"traffic": trial["traffic"], "overlap": True, "optimizer": optimizers} | arguments
            after.append(gossip := decentsgd.Gossip(model, **given))
        for t, batches in enumerate(order):
            own = [world.rank] if arguments is not None else range(work.ranks)
            seeds = [(seed * work.steps + t) * work.ranks + rank for rank in own]
            served = list(loaded.train.batches(batches[own], seeds=seeds))
            if loaded.is_text:  # without BatchNorm, one large batch gives the same gradient sooner
                served = [[torch.cat(parts) for parts in zip(*served, strict=True)]]
            model.zero_grad()
            for batch in served:
                (loss_of(model, batch, options.device) / len(served)).backward()
            for each in after:
                each.step()
        share = 1.0
        if arguments is not None:
            values = sum(p.numel() for p in model.parameters())
            share = gossip.bytes_sent / (8 * (work.ranks - 1) / work.ranks * values * work.steps)
            gossip.average()
        if world.rank:
            return {"share": share}
        parts = np.array_split(np.arange(len(loaded.test)), 40)
        with torch.no_grad():
            losses = [
                loss_of(model.eval(), batch, options.device).item() for batch in loaded.test.batches(parts)
            ]
        return {"test_loss": np.average(losses, weights=[len(part) for part in parts]), "share": share}

    found = decentsgd.simulate(program, 1 if arguments is None else work.ranks)
    return found[0] | {"share": max(row["share"] for row in found)}


def main() -> None:
    options = trials.parser_for(__doc__, WORKS, METHODS).parse_args()
    torch.set_flush_denormal(True)  # the momentum of dead units would otherwise take most of the time
    every = itertools.product(options.seeds, options.works, options.traffic, options.methods, options.rates)
    for seed, work, traffic, method, rate in () if options.report else every:
        if not (WORKS[work].sgd and "Muon" in method):
            traffic = traffic if method.startswith("decentsgd") else None
            trial = {"work": work, "method": method, "traffic": traffic, "seed": seed, "rate": rate}
            trials.complete(
                "other_models", trial | {"settings": repr(WORKS[work])}, partial(train, trial, options)
            )
    rows = [
        row for row in trials.kept_rows("other_models") if row["settings"] == repr(WORKS.get(row["work"]))
    ]
    rows = [row for row in rows if row["seed"] in options.seeds and row["rate"] == 1]
    works = [name for name in WORKS if trials.having(rows, work=name)]
    lines = [
        [
            method + f", traffic {traffic}" * bool(traffic),
            *(
                trials.cell(trials.having(rows, method=method, traffic=traffic, work=w), "test_loss")
                for w in works
            ),
        ]
        for method in METHODS
        for traffic in sorted({row["traffic"] for row in trials.having(rows, method=method)}, reverse=True)
    ]
    publish("other-models", "Test loss on other models", [trials.LEGEND, table(["", *works], lines)], rows)


if __name__ == "__main__":
    main()
