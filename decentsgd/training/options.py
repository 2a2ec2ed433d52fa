"""The options of `train`: their defaults, their help, and the checks that need neither torch nor MPI."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from decentsgd.errors import InputError
from decentsgd.training import values

RULES = ("mix", "leader", "choco")
BASELINES = ("allreduce", "ring-allreduce", "ps", "ddp")
SCHEDULES = ("fixed", "matcha", "one-peer", "planned")


def _flag(default: Any, metavar: str, read: Callable[[str], Any], text: str, **argparse: Any) -> Any:
    """A field that is also a flag. `read` turns the flag's text into the value, or raises ValueError."""
    return dataclasses.field(
        default=default, metadata={"metavar": metavar, "type": read, "help": text, **argparse}
    )


def _switch(text: str) -> Any:
    return dataclasses.field(default=False, metadata={"action": "store_true", "help": text})


def _algorithm(word: str) -> str:
    if word.lower() in SCHEDULES:
        raise ValueError(f"{word} is a schedule; use --schedule {word.lower()}")
    return values.name_or_factory(RULES + BASELINES)(word)


# The first option of each section of --help.
SECTIONS = {
    "graph": "communication",
    "model": "model and data",
    "optimizer": "optimization",
    "stages": "pipeline",
    "out": "the run",
}


@dataclass(frozen=True)
class Options:
    """What a run was asked to do. The field `a_b` is the flag `--a-b`."""

    graph: str = _flag("complete", "NAME|FILE", values.text, "who may talk: a built-in graph or a graph file")
    schedule: str | None = _flag(
        None,
        "NAME",
        values.name_or_factory(SCHEDULES),
        f"who talks in each step: {', '.join(SCHEDULES)} or package.module:factory "
        "(default: one-peer on a complete graph, otherwise planned)",
    )
    budget: float = _flag(1.0, "B", values.fraction, "fraction of the schedule's full traffic, in (0, 1]")
    rotate: int = _flag(1, "N", values.count, "cycle, step by step, through N relabelled copies of the graph")
    algorithm: str = _flag(
        "mix",
        "NAME",
        _algorithm,
        f"a gossip rule ({', '.join(RULES)}, package.module:factory) "
        f"or a centralized baseline ({', '.join(BASELINES)})",
    )
    algorithm_option: tuple[tuple[str, Any], ...] = _flag(
        (), "KEY=VALUE", values.assignment, "an option of the rule, as in compressor=sign", action="append"
    )
    leader_every: int = _flag(
        1, "K", values.count, "give the rule the loss on every K-th step of an epoch, and on its last"
    )
    overlap: bool = _switch("exchange in the background, during the next step's compute")
    wire: str = _flag("fp32", "TYPE", values.choice("fp32", "bf16", "fp16"), "what travels: fp32, bf16, fp16")
    average_every: int | None = _flag(None, "H", values.count, "take the exact global mean every H steps")

    model: str = _flag("lenet", "NAME", values.model, "a built-in model or package.module:factory")
    classes: int | None = _flag(None, "N", values.count, "outputs of the model (default: the data's classes)")
    dataset: str = _flag(
        "fashion-sample", "NAME", values.dataset, "a built-in data set or package.module:factory"
    )
    data_root: str = _flag("data", "DIR", values.text, "where data sets are read from and downloaded to")
    split: str = _flag("iid", "KIND", values.split, "how data is dealt to ranks: iid, dirichlet:ALPHA, major")
    workers: int = _flag(0, "N", values.natural, "loader processes a rank, for data that is not in memory")

    optimizer: str = _flag(
        "sgd", "NAME", values.choice("sgd", "adam", "adamw", "qgm"), "sgd, adam, adamw or qgm"
    )
    lr: float = _flag(0.03, "LR", values.positive, "learning rate; 0.001 by default for adam and adamw")
    momentum: float = _flag(0.9, "M", values.below_one, "momentum of sgd and qgm")
    nesterov: bool = _switch("Nesterov momentum")
    weight_decay: float = _flag(0.0, "W", values.not_negative, "weight decay")
    batch_size: int = _flag(16, "N", values.count, "examples in one rank's (or one pipeline's) batch")
    accumulate: int = _flag(1, "N", values.count, "batches whose gradients make one step")
    epochs: int = _flag(10, "N", values.count, "passes over the training set")
    lr_schedule: str = _flag(
        "constant", "NAME", values.choice("constant", "step", "cosine"), "constant, step or cosine"
    )
    lr_milestones: tuple[int, ...] = _flag(
        (100, 150), "E,E", values.counts, "epochs after which the step schedule divides the rate by 10"
    )
    warmup_epochs: float = _flag(0.0, "E", values.not_negative, "epochs over which the rate rises to --lr")
    warmup_from: float = _flag(0.0, "LR", values.not_negative, "the rate that the warm-up rises from")
    clip_norm: float | None = _flag(None, "NORM", values.positive, "clip the gradient to this norm")
    amp: str | None = _flag(
        None,
        "TYPE",
        values.choice("bf16", "fp16"),
        "mixed precision: bf16 (also when no type is given), or fp16 with loss scaling",
        nargs="?",
        const="bf16",
    )
    seed: int = _flag(0, "N", values.seed, "fixes the model, the batches, the graph and the schedule")

    stages: int = _flag(1, "K", values.count, "cut the model into K stages; ranks = replicas x stages")
    microbatches: int = _flag(4, "M", values.count, "pieces that a batch passes through the stages in")
    pipeline_schedule: str = _flag("1f1b", "NAME", values.choice("1f1b", "gpipe"), "1f1b or gpipe")
    balance: tuple[int, ...] | None = _flag(
        None, "N,N", values.counts, "layers in each stage (default: from --plan, or balanced automatically)"
    )

    out: str | None = _flag(None, "DIR", values.text, "the run's folder (default: a new one under runs/)")
    resume: bool = _switch("continue from the newest checkpoint in --out, or start afresh if it has none")
    checkpoint_every: int | None = _flag(None, "STEPS", values.count, "also save every STEPS steps")
    tensorboard: bool = _switch("also write TensorBoard logs")
    plan: str | None = _flag(None, "FILE", values.text, "a plan written by python -m decentsgd.profile")
    device: str | None = _flag(
        None, "DEVICE", values.device, "cpu, cuda or cuda:N (default: a GPU by local rank, if there is one)"
    )
    backend: str | None = _flag(
        None,
        "NAME",
        values.choice("mpi", "gloo", "nccl"),
        "mpi, gloo or nccl: what carries ddp (default: gloo or nccl) or a pipeline (default: mpi)",
    )
    timeout: float = _flag(600.0, "SECONDS", values.positive, "how long to wait for a silent rank")
    survive: bool = _switch("carry on when a rank dies; needs Open MPI's mpirun --with-ft ulfm")

    # The options that were asked for, as opposed to left at a default.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @classmethod
    def resolve(cls, given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
        """Check what was `given`, and fill in the rest from `defaults` and then from the fields' own."""
        chosen = {**defaults, **given}
        if chosen.get("optimizer") in ("adam", "adamw") and "lr" not in given:
            chosen["lr"] = 0.001
        chosen["algorithm_option"] = tuple(sorted(dict(chosen.get("algorithm_option", ())).items()))
        options = cls(**chosen, given=frozenset(given))
        for name, reason in options.without_effect().items():
            if name in given:
                raise InputError(f"{flag(name)} has no effect {reason}; leave it out")
        options._check_combinations()
        return options

    @property
    def gossips(self) -> bool:
        return self.algorithm not in BASELINES

    @property
    def patience(self) -> float:
        """The timeout for downloads and large files, which keep a rank busy for far longer than a step."""
        return max(self.timeout, 3600.0)

    def without_effect(self) -> dict[str, str]:
        """The options that this combination does not use, each with the reason."""
        algorithm = f"with --algorithm {self.algorithm}"
        gossip = "graph schedule budget rotate algorithm_option leader_every overlap wire average_every"
        whole = self.stages == 1
        cases = [
            (self.algorithm in ("mix", "choco"), "leader_every", f"{algorithm}, which uses no loss"),
            (self.graph == "complete", "rotate", "on the complete graph, whose copies are all the same"),
            (not self.gossips, gossip, f"{algorithm}, which does not gossip"),
            ("adam" in self.optimizer, "momentum nesterov", f"with --optimizer {self.optimizer}"),
            (self.momentum == 0, "nesterov", "with --momentum 0"),
            (self.lr_schedule != "step", "lr_milestones", "without --lr-schedule step"),
            (self.warmup_epochs == 0, "warmup_from", "without --warmup-epochs"),
            (whole, "microbatches pipeline_schedule balance", "without --stages of 2 or more"),
            (whole and self.algorithm != "ddp", "backend", "without --stages or --algorithm ddp"),
            (whole and not self.gossips and self.algorithm != "ddp", "plan", f"{algorithm} and no --stages"),
        ]
        return {name: reason for applies, names, reason in cases if applies for name in names.split()}

    def _check_combinations(self) -> None:
        staged = self.stages > 1
        if self.resume and self.out is None:
            raise InputError("--resume needs --out, the folder of the run to continue")
        if staged and self.algorithm in ("ps", "ddp"):
            raise InputError(
                f"--algorithm {self.algorithm} cannot be cut into --stages; use allreduce or a gossip rule"
            )
        if self.survive and staged:
            raise InputError("--survive cannot go with --stages: a pipeline needs every one of its stages")
        if self.survive and self.algorithm in ("ring-allreduce", "ps", "ddp"):
            raise InputError(
                f"--survive cannot go with --algorithm {self.algorithm}, which needs every rank in every "
                "step; use allreduce or a gossip rule"
            )
        if self.balance is not None and len(self.balance) != self.stages:
            raise InputError(f"--balance lists {len(self.balance)} stages but --stages is {self.stages}")
        if self.warmup_epochs and self.warmup_from >= self.lr:
            raise InputError(f"--warmup-from {self.warmup_from} must be below --lr {self.lr}")

    def record(self) -> dict[str, Any]:
        """The options as JSON values. Those that this combination does not use are None."""
        unused = self.without_effect()
        record = {field.name: getattr(self, field.name) for field in FLAGS}
        record["algorithm_option"] = dict(self.algorithm_option)
        return {
            name: None if name in unused else list(value) if isinstance(value, tuple) else value
            for name, value in record.items()
        }


FLAGS = [field for field in dataclasses.fields(Options) if field.metadata]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
