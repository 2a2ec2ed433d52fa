"""Runs that differ only by their seed, as one row and one curve."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from decentsgd.reporting import labels
from decentsgd.reporting.runs import Run
from decentsgd.training.options.declared import FLAGS, Trait, having

# Seeds must be measured at the same steps to have a mean.
_IGNORED = {"seed", *having(Trait.INCIDENTAL), *having(Trait.LOCAL)} - {"eval_every", "log_every"}
_DEFAULTS = {field.name: field.default for field in FLAGS}


@dataclass(frozen=True)
class Group:
    name: str
    setup: str
    runs: list[Run]


def groups_of(runs: Sequence[Run], each: bool = False) -> list[Group]:
    """`each` keeps all runs apart. A seed that comes again is no new sample, and starts another group."""
    members: dict[object, list[tuple[Run, str]]] = {}
    seen = Counter[tuple[str, str]]()
    for run, name in zip(runs, labels.names(runs), strict=True):
        kind, seed = "" if each else kind_of(run), "" if each else str(run.options.get("seed"))
        seen[kind, seed] += 1
        members.setdefault((kind, seen[kind, seed]), []).append((run, name))
    groups = [[run for run, _ in pairs] for pairs in members.values()]
    setups = labels.setups([group[0] for group in groups], ["seed"] if len(groups) < len(runs) else [])
    return list(map(Group, map(_shared_name, members.values()), setups, groups))


def kind_of(run: Run, ignored: Collection[str] = ()) -> str:
    """Defaults are left out, so that a run from before an option existed equals one that does not use it."""
    chosen = {
        name: value
        for name, value in labels.flat(run.options).items()
        if name not in _IGNORED and name.rpartition(".")[2] not in ignored
        if value not in (None, _DEFAULTS.get(name))
    }
    return json.dumps([run.ranks, chosen, run.changes], sort_keys=True)


def _shared_name(members: list[tuple[Run, str]]) -> str:
    (_, first), *others = members
    if not others:
        return first
    bare = {re.sub(r"[,_/-]?seed[=_-]?\d+", "", name).lstrip(",_/-") or "all seeds" for _, name in members}
    return bare.pop() if len(bare) == 1 else f"{first} and {len(others)} more"
