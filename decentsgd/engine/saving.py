"""The format of `Gossip.state_dict()`: tensors and builtin types, so that it loads with weights_only."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms import identity
from decentsgd.comm.channel import Channel
from decentsgd.engine.engine import Engine
from decentsgd.engine.settings import Settings
from decentsgd.engine.topology import Topology
from decentsgd.errors import InputError
from decentsgd.storage import Format

FORMAT = Format("state of Gossip")
_WAY_OUT = "; give the same options, or go on with resume()"


def save(channel: Channel, settings: Settings, topology: Topology, engine: Engine) -> dict[str, Any]:
    in_flight = engine.timing.state_dict()  # first: an exchange in flight also changes the rule's state
    whole = len(topology.members) == engine.nodes.count
    return FORMAT.stamp(
        {
            "rank": channel.rank,
            "size": channel.size,
            "site": engine.nodes.place(),
            "dead": sorted(set(range(channel.size)) - set(channel.members)),
            "steps": engine.steps,
            "options": settings.maths() | {"schedule": topology.identity},
            "layout": [str(slot) for slot in engine.flat.slots],
            "slices": _slices(engine),
            "parameters": {
                slot.name: slot.view(engine.flat.parameters).clone() for slot in engine.flat.slots
            },
            # A schedule planned for survivors would not fit the whole job that loads this.
            "schedule": topology.schedule.state_dict() if whole else None,
            "schedule_sample": topology.sample(engine.steps),
            "algorithm": copied([part.state for part in engine.slices]),
            "bytes_sent": engine.mixer.bytes_sent,
            **copied(in_flight),
        }
    )


def readable(state: Any) -> dict[str, Any]:
    """The state in today's format, if it is one and whole."""
    if not isinstance(state, dict) or not {"format_version", "options", "steps"} <= state.keys():
        raise InputError("this is not a state that Gossip.state_dict() made")
    state = FORMAT.upgrade(state, "this state")
    needed = {"rank", "size", "layout", "parameters", "schedule", "algorithm", "correction", "bytes_sent"}
    if missing := needed - state.keys():
        raise InputError(f"this state lacks {', '.join(sorted(missing))}; load all that state_dict() gave")
    return state


def load(state: Any, channel: Channel, settings: Settings, topology: Topology, engine: Engine) -> None:
    """Check everything first, so that a refused state changes nothing."""
    state = readable(state)
    if (state["rank"], state["size"]) != (channel.rank, channel.size):
        raise InputError(
            f"this is the state of rank {state['rank']} of {state['size']}, not of rank {channel.rank} of "
            f"{channel.size}; each rank saves and loads its own, and resume() takes other ranks' states"
        )
    if (then := state.get("site")) != (now := engine.nodes.place()):
        raise InputError(f"the state was saved {_where(then)}, but this Gossip runs {_where(now)}{_WAY_OUT}")
    for name, difference in differences(state, settings, topology).items():
        raise InputError(f"the state was saved with {difference}{_WAY_OUT * (name != 'algorithm')}")
    require_model(state, engine)
    if state.get("slices", _slices(engine)) != _slices(engine):
        raise InputError(f"the state was saved with the model cut into other slices{_WAY_OUT}")

    buffers = engine.flat.parameters
    engine.timing.changes()
    if state["schedule"] is not None and len(topology.members) == engine.nodes.count:
        topology.restore(state["schedule"])
    for part, saved in zip(engine.slices, state["algorithm"], strict=True):
        part.state = copied(saved, part.of(buffers).device)
    engine.timing.load_state_dict(state)
    engine.steps, engine.mixer.bytes_sent = state["steps"], state["bytes_sent"]
    engine.mixer.checks.not_finite.clear()
    for slot in engine.flat.slots:
        slot.view(buffers).copy_(state["parameters"][slot.name])


def require_model(state: dict[str, Any], engine: Engine) -> None:
    for saved, slot in zip_longest(state["layout"], engine.flat.slots, fillvalue="nothing more"):
        if saved != str(slot):
            raise InputError(f"the state is another model's: it has {saved} where this one has {slot}")


def differences(state: dict[str, Any], settings: Settings, topology: Topology) -> dict[str, str]:
    """The options that were not these when the state was saved, each with words on how."""
    found = {}
    for name, value in (settings.maths() | {"schedule": topology.identity}).items():
        saved = state["options"].get(name, "None")  # an option that came later was not in use
        if saved != value and not (name == "algorithm" and identity.matches(settings.rule, saved)):
            found[name] = f"{name} {saved}, but this Gossip has {value}"
    if state.get("schedule_sample") and state["schedule_sample"] != topology.sample(state["steps"]):
        found.setdefault("schedule", "another schedule: this one starts alike, but has other rounds later")
    return found


def _where(site: dict[str, Any] | None) -> str:
    if site is None:
        return "without sites"
    kind = "shard" if site["sharded"] else "rank"
    return f"as {kind} {site['index']} of {site['size']} in site {site['node']} of {site['nodes']}"


def _slices(engine: Engine) -> list[list[int]]:
    return [[part.buffer, part.start, part.stop, part.lead] for part in engine.slices]


def copied(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict):
        return {key: copied(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(copied(item, device) for item in value)
    return value
