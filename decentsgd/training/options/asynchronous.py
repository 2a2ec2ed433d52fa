"""Which of the other options go with --async."""

from __future__ import annotations

from collections.abc import Iterable

from decentsgd.errors import InputError
from decentsgd.training.options.declared import Flags


def unused(options: Flags, of_gossip: Iterable[str]) -> dict[str, str]:
    """The options that --async leaves without effect, each with the reason."""
    if not (options.asynchronous and options.gossips):
        return {}
    names = [name for name in of_gossip if name not in ("asynchronous", "graph", "wire")]
    reason = "with --async, where a rank averages with whichever neighbour is free"
    return dict.fromkeys([*names, "traffic", "algorithm_option", "plan"], reason) | {
        "deterministic": "with --async, whose results depend on timing",
        "trace": "with --async, whose exchanges are not timed",
    }


def check(options: Flags) -> None:
    obstacles = {
        f"--algorithm {options.algorithm}, whose ranks must step together": options.algorithm != "mix",
        "--stages, since the stages of a pipeline must step together": options.stages > 1,
        "--survive, since a rank that dies in an exchange takes its half with it": options.survive,
        "--virtual, whose ranks take turns and so have no pace of their own": options.virtual,
    }
    for obstacle, applies in obstacles.items():
        if applies and options.asynchronous and options.gossips:
            raise InputError(f"--async cannot go with {obstacle}; leave one of them out")
