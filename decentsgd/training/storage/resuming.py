"""Whether a command line may continue a checkpoint, and how."""

from __future__ import annotations

import os
import zlib
from collections import defaultdict
from typing import Any

import networkx as nx
from torch import Tensor, nn

from decentsgd.comm.agreement import Agreement
from decentsgd.engine import derived_buffers
from decentsgd.errors import InputError
from decentsgd.factories import is_factory
from decentsgd.formatting import counted
from decentsgd.graph_manager import SCHEDULES
from decentsgd.graph_manager.graphs.links import describe_links, links_of
from decentsgd.graph_manager.schedules.catalog import is_link_aware
from decentsgd.training.options.command_line import show
from decentsgd.training.options.declared import FREE, RESIZABLE, Options, Trait, flag, having
from decentsgd.training.storage.checkpoints import Checkpoints, Manifest, folder_name
from decentsgd.training.storage.folder import RunFolder


def find_checkpoint(
    options: Options, folder: RunFolder, checkpoints: Checkpoints, channel: Agreement
) -> tuple[Manifest | None, list[str]]:
    """The checkpoint that these options continue, if there is one, and what to tell the user. Collective."""
    stored, damage = checkpoints.find(channel)
    said = [f"{problem}, so an earlier checkpoint is used" for problem in damage]
    if stored is not None:
        _check_options(options, stored, channel.size)
        return stored, said + _notes(options, stored, channel.size)
    if channel.from_first(folder.model.exists, "at start-up"):
        raise InputError(
            f"{folder.path} holds a finished model but no checkpoint to resume from; use another --out"
        )
    return None, [f"{folder.path} has no checkpoint, so the run starts afresh"]


def differences(options: Options, stored: Manifest, ranks: int) -> dict[str, Any]:
    """What shapes the result and was different up to the checkpoint, with its value there."""
    now = options.record()
    # An option that a later version added was not in use when the checkpoint was written.
    before = now | {name: Options().record()[name] for name in options.given} | stored.options
    free, resized = set(having(FREE)), not stored.continues_exactly(ranks)
    if resized:
        free.remove("graph")  # otherwise `check_inputs` sees to it that it has only moved
    elif _is_file(now["schedule"]) and _is_file(before["schedule"]):
        free.add("schedule")  # a mixing matrix may move: Gossip compares its content
    changed = {name: before[name] for name in now if now[name] != before[name] and name not in free}
    return {"ranks": len(stored.files)} | changed if resized else changed


def has_finished(options: Options, stored: Manifest) -> bool:
    last = stored.history[-1] if stored.history else {}
    if options.until and last.get("step") == stored.step and options.until.met_by(last):
        return True
    return stored.step == options.steps if options.steps else stored.epoch == options.epochs


def change_at(stored: Manifest, before: dict[str, Any]) -> dict[str, Any]:
    """An entry of `Manifest.changes`."""
    return {"step": stored.step, "before": before, "checkpoint": f"checkpoints/{folder_name(stored.step)}"}


def identify_inputs(options: Options, graph: nx.Graph | None, fingerprint: str) -> dict[str, str]:
    """The graph and the data, described by what they hold and not by where they are."""
    inputs = {"data": fingerprint}
    if graph is not None and os.path.isfile(os.path.expanduser(options.graph)):
        edges = sorted(sorted(edge) for edge in graph.edges)
        inputs["graph"] = f"a file of {len(edges)} edges with checksum {zlib.crc32(repr(edges).encode()):08x}"
        if is_link_aware(options.schedule):
            inputs["graph"] += f" and {describe_links(links_of(graph))}"
    elif graph is not None:
        inputs["graph"] = options.graph
    return inputs


def _check_options(options: Options, stored: Manifest, ranks: int) -> None:
    """Refuse, by name, the options that would make the rest of the run differ from its beginning."""
    before = _asked_to_change(options, stored, ranks)
    # PowerSGD's memory holds gradients at a period of 1, and parameters at any other.
    retunes = before.keys() <= set(having(Trait.RETUNABLE)) and options.algorithm != "powersgd"
    if before and not (retunes and before.keys() & options.given):  # a flag that is left out may be forgotten
        on_purpose = "give --budget or --traffic to change it on purpose, " * (retunes and options.gossips)
        raise InputError(
            f"cannot resume {options.out} with other options: {_in_words(options, before)}. Repeat the run's "
            f"own flags, {on_purpose}or use another --out"
        )
    if before and has_finished(options, stored):
        raise InputError(
            f"{_in_words(options, before)}, but {options.out} has finished; let it run longer, or use "
            "another --out"
        )
    begun = stored.epoch + (stored.step_in_epoch > 0)
    if options.steps and options.steps < stored.step:
        raise InputError(
            f"--steps is {options.steps}, but {options.out} has already reached step {stored.step}"
        )
    if not options.steps and options.epochs < begun:
        raise InputError(f"--epochs is {options.epochs}, but {options.out} has already reached epoch {begun}")


def _asked_to_change(options: Options, stored: Manifest, ranks: int) -> dict[str, Any]:
    """The differences, less those that come with another number of ranks."""
    before = differences(options, stored, ranks)
    implied = ["ranks", "graph", *having(RESIZABLE)] if "ranks" in before else []
    return {name: value for name, value in before.items() if name not in implied}


def _in_words(options: Options, before: dict[str, Any]) -> str:
    now = options.record()
    # One change, such as the algorithm, may switch many options off; those are not worth naming.
    asked = [name for name in before if None not in (now[name], before[name]) or name in options.given]
    return "; ".join(
        f"{flag(name)} was {_shown(before[name])} and is now {_shown(now[name])}" for name in asked or before
    )


def _is_file(schedule: str | None) -> bool:
    return schedule is not None and schedule not in SCHEDULES and not is_factory(schedule)


def _notes(options: Options, stored: Manifest, ranks: int) -> list[str]:
    """What a user should know about how the run continues."""
    if stored.step == options.steps:
        return [f"the run has finished its {counted(stored.step, 'step')}; a larger --steps continues it"]
    if not options.steps and stored.epoch == options.epochs:
        return [f"the run has finished its {counted(stored.epoch, 'epoch')}; a larger --epochs continues it"]
    before = _asked_to_change(options, stored, ranks)
    if stored.continues_exactly(ranks):
        lines = [f"resuming after step {stored.step}, in epoch {stored.epoch + 1}"]
        if before:
            lines.append(f"{_in_words(options, before)}. Each rank keeps its model and optimizer state")
    else:
        lines = [
            f"the checkpoint is of {counted(len(stored.files), 'rank')} and this job has {ranks}: resuming "
            f"from the averaged model at the start of epoch {stored.epoch + 1}, with a fresh optimizer state "
            "and a fresh state of the method"
        ]
        if before:
            lines.append(_in_words(options, before))
    if options.plan is not None:
        lines.append("--plan is not read again: the run keeps the settings that it started with")
    horizon, epoch_steps = stored.tuning["horizon"], stored.tuning.get("epoch_steps")
    if options.steps and epoch_steps:
        past, end = options.steps > round(horizon * epoch_steps), f"step {round(horizon * epoch_steps)}"
    else:
        past, end = bool(options.steps) or options.epochs > horizon, f"epoch {horizon:g}"
    if options.lr_schedule == "cosine" and past:
        lines.append(f"the cosine schedule keeps its horizon: the rate is 0 after {end}")
    return lines


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None or value == {} else show(value)


def check_inputs(inputs: dict[str, str], stored: Manifest, ranks: int) -> None:
    # Another number of ranks may need another graph.
    flags = {
        "data": "--data-root or --dataset",
        **({"graph": "--graph"} if stored.continues_exactly(ranks) else {}),
    }
    for name, culprit in flags.items():
        if inputs.get(name) != stored.inputs.get(name):
            raise InputError(
                f"cannot resume with another {name}: {culprit} gave {stored.inputs.get(name)} and now gives "
                f"{inputs.get(name)}. Restore it, or use another --out"
            )


def average_ranks(
    checkpoints: Checkpoints, stored: Manifest, module: nn.Module
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The plain mean of a checkpoint's unsplit models, buffers included, and each file's own history."""
    model: dict[str, Any] = {}
    totals: dict[str, Tensor] = {}
    holders: dict[str, int] = defaultdict(int)
    histories, without_mean = {}, derived_buffers.find(module)
    for name in stored.files:
        state = checkpoints.load(name)
        histories[name] = state["own_history"]
        for key, value in state["model"].items() if state["trains"] else ():
            if isinstance(value, Tensor) and value.is_floating_point() and key not in without_mean:
                totals[key] = totals.get(key, 0) + value.double()
                holders[key] += 1
                model.setdefault(key, value.new_empty(0))
            else:
                model.setdefault(key, value.clone() if isinstance(value, Tensor) else value)
    means = {key: (total / holders[key]).to(model[key].dtype) for key, total in totals.items()}
    return {**model, **means}, histories


def load_model(module: nn.Module, state: dict[str, Any], name: str) -> None:
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise InputError(f"the checkpoint does not fit {name} as it is now: {reason}") from error
