"""The flags of `train`: their defaults and their help. Reading them needs neither torch nor MPI."""

from __future__ import annotations

import dataclasses
import enum
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from decentsgd.algorithms import RULES
from decentsgd.exchange.wires import WIRES
from decentsgd.graph_manager import SCHEDULES
from decentsgd.training.methods import BASELINES, gossips
from decentsgd.training.options import values
from decentsgd.training.options.goals import Goal
from decentsgd.training.tasks import TASKS


class Trait(enum.Flag):
    NONE = 0
    #: It may change when a run is resumed.
    FREE = enum.auto()
    #: It may also change when a run is resumed on another number of ranks.
    RESIZABLE = enum.auto()
    #: It may change when a run is resumed, which then goes on with each rank's model and optimizer.
    RETUNABLE = enum.auto()
    #: It may differ between the hosts of one job.
    LOCAL = enum.auto()
    #: It has no bearing on the results, so `report` does not tell runs apart by it.
    INCIDENTAL = enum.auto()
    #: Only gossip uses it.
    GOSSIP = enum.auto()


FREE, RESIZABLE, LOCAL, GOSSIP = Trait.FREE, Trait.RESIZABLE, Trait.LOCAL, Trait.GOSSIP
INCIDENTAL = Trait.INCIDENTAL | FREE
#: How gossip spends its bytes.
THRIFT = GOSSIP | Trait.RETUNABLE


def _flag(
    default: Any,
    metavar: str,
    read: Callable[[str], Any],
    text: str,
    traits: Trait = Trait.NONE,
    label: str | None = None,
    **argparse: Any,
) -> Any:
    """A field that is also a flag. `read` turns the flag's text into the value, or raises ValueError.

    `label` is what a value other than the default adds to the method's name, with {} for the value.
    """
    settings = {"metavar": metavar, "type": read, "help": text, **argparse}
    return dataclasses.field(
        default=default, metadata={"argparse": settings, "traits": traits, "label": label}
    )


def _switch(text: str, traits: Trait = Trait.NONE, label: str | None = None) -> Any:
    settings = {"action": "store_true", "help": text}
    return dataclasses.field(default=False, metadata={"argparse": settings, "traits": traits, "label": label})


def _algorithm(word: str) -> str:
    if word.lower() in SCHEDULES:
        raise ValueError(f"{word} is a schedule; use --schedule {word.lower()}")
    return values.name_or_factory([*RULES, *BASELINES])(word)


def _sites(word: str) -> str:
    try:
        return "host" if word.lower() == "host" else str(values.count(word))
    except ValueError:
        raise ValueError(f"expected a number of sites, or host, not {word!r}") from None


def _schedule(word: str) -> str:
    try:
        return values.name_or_factory(SCHEDULES)(word)
    except ValueError as error:
        if os.path.isfile(os.path.expanduser(word)):
            return word
        raise ValueError(f"{error}, and there is no such file of a mixing matrix") from None


# The first option of each section of --help.
SECTIONS = {
    "traffic": "communication",
    "task": "task, model and data",
    "optimizer": "optimization",
    "stages": "pipeline",
    "compute_ms": "modelled time, with --virtual",
    "out": "the run",
}


@dataclass(frozen=True)
class Flags:
    """The values of the flags. The field `a_b` is the flag `--a-b`."""

    traffic: float | None = _flag(
        None,
        "SHARE",
        values.traffic,
        "send at most this share of DDP's bytes, from 0.001 to 1; it runs the mean, or gossip if a graph "
        "or another of its options is given. Keep the --lr that suits DDP",
        Trait.RETUNABLE,
        "traffic {}",
    )
    # A graph file is compared by its content, so that it may move.
    graph: str = _flag(
        "complete", "NAME|FILE", values.text, "who may talk: a built-in graph or a graph file", GOSSIP | FREE
    )
    schedule: str | None = _flag(
        None,
        "NAME",
        _schedule,
        f"who talks in each step: {', '.join(SCHEDULES)}, a mixing matrix's file or package.module:factory "
        "(default: the rule's own, or else one-peer on a complete graph, otherwise planned)",
        GOSSIP | RESIZABLE,
    )
    comm_seconds: float | None = _flag(
        None,
        "SECONDS",
        values.positive,
        "the time that a step spends on exchanges, on average, by the bandwidth_mbit and latency_ms of the "
        "graph's edges; it implies --schedule link-aware",
        THRIFT,
        "{} s a step",
    )
    budget: float = _flag(
        1.0, "B", values.share, "fraction of the schedule's full traffic, from 0 to 1", THRIFT
    )
    rotate: int = _flag(
        1,
        "N",
        values.count,
        "cycle, step by step, through N relabelled copies of the graph",
        GOSSIP | RESIZABLE,
        "{} graphs in rotation",
    )
    sites: str | None = _flag(
        None,
        "N|host",
        _sites,
        "N equal sites of consecutive ranks, or one for each host; a site holds one model, and the graph's "
        "nodes are the sites",
        GOSSIP | RESIZABLE,
        "sites: {}",
    )
    algorithm: str = _flag(
        "mix",
        "NAME",
        _algorithm,
        f"a gossip rule ({', '.join(filter(gossips, RULES))}, package.module:factory), or a method without a "
        f"graph ({', '.join(name for name in (*RULES, *BASELINES) if not gossips(name))}); "
        "--traffic makes it mean",
    )
    algorithm_option: tuple[tuple[str, Any], ...] = _flag(
        (),
        "KEY=VALUE",
        values.assignment,
        "an option of the rule or baseline, as in compressor=sign",
        label="{}",
        action="append",
    )
    leader_every: int = _flag(
        1, "K", values.count, "give the rule the loss on every K-th step of an epoch, and on its last", GOSSIP
    )
    average_every: int | None = _flag(
        None,
        "H",
        values.count,
        "take the exact global mean every H steps",
        GOSSIP,
        "global average every {} steps",
    )
    overlap: bool = _switch("exchange in the background, during compute", THRIFT, "overlapped")
    asynchronous: bool = _switch(
        "let each rank step at its own pace, and average with whichever neighbour is free; --steps and "
        "--epochs then count the mean over the ranks",
        GOSSIP,
    )
    delay: int | None = _flag(
        None,
        "STEPS",
        values.count,
        "with --overlap, stream slices that may take so long to arrive",
        THRIFT,
        "delay {}",
    )
    wire: str = _flag(
        "fp32",
        "TYPE",
        values.choice(*WIRES),
        "what travels: fp32, bf16, fp16, or diff2 to diff8",
        THRIFT,
        "{} wire",
    )
    outer_lr: float | None = _flag(
        None, "LR", values.positive, "rate of the outer step", THRIFT, "outer lr {}"
    )
    outer_momentum: float | None = _flag(
        None, "M", values.below_one, "its momentum", THRIFT, "outer momentum {}"
    )
    outer_every: int | None = _flag(
        None, "STEPS", values.count, "its period (default: a cycle of mixing)", THRIFT, "outer step every {}"
    )
    drift: float | None = _flag(
        None, "GAIN", values.not_negative, "gain of the drift correction", THRIFT, "drift {}"
    )

    task: str = _flag(
        "classification",
        "NAME",
        values.name_or_factory(TASKS),
        f"{', '.join(TASKS)} or package.module:factory",
    )
    task_option: tuple[tuple[str, Any], ...] = _flag(
        (), "KEY=VALUE", values.assignment, "an option of the task, as in context=128", action="append"
    )
    model: str = _flag(
        "lenet",
        "NAME",
        values.text,
        "a built-in model, package.module:factory or, for text, a Hugging Face model",
    )
    classes: int | None = _flag(None, "N", values.count, "outputs of the model (default: the data's classes)")
    dataset: str = _flag(
        "fashion-sample", "NAME", values.text, "a built-in data set, package.module:factory, or text files"
    )
    data_root: str = _flag(
        "data", "DIR", values.text, "where data sets are read from and downloaded to", INCIDENTAL | LOCAL
    )
    split: str = _flag("iid", "KIND", values.split, "how data is dealt to ranks: iid, dirichlet:ALPHA, major")
    workers: int = _flag(
        0, "N", values.natural, "loader processes a rank, for data that is not in memory", FREE | LOCAL
    )

    optimizer: str = _flag(
        "sgd",
        "NAME",
        values.choice("sgd", "adam", "adamw", "muon", "qgm"),
        "sgd, adam, adamw, qgm, or muon for the hidden matrices with adamw for the rest",
    )
    lr: float = _flag(0.03, "LR", values.positive, "learning rate; 0.001 by default for adam, adamw and muon")
    momentum: float = _flag(0.9, "M", values.below_one, "momentum of sgd and qgm; 0.95 by default for muon")
    nesterov: bool = _switch("Nesterov momentum")
    weight_decay: float = _flag(0.0, "W", values.not_negative, "weight decay")
    batch_size: int = _flag(16, "N", values.count, "examples in one rank's (or one pipeline's) batch")
    accumulate: int = _flag(1, "N", values.count, "batches whose gradients make one step")
    epochs: int = _flag(10, "N", values.count, "passes over the training set", FREE)
    steps: int | None = _flag(None, "N", values.count, "train for so many steps, in place of --epochs", FREE)
    until: Goal | None = _flag(  # noqa: RUF009
        None,
        "METRIC=LEVEL",
        Goal.read,
        "end at the first evaluation that reaches this, as in suboptimality=1e-6 or acc=85",
        FREE,
    )
    lr_schedule: str = _flag(
        "constant",
        "NAME",
        values.choice("constant", "step", "cosine", "wsd"),
        "constant, step, cosine, or wsd: a warm-up (by default 5 %% of the run), --lr, and a linear decay",
    )
    decay_share: float = _flag(
        0.2, "SHARE", values.share, "the last part of the run, in which wsd falls to 0"
    )
    lr_milestones: tuple[int, ...] = _flag(
        (100, 150), "E,E", values.counts, "epochs after which the step schedule divides the rate by 10"
    )
    warmup_epochs: float = _flag(0.0, "E", values.not_negative, "epochs over which the rate rises to --lr")
    warmup_steps: int | None = _flag(None, "N", values.natural, "the same in steps")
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
    compile: bool = _switch("run the model through torch.compile", FREE)
    channels_last: bool = _switch("lay convolutions out channels-last, which GPUs prefer")
    deterministic: bool = _switch("on a GPU, use only kernels whose results repeat", FREE)
    seed: int = _flag(0, "N", values.seed, "fixes the model, the batches, the graph and the schedule")

    stages: int = _flag(1, "K", values.count, "cut the model into K stages; ranks = replicas x stages")
    microbatches: int = _flag(4, "M", values.count, "pieces that a batch passes through the stages in")
    pipeline_schedule: str = _flag("1f1b", "NAME", values.choice("1f1b", "gpipe"), "1f1b or gpipe")
    balance: tuple[int, ...] | None = _flag(
        None, "N,N", values.counts, "layers in each stage (default: from --plan, or balanced automatically)"
    )

    compute_ms: float | None = _flag(None, "MS", values.not_negative, "a rank's compute time in one step")
    link_mbit: float | None = _flag(None, "MBIT/S", values.positive, "the speed of each rank's link")
    latency_ms: float | None = _flag(None, "MS", values.not_negative, "the time that a message is under way")

    out: str | None = _flag(
        None, "DIR", values.text, "the run's folder (default: a new one under runs/)", INCIDENTAL
    )
    resume: bool = _switch(
        "continue from the newest checkpoint in --out, or start afresh if it has none", INCIDENTAL
    )
    checkpoint_every: int | None = _flag(
        None, "STEPS", values.count, "also save every STEPS steps", INCIDENTAL
    )
    eval_every: int | None = _flag(None, "STEPS", values.count, "also evaluate every STEPS steps", INCIDENTAL)
    log_every: int | None = _flag(
        None, "STEPS", values.count, "write loss, disagreement, bytes and time to steps.jsonl", INCIDENTAL
    )
    virtual: int | None = _flag(
        None, "N", values.count, "run N ranks in this one process, with no launcher", INCIDENTAL
    )
    tensorboard: bool = _switch("also write TensorBoard logs, with each rank's figures", INCIDENTAL)
    wandb: str | None = _flag(
        None, "PROJECT", values.text, "also send the logs and the flags to Weights & Biases", INCIDENTAL
    )
    trace: str | bool | None = _flag(
        None,
        "FILE",
        values.text,
        "write a timeline of all ranks for Perfetto, to trace.json in the run folder or to FILE",
        INCIDENTAL | LOCAL,
        nargs="?",
        const=True,
    )
    plan: str | None = _flag(None, "FILE", values.text, "a plan written by python -m decentsgd.profile", FREE)
    device: str | None = _flag(
        None,
        "DEVICE",
        values.device,
        "cpu, cuda or cuda:N (default: a GPU by local rank, if there is one)",
        FREE | LOCAL,
    )
    backend: str | None = _flag(
        None,
        "NAME",
        values.choice("mpi", "gloo", "nccl"),
        "mpi, gloo or nccl: what carries ddp (default: gloo or nccl) or a pipeline (default: as gossip)",
        FREE,
    )
    timeout: float = _flag(
        600.0, "SECONDS", values.positive, "how long to wait for a silent rank; 30 with --meet", INCIDENTAL
    )
    meet: str | None = _flag(
        None,
        "HOST:PORT",
        values.text,
        "join the job at this meeting point, with no launcher; ranks may come and go. It needs --steps and "
        "--out, and implies --resume",
        INCIDENTAL,
    )
    min_ranks: int = _flag(2, "N", values.count, "the ranks that a job with --meet starts with", INCIDENTAL)
    survive: bool = _switch("carry on when a rank dies; needs Open MPI's mpirun --with-ft ulfm", FREE)

    # The options that were asked for, as opposed to left at a default.
    given: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    @property
    def gossips(self) -> bool:
        return gossips(self.algorithm)

    @property
    def first_trainer(self) -> int:
        return BASELINES[self.algorithm].first_trainer if self.algorithm in BASELINES else 0

    @property
    def convex(self) -> bool:
        return self.task in TASKS and TASKS[self.task].convex

    @property
    def models_time(self) -> bool:
        return (self.compute_ms, self.link_mbit, self.latency_ms) != (None, None, None)


FLAGS = [field for field in dataclasses.fields(Flags) if field.metadata]
ASSIGNMENTS = ("algorithm_option", "task_option")


def having(trait: Trait) -> list[str]:
    """The names of the options with this trait."""
    return [field.name for field in FLAGS if trait in field.metadata["traits"]]


def flag(name: str) -> str:
    return "--async" if name == "asynchronous" else "--" + name.replace("_", "-")  # a keyword names no field
