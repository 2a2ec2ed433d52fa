"""The texts of a run: its header, an evaluation's line, and the closing summary."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from decentsgd.formatting import counted, size_text
from decentsgd.graph_manager import connected_after
from decentsgd.graph_manager.schedules.link_aware import LinkAware
from decentsgd.training.job.parts import Job
from decentsgd.training.job.progress import key_of
from decentsgd.training.options.command_line import show
from decentsgd.training.options.goals import is_tested
from decentsgd.training.options.resolved import Options
from decentsgd.training.tasks.workload import BuiltIn


def header(job: Job, name: str, parameters: int) -> str:
    options, work, learner = job.options, job.work, job.learner
    virtual = " virtual" * job.channel.group.in_one_process
    rows = {"method": name, "ranks": f"{job.channel.size}{virtual} on {learner.device.type}"}
    if options.meet:
        rows["ranks"] = (
            f"{len(job.dealer.trainers)} so far at {options.meet}, this one on {learner.device.type}"
        )
    if options.stages > 1:
        rows["ranks"] += (
            f": {counted(learner.replicas, 'replica')} of {options.stages} stages "
            f"({learner.balance} layers), {options.pipeline_schedule} with {options.microbatches} "
            "micro-batches"
        )
    gossip = job.method.gossip
    if gossip and (schedule := gossip.schedule):
        rows["gossip"] = (
            f"graph {options.graph}, schedule {options.schedule}, budget {schedule.budget:g} "
            f"(matchings a step: {schedule.matchings_per_step:.3g}), rule {options.algorithm}"
        )
        if isinstance(schedule, LinkAware):
            rows["gossip"] += f", {schedule.seconds_per_step:.3g} s of rounds a step"
        if gossip.algorithm.uses_loss:
            rows["gossip"] += f", leader step every {options.leader_every}"
    if gossip and options.sites:
        rows["ranks"] += f", in {counted(gossip.node_count, 'site')}"
    if gossip and gossip.route:
        rows["route"] = gossip.route
    if job.method.choice:
        rows["settings"] = job.method.choice
    rows["model"] = f"{work.model_name}, {parameters:,} parameters"
    rows["data"] = (
        f"{work.data_name}, {len(work.train):,} + {len(work.test):,} examples, split {options.split}"
    )
    if options.convex:
        rows["data"] = ", ".join(filter(None, [work.data_name, show(dict(options.task_option))]))
    if isinstance(work.task, BuiltIn) and options.dataset not in ("fashion-sample", work.task.data.source):
        rows["data"] += f", from {work.task.data.source}"
    batch = f"{options.batch_size}" + f" x {options.accumulate}" * (options.accumulate > 1)
    batch = f"batch {batch} a replica" if options.record()["batch_size"] else "full gradients"
    length = (
        f"{counted(options.steps, 'step')}, in epochs" if options.steps else counted(options.epochs, "epoch")
    )
    rows["training"] = (
        f"{options.optimizer}, lr {options.lr:g} ({options.lr_schedule}), {batch}, "
        f"{length} of {counted(job.dealer.steps, 'step')}"
    ) + f", {options.amp} autocast" * (options.amp is not None)
    if options.until:
        rows["training"] += f", or until {options.until}"
    if options.models_time:
        speed = f"{options.link_mbit:g} Mbit/s" if options.link_mbit else "unlimited speed"
        rows["modelled"] = (
            f"{options.compute_ms or 0:g} ms of compute a step; links of {speed} and "
            f"{options.latency_ms or 0:g} ms latency"
        ) + ", and the graph's own link figures where it has them" * bool(job.clock.links)
    rows["output"] = str(job.folder.path)
    return "\n".join(f"{key:<9}{text}" for key, text in rows.items())


def short_run_notes(job: Job) -> list[str]:
    schedule = job.method.gossip.schedule if job.method.gossip else None
    needed = connected_after(schedule) if schedule and not job.options.average_every else None
    if needed is None or needed <= job.last_step:
        return []
    return [f"the run ends before the schedule has connected the ranks, which takes {needed:,} steps"]


def evaluation_line(line: Mapping[str, Any], options: Options, headline: str) -> str:
    unit, last = ("step", options.steps) if options.steps else ("epoch", options.epochs)
    parts = [
        f"{unit} {round(line[unit], 2):>{len(str(last))}}/{last}",
        f"loss {line['train_loss']:{'.5g' if options.convex else '.4f'}}",
    ]
    if headline != "loss":
        parts.append(f"train {_figure(line, 'train', headline)}")
    parts.append(f"test {_figure(line, 'test', headline)} (own {_figure(line, 'local_test', headline)})")
    parts += [f"{name} {_figure(line, 'test', name)}" for name in _test_metrics(line) if name != headline]
    return "  ".join([*parts, f"disagreement {line['disagreement']:.2e}", _seconds(line)])


def stop_line(job: Job, reason: str, in_sweep: bool) -> str:
    flags = "" if in_sweep or job.options.meet else f" with --resume --out {job.folder.path}"
    return (
        f"stopped after step {job.progress.step}: {reason}. The checkpoint is saved; to continue, "
        f"repeat the command{flags}"
    )


def summary(job: Job) -> str:
    line = job.progress.history[-1]
    results = (f"{'accuracy' if n == 'acc' else n} {_figure(line, 'test', n)}" for n in _test_metrics(line))
    text = (
        f"done: test {', '.join(results)} after {counted(line['step'], 'step')} in "
        f"{_seconds(line)}; {size_text(line['bytes_sent'])} sent; model in {job.folder.model}"
    )
    if goal := job.options.until:
        text += f"\n{goal} was {'' if goal.met_by(line) else 'not '}reached"
    if "most_steps" in line:
        text += f"\nthe ranks took {line['fewest_steps']:,} to {line['most_steps']:,} steps each"
    return text


def _test_metrics(line: Mapping[str, Any]) -> list[str]:
    return [key.removeprefix("test_") for key in line if is_tested(key)]


def _seconds(line: Mapping[str, Any]) -> str:
    modelled = f" (modelled: {line['modelled_s']:.4g} s)" if "modelled_s" in line else ""
    return f"{line['elapsed_s']:.1f} s{modelled}"


def _figure(line: Mapping[str, Any], prefix: str, name: str) -> str:
    value = line[key_of(prefix, name)]
    return f"{value:.2f}%" if name == "acc" else f"{value:.5g}"
