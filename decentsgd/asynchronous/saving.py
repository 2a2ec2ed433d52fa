"""The format of `AsyncGossip.state_dict()`, and resuming from some of the ranks' states."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from decentsgd.asynchronous.shadow import Shadow
from decentsgd.comm.channel import Channel
from decentsgd.errors import InputError
from decentsgd.formatting import name_ranks
from decentsgd.storage import Format

State = dict[str, Any]

FORMAT = Format("state of AsyncGossip")
_KIND = "asynchronous"
_WHAT = "while resuming"


def save(rank: int, steps: list[int], shadow: Shadow) -> State:
    """`steps` has the count of every rank. No exchange is in flight."""
    everything = shadow.parameters()
    parameters = {name: each.detach().clone() for name, each in everything.items() if name in shadow.trained}
    state = {"kind": _KIND, "rank": rank, "steps": steps, "bytes_sent": shadow.mixer.bytes_sent}
    frozen = [name for name in everything if name not in parameters]
    return FORMAT.stamp(state | {"parameters": parameters, "frozen": frozen})


def checked(state: Any, shadow: Shadow) -> State:
    """The state in today's version, if it fits the model."""
    if not isinstance(state, dict) or state.get("kind") != _KIND:
        raise InputError("this is not a state that AsyncGossip.state_dict() made")
    state = FORMAT.upgrade(state, "this state")
    if missing := {"rank", "steps", "bytes_sent", "parameters"} - state.keys():
        raise InputError(f"this state lacks {', '.join(sorted(missing))}; load all that state_dict() gave")
    saved, needed = state["parameters"], shadow.parameters()
    for name in sorted(saved.keys() | shadow.trained.difference(state.get("frozen", ()))):
        if (one := _describe(name, saved)) != (other := _describe(name, needed)):
            raise InputError(f"the state is another model's: it has {one} where this one has {other}")
    return state


def own(state: Any, shadow: Shadow, rank: int, size: int) -> State:
    state = checked(state, shadow)
    if (state["rank"], len(state["steps"])) != (rank, size):
        raise InputError(
            f"this is the state of rank {state['rank']} of {len(state['steps'])}, not of rank {rank} of "
            f"{size}; each rank loads its own, and resume() takes any"
        )
    return state


def require_one_call(steps: Iterable[list[int]]) -> None:
    first, *others = steps
    if other := next((each for each in others if each != first), None):
        raise InputError(
            f"the states are from different calls of state_dict(), after {sum(first)} and {sum(other)} steps "
            "in all; give all ranks one checkpoint"
        )


def combined(given: Iterable[Any], shadow: Shadow, channel: Channel) -> tuple[State, str]:
    """The state that this rank continues from, and a sentence on it. Collective."""
    states = channel.together(lambda: [checked(each, shadow) for each in given], _WHAT, channel.patience)
    mine = {state["rank"]: state for state in states}
    heard = channel.gather([(each["rank"], each["steps"], each["bytes_sent"]) for each in states], _WHAT)
    found = [(reader, *facts) for reader, held in heard.items() for facts in held]
    if not found:
        raise InputError("no rank was given a state to resume from")
    require_one_call(steps for _, _, steps, _ in found)
    steps = found[0][2]
    if len(steps) == channel.size == len({rank for reader, rank, *_ in found if reader == rank}):
        return mine[channel.rank], "each rank continues from its own state"

    readers = {rank: reader for reader, rank, *_ in reversed(found)}  # each state counts once
    parameters, model = {}, shadow.parameters()
    for name in channel.gather(list(states[0]["parameters"]) if states else [], _WHAT)[found[0][0]]:
        total = torch.zeros(
            model[name].shape, dtype=torch.promote_types(model[name].dtype, torch.float64), device="cpu"
        )
        for rank in (rank for rank, reader in readers.items() if reader == channel.rank):
            total += mine[rank]["parameters"][name].cpu()
        channel.sum_(total, _WHAT)
        parameters[name] = (total / len(readers)).to(model[name].dtype)
    said = f"all ranks continue from the mean of the saved models of {name_ranks(sorted(readers))}"
    if missing := sorted(set(range(len(steps))) - readers.keys()):
        said += f", because no rank has a state of {name_ranks(missing)}"
    if len(steps) != channel.size:
        steps = [(sum(steps) + rank) // channel.size for rank in range(channel.size)]
    sent = {rank: count for _, rank, _, count in found}
    return {
        "steps": steps,
        "bytes_sent": sent.get(channel.rank, max(sent.values())),
        "parameters": parameters,
    }, said


def _describe(name: str, tensors: Mapping[str, Tensor]) -> str:
    return f"{name} {tensors[name].dtype} {list(tensors[name].shape)}" if name in tensors else f"no {name}"
