"""The flags of one run, filled in from the defaults and checked against each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from decentsgd.algorithms import usual_algorithm
from decentsgd.errors import InputError
from decentsgd.graph_manager.schedules.link_aware import LINK_AWARE
from decentsgd.training.options import combinations, meet
from decentsgd.training.options.declared import ASSIGNMENTS, FLAGS, GOSSIP, Flags, flag, having
from decentsgd.training.tasks import TASKS


@dataclass(frozen=True)
class Options(Flags):
    """What a run was asked to do."""

    @classmethod
    def resolve(
        cls, given: Mapping[str, Any], defaults: Mapping[str, Any], optional: frozenset[str] = frozenset()
    ) -> Options:
        """Check what was `given`, and fill in the rest from `defaults` and then from the fields' own.

        An option without effect is refused, or left out if it is `optional`.
        """
        task = TASKS.get(given.get("task", "classification"))
        defaults = {**defaults, **(task.defaults if task else {})}
        optimizer = given.get("optimizer")
        if optimizer in ("adam", "adamw", "muon") and "adam" not in defaults.get("optimizer", ""):
            defaults["lr"] = 0.001
        if optimizer == "muon":
            defaults["momentum"] = 0.95
        implied = {"schedule": LINK_AWARE} if given.get("comm_seconds") else {}
        defaults |= meet.DEFAULTS if given.get("meet") else {}
        chosen = {**defaults, **implied, **given}
        of_gossip = (chosen.keys() & having(GOSSIP)) - set(combinations.WITHOUT_A_GRAPH)
        chosen.setdefault(
            "algorithm", usual_algorithm(chosen.get("traffic"), chosen.get("wire"), bool(of_gossip))
        )
        for name in ASSIGNMENTS:
            chosen[name] = tuple(sorted(dict(chosen.get(name, ())).items()))
        for name, read in task.readers.items() if task else ():
            try:
                chosen |= {name: read(chosen[name])} if name in chosen else {}
            except ValueError as error:
                raise InputError(f"{flag(name)}: {error}") from None
        options = cls(**chosen, given=frozenset(given))
        if idle := options.without_effect().keys() & given & optional:
            return cls.resolve({name: given[name] for name in given if name not in idle}, defaults, optional)
        for name, reason in options.without_effect().items():
            if name in given:
                raise InputError(f"{flag(name)} has no effect {reason}; leave it out")
        combinations.check(options)
        return options

    def without_effect(self) -> dict[str, str]:
        """The options that this combination does not use, each with the reason."""
        return combinations.without_effect(self, having(GOSSIP))

    def record(self) -> dict[str, Any]:
        """The options as JSON values. Those that this combination does not use are None."""
        unused = self.without_effect()
        record = {field.name: getattr(self, field.name) for field in FLAGS}
        record |= {name: dict(record[name]) for name in ASSIGNMENTS}
        if self.traffic and self.gossips:  # it chooses these, and the header says how
            record |= dict.fromkeys({"budget", "wire"} - self.given)
        if not self.gossips:
            record |= dict.fromkeys({"overlap", "wire"} - self.given)
        if self.convex:  # a step then takes the whole shard
            record |= dict.fromkeys({"batch_size"} - self.given)
        if self.until:
            record["until"] = str(self.until)
        if self.task not in TASKS:
            record |= dict.fromkeys({"model", "dataset"} - self.given)
        return {
            name: None if name in unused else list(value) if isinstance(value, tuple) else value
            for name, value in record.items()
        }
