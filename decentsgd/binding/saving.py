"""The format of `Gossip.state_dict()`: tensors and builtin types, so that it loads with weights_only."""

from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from decentsgd.binding.engine import Engine
from decentsgd.binding.route import Route
from decentsgd.binding.settings import Settings
from decentsgd.errors import InputError
from decentsgd.graph_manager import restore_schedule
from decentsgd.transport.channel import Channel

FORMAT_VERSION = 1


def save(channel: Channel, settings: Settings, route: Route, engine: Engine) -> dict[str, Any]:
    correction = engine.correction()  # first: the exchange in flight also changes the rule's state
    return {
        "format_version": FORMAT_VERSION,
        "rank": channel.rank,
        "size": channel.size,
        "options": _options(settings, route),
        "layout": [str(slot) for slot in engine.flat.slots],
        "parameters": {slot.name: slot.view(engine.flat.parameters).clone() for slot in engine.flat.slots},
        # A schedule planned for survivors would not fit the whole job that loads this.
        "schedule": route.schedule.state_dict() if len(route.members) == channel.size else None,
        "algorithm": _copied(engine.states),
        "correction": _copied(correction),
        "bytes_sent": engine.mixer.bytes_sent,
    }


def load(state: dict[str, Any], channel: Channel, settings: Settings, route: Route, engine: Engine) -> None:
    """Check everything first, so that a refused state changes nothing."""
    if not isinstance(state, dict) or not {"format_version", "options", "steps"} <= state.keys():
        raise InputError("this is not a state that Gossip.state_dict() made")
    if state["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"this state has format {state['format_version']}, and this version of decentsgd reads up to "
            f"{FORMAT_VERSION}; upgrade decentsgd"
        )
    if (state["rank"], state["size"]) != (channel.rank, channel.size):
        raise InputError(
            f"this is the state of rank {state['rank']} of {state['size']}, not of rank {channel.rank} of "
            f"{channel.size}; each rank saves and loads its own"
        )
    for name, value in _options(settings, route).items():
        if state["options"][name] != value:
            raise InputError(
                f"the state was saved with {name} {state['options'][name]}, but this Gossip has {value}"
            )
    for saved, slot in zip_longest(state["layout"], engine.flat.slots, fillvalue="nothing more"):
        if saved != str(slot):
            raise InputError(f"the state is another model's: it has {saved} where this one has {slot}")

    buffers = engine.flat.parameters
    if state["schedule"] is not None and len(route.members) == channel.size:
        route.schedule = restore_schedule(state["schedule"])
    states = [_copied(saved, x.device) for saved, x in zip(state["algorithm"], buffers, strict=True)]
    engine.restore(states, state["correction"])
    engine.mixer.bytes_sent = state["bytes_sent"]
    for slot in engine.flat.slots:
        slot.view(buffers).copy_(state["parameters"][slot.name])


def _options(settings: Settings, route: Route) -> dict[str, str]:
    return settings.maths() | {"schedule": route.identity}


def _copied(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if isinstance(value, dict):
        return {key: _copied(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_copied(item, device) for item in value)
    return value
