"""Which options of `train` go together. One that would have no effect is refused, never ignored."""

from __future__ import annotations

from decentsgd.algorithms import RULES
from decentsgd.errors import InputError
from decentsgd.graph_manager.schedules.link_aware import LINK_AWARE
from decentsgd.training.methods import BASELINES
from decentsgd.training.options import asynchronous, meet
from decentsgd.training.options.declared import Flags
from decentsgd.training.tasks import TASKS

#: Of the flags of gossip, those that a method without a graph takes too.
WITHOUT_A_GRAPH = ("overlap", "delay", "wire", "sites")
_MODELLING = "compute_ms link_mbit latency_ms"


def _warms_up(options: Flags) -> bool:
    return bool(options.warmup_epochs or options.warmup_steps)


def without_effect(options: Flags, of_gossip: list[str]) -> dict[str, str]:
    algorithm = f"with --algorithm {options.algorithm}"
    gossip = " ".join(name for name in of_gossip if name not in WITHOUT_A_GRAPH)
    whole, baseline, rule = (
        options.stages == 1,
        BASELINES.get(options.algorithm),
        RULES.get(options.algorithm),
    )
    task = TASKS.get(options.task)
    cases = [
        (rule and not rule.uses_loss, "leader_every", f"{algorithm}, which uses no loss"),
        (options.graph == "complete", "rotate", "on the complete graph, whose copies are all the same"),
        (options.schedule != LINK_AWARE, "comm_seconds", f"without --schedule {LINK_AWARE}"),
        (
            options.schedule == LINK_AWARE,
            "rotate",
            f"with --schedule {LINK_AWARE}, which plans for one network",
        ),
        (not options.overlap, "delay", "without --overlap"),
        (not options.gossips, gossip, f"{algorithm}, which does not gossip"),
        (baseline, " ".join(WITHOUT_A_GRAPH), f"{algorithm}, which does not gossip"),
        (
            baseline or options.algorithm.endswith("allreduce"),
            "traffic algorithm_option",
            f"{algorithm}, which has no settings",
        ),
        (baseline, "trace", f"{algorithm}, whose messages decentsgd does not time"),
        (options.steps, "epochs", "with --steps"),
        (not options.meet, "min_ranks", "without --meet"),
        (options.meet, "survive", "with --meet, which always goes on without ranks that die"),
        (options.steps and not options.eval_every, "until", "with --steps and no --eval-every"),
        (not options.virtual, _MODELLING, "without --virtual, since real ranks measure their time"),
        (task, task.unused if task else "", f"with --task {options.task}"),
        ("adam" in options.optimizer, "momentum nesterov", f"with --optimizer {options.optimizer}"),
        (options.optimizer == "muon", "nesterov", "with --optimizer muon, which always uses it"),
        (options.momentum == 0, "nesterov", "with --momentum 0"),
        (options.lr_schedule != "step", "lr_milestones", "without --lr-schedule step"),
        (options.lr_schedule != "wsd", "decay_share", "without --lr-schedule wsd"),
        (options.warmup_steps is not None, "warmup_epochs", "with --warmup-steps"),
        (not _warms_up(options), "warmup_from", "without --warmup-epochs or --warmup-steps"),
        (whole, "microbatches pipeline_schedule balance", "without --stages of 2 or more"),
        (whole and options.algorithm != "ddp", "backend", "without --stages or --algorithm ddp"),
        (
            whole and not options.gossips and options.algorithm not in ("ddp", "mean"),
            "plan",
            f"{algorithm} and no --stages",
        ),
    ]
    unused = {name: reason for applies, names, reason in cases if applies for name in names.split()}
    return unused | asynchronous.unused(options, of_gossip)


def check(options: Flags) -> None:
    staged = options.stages > 1
    meet.check(options)
    if options.resume and options.out is None:
        raise InputError("--resume needs --out, the folder of the run to continue")
    asynchronous.check(options)
    if options.gossips and options.schedule == LINK_AWARE and not (options.comm_seconds or options.traffic):
        raise InputError(f"--schedule {LINK_AWARE} needs --comm-seconds, the seconds a step, or --traffic")
    if staged and options.convex:
        raise InputError(f"--task {options.task} has one vector for a model, which --stages cannot cut")
    if staged and options.models_time:
        raise InputError("the modelled time knows no pipelines; leave out --stages, or its flags")
    baseline = BASELINES.get(options.algorithm)
    if staged and baseline:
        raise InputError(
            f"--algorithm {options.algorithm} cannot be cut into --stages; use allreduce, mean or gossip"
        )
    if options.sites and options.models_time:
        raise InputError("the modelled time knows no sites; leave out --sites, or its flags")
    if options.sites and options.survive:
        raise InputError("--survive cannot go with --sites: each rank carries a part of its site's model")
    if options.survive and staged:
        raise InputError("--survive cannot go with --stages: a pipeline needs every one of its stages")
    if options.survive and baseline:
        raise InputError(
            f"--survive cannot go with --algorithm {options.algorithm}, which needs every rank in every "
            "step; use allreduce, mean or gossip"
        )
    if options.algorithm == "powersgd" and options.amp == "fp16":
        raise InputError("--amp fp16 would put one rank's overflow into powersgd's error memory; use bf16")
    if options.balance is not None and len(options.balance) != options.stages:
        raise InputError(f"--balance lists {len(options.balance)} stages but --stages is {options.stages}")
    if _warms_up(options) and options.warmup_from >= options.lr:
        raise InputError(f"--warmup-from {options.warmup_from} must be below --lr {options.lr}")
