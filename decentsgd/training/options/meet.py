"""Which of the other options go with --meet, and which all machines must share."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from decentsgd.errors import InputError
from decentsgd.graph_manager import SCHEDULES
from decentsgd.training.methods import BASELINES
from decentsgd.training.options.declared import LOCAL, Flags, Trait, flag, having

#: What --meet changes for the flags that are not given.
DEFAULTS = {"resume": True, "timeout": 30.0}
_FIXED_SIZE = "which is for a fixed number of ranks"


def check(options: Flags) -> None:
    if not options.meet:
        return
    gossips = options.gossips
    obstacles = {
        f"--algorithm {options.algorithm}, {_FIXED_SIZE}": options.algorithm in BASELINES,
        f"--task {options.task}, {_FIXED_SIZE}": options.convex,
        f"the graph file {options.graph}, {_FIXED_SIZE}": gossips
        and os.path.isfile(os.path.expanduser(options.graph)),
        f"--schedule {options.schedule}, {_FIXED_SIZE}": options.schedule not in (None, *SCHEDULES),
        f"--rotate, {_FIXED_SIZE}": options.rotate > 1,
        "--stages, since a pipeline needs every one of its stages": options.stages > 1,
        "--sites, since each rank carries a part of its site's model": options.sites,
        "--async, since members change at a step that all have reached": options.asynchronous,
        "--virtual, whose ranks are threads of one process": options.virtual,
        "--leader-every, since each rank has its own place in an epoch": options.leader_every > 1,
        "--until, since ranks that evaluate by themselves could end in different steps": options.until,
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise InputError(f"--meet cannot go with {obstacle}; leave one of them out")
    if not options.steps:
        raise InputError("--meet needs --steps, since an epoch's length changes when ranks come and go")
    if options.out is None:
        raise InputError("--meet needs --out, the folder in which a restarted rank finds its checkpoint")


def common_flags(record: Mapping[str, Any]) -> dict[str, str]:
    """What all members must share: the flags that shape the result, or say when to evaluate and log.

    The data is compared by its content, so that it may lie anywhere.
    """
    own = {*having(LOCAL), *having(Trait.INCIDENTAL), "compile", "deterministic", "dataset"} - {
        "eval_every",
        "log_every",
    }
    return {flag(name): "not given" if v is None else str(v) for name, v in record.items() if name not in own}
