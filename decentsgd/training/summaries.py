"""The texts of a run: its header, an epoch's line, and the closing summary with its advice."""

from __future__ import annotations

import socket
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from decentsgd.phrases import counted, size_text
from decentsgd.training.options import Options
from decentsgd.world import usable_cores

if TYPE_CHECKING:
    from decentsgd.training.loop import Training
    from decentsgd.transport.channel import Channel

# The share of the steps' time above which the summary says how to wait less.
MUCH_WAITING = 0.25


def header(training: Training, name: str, parameters: int) -> str:
    options, data, learner = training.options, training.data, training.learner
    rows = {"method": name, "ranks": f"{training.channel.size} on {learner.device.type}"}
    if options.stages > 1:
        rows["ranks"] += (
            f": {counted(learner.replicas, 'replica')} of {options.stages} stages "
            f"({learner.balance} layers), {options.pipeline_schedule} with {options.microbatches} "
            "micro-batches"
        )
    if gossip := training.method.gossip:
        rows["gossip"] = (
            f"graph {options.graph}, schedule {options.schedule}, budget {options.budget:g} "
            f"(matchings a step: {gossip.schedule.matchings_per_step:.3g}), rule {options.algorithm}"
        )
        if gossip.algorithm.uses_loss:
            rows["gossip"] += f", leader step every {options.leader_every}"
    rows["model"] = f"{options.model}, {parameters:,} parameters"
    rows["data"] = (
        f"{options.dataset}, {len(data.train):,} + {len(data.test):,} examples, split {options.split}"
    )
    if options.dataset not in ("fashion-sample", data.source):
        rows["data"] += f", from {data.source}"
    batch = f"{options.batch_size}" + f" x {options.accumulate}" * (options.accumulate > 1)
    rows["training"] = (
        f"{options.optimizer}, lr {options.lr:g} ({options.lr_schedule}), batch {batch} a replica, "
        f"{counted(options.epochs, 'epoch')} of {counted(training.dealer.steps, 'step')}"
    ) + f", {options.amp} autocast" * (options.amp is not None)
    rows["output"] = str(training.folder.path)
    return "\n".join(f"{key:<9}{text}" for key, text in rows.items())


def epoch_line(line: Mapping[str, Any], epochs: int) -> str:
    return (
        f"epoch {line['epoch']:>{len(str(epochs))}}/{epochs}  loss {line['train_loss']:.4f}  "
        f"train {line['train_acc']:.2f}%  test {line['test_acc']:.2f}% (own {line['local_test_acc']:.2f}%)  "
        f"disagreement {line['disagreement']:.2e}  {line['elapsed_s']:.1f} s"
    )


def summary(training: Training) -> str:
    """Collective."""
    line = training.progress.history[-1]
    share = line["comm_s"] / ((line["comm_s"] + line["compute_s"]) or 1)
    crowding, gossip = _crowding(training.channel), training.method.gossip
    text = (
        f"done: test accuracy {line['test_acc']:.2f}% after {counted(line['step'], 'step')} in "
        f"{line['elapsed_s']:.1f} s; {size_text(line['bytes_sent'])} sent; model in {training.folder.model}"
    )
    if share > MUCH_WAITING and training.learner.replicas > 1:
        text += f"\n{share:.0%} of the steps' time went to waiting for other ranks. {crowding}"
        text += advice(training.options, gossip.algorithm.supports if gossip else ())
    return text


def advice(options: Options, supported: Collection[str]) -> str:
    """The options that would cut this run's waiting, among those that its rule supports."""
    if not options.gossips:
        return "Gossip waits less: try --algorithm mix --overlap --wire bf16."
    can_overlap = "overlap" in supported and options.schedule not in ("fixed", "matcha")  # they may diverge
    ways = {
        "--overlap (exchange during compute)": can_overlap and not options.overlap,
        "--wire bf16 (half the bytes)": "wire_dtype" in supported and options.wire == "fp32",
        "a larger --average-every": options.average_every is not None,
        f"--budget {options.budget / 2:g} (talk half as often)": True,
    }
    return f"To wait less, try {' or '.join(way for way, helps in ways.items() if helps)}."


def _crowding(channel: Channel) -> str:
    """A sentence for when ranks wait for cores, which no option of the exchange can mend."""
    cores = usable_cores()
    host = socket.gethostname()
    mates = [
        theirs for where, theirs in channel.gather((host, cores), "at the end").values() if where == host
    ]
    shared = len(set().union(*mates))
    if len(mates) <= shared:
        return ""
    return f"{len(mates)} ranks share {counted(shared, 'core')} here, so much of it is waiting for a core.\n"
