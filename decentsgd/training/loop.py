"""The training loop."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import Tensor

from decentsgd.data import Data
from decentsgd.errors import Disconnected
from decentsgd.training import evaluation, resuming, signals, summaries
from decentsgd.training.agreeing import StopVote
from decentsgd.training.batches import Dealer, seed_generators
from decentsgd.training.checkpoints import Checkpoints
from decentsgd.training.console import Console
from decentsgd.training.exits import Failure
from decentsgd.training.files import write_tensors
from decentsgd.training.folder import RunFolder
from decentsgd.training.learners import Learner
from decentsgd.training.methods import Method
from decentsgd.training.optimizing import LocalStep, learning_rate
from decentsgd.training.options import Options
from decentsgd.training.original import LogFiles
from decentsgd.training.progress import Progress, Scores
from decentsgd.training.tuning import Tuning
from decentsgd.transport.channel import Channel


@dataclass
class Training:
    """One rank's view of a run. Its methods are collective, and raise Failure on all ranks or on none."""

    options: Options
    tuning: Tuning
    inputs: dict[str, str]
    channel: Channel
    console: Console
    data: Data
    dealer: Dealer
    learner: Learner
    local_step: LocalStep
    method: Method
    folder: RunFolder
    checkpoints: Checkpoints
    rank_logs: LogFiles | None
    prunes: bool
    progress: Progress = field(default_factory=Progress)
    _counted_bytes: int = 0
    _diverged_in: int | None = None
    _disconnected: str | None = None
    _dead: set[int] = field(default_factory=set)

    def train(self) -> str | None:
        """Train to the last epoch and return None, or save on the way and return the reason to stop."""
        options, progress = self.options, self.progress
        self._counted_bytes = self.method.mixer.bytes_sent
        vote = StopVote(self.channel, options)
        while progress.epoch < options.epochs:
            for stop_asked in self._steps(vote):
                epoch_ended = progress.step_in_epoch == self.dealer.steps
                save_due = options.checkpoint_every and progress.step % options.checkpoint_every == 0
                if not (stop_asked or epoch_ended or save_due or self._disconnected):
                    continue
                vote.finish(f"after step {progress.step}")
                reason = self._review()
                if epoch_ended:
                    self._close_epoch()
                self._save()
                if epoch_ended:
                    self.write_logs()
                    self.console.say(summaries.epoch_line(progress.history[-1], options.epochs))
                if reason and progress.epoch < options.epochs:
                    return reason
        return None

    def _steps(self, vote: StopVote) -> Iterator[bool]:
        """Take the epoch's remaining steps. After each, yield whether the ranks have voted to stop."""
        options, progress, tally, count = self.options, self.progress, self.progress.tally, self.dealer.steps
        epoch_began = time.perf_counter() - tally.elapsed_s
        steps = self.dealer.epoch(progress.epoch, self.learner.replica)[progress.step_in_epoch :]
        examples = self.data.train.batches(
            [batch for step in steps for batch in step.batches],
            seeds=[seed for step in steps for seed in step.augmentation_seeds],
            workers=options.workers,
        )
        for index, step in enumerate(steps, progress.step_in_epoch):
            began = time.perf_counter()
            sizes = [len(batch) for batch in step.batches]
            lr = learning_rate(options, progress.epoch + index / count, self.tuning.horizon)
            seed_generators(step.seed + self.channel.rank, self.learner.device)
            outcome = self.local_step(itertools.islice(examples, len(sizes)), sizes, lr)
            computed = time.perf_counter()

            leads = self.method.leads(index, count, options.leader_every)
            try:
                self.method.mixer.step(outcome.loss if leads else None)
            except Disconnected as error:
                self._disconnected = str(error)
            progress.step, progress.step_in_epoch = progress.step + 1, index + 1
            if not math.isfinite(outcome.loss):
                self._diverged_in = self._diverged_in or progress.step
            stop_asked = vote.after_step(progress.step, bool(self._diverged_in or signals.received()))
            ended = time.perf_counter()

            tally.examples += sum(sizes)
            tally.loss += outcome.loss * sum(sizes)
            tally.correct += outcome.correct
            tally.compute_s += computed - began - outcome.comm_s
            tally.comm_s += ended - computed + outcome.comm_s
            tally.elapsed_s = ended - epoch_began
            self._report_deaths()
            self.console.advance(progress, options.epochs, count)
            yield stop_asked

    def _review(self) -> str | None:
        """Hear every rank before anything is saved. Returns the reason to stop, if there is one."""
        if not all(parameter.isfinite().all() for parameter in self.learner.module.parameters()):
            self._diverged_in = self._diverged_in or self.progress.step
        heard = self.channel.gather(
            (self._diverged_in, signals.received()), f"after step {self.progress.step}"
        )
        if diverged := [(step, rank) for rank, (step, _) in heard.items() if step]:
            step, rank = min(diverged)
            raise Failure(
                f"training diverged: the loss or the parameters of rank {rank} were not finite in step "
                f"{step}. Try a --lr below {self.options.lr:g}, --warmup-epochs or --clip-norm"
            )
        signalled = (f"rank {rank} received {name}" for rank, (_, name) in heard.items() if name)
        return self._disconnected or next(signalled, None)

    def _close_epoch(self) -> None:
        learner, data, options, mixer = self.learner, self.data, self.options, self.method.mixer
        with mixer.averaged():
            test_correct = evaluation.shared_correct(learner, data, options, self.channel)
        scores = Scores(learner.replica, evaluation.own_correct(learner, data, options), mixer.disagreement())
        self._count_bytes()
        reports = self.channel.gather((self.progress.tally, scores), f"after epoch {self.progress.epoch + 1}")
        self.progress.close_epoch(self.channel.rank, reports, test_correct, len(data.test))
        self._report_deaths()
        trainers = sorted({each.replica for _, each in reports.values()} & set(self.dealer.trainers))
        if trainers != self.dealer.trainers:
            self.dealer = Dealer(data.train.labels, options, trainers)

    def _count_bytes(self) -> None:
        """Call this when no exchange is in flight."""
        sent = self.method.mixer.bytes_sent
        self.progress.tally.bytes_sent += sent - self._counted_bytes
        self._counted_bytes = sent

    def _report_deaths(self) -> None:
        alive = self.channel.members
        if len(alive) + len(self._dead) < self.channel.size:
            for rank in sorted(set(range(self.channel.size)) - set(alive) - self._dead):
                self._dead.add(rank)
                self.console.say(
                    f"rank {rank} died before step {self.progress.step + 1}; {len(alive)} ranks go on, and "
                    "share its data from the next epoch"
                )

    def _save(self) -> None:
        mixer_state = self.method.mixer.state_dict()
        self._count_bytes()
        manifest, state = resuming.snapshot(self, mixer_state)
        self.checkpoints.save(self.channel, manifest, state, self.prunes, self.options.patience)

    def write_logs(self) -> None:
        history, logs = self.progress.history, self.rank_logs
        what = "while writing the logs"
        self.channel.from_first(lambda: self.folder.write_metrics(history, self.options.tensorboard), what)
        if logs is not None and history:
            self.channel.together(lambda: logs.write(self.channel.rank, self.progress.own_history), what)

    def export(self) -> None:
        """Write the averaged, unsplit model."""

        def write() -> None:
            assert state is not None
            # Copies, because a parameter is a view of the flat buffer and would take all of it along.
            own = {
                key: value.cpu().clone() if isinstance(value, Tensor) else value
                for key, value in state.items()
            }
            write_tensors(self.folder.model, own)

        with self.method.mixer.averaged():
            state = self.learner.full_state_dict()
            self.channel.from_first(write, "while writing model.pt", self.options.patience)
