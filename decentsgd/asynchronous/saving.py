"""The format of `AsyncGossip.state_dict()`. Nothing is in flight when it is taken."""

from itertools import zip_longest
from typing import Any

from decentsgd.comm.agreement import Difference
from decentsgd.engine.flat import FlatState
from decentsgd.errors import InputError
from decentsgd.storage import Format

FORMAT = Format("state of AsyncGossip")
_KIND = "asynchronous"


def save(rank: int, steps: list[int], bytes_sent: int, flat: FlatState) -> dict[str, Any]:
    """`steps` has the count of every rank."""
    parameters = {slot.name: slot.view(flat.parameters).clone() for slot in flat.slots}
    return FORMAT.stamp(
        {"kind": _KIND, "rank": rank, "steps": steps, "bytes_sent": bytes_sent, "parameters": parameters}
    )


def checked(state: Any, rank: int, size: int, flat: FlatState) -> dict[str, Any]:
    """The state in today's version, if it is this rank's and fits the model."""
    if not isinstance(state, dict) or state.get("kind") != _KIND:
        raise InputError("this is not a state that AsyncGossip.state_dict() made")
    state = FORMAT.upgrade(state, "this state")
    if missing := {"rank", "steps", "bytes_sent", "parameters"} - state.keys():
        raise InputError(f"this state lacks {', '.join(sorted(missing))}; load all that state_dict() gave")
    if (state["rank"], len(state["steps"])) != (rank, size):
        raise InputError(
            f"this is the state of rank {state['rank']} of {len(state['steps'])}, not of rank {rank} of "
            f"{size}; each rank saves and loads its own"
        )
    saved = (f"{name} {tensor.dtype} {list(tensor.shape)}" for name, tensor in state["parameters"].items())
    needed = (f"{slot.name} {slot.dtype} {list(slot.shape)}" for slot in flat.slots)
    for one, other in zip_longest(saved, needed, fillvalue="nothing more"):
        if one != other:
            raise InputError(f"the state is another model's: it has {one} where this one has {other}")
    return state


def from_different_calls(found: Difference) -> str:
    return (
        f"ranks {found.rank} and {found.other_rank} were given states from different calls of state_dict(), "
        f"after {sum(found.value)} and {sum(found.other_value)} steps in all; give all one checkpoint"
    )
