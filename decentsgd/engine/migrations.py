"""From the states that earlier releases saved to today's."""

from collections.abc import Sequence
from typing import Any

_WIRES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16"}


def to_version_2(state: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had two forms of what is in flight, and its `traffic` scaled the learning rate."""
    options = dict(state["options"])
    wire = options.pop("wire_dtype", "None")
    whole: dict[str, Any] = {"step": state["steps"] - 1, "rounds": 1, "rates": [], "before": None}
    flights = [whole | {"slice": k, "values": each} for k, each in enumerate(state.get("correction") or ())]
    flights += [
        each | {"before": each["snapshot"], "values": each["mixed"]} for each in state.get("flights", ())
    ]
    return state | {
        "options": options | {"wire": _WIRES.get(wire, wire)},
        "flights": flights,
        "replaced": options.get("traffic", "None") != "None",
    }


def convert_drift(state: dict[str, Any], rates: Sequence[tuple[slice, float]]) -> None:
    """Version 1 kept the drift correction for a rate of 1, with sums of rates in place of counts of steps.

    It did not save the rates, so this takes the optimizer's, when a slice's state is loaded.
    """
    own = state.get("_drift")
    if own is None or "highest" in own:
        return
    own["highest"] = {(part.start, part.stop): lr for part, lr in rates}
    for part, lr in rates:
        own["c"][part] *= lr
    for name in ("running", "span"):
        steps = [total / own["highest"][key] for key, total in own[name].items() if own["highest"].get(key)]
        own[name] = max(steps, default=0) or int(name == "span")
