"""Where a run stands when its ranks step at their own pace.

The run's step is the mean of the ranks' steps, so an epoch is as much work as ever, whoever does it. A rank
passes over its own shard as often as it gets to. The ranks meet only where the run logs, evaluates or saves.
News of the count is a little late, so they take a few steps too many before a meeting, and as many fewer
before the next.
"""

from decentsgd.training.job.progress import Progress
from decentsgd.training.methods.asynchronous import CountedGossip
from decentsgd.training.options.resolved import Options


class Pace:
    """All ranks make it before any takes a step, so that they count from the same point."""

    def __init__(self, gossip: CountedGossip, progress: Progress, epoch_steps: int) -> None:
        self.gossip, self._progress, self._epoch_steps = gossip, progress, epoch_steps
        self._ranks = len(gossip.steps_by_rank)
        self._head_start = progress.step * self._ranks - gossip.total_steps

    def next_meeting(self, options: Options, last_step: int) -> int:
        step = self._progress.step
        periods = filter(None, (options.eval_every, options.checkpoint_every, options.log_every))
        epoch_end = last_step if options.steps else step + self._epoch_steps - self._progress.step_in_epoch
        return min(last_step, epoch_end, *((step // every + 1) * every for every in periods))

    def follow(self, meeting: int) -> None:
        """Move the progress to the mean of the steps that this rank has heard of, up to the meeting."""
        progress = self._progress
        step = min(meeting, (self._head_start + self.gossip.total_steps) // self._ranks)
        epochs, progress.step_in_epoch = divmod(
            progress.step_in_epoch + step - progress.step, self._epoch_steps
        )
        progress.step, progress.epoch = step, progress.epoch + epochs
