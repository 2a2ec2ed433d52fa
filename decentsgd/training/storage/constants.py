"""Settings that are chosen once, when a run starts, and that every resume takes from the checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from decentsgd.formatting import size_text
from decentsgd.training.options.resolved import Options

_WSD_WARMUP = 0.05


@dataclass(frozen=True)
class Constants:
    #: The epoch at which a cosine or wsd schedule ends.
    horizon: float
    #: With --steps: the steps that count as an epoch for the learning rate, whatever ranks come and go.
    epoch_steps: int | None = None
    #: The epochs of the warm-up, where --warmup-epochs does not give them.
    warmup: float | None = None
    # These may come from --plan.
    balance: list[int] | None = None
    piece_bytes: int | None = None
    ddp: dict[str, Any] = field(default_factory=dict)


def choose(options: Options, model: nn.Module, epoch_steps: int) -> tuple[Constants, list[str]]:
    """The settings of a new run, and notes on what it took from the plan."""
    balance = None if options.balance is None else list(options.balance)
    horizon = options.steps / epoch_steps if options.steps else options.epochs
    warmup = None
    if options.warmup_steps is not None:
        warmup = options.warmup_steps / epoch_steps
    elif options.lr_schedule == "wsd" and not (options.warmup_epochs or "warmup_epochs" in options.given):
        warmup = _WSD_WARMUP * horizon
    fixed = Constants(horizon, epoch_steps if options.steps else None, warmup, balance)
    if options.plan is None:
        return fixed, []

    from decentsgd.profiling.plan_file import load_plan

    plan = load_plan(options.plan, model)
    piece_bytes = plan.piece_bytes if options.gossips else None
    ddp = plan.ddp_options() if options.algorithm == "ddp" else {}
    taken = []
    if options.stages > 1 and balance is None:
        balance = plan.balance(options.stages)
        taken.append(f"stages of {balance} layers")
    if piece_bytes:
        taken.append(f"pieces of {size_text(piece_bytes)}")
    if ddp:
        taken.append("DDP's buckets")
    notes = [
        f"{options.plan} sets {' and '.join(taken)}"
        if taken
        else f"{options.plan} sets nothing in this run, since it has no setting for this method and job"
    ]
    # The traffic changes the result, so the choice stays the user's.
    if options.gossips and plan.traffic and not (options.overlap and (options.traffic or 2) <= plan.traffic):
        notes.append(f"the plan suggests --overlap --traffic {plan.traffic:g}")
    return replace(fixed, balance=balance, piece_bytes=piece_bytes, ddp=ddp), notes
