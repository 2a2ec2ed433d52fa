"""Who trains in a run: the ranks that a launcher started, or whoever is at the meeting point.

Under --meet each process is a job of one rank, with a folder, logs and checkpoints of its own. Only its
Gossip reaches the others, and what the run asks of them goes through that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from decentsgd.comm.channel import Channel
from decentsgd.comm.group import TIMEOUT_S
from decentsgd.errors import Left
from decentsgd.training import signals
from decentsgd.training.job import evaluation
from decentsgd.training.job.batches import Dealer, dealer_for
from decentsgd.training.job.progress import Progress, absent_lines
from decentsgd.training.methods.quiet_gossip import QuietGossip
from decentsgd.training.options import meet
from decentsgd.training.options.resolved import Options
from decentsgd.training.storage.finding import Checkpoint
from decentsgd.training.tasks.workload import Workload

T = TypeVar("T")


class Members:
    """The ranks that a launcher started."""

    #: Whether all save in the same step, so that they can talk while they do.
    save_together = True

    def __init__(self, channel: Channel, replica: int) -> None:
        self._channel = channel
        #: Whose shard of the data this rank trains on.
        self.replica = replica

    @property
    def name(self) -> int:
        """This rank's number in messages."""
        return self._channel.job_ranks[self._channel.rank]

    def join(self, model: nn.Module, graph: Any, schedule: Any, **arguments: Any) -> QuietGossip:
        """Make the run's Gossip."""
        return QuietGossip(model, graph, schedule, **arguments)

    def leave(self) -> None:
        """Call it before closing that Gossip."""

    def condensed(self, value: Any, function: Callable[[dict[int, Any]], T], what: str) -> T:
        """`function` of all members' values, by rank. Collective."""
        return evaluation.condensed(self._channel, value, function, what)

    def redeal(self) -> Dealer | None:
        """Call it before each step. If the rest of the epoch must be dealt anew, it returns the dealer."""
        return None


class ChangingMembers(Members):
    """The ranks at a meeting point. A newcomer receives this object's state, and a checkpoint holds it."""

    save_together = False

    def __init__(
        self, options: Options, work: Workload, progress: Progress, found: Checkpoint | None
    ) -> None:
        self._options, self._work, self._progress, self._found = options, work, progress, found
        self._dealer = dealer_for(work, options, range(1))
        self.replica = -1

    @property
    def name(self) -> int:
        return self._gossip.alive[self._gossip.shard[0]]

    def join(self, model: nn.Module, graph: Any, schedule: Any, **arguments: Any) -> QuietGossip:
        """Returns once this rank holds the job's model, or the job holds that of this rank's checkpoint."""
        options, saved = self._options, next(self._found.states())[1]["mixer"] if self._found else None
        # A rate that counts epochs would differ between machines that hold different amounts of data.
        counts_epochs = options.lr_schedule == "step" or options.warmup_epochs
        data = self._work.fingerprint if counts_epochs else self._work.in_common
        facts = meet.common_flags(options.record()) | {"data": data}
        name = options.graph if options.gossips else None
        # --timeout is for silence. This one is for a rank that lives but does not step, as in an evaluation.
        arguments |= {"timeout": max(options.timeout, TIMEOUT_S), "carry": {"run": self}, "saved": saved}
        with signals.ending_the_wait():
            self._gossip = _Member(facts, model, name, schedule, **arguments)
        if saved:
            self._gossip.notes += (f"this rank's own checkpoint is of step {saved['steps']}",)
        return self._gossip

    def leave(self) -> None:
        if self._gossip.steps < (self._options.steps or 0):  # closing would say that the job is over
            self._gossip.leave()

    def condensed(self, value: Any, function: Callable[[dict[int, Any]], T], what: str) -> T:
        return function(dict(enumerate(self._gossip.gather(value))))

    def redeal(self) -> Dealer | None:
        progress, (index, count) = self._progress, self._gossip.shard
        if (index, count, self._gossip.steps) == (self.replica, len(self._dealer.trainers), progress.step):
            return None
        epochs = progress.position(self._dealer.steps)
        self.replica, progress.step = index, self._gossip.steps
        self._dealer = dealer_for(self._work, self._options, range(count))
        self._move_to(epochs)
        return self._dealer

    def state_dict(self) -> dict[str, Any]:
        progress = self._progress
        epochs = progress.position(self._dealer.steps)
        return {"epochs": epochs, "history": progress.history, "bytes_sent": progress.bytes_sent}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """This rank's log keeps its lines, and gains those of the evaluations that it has missed."""
        progress = self._progress
        last = progress.history[-1]["step"] if progress.history else -1
        missed = [line for line in state["history"] if line["step"] > last]
        progress.history += missed
        progress.own_history += absent_lines(len(missed))
        progress.bytes_sent = max(progress.bytes_sent, state["bytes_sent"])
        self._move_to(state["epochs"])
        self.replica = -1

    def _move_to(self, epochs: float) -> None:
        steps = self._dealer.steps
        self._progress.epoch, self._progress.step_in_epoch = divmod(round(epochs * steps), steps)


class _Member(QuietGossip):
    def __init__(self, facts: dict[str, str], *arguments: Any, **options: Any) -> None:
        self._facts = facts
        super().__init__(*arguments, **options)
        assert self._membership is not None
        self._membership.stop_waiting_if(signals.received)

    def step(self, loss: float | Tensor | None = None) -> None:
        try:
            super().step(loss)
        except Left as left:
            if not left.code:  # or else a signal has come, and the run goes on to save this step and stop
                raise
