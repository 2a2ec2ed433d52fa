"""The format of `Gossip.state_dict()`: tensors and builtin types, so that it loads with weights_only."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms import identity
from decentsgd.engine import migrations
from decentsgd.engine.engine import Engine
from decentsgd.errors import InputError
from decentsgd.storage import Format

FORMAT = Format("state of Gossip", [migrations.to_version_2])
_WAY_OUT = "; give the same options, or go on with resume()"


def save(engine: Engine) -> dict[str, Any]:
    channel, model, topology = engine.nodes.channel, engine.model, engine.exchange.topology
    flights = model.loop.state_dict()  # first: an exchange in flight also changes the rule's state
    overwrites = engine.hooks.overwrites
    return FORMAT.stamp(
        {
            "rank": channel.rank,
            "size": channel.size,
            "site": engine.nodes.place(),
            "dead": sorted(set(range(channel.size)) - set(channel.members)),
            "steps": engine.steps,
            "options": _options(engine),
            "layout": [str(slot) for slot in model.flat.slots],
            "slices": _slices(engine),
            "parameters": {slot.name: slot.view(model.buffers).clone() for slot in model.flat.slots},
            "schedule": topology and topology.state_dict(),
            "schedule_sample": topology and topology.sample(engine.steps),
            "algorithm": copied([part.state for part in model.slices]),
            "flights": copied(flights),
            "bytes_sent": engine.counters.bytes_sent,
            "master_weights": sorted(engine.masters.keys),
            "overwrites": overwrites and overwrites.state(engine.hooks.overwritten(in_step=False)),
        }
    )


def readable(state: Any) -> dict[str, Any]:
    """The state in today's format, if it is one and whole."""
    if not isinstance(state, dict) or not {"format_version", "options", "steps"} <= state.keys():
        raise InputError("this is not a state that Gossip.state_dict() made")
    needed = {"rank", "size", "layout", "parameters", "schedule", "algorithm", "bytes_sent"}
    if (
        missing := needed - state.keys()
        or {"flights"} - (state := FORMAT.upgrade(state, "this state")).keys()
    ):
        raise InputError(f"this state lacks {', '.join(sorted(missing))}; load all that state_dict() gave")
    return state


def load(state: dict[str, Any], engine: Engine) -> None:
    """Check everything first, so that a refused state changes nothing."""
    channel, model = engine.nodes.channel, engine.model
    if (state["rank"], state["size"]) != (channel.rank, channel.size):
        raise InputError(
            f"this is the state of rank {state['rank']} of {state['size']}, not of rank {channel.rank} of "
            f"{channel.size}; each rank saves and loads its own, and resume() takes other ranks' states"
        )
    if (then := state.get("site")) != (now := engine.nodes.place()):
        raise InputError(f"the state was saved {_where(then)}, but this Gossip runs {_where(now)}{_WAY_OUT}")
    for name, difference in differences(state, engine).items():
        raise InputError(f"the state was saved with {difference}{_WAY_OUT * (name != 'algorithm')}")
    require_model(state, engine)
    if state.get("slices", _slices(engine)) != _slices(engine):
        raise InputError(f"the state was saved with the model cut into other slices{_WAY_OUT}")

    model.loop.discard()
    if engine.exchange.topology is not None:
        engine.exchange.topology.restore(state["schedule"])
    for part, saved in zip(model.slices, state["algorithm"], strict=True):
        part.state = copied(saved, part.of(model.buffers).device)
        migrations.convert_drift(part.state, engine.hooks.optimizers.rates(model.flat, part))
    model.loop.load_state_dict(state["flights"])
    for slot in model.flat.slots:
        slot.view(model.buffers).copy_(state["parameters"][slot.name])
    engine.go_on_from(state["steps"], state["bytes_sent"])
    engine.masters.keys.update(state.get("master_weights", ()))
    if overwrites := engine.hooks.overwrites:
        overwrites.load(state.get("overwrites"))


def require_model(state: dict[str, Any], engine: Engine) -> None:
    for saved, slot in zip_longest(state["layout"], engine.model.flat.slots, fillvalue="nothing more"):
        if saved != str(slot):
            raise InputError(f"the state is another model's: it has {saved} where this one has {slot}")


def differences(state: dict[str, Any], engine: Engine) -> dict[str, str]:
    """The options that were not these when the state was saved, each with words on how."""
    found, topology = {}, engine.exchange.topology
    for name, value in _options(engine).items():
        saved = state["options"].get(name, "None")  # an option that came later was not in use
        if saved != value and not (name == "algorithm" and identity.matches(engine.plan.rule, saved)):
            found[name] = f"{name} {saved}, but this Gossip has {value}"
    if state.get("replaced"):
        found["traffic"] = "a meaning of traffic that has since been replaced"
    if topology and state.get("schedule_sample") not in (None, topology.sample(state["steps"])):
        found.setdefault("schedule", "another schedule: this one starts alike, but has other rounds later")
    return found


def _options(engine: Engine) -> dict[str, str]:
    topology = engine.exchange.topology
    return engine.plan.maths() | {"schedule": topology.identity if topology else "None"}


def _where(site: dict[str, Any] | None) -> str:
    if site is None:
        return "without sites"
    kind = "shard" if site["sharded"] else "rank"
    return f"as {kind} {site['index']} of {site['size']} in site {site['node']} of {site['nodes']}"


def _slices(engine: Engine) -> list[list[int]]:
    return [[part.buffer, part.start, part.stop, part.lead] for part in engine.model.slices]


def copied(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(copied(item, device) for item in value)
    return value
