"""What goes into a checkpoint, whether a command line may continue one, and how it is put back."""

from __future__ import annotations

import dataclasses
import os
import zlib
from collections import defaultdict
from typing import TYPE_CHECKING, Any

import networkx as nx
from torch import Tensor, nn

from decentsgd.data import Data
from decentsgd.errors import InputError
from decentsgd.phrases import counted
from decentsgd.training.checkpoints import Checkpoints, Manifest, rank_file
from decentsgd.training.command_line import show
from decentsgd.training.options import Options, flag
from decentsgd.training.progress import Progress, Tally, absent_epochs

if TYPE_CHECKING:
    from decentsgd.training.loop import Training

# These leave the maths alone. The graph and the data are compared by content, so that files may move.
MAY_CHANGE = (
    *("epochs", "out", "resume", "checkpoint_every", "tensorboard", "plan", "data_root", "graph"),
    *("workers", "device", "backend", "timeout", "survive"),
)


def identify_inputs(options: Options, graph: nx.Graph | None, data: Data) -> dict[str, str]:
    """The graph and the data, described by what they hold and not by where they are."""
    inputs = {"data": data.fingerprint}
    if graph is not None and os.path.isfile(os.path.expanduser(options.graph)):
        edges = sorted(sorted(edge) for edge in graph.edges)
        inputs["graph"] = f"a file of {len(edges)} edges with checksum {zlib.crc32(repr(edges).encode()):08x}"
    elif graph is not None:
        inputs["graph"] = options.graph
    return inputs


def check_options(options: Options, stored: Manifest, ranks: int) -> None:
    """Refuse, by name, the options that would make the rest of the run differ from its beginning."""
    # An option that a later version added was not in use when the checkpoint was written.
    before = {**Options().record(), **stored.options}
    now = options.record()
    resized = () if stored.continues_exactly(ranks) else ("schedule", "rotate")
    changed = [name for name in now if now[name] != before[name] and name not in MAY_CHANGE + resized]
    # One change, such as the algorithm, may switch many options off; those are not worth naming.
    asked = [name for name in changed if None not in (now[name], before[name]) or name in options.given]
    if changed:
        listed = "; ".join(
            f"{flag(name)} was {_shown(before[name])} and is now {_shown(now[name])}"
            for name in asked or changed
        )
        raise InputError(
            f"cannot resume {options.out} with other options: {listed}. Repeat the run's own flags, "
            "or use another --out"
        )
    begun = stored.epoch + (stored.step_in_epoch > 0)
    if options.epochs < begun:
        raise InputError(f"--epochs is {options.epochs}, but {options.out} has already reached epoch {begun}")


def notes(options: Options, stored: Manifest, ranks: int) -> list[str]:
    """What a user should know about how the run continues."""
    if stored.epoch == options.epochs:
        return [f"the run has finished its {counted(stored.epoch, 'epoch')}; a larger --epochs continues it"]
    if stored.continues_exactly(ranks):
        lines = [f"resuming after step {stored.step}, in epoch {stored.epoch + 1}"]
    else:
        lines = [
            f"the checkpoint is of {counted(len(stored.files), 'rank')} and this job has {ranks}: resuming "
            f"from the averaged model at the start of epoch {stored.epoch + 1}, with a fresh optimizer state"
        ]
    if options.plan is not None:
        lines.append("--plan is not read again: the run keeps the settings that it started with")
    if options.lr_schedule == "cosine" and options.epochs > stored.tuning["horizon"]:
        lines.append(
            f"the cosine schedule keeps its horizon: the rate is 0 after epoch {stored.tuning['horizon']}"
        )
    return lines


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None or value == {} else show(value)


def check_inputs(inputs: dict[str, str], stored: Manifest, ranks: int) -> None:
    # Another number of ranks may need another graph.
    flags = {"data": "--data-root", **({"graph": "--graph"} if stored.continues_exactly(ranks) else {})}
    for name, culprit in flags.items():
        if inputs.get(name) != stored.inputs.get(name):
            raise InputError(
                f"cannot resume with another {name}: {culprit} gave {stored.inputs.get(name)} and now gives "
                f"{inputs.get(name)}. Restore it, or use another --out"
            )


def snapshot(training: Training, mixer_state: dict[str, Any]) -> tuple[Manifest, dict[str, Any]]:
    """A checkpoint's manifest, and this rank's part of it."""
    progress = training.progress
    manifest = Manifest(
        epoch=progress.epoch,
        step_in_epoch=progress.step_in_epoch,
        step=progress.step,
        history=progress.history,
        options=training.options.record(),
        inputs=training.inputs,
        tuning=dataclasses.asdict(training.tuning),
        ranks=training.channel.size,
    )
    model = training.learner.module.state_dict()
    model.update(mixer_state.get("parameters", {}))  # A tensor that appears twice is stored once.
    return manifest, {
        "model": model,
        "trains": training.learner.replica >= training.method.first_trainer,
        "local_step": training.local_step.state_dict(),
        "mixer": mixer_state,
        "tally": dataclasses.asdict(progress.tally),
        "own_history": progress.own_history,
    }


def restore_exactly(training: Training, stored: Manifest) -> None:
    """Give this rank the state that it had. Not collective."""
    state = training.checkpoints.load(rank_file(training.channel.rank))
    load_model(training.learner.module, state["model"], training.options)
    training.local_step.load_state_dict(state["local_step"])
    training.method.mixer.load_state_dict(state["mixer"])
    training.progress = Progress(
        stored.epoch,
        stored.step_in_epoch,
        stored.step,
        stored.history,
        Tally(**state["tally"]),
        state["own_history"],
    )


def average_ranks(checkpoints: Checkpoints, stored: Manifest) -> tuple[dict[str, Any], dict[str, Any]]:
    """The unsplit model averaged over a checkpoint's ranks, and each file's own history."""
    model: dict[str, Any] = {}
    totals: dict[str, Tensor] = {}
    holders: dict[str, int] = defaultdict(int)
    histories = {}
    for name in stored.files:
        state = checkpoints.load(name)
        histories[name] = state["own_history"]
        for key, value in state["model"].items() if state["trains"] else ():
            if isinstance(value, Tensor) and value.is_floating_point():
                totals[key] = totals.get(key, 0) + value.double()
                holders[key] += 1
                model.setdefault(key, value.new_empty(0))
            else:
                model.setdefault(key, value.clone() if isinstance(value, Tensor) else value)
    means = {key: (total / holders[key]).to(model[key].dtype) for key, total in totals.items()}
    return {**model, **means}, histories


def progress_after_resize(stored: Manifest, histories: dict[str, Any], rank: int) -> Progress:
    """Other ranks hold other shards, so an epoch that was under way starts again."""
    own = histories.get(rank_file(rank), absent_epochs(stored.epoch))
    return Progress(stored.epoch, 0, stored.step, stored.history, Tally(), list(own))


def load_model(module: nn.Module, state: dict[str, Any], options: Options) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"the checkpoint does not fit {options.model} as it is now: {reason}") from error
