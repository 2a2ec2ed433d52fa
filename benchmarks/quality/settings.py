"""The works on which methods are compared at equal bytes, and each method's best settings, as `train` flags.

The settings were found on seeds from 100 up; a method that is not listed runs at DDP's rate.
decentsgd gets none: only the rate that was best for DDP.
"""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class Work:
    title: str
    flags: str
    measure: str
    lr: float  # the best for DDP
    batch: int
    ranks: int = 8


_IMAGE_FLAGS = (
    "--dataset fashion-mnist --momentum 0.9 --steps 1400 --model benchmarks.quality.models:small_mlp"
)
_SKEWED = f"{_IMAGE_FLAGS} --split dirichlet:0.1"
_TEXT = "--task language --model gpt --optimizer adamw --weight-decay 0.01"
_IMAGES = Work("skewed images, test accuracy in %", _SKEWED, "test_acc", 0.06, 32)
WORKS = {
    "images": _IMAGES,
    "speeches": Work("speeches, test loss", f"{_TEXT} --steps 1000", "test_loss", 0.003, 4),
    "library": Work(
        "Python's library, test loss", f"{_TEXT} --dataset {{library}} --steps 2000", "test_loss", 0.004, 4
    ),
    "iid": replace(_IMAGES, title="IID images, test accuracy in %", flags=_IMAGE_FLAGS),
}
for _ranks, _steps in (2, 1400), (32, 400), (128, 200):
    _flags = _SKEWED.replace("1400", str(_steps))
    WORKS[f"{_ranks}-ranks"] = Work(f"skewed images, {_ranks} ranks", _flags, "test_acc", 0.06, 32, _ranks)

DDP, OURS = "DDP", "decentsgd"
METHODS = {
    DDP: "--algorithm allreduce",
    OURS: "--overlap",
    "decentsgd, blocking": "",
    "decentsgd, gossip": "--overlap --algorithm mix",
    "plain bf16 gossip": "--schedule one-peer --wire bf16",
    "local SGD": "--algorithm local-sgd",
    "DiLoCo": "--algorithm diloco",
    "4-bit DiLoCo": "--algorithm diloco --algorithm-option bits=4",
    "SparseLoCo": "--algorithm sparseloco",
    "PowerSGD": "--algorithm powersgd",
}
ON_COMPLETE_GRAPH = tuple(METHODS)
_STREAMED = ", streamed"
for _peer in ("4-bit DiLoCo", "SparseLoCo", "PowerSGD"):
    METHODS[_peer + _STREAMED] = f"{METHODS[_peer]} --overlap"
for _graph in ("ring", "graph0"):
    METHODS[f"gossip on {_graph}"] = f"--overlap --graph {_graph}"
    METHODS[f"tree on {_graph}"] = f"--overlap --algorithm mean --algorithm-option graph={_graph}"

#: By work and method: a factor on DDP's rate and the method's options, at a traffic of 0.01 and of 0.0025.
Setting = tuple[float, dict[str, Any]]
_BEST: dict[str, dict[str, list[Setting]]] = {
    "images": {
        "plain bf16 gossip": [(0.5, {}), (0.4, {})],
        "local SGD": [(0.5, {}), (0.4, {})],
        "DiLoCo": [(0.357, {"lr": 0.7, "momentum": 0.75}), (0.6, {"lr": 0.7, "momentum": 0.6})],
        "4-bit DiLoCo": [(0.3, {"lr": 0.7, "momentum": 0.85}), (0.286, {"lr": 0.7, "momentum": 0.8})],
        "SparseLoCo": [(0.5, {"period": period, "lr": 2, "beta": 0.99}) for period in (4, 16)],
        "PowerSGD": [
            (0.3, {"rank": 6, "lr": 0.7, "momentum": 0.85}),
            (0.286, {"rank": 8, "lr": 0.7, "momentum": 0.8}),
        ],
    },
    "speeches": {
        "DiLoCo": [(4 / 3, {"lr": 0.9, "momentum": 0.5})] * 2,
        "4-bit DiLoCo": [(4 / 3, {"lr": 0.9, "momentum": mu, "warmup": 500}) for mu in (0.8, 0.7)],
        "SparseLoCo": [(4 / 3, {"period": period, "lr": 1.6, "beta": 0.95}) for period in (8, 16)],
        "PowerSGD": [(4 / 3, {"rank": 4})] * 2,
    },
}
_BEST["library"] = {method: [(1, own) for _, own in both] for method, both in _BEST["speeches"].items()}


def setting(work: str, method: str, traffic: float) -> Setting:
    """The one that was tuned at the nearer share."""
    return _BEST.get(work, _BEST["images"]).get(method.removesuffix(_STREAMED), [(1, {})] * 2)[
        traffic < 0.005
    ]


def flags_for(name: str, method: str, traffic: float, rate: float = 1.0) -> str:
    work, (factor, options) = WORKS[name], setting(name, method, traffic)
    ranks, batch, spending = work.ranks, work.batch, f"--traffic {traffic:g}"
    if method == DDP:  # which virtual ranks cannot run; one rank with all the batches takes the same steps
        ranks, batch, spending = 1, batch * ranks, ""
    elif "bf16" in METHODS[method]:  # a round is half a model, and a ring all-reduce 2 (n - 1) / n models
        spending = f"--budget {traffic * 4 * (ranks - 1) / ranks:.4g}"
    own = " ".join(f"--algorithm-option {key}={value}" for key, value in options.items())
    run = f"--virtual {ranks} --batch-size {batch} --lr {work.lr * factor * rate:.4g} --lr-schedule cosine"
    return " ".join(filter(None, [work.flags, run, METHODS[method], spending, own]))
