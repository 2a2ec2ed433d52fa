"""A run's training steps, in which no rank waits for all others."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Iterator

from decentsgd.comm import devices
from decentsgd.engine.events import WAITING
from decentsgd.errors import Disconnected, NonFinite
from decentsgd.training import signals
from decentsgd.training.job.batches import Deal, seed_generators
from decentsgd.training.job.learners import Batch
from decentsgd.training.job.ledger import Ledger
from decentsgd.training.job.optimizing import learning_rate
from decentsgd.training.job.pace import Pace
from decentsgd.training.job.parts import Job
from decentsgd.training.job.stopping import StopVote
from decentsgd.training.job.watch import Watch

MOST_UNSAVED_S = 15 * 60


class Steps:
    """All ranks make it once the run's progress is restored, and before any takes a step."""

    def __init__(self, job: Job) -> None:
        self._job, self._progress, self._health = job, job.progress, job.health
        self.ledger = Ledger(job.progress, job.health, job.learner.device)
        #: Why the survivors can no longer gossip, once that is so.
        self.disconnected: str | None = None
        self.watch = Watch(job)
        self.saved_at = time.monotonic()
        self._sees_trouble = False
        gossip = job.method.asynchronous
        self._pace = Pace(gossip, job.progress, job.dealer.steps) if gossip else None

    def take(self, vote: StopVote) -> Iterator[bool]:
        """Yields wherever all ranks stand at the same step; True means that they must review the run."""
        return self._at_own_pace(self._pace) if self._pace else self._of_the_epoch(vote)

    def _of_the_epoch(self, vote: StopVote) -> Iterator[bool]:
        """Take the epoch's remaining steps. After each, yield whether the ranks have voted for a review."""
        job, progress = self._job, self._progress
        left = job.last_step - progress.step
        for deal, batches in self._batches(progress.epoch, progress.step_in_epoch, left):
            sent = job.method.combiner.bytes_sent
            with self._timed("compute_s"):
                self._step(deal, list(batches))
            job.dealer = (dealer := job.members.redeal()) or job.dealer
            with self._timed("comm_s"), job.method.phase(WAITING):
                stop_asked = vote.after_step(progress.step, self._wants_review())
                if job.options.models_time:  # on the clock, since the other ranks take their turns in it
                    job.clock.count_step(progress.step - 1, sent, progress.tally)
            job.console.advance(progress, job.last_step, job.method.take_notes())
            yield stop_asked
            self._sees_trouble &= not stop_asked  # it was another rank's, which has left
            if dealer:
                return

    def _at_own_pace(self, pace: Pace) -> Iterator[bool]:
        """Step from one meeting of the ranks to the next, and yield True at each.

        No vote is needed: a rank that wants to stop goes to meet the others, who come after their next step.
        Each takes at least one step between two meetings, so that it has something to report.
        """
        job, gossip, progress, count = self._job, pace.gossip, self._progress, self._job.dealer.steps
        meeting = pace.next_meeting(job.options, job.last_step)
        while True:
            for deal, batches in self._batches(*divmod(gossip.steps, count), count):
                with self._timed("compute_s"):
                    self._step(deal, list(batches))
                pace.follow(meeting)
                job.console.advance(progress, job.last_step, ())
                if progress.step == meeting or gossip.awaited or self._wants_review():
                    with self._timed("comm_s"), self._noting_trouble():
                        gossip.finish()
                    pace.follow(meeting)
                    yield True
                    meeting = pace.next_meeting(job.options, job.last_step)

    def _batches(self, epoch: int, start: int, most: int) -> Iterator[tuple[Deal, Iterator[Batch]]]:
        """Some of an epoch's steps, each with its batches, which are loaded as they are asked for."""
        job = self._job
        dealt = itertools.islice(job.dealer.epoch(epoch, job.members.replica, start), most)
        deals, for_batches, for_seeds = itertools.tee(dealt, 3)
        examples = job.work.train.batches(
            (batch for deal in for_batches for batch in deal.batches),
            seeds=(seed for deal in for_seeds for seed in deal.augmentation_seeds),
            workers=job.options.workers,
        )
        examples = job.learner.feed(examples)
        return ((deal, itertools.islice(examples, len(deal.batches))) for deal in deals)

    @contextlib.contextmanager
    def _timed(self, kind: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        tally, seconds = self._progress.tally, time.perf_counter() - began
        setattr(tally, kind, getattr(tally, kind) + seconds)
        tally.elapsed_s += seconds

    def _wants_review(self) -> bool:
        is_due = self.must_save() or self.watch.wants_a_look
        return bool(self._sees_trouble or self._health.trouble or signals.received() or is_due)

    def must_save(self) -> bool:
        """Whether a kill would now lose too much, in a run that has not been told how often to save."""
        return not self._job.options.checkpoint_every and time.monotonic() - self.saved_at > MOST_UNSAVED_S

    @contextlib.contextmanager
    def _noting_trouble(self) -> Iterator[None]:
        """What the combiner finds is told at the next review, by all ranks together."""
        try:
            yield
        except Disconnected as error:
            self.disconnected = str(error)
        except NonFinite as error:
            self._sees_trouble = True
            if self._job.members.name in error.ranks:
                self._health.parameters_failed(
                    (self._progress.step if error.step is None else error.step) + 1
                )

    def _step(self, deal: Deal, batches: list[Batch]) -> None:
        job, progress = self._job, self._progress
        options, method, count = job.options, job.method, job.dealer.steps
        sizes = [len(batch) for batch in deal.batches]
        seed_generators(deal.seed + job.channel.rank, job.learner.device)
        lr = learning_rate(
            options, job.epochs_after(progress.step), job.constants.horizon, job.constants.warmup
        )
        outcome = job.local_step(batches, sizes, lr, method.after_backward)

        leads = method.leads(progress.step_in_epoch, count, options.leader_every)
        began = devices.now(job.learner.device)
        with self._noting_trouble():
            method.combiner.step(float(outcome.loss) if leads else None)
        waits = [*outcome.waits, (began, devices.now(job.learner.device))]
        progress.count_step(count)
        self.ledger.enter(outcome._replace(waits=waits), deal, batches)
