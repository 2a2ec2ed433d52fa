"""The parts of a run on one rank. `setup.py` makes them, and `run.py` drives them."""

from __future__ import annotations

from dataclasses import dataclass

from decentsgd.comm.channel import Channel
from decentsgd.training.job.batches import Dealer
from decentsgd.training.job.boards import Boards
from decentsgd.training.job.clock import ModelledClock
from decentsgd.training.job.console import Console
from decentsgd.training.job.health import Health
from decentsgd.training.job.learners import Learner
from decentsgd.training.job.members import Members
from decentsgd.training.job.optimizing import LocalStep
from decentsgd.training.job.progress import Progress
from decentsgd.training.methods.building import Method
from decentsgd.training.options.original import LogFiles
from decentsgd.training.options.resolved import Options
from decentsgd.training.storage.checkpoints import Checkpoints
from decentsgd.training.storage.constants import Constants
from decentsgd.training.storage.folder import RunFolder
from decentsgd.training.tasks.workload import Workload


@dataclass
class Job:
    options: Options
    channel: Channel
    members: Members
    console: Console
    folder: RunFolder
    boards: Boards
    checkpoints: Checkpoints
    rank_logs: LogFiles | None
    work: Workload
    #: What tells this run's data and graph from others.
    inputs: dict[str, str]
    #: The names of the task's metrics. The first is the headline.
    metrics: list[str]
    dealer: Dealer
    learner: Learner
    local_step: LocalStep
    method: Method
    constants: Constants
    clock: ModelledClock
    health: Health
    progress: Progress
    #: Whether the run had finished, and its model.pt is a better mean than the files that are left give.
    keeps_model: bool = False

    @property
    def last_step(self) -> int:
        options, progress = self.options, self.progress
        if progress.has_reached(options.until):
            return progress.step
        epochs_left = options.epochs - progress.epoch
        return options.steps or progress.step + epochs_left * self.dealer.steps - progress.step_in_epoch

    def epochs_after(self, step: int) -> float:
        """The epochs that the learning rate counts as done after this step, which is not in the past."""
        if self.constants.epoch_steps:
            return step / self.constants.epoch_steps
        progress = self.progress
        return progress.epoch + (progress.step_in_epoch + step - progress.step) / self.dealer.steps
