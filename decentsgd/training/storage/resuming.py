"""Whether a command line may use a run folder and continue its checkpoint, and what to tell the user."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterable
from typing import Any

import networkx as nx

from decentsgd.errors import InputError
from decentsgd.factories import is_factory
from decentsgd.formatting import counted, listed, name_ranks
from decentsgd.graph_manager import SCHEDULES
from decentsgd.graph_manager.graphs.links import describe_links, links_of
from decentsgd.graph_manager.schedules.catalog import is_link_aware
from decentsgd.training.options.command_line import show
from decentsgd.training.options.declared import FREE, RESIZABLE, Trait, flag, having
from decentsgd.training.options.resolved import Options
from decentsgd.training.storage.checkpoints import Manifest
from decentsgd.training.storage.finding import Checkpoint
from decentsgd.training.storage.folder import Holdings


def refuse_other_results(options: Options, holdings: Iterable[Holdings], found: Checkpoint | None) -> None:
    """On no disk may the folder hold anything that this job would replace, unless this same run made it."""
    now = options.record()
    for place, names, config, is_foreign in holdings:
        if names and not options.resume:
            way_out = "add --resume to continue it, or use" if config else "use"
            what = "a run" if config else listed(names)
            raise InputError(f"{place} already holds {what}; {way_out} another --out")
        if is_foreign or (names and not (config or found)):
            raise InputError(
                f"{place} holds {listed(names)}, but no run that this version can resume; use another --out"
            )
        if "model.pt" in names and not found:
            raise InputError(
                f"{place} holds a finished model but no checkpoint to resume from; use another --out"
            )
        if config is None or names == ["config.json"]:
            continue
        # The checkpoint may be older than config.json, or newer, and the run may have changed in between.
        free = {*having(FREE), *(having(RESIZABLE) + having(Trait.RETUNABLE) if found else ())}
        stored, theirs = found.manifest.options if found else now, config["options"]
        other = {
            name: value
            for name, value in theirs.items()
            if name not in free and value not in (now.get(name, value), stored.get(name, value))
        }
        if other:
            raise InputError(
                f"{place} holds the results of another run: {_in_words(options, other)}. Repeat that run's "
                "flags, or use another --out"
            )


def differences(options: Options, found: Checkpoint) -> dict[str, Any]:
    """What shapes the result and was different up to the checkpoint, with its value there."""
    now = options.record()
    # An option that a later version added was not in use when the checkpoint was written.
    before = now | {name: Options().record()[name] for name in options.given} | found.manifest.options
    if _method_follows_traffic(before, options):
        before |= {name: now[name] for name in ("algorithm", "graph", "schedule", "asynchronous")}
        if not (before["overlap"] or now["overlap"]):  # off is False under gossip, and None under the mean
            before["overlap"] = now["overlap"]
    free = set(having(FREE))
    if not found.is_exact:
        free.remove("graph")  # otherwise `check_inputs` sees to it that it has only moved
    elif _is_file(now["schedule"]) and _is_file(before["schedule"]):
        free.add("schedule")  # a mixing matrix may move: Gossip compares its content
    changed = {name: before[name] for name in now if now[name] != before[name] and name not in free}
    return changed if found.is_exact else {"ranks": len(found.holders)} | changed


def _method_follows_traffic(stored: dict[str, Any], options: Options) -> bool:
    """Where no method or graph is named, `--traffic` decides between the mean and gossip, also on resume."""
    methods = {(stored["algorithm"], stored["graph"]), (options.algorithm, options.record()["graph"])}
    return methods == {("mix", "complete"), ("mean", None)} and "algorithm" not in options.given


def has_finished(options: Options, stored: Manifest) -> bool:
    last = stored.history[-1] if stored.history else {}
    if options.until and last.get("step") == stored.step and options.until.met_by(last):
        return True
    return stored.step == options.steps if options.steps else stored.epoch == options.epochs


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


def check_options(options: Options, found: Checkpoint) -> None:
    """Refuse, by name, the options that would make the rest of the run differ from its beginning."""
    stored, before = found.manifest, _asked_to_change(options, found)
    if bool(options.meet) != bool(stored.options.get("meet")):
        raise InputError(
            f"{options.out} holds a run {'without' if options.meet else 'with'} --meet, whose checkpoints "
            "are of another kind; repeat the run's own flags, or use another --out"
        )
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


def _asked_to_change(options: Options, found: Checkpoint) -> dict[str, Any]:
    """The differences, less those that come with another number of ranks."""
    before = differences(options, found)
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


def notes(options: Options, found: Checkpoint, ranks: int) -> list[str]:
    """What a user should know about how the run continues."""
    stored, before = found.manifest, _asked_to_change(options, found)
    lines = [f"{found.losses()}, so only {name_ranks(found.holders)} can be restored"] if found.lost else []
    unit, done = ("step", stored.step) if options.steps else ("epoch", stored.epoch)
    if done == (options.steps or options.epochs):
        return [*lines, f"the run has finished its {counted(done, unit)}; a larger --{unit}s continues it"]
    if found.is_exact:
        lines.append(f"resuming after step {stored.step}, in epoch {stored.epoch + 1}")
    else:
        lines.append(
            f"the checkpoint is of {counted(len(found.holders), 'rank')} and this job has {ranks}: resuming "
            f"from the averaged model after step {stored.step}, at the start of epoch {stored.epoch + 1}, "
            "with a fresh optimizer state and a fresh state of the method"
        )
    if before:
        kept = ". Each rank keeps its model and optimizer state" * found.is_exact
        lines.append(_in_words(options, before) + kept)
    if options.plan is not None:
        lines.append("--plan is not read again: the run keeps the settings that it started with")
    return lines


def _shown(value: Any) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "not given" if value is None or value == {} else show(value)


def check_inputs(inputs: dict[str, str], found: Checkpoint) -> None:
    # Another number of ranks may need another graph.
    flags = {"data": "--data-root or --dataset"} | (
        {"graph": "--graph"} if found.is_exact and "graph" in inputs.keys() & found.manifest.inputs else {}
    )
    for name, culprit in flags.items():
        if inputs.get(name) != (before := found.manifest.inputs.get(name)):
            raise InputError(
                f"cannot resume with another {name}: {culprit} gave {before} and now gives "
                f"{inputs.get(name)}. Restore it, or use another --out"
            )
