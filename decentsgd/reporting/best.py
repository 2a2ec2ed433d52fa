"""Of the rows that differ only by tuned settings, such as the learning rate, the best one."""

import math
from collections.abc import Collection, Sequence
from statistics import fmean

from decentsgd.errors import InputError
from decentsgd.reporting import table
from decentsgd.reporting.groups import Group, kind_of
from decentsgd.reporting.labels import flat
from decentsgd.reporting.view import View, default_axes
from decentsgd.training.options.goals import Goal

#: These change neither the problem nor the bytes. A rule's own `lr`, `momentum` and `gamma` are meant too.
TUNED = (
    *("lr", "momentum", "nesterov", "weight_decay", "clip_norm", "gamma"),
    *("lr_schedule", "lr_milestones", "decay_share", "warmup_epochs", "warmup_steps", "warmup_from"),
    *("outer_lr", "outer_momentum", "outer_every", "drift"),
)


def best_of(groups: Sequence[Group], view: View, also_tuned: Collection[str] = ()) -> list[Group]:
    """The best is the first to reach the goal, if there is one, and else the one that ends best."""
    runs = [run for group in groups for run in group.runs]
    known = {key.rpartition(".")[2] for run in runs for key in flat(run.options)}
    for name in set(also_tuned) - known:
        raise InputError(f"--tuned: no run has an option {name.replace('_', '-')}")
    try:
        rising = (view.goal or Goal.read(f"{view.metric}=0")).rising
    except ValueError:
        raise InputError(
            f"--best must know which way {view.metric} improves; add --target '{view.metric}>=LEVEL' or '<='"
        ) from None
    axis = (view.against or default_axes(runs, view))[0]

    def rank(group: Group) -> tuple[bool, float, float]:
        """A run that was cut off, as by diverging, loses to all that have finished."""
        cost = table.cost(group, view.goal, axis).mean
        final = fmean(
            next((line[view.metric] for line in run.curve(view.metric)[-1:]), math.nan) for run in group.runs
        )
        return (
            not all(map(table.has_finished, group.runs)),
            math.inf if cost is None else cost,
            math.inf if math.isnan(final) else -final if rising else final,
        )

    methods: dict[str, list[Group]] = {}
    for group in groups:
        methods.setdefault(
            kind_of(group.runs[0], {*TUNED, *also_tuned, "eval_every", "log_every"}), []
        ).append(group)
    return [min(settings, key=rank) for settings in methods.values()]
