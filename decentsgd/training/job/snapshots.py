"""What of a run goes into a checkpoint, and how it is put back."""

from __future__ import annotations

import dataclasses
import io
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from decentsgd import storage
from decentsgd.comm.channel import Channel
from decentsgd.engine import derived_buffers
from decentsgd.errors import InputError
from decentsgd.graph_manager import SCHEDULES
from decentsgd.training.job.evaluation import condensed
from decentsgd.training.job.optimizing import moved_schedule
from decentsgd.training.job.parts import Job
from decentsgd.training.job.progress import Progress, Tally, absent_lines
from decentsgd.training.storage import resuming
from decentsgd.training.storage.checkpoints import Manifest
from decentsgd.training.storage.finding import Checkpoint

_WHAT = "while loading the checkpoint"


def take(job: Job, combiner_state: dict[str, Any]) -> tuple[Manifest, dict[str, Any]]:
    """A checkpoint's manifest, and this rank's part of it."""
    progress = job.progress
    manifest = Manifest(
        epoch=progress.epoch,
        step_in_epoch=progress.step_in_epoch,
        step=progress.step,
        history=progress.history,
        options=job.options.record(),
        inputs=job.inputs,
        tuning=dataclasses.asdict(job.constants),
        ranks=job.channel.size,
        changes=progress.changes,
        bytes_sent=progress.bytes_sent,
    )
    model = job.learner.module.state_dict()
    model.update(combiner_state.get("parameters", {}))  # a tensor that appears twice is stored once
    return manifest, {
        "model": model,
        "trains": job.members.replica in job.dealer.trainers,
        "local_step": job.local_step.state_dict(),
        "mixer": combiner_state,
        "tally": dataclasses.asdict(progress.tally),
        "own_history": progress.own_history,
        "unlogged": progress.unlogged,
    }


def restore_average(found: Checkpoint, model: nn.Module, name: str, channel: Channel) -> Progress:
    """Give the unsplit model the plain mean of the files' models, buffers included.

    The ranks hold other shards than those that saved it, so the epoch starts again.
    """
    stored, without_mean = found.manifest, derived_buffers.find(model)
    progress = _progress(stored, 0, Tally(), absent_lines(len(stored.history)))
    totals: dict[str, Tensor] = {}
    counts = Counter[str]()
    rest: dict[str, Any] = {}

    def add_up() -> None:
        for rank, state in found.states():
            progress.tally.take_costs(storage.from_fields(Tally, state["tally"]))
            if rank == channel.rank:
                progress.own_history = state["own_history"]
            # A parameter server has seen no data, so its buffers count only if there are no others.
            for key, value in state["model"].items() if state["trains"] or len(found.holders) == 1 else ():
                if _has_mean(value) and key not in without_mean:
                    totals[key] = totals.get(key, 0) + value.double()
                    counts[key] += 1
                else:
                    rest.setdefault(key, value.clone() if isinstance(value, Tensor) else value)

    def merged(heard: dict[int, Any]) -> tuple[dict[str, Any], Counter[str], dict[str, int]]:
        shapes = {key: shape for each, _, _ in heard.values() for key, shape in each.items()}
        givers = {key: rank for rank, (_, _, keys) in reversed(heard.items()) for key in keys}
        return shapes, sum((Counter(each) for _, each, _ in heard.values()), Counter()), givers

    channel.together(add_up, _WHAT, channel.patience)
    mine = {key: list(total.shape) for key, total in totals.items()}, dict(counts), list(rest)
    shapes, all_counts, givers = condensed(channel, mine, merged, _WHAT)
    average: dict[str, Any] = {}
    for key, shape in shapes.items():
        average[key] = totals.pop(key) if key in totals else torch.zeros(shape, dtype=torch.float64)
        channel.sum_(average[key], _WHAT)
        average[key] /= all_counts[key]
    for giver in sorted(set(givers.values())):  # what has no mean comes from the first rank that has it
        torch.save(
            {key: rest[key] for key in rest if givers[key] == giver == channel.rank}, given := io.BytesIO()
        )
        content = channel.gather(given.getvalue() if channel.rank == giver else b"", _WHAT)[giver]
        average |= torch.load(io.BytesIO(content), weights_only=True)
    channel.together(lambda: _load_model(model, average, name), _WHAT, channel.patience)
    return progress


def restore(job: Job, found: Checkpoint) -> list[str]:
    """Take up the checkpoint, and enter any change in the progress. Returns what to tell the user."""
    stored, before, notes = found.manifest, resuming.differences(job.options, found), []
    if found.is_exact:
        own = job.channel.together(lambda: _restore_own(job, found), _WHAT, job.channel.patience)
        if not _loads(job, own, retuned=bool(before)):
            notes.append(_resume_gossip(job, own))
        elif before:
            notes.append("the method's state was kept, and nothing was reset")
    elif job.method.asynchronous:
        job.method.asynchronous.count_from(stored.step)
    elif job.method.gossip and not job.options.gossips:  # it began from the mean that `restore_average` took
        job.method.gossip.count_from(stored.step)
    elif job.method.gossip and (len(stored.files) > 1 or stored.ranks == 1):  # or else one rank saved alone
        # `restore_average` knows neither push-sum's masses nor what was in flight.
        dead = sorted(set(range(stored.ranks)) - set(stored.members))  # version 0.1.0's states do not say
        states = (state["mixer"] | {"dead": dead} for _, state in found.states())
        _resume_gossip(job, states)
    end = job.epochs_after(job.last_step)
    if note := moved_schedule(job.options, job.constants.horizon, job.epochs_after(job.progress.step), end):
        job.constants = dataclasses.replace(job.constants, horizon=end)
        length = "steps" if stored.options.get("steps") else "epochs"
        before[length] = stored.options[length]
        notes.append(note)
    if (before or notes) and not resuming.has_finished(job.options, stored):
        # One that lacks files cannot take the run back, and keeping one for each lost host would fill disks.
        kept = None if found.lost and before.keys() == {"ranks"} else f"checkpoints/{found.folder.name}"
        job.progress.changes = [*stored.changes, {"step": stored.step, "before": before, "checkpoint": kept}]
        notes += [f"the checkpoint from before this change stays in {found.folder}"] if kept else []
    return notes


def _progress(stored: Manifest, step_in_epoch: int, tally: Tally, own_history: list[Any]) -> Progress:
    sent = stored.bytes_sent or (stored.history[-1]["bytes_sent"] if stored.history else 0)
    position = stored.step, stored.epoch, step_in_epoch
    return Progress(*position, stored.history, tally, own_history, changes=stored.changes, bytes_sent=sent)


def _has_mean(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def _load_model(module: nn.Module, state: dict[str, Any], name: str) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"the checkpoint does not fit {name} as it is now: {reason}") from error


def _restore_own(job: Job, found: Checkpoint) -> dict[str, Any]:
    """Give this rank its model, optimizer and progress, and return its state of the method."""
    ((_, state),) = found.states()
    _load_model(job.learner.module, state["model"], job.work.model_name)
    job.local_step.load_state_dict(state["local_step"])
    tally = storage.from_fields(Tally, state["tally"])
    job.progress = _progress(found.manifest, found.manifest.step_in_epoch, tally, state["own_history"])
    job.progress.unlogged = state.get("unlogged", (0, 0.0))
    return state["mixer"]


def _loads(job: Job, state: dict[str, Any], retuned: bool) -> bool:
    """Load it exactly, or return False if gossip has other settings for a good reason."""
    try:
        job.channel.together(lambda: job.method.combiner.load_state_dict(state), _WHAT, job.channel.patience)
    except InputError:
        # Another version may spend the same --traffic differently, and a requeued job may lie on its hosts
        # in another way. A user's own schedule must not change.
        chosen = (job.options.traffic or job.options.sites == "host") and job.options.schedule in SCHEDULES
        if not (job.method.gossip and (retuned or chosen)):
            raise
        return False
    return True


def _resume_gossip(job: Job, states: dict[str, Any] | Iterable[dict[str, Any]]) -> str:
    gossip = job.method.gossip
    assert gossip is not None
    return job.channel.together(lambda: gossip.resume(states), _WHAT, job.channel.patience)
