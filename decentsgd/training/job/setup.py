"""From a request to a job that is ready to step. What fails on one rank is raised on all, before any file of
a run has changed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar

import networkx as nx
import torch

from decentsgd import storage
from decentsgd.comm.channel import Channel
from decentsgd.comm.group import Group
from decentsgd.data.across_ranks import alone
from decentsgd.training.job import snapshots, summaries
from decentsgd.training.job.batches import dealer_for, seed_generators
from decentsgd.training.job.boards import Boards
from decentsgd.training.job.clock import ModelledClock, modelled_links
from decentsgd.training.job.console import Console
from decentsgd.training.job.health import Health
from decentsgd.training.job.learners import build_learner
from decentsgd.training.job.members import ChangingMembers, Members
from decentsgd.training.job.optimizing import LocalStep, muon_matrices
from decentsgd.training.job.parts import Job
from decentsgd.training.job.progress import Progress, check_goal
from decentsgd.training.methods import building
from decentsgd.training.options.command_line import Request
from decentsgd.training.options.original import LogFiles
from decentsgd.training.options.resolved import Options
from decentsgd.training.storage import constants, finding, resuming
from decentsgd.training.storage.checkpoints import Checkpoints
from decentsgd.training.storage.finding import Checkpoint
from decentsgd.training.storage.folder import RunFolder
from decentsgd.training.tasks import workload
from decentsgd.world import init

T = TypeVar("T")

_WHAT = "at start-up"


class Finished(Exception):
    """This rank has seen its job end, so it has nobody to wait for."""


def set_up(
    request: Request,
    graph: nx.Graph | None,
    group: Group,
    channel: Channel,
    console: Console,
    resources: tuple[ExitStack, ExitStack],
) -> Job:
    """`resources` take what this rank must close in any case, and what only all ranks can close together."""
    options, (local, shared) = request.options, resources

    def everywhere(function: Callable[[], T]) -> T:
        return channel.together(function, _WHAT, channel.patience)

    def once(function: Callable[[], T]) -> T:
        return channel.from_first(function, _WHAT, channel.patience)

    world = everywhere(lambda: init(group, options.device))
    rule = everywhere(lambda: building.build_rule(options))
    schedule = everywhere(lambda: building.build_schedule(options, graph))
    links = once(lambda: modelled_links(options, graph))

    out = options.out
    if options.meet:
        out = local.enter_context(storage.free_folder(str(out), "checkpoints/step-*"))
    folder = RunFolder(out, channel)
    local.callback(folder.close)
    options = dataclasses.replace(options, out=str(folder.path))
    found, notes = _look_into(folder, options, request.rank_logs, channel)
    if options.resume and not (found or options.meet or request.name):  # those two always resume
        notes.append(f"{folder.path} has no checkpoint, so the run starts afresh")

    replicas = channel.size // options.stages
    work = _load_task(options, channel, replicas, found.manifest.inputs["data"] if found else None)
    inputs = once(lambda: resuming.identify_inputs(options, graph, work.fingerprint))
    if found:
        resuming.check_inputs(inputs, found)
        found.fetch()
    dealer = dealer_for(work, options, range(options.first_trainer, replicas))
    example = everywhere(work.example)
    seed_generators(options.seed, torch.device("cpu"))
    model, metrics = everywhere(lambda: work.build_model(example))
    check_goal(options, work.task, metrics)
    if dealer.smallest_batch < 2 * (options.microbatches if options.stages > 1 else 1):
        everywhere(lambda: work.refuse_lone_examples(model))
    hidden = muon_matrices(model, options, work.model_name)  # while the model is not yet cut into stages
    parameters = sum(parameter.numel() for parameter in model.parameters())

    progress, changing = Progress(), None
    checkpoints = Checkpoints(folder.checkpoints, channel, folder.disks, found.folder if found else None)
    if options.meet:  # its Gossip restores the checkpoint, unless the others are further on
        changing, found = ChangingMembers(options, work, progress, found), None
    if found is None:
        fixed, from_plan = once(lambda: constants.choose(options, model, dealer.steps))
        notes += from_plan
    else:
        fixed = storage.from_fields(constants.Constants, found.manifest.tuning)
        if not found.is_exact:  # while the model is not yet cut into stages
            progress = snapshots.restore_average(found, model, work.model_name, channel)
    learner = everywhere(lambda: build_learner(options, model, work.task, metrics, world, fixed, example))
    shared.callback(learner.close)
    local_step = LocalStep(learner, options, hidden)
    optimizer = local_step.optimizer
    members = changing or Members(channel, learner.replica)
    method = everywhere(
        lambda: building.build_method(
            options, learner, optimizer, graph, rule, schedule, fixed.piece_bytes, members.join
        )
    )
    shared.callback(method.combiner.close)
    shared.callback(members.leave)
    job = Job(
        options=options,
        channel=channel,
        members=members,
        console=console,
        folder=folder,
        boards=Boards(options, folder.path),
        checkpoints=checkpoints,
        rank_logs=request.rank_logs,
        work=work,
        inputs=inputs,
        metrics=metrics,
        dealer=members.redeal() or dealer,
        learner=learner,
        local_step=local_step,
        method=method,
        constants=dataclasses.replace(fixed, balance=learner.balance),
        clock=ModelledClock(options, method.combiner, channel.group, links),
        health=Health(learner.module),
        progress=progress,
    )
    if found:
        notes += snapshots.restore(job, found)
        if not found.is_exact and job.progress.step == job.last_step:
            job.keeps_model = once(folder.has_final_model)
    local.callback(job.boards.close)
    if options.wandb:
        once(job.boards.open)
    _announce(job, parameters, [*request.notes, *notes])
    return job


def _look_into(
    folder: RunFolder, options: Options, logs: LogFiles | None, channel: Channel
) -> tuple[Checkpoint | None, list[str]]:
    """The checkpoint that the job continues, if there is one, and what to tell the user."""
    found, faults = finding.find(folder.checkpoints, channel, folder.disks) if options.resume else (None, [])
    resuming.refuse_other_results(options, holdings := folder.holdings(), found)
    if logs:
        # Without an entry or a config.json there is no telling, and the run that is resumed is trusted.
        written = [each.config.get("rank_logs", logs.name) for each in holdings if each.config]
        if logs.name not in written and (written or not found):
            channel.together(logs.refuse_existing, _WHAT)
    if found is None:
        return None, []
    resuming.check_options(options, found)
    said = [f"{fault}, so an earlier checkpoint is used" for fault in faults]
    if options.meet:
        if resuming.has_finished(options, found.manifest) and folder.has_final_model():
            raise Finished(
                f"the run has finished, and its model is in {folder.model}; a larger --steps continues it"
            )
        return found, said
    return found, said + resuming.notes(options, found, channel.size)


def _load_task(options: Options, channel: Channel, replicas: int, resumed: str | None) -> workload.Workload:
    what = "while loading the data"
    if channel.group.in_one_process:  # once, for all virtual ranks
        return channel.group.combine(None, lambda _: workload.load(options, replicas, alone, resumed), what)
    work = workload.load(
        options, replicas, lambda each: channel.gather(each, what, channel.patience), resumed
    )
    channel.require_same({"data": [work.fingerprint]}, what)
    return work


def _announce(job: Job, parameters: int, notes: list[str]) -> None:
    """Describe the run in its folder on every disk, and on the screen."""
    folder, method, logs = job.folder, job.method, job.rank_logs
    name, goes_on = building.method_name(job.options), job.progress.step < job.last_step

    def describe() -> None:
        folder.forget_steps_after(job.progress.step)
        if goes_on or folder.own_config() is None:
            folder.write_config(
                {"method": name, "ranks": job.channel.size, "options": job.options.record()}
                | {"settings": method.choice, "changes": job.progress.changes}
                | {"rank_logs": logs and logs.name}
            )

    folder.disks.on_each(describe, _WHAT)
    if logs and goes_on:
        job.channel.from_first(logs.describe, _WHAT)
    notes = [*notes, *job.work.notes, *method.notes, *method.take_notes()]
    if job.channel.is_first:
        job.console.say(summaries.header(job, name, parameters))
        for note in (*notes, *summaries.short_run_notes(job)):
            job.console.say(f"note: {note}")
