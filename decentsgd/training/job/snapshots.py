"""What of a run goes into a checkpoint, and how it is put back."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from decentsgd import storage
from decentsgd.errors import InputError
from decentsgd.graph_manager import SCHEDULES
from decentsgd.training.job.progress import Progress, Tally, absent_lines
from decentsgd.training.storage import resuming
from decentsgd.training.storage.checkpoints import Manifest, rank_file

if TYPE_CHECKING:
    from decentsgd.training.job.run import Run


def take(run: Run, combiner_state: dict[str, Any]) -> tuple[Manifest, dict[str, Any]]:
    """A checkpoint's manifest, and this rank's part of it."""
    progress = run.progress
    manifest = Manifest(
        epoch=progress.epoch,
        step_in_epoch=progress.step_in_epoch,
        step=progress.step,
        history=progress.history,
        options=run.options.record(),
        inputs=run.inputs,
        tuning=dataclasses.asdict(run.constants),
        ranks=run.channel.size,
        changes=progress.changes,
    )
    model = run.learner.module.state_dict()
    model.update(combiner_state.get("parameters", {}))  # a tensor that appears twice is stored once
    return manifest, {
        "model": model,
        "trains": run.learner.replica in run.dealer.trainers,
        "local_step": run.local_step.state_dict(),
        "mixer": combiner_state,
        "tally": dataclasses.asdict(progress.tally),
        "own_history": progress.own_history,
        "unlogged": progress.unlogged,
    }


def restore_average(run: Run, stored: Manifest, model: nn.Module) -> Progress:
    """For other ranks than the checkpoint's. They hold other shards, so the epoch starts again."""
    channel, what = run.channel, "at start-up"
    average, histories = channel.from_first(
        lambda: resuming.average_ranks(run.checkpoints, stored, model), what, channel.patience
    )
    run.everywhere(lambda: resuming.load_model(model, average, run.work.model_name))
    own = histories.get(rank_file(channel.rank), absent_lines(len(stored.history)))
    return Progress(stored.step, stored.epoch, 0, stored.history, Tally(), list(own), changes=stored.changes)


def restore(run: Run, stored: Manifest) -> list[str]:
    """Take up the checkpoint, and enter any change in the progress. Returns what to tell the user."""
    before, notes = resuming.differences(run.options, stored, run.channel.size), []
    if stored.continues_exactly(run.channel.size):
        own = run.everywhere(lambda: _restore_own(run, stored))
        if not _loads(run, own, retuned=bool(before)):
            notes.append(_resume_gossip(run, own))
        elif before:
            notes.append("the method's state was kept, and nothing was reset")
    elif run.method.asynchronous:
        run.method.asynchronous.count_from(stored.step)
    elif run.method.gossip and (len(stored.files) > 1 or stored.ranks == 1):  # or else one rank saved alone
        # `restore_average` knows neither push-sum's masses nor what was in flight.
        _resume_gossip(run, _stage_states(run, stored) if run.learner.replica == 0 else ())
    if (before or notes) and not resuming.has_finished(run.options, stored):
        run.progress.changes = [*stored.changes, resuming.change_at(stored, before)]
        notes.append(f"the checkpoint from before this change stays in {run.checkpoints.newest}")
    return notes


def _restore_own(run: Run, stored: Manifest) -> dict[str, Any]:
    """Give this rank its model, optimizer and progress, and return its state of the method."""
    state = run.checkpoints.load(rank_file(run.channel.rank))
    resuming.load_model(run.learner.module, state["model"], run.work.model_name)
    run.local_step.load_state_dict(state["local_step"])
    tally, unlogged = storage.from_fields(Tally, state["tally"]), state.get("unlogged", (0, 0.0))
    position = stored.step, stored.epoch, stored.step_in_epoch
    run.progress = Progress(*position, stored.history, tally, state["own_history"], unlogged, stored.changes)
    return state["mixer"]


def _loads(run: Run, state: dict[str, Any], retuned: bool) -> bool:
    """Load it exactly, or return False if gossip has other settings for a good reason."""
    try:
        run.everywhere(lambda: run.method.combiner.load_state_dict(state))
    except InputError:
        # Another version may spend the same --traffic differently, and a requeued job may lie on its hosts
        # in another way. A user's own schedule must not change.
        chosen = (run.options.traffic or run.options.sites == "host") and run.options.schedule in SCHEDULES
        if not (run.method.gossip and (retuned or chosen)):
            raise
        return False
    return True


def _resume_gossip(run: Run, states: dict[str, Any] | Iterable[dict[str, Any]]) -> str:
    gossip = run.method.gossip
    assert gossip is not None
    return run.everywhere(lambda: gossip.resume(states))


def _stage_states(run: Run, stored: Manifest) -> Iterator[dict[str, Any]]:
    """Gossip's states of this rank's stage. The first release's do not say who had died."""
    stages = run.options.stages  # which is 1 where ranks may die
    dead = [rank for rank in range(stored.ranks) if rank_file(rank) not in stored.files]
    for rank in range(run.channel.rank % stages, stored.ranks, stages):
        if rank not in dead:
            yield run.checkpoints.load(rank_file(rank))["mixer"] | {"dead": dead}
