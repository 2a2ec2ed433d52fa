"""One run, from top to bottom: set it up, train, evaluate, save and export."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

import networkx as nx

from decentsgd.comm.channel import Channel
from decentsgd.comm.group import Group
from decentsgd.commands import BAD_INPUT, DONE, FAILED, STOPPED, print_error
from decentsgd.engine import averaging
from decentsgd.engine.events import WAITING
from decentsgd.engine.sketch import sketched
from decentsgd.errors import Failure, InputError, NonFinite, PeerTimeout
from decentsgd.training import signals
from decentsgd.training.job import evaluation, health, snapshots, summaries
from decentsgd.training.job.batches import dealer_for
from decentsgd.training.job.console import Console
from decentsgd.training.job.parts import Job
from decentsgd.training.job.progress import Report
from decentsgd.training.job.setup import Finished, set_up
from decentsgd.training.job.steps import Steps
from decentsgd.training.job.stopping import StopVote
from decentsgd.training.options.command_line import Request

T = TypeVar("T")


def run_job(request: Request, group: Group, graph: nx.Graph | None, started: Callable[[], None]) -> int:
    """One rank's part in a run, up to its exit code."""
    try:
        channel = Channel(group, timeout=request.options.timeout, survive=request.options.survive)
    except InputError as error:
        if group.rank == 0:
            print_error(str(error))
        return BAD_INPUT
    console, code = Console(channel), BAD_INPUT
    local, shared = contextlib.ExitStack(), contextlib.ExitStack()
    with local:
        local.callback(console.close)
        try:
            run = Run(set_up(request, graph, group, channel, console, (local, shared)))
        except (InputError, Failure) as error:
            console.error(str(error))
        except Finished as finished:
            console.say(str(finished))
            code = DONE
        except signals.Stopped as name:
            console.say(f"stopped by {name} before it had joined the job")
            code = STOPPED
        else:
            started()
            code = run.see_through(in_sweep=request.name is not None)
    channel.barrier("at the end")
    with contextlib.suppress(NonFinite):  # which a run that has diverged has told of already
        shared.close()  # this is collective, so it is skipped when an exception ends the job
    channel.close()
    return code


class Run:
    """The training loop. Its methods are collective, and raise Failure on all ranks or on none."""

    def __init__(self, job: Job) -> None:
        self._job, self.options, self.channel, self.progress = job, job.options, job.channel, job.progress
        self._steps = Steps(job)
        self._counted_bytes = job.method.combiner.bytes_sent
        self._write_logs()

    def see_through(self, in_sweep: bool) -> int:
        # An InputError from here on, such as an unreadable image, is one rank's alone and so ends the job.
        job = self._job
        try:
            reason = self._train()
            if reason is None:
                self._export()
        except Failure as error:
            job.console.error(str(error))
            return FAILED
        except PeerTimeout as error:
            if self.options.survive and job.health.examine(self.progress.step) is None:
                self._steps.ledger.settle()
                job.checkpoints.save_alone(*snapshots.take(job, {}))
                error.add_note(
                    f"(this rank has saved step {self.progress.step}; --resume goes on from its model)"
                )
            raise
        job.console.close()
        if reason is not None:
            job.console.say(summaries.stop_line(job, reason, in_sweep))
            return STOPPED
        job.console.say("\n".join([summaries.summary(job), *self._steps.watch.verdict()]))
        return DONE

    def _train(self) -> str | None:
        """Train to the last step and return None, or save on the way and return the reason to stop."""
        job, options, progress, steps = self._job, self.options, self.progress, self._steps
        vote = StopVote(self.channel, job.method.steps_in_flight(options))

        def due(every: int | None) -> bool:
            return every is not None and progress.step % every == 0

        while progress.step < job.last_step:
            for stop_asked in steps.take(vote):
                ends = progress.step == job.last_step or not (options.steps or progress.step_in_epoch)
                evaluates, saves = ends or due(options.eval_every), ends or due(options.checkpoint_every)
                if not (stop_asked or evaluates or saves or due(options.log_every) or steps.disconnected):
                    continue
                with job.method.phase(WAITING):
                    vote.finish(f"after step {progress.step}")
                    reason, overdue = self._review()
                with job.method.phase("logging"):
                    steps.watch.look(evaluates or bool(reason), due(options.log_every))
                    if due(options.log_every):
                        self._log_step()
                if evaluates:
                    with job.method.phase("evaluation"):
                        self._evaluate()
                if saves or overdue or reason or progress.step == job.last_step:
                    with job.method.phase("saving"):
                        self._save()
                if evaluates:
                    self._write_logs()
                    job.console.say(summaries.evaluation_line(progress.history[-1], options, job.metrics[0]))
                if progress.step == job.last_step:
                    break
                if reason:
                    return reason
            self._deal_to_the_living()
        # A resume with fewer --steps may end the run at the very step at which it had stopped.
        if not progress.history or progress.history[-1]["step"] < progress.step:
            self._evaluate()
            self._write_logs()
        return None

    def _review(self) -> tuple[str | None, bool]:
        """Hear every rank before anything is logged or saved.

        Returns the reason to stop, if there is one, and whether a checkpoint is overdue.
        """
        self._steps.ledger.settle()
        step = self.progress.step
        mine = self._job.health.examine(step), signals.received(), self._steps.must_save()
        heard = dict(self.channel.gather((self._job.members.name, mine), f"after step {step}").values())
        if troubles := {rank: trouble for rank, (trouble, _, _) in heard.items() if trouble}:
            raise Failure(health.diagnosis(troubles, self.options.lr))
        signalled = (f"rank {rank} received {name}" for rank, (_, name, _) in heard.items() if name)
        return self._steps.disconnected or next(signalled, None), any(due for _, _, due in heard.values())

    def _reports(
        self, own_sums: dict[str, float], disagreement: float, digest: Callable[[dict[int, Report]], T]
    ) -> T:
        self._count_bytes()
        # A site counts once, however many ranks it has. Only hosts can differ in that.
        weight = 1 / len(self.channel.group.host_ranks()) if self.options.sites == "host" else 1
        tally, unlogged = self.progress.tally, self.progress.unlogged
        report = Report(self._job.members.replica, tally, own_sums, disagreement, unlogged, weight)
        return self._job.members.condensed(report, digest, f"after step {self.progress.step}")

    def _log_step(self) -> None:
        line = self._reports({}, self._estimated_disagreement(), self.progress.step_line)
        self.progress.unlogged = (0, 0.0)
        self.channel.from_first(lambda: self._job.folder.log_step(line), "while writing the logs")
        self._to_boards(line)

    def _to_boards(self, line: dict[str, Any]) -> None:
        if self.channel.is_first:
            self._job.boards.log_line(line)

    def _estimated_disagreement(self) -> float:
        """It takes a few kilobytes, which count as sent. The exact figure would take a step of DDP."""
        job, channel, stages = self._job, self.channel, self.options.stages
        if job.method.gossip:
            return job.method.gossip.disagreement(exact=False)
        peers = None if stages == 1 else range(channel.rank % stages, channel.size, stages)
        before = channel.bytes_sent
        distance = averaging.distance(sketched(list(evaluation.parameters_of(job.learner))), channel, peers)
        self.progress.tally.bytes_sent += channel.bytes_sent - before
        return distance

    def _evaluate(self) -> None:
        job, options = self._job, self.options
        learner, test = job.learner, job.work.test
        with job.method.combiner.averaged():
            mean = evaluation.copy_of_mean(learner, options.stages, self.channel)
            sums = evaluation.shared_sums(learner, test, options, self.channel)
        if not math.isfinite(sums[job.metrics[0]]):
            raise Failure(
                f"the test {job.metrics[0]} is not finite after step {self.progress.step}, though the model "
                "is; the test data may hold NaN or infinity"
            )
        line, by_replica = self._reports(
            evaluation.own_sums(learner, test, options),
            evaluation.squared_distance(evaluation.parameters_of(learner), mean),
            lambda reports: self.progress.lines(job.work.task, reports, sums, len(test), job.dealer.steps),
        )
        if gossip := job.method.asynchronous:
            line |= {"fewest_steps": min(gossip.steps_by_rank), "most_steps": max(gossip.steps_by_rank)}
        self._to_boards(line)
        self.progress.add_line(line, by_replica[job.members.replica])

    def _deal_to_the_living(self) -> None:
        job = self._job
        if self.options.survive:  # then a rank is a replica
            job.console.report_deaths(self.progress.step)
            alive = self.channel.gather(None, "at the end of an epoch")
            if (trainers := [rank for rank in job.dealer.trainers if rank in alive]) != job.dealer.trainers:
                job.dealer = dealer_for(job.work, self.options, tuple(trainers))

    def _count_bytes(self) -> None:
        """Add all ranks' bytes to the total that each keeps, so that a death takes none away again.

        Call this when no exchange is in flight.
        """
        progress, sent = self.progress, self._job.method.combiner.bytes_sent
        mine, what = progress.tally.bytes_sent + sent - self._counted_bytes, f"after step {progress.step}"
        progress.bytes_sent += self._job.members.condensed(mine, lambda each: sum(each.values()), what)
        progress.tally.bytes_sent, self._counted_bytes = 0, sent

    def _write_logs(self) -> None:
        options, history, logs = self.options, self.progress.history, self._job.rank_logs
        by_step, what = bool(options.steps or options.eval_every), "while writing the logs"
        self.channel.from_first(
            lambda: self._job.folder.write_metrics(history, options.tensorboard, by_step), what
        )
        if logs is not None and history:
            self.channel.together(lambda: logs.write(self.channel.rank, self.progress.own_history), what)

    def _save(self) -> None:
        combiner_state = self._job.method.combiner.state_dict()
        if self._job.members.save_together:
            self._count_bytes()
        self._job.checkpoints.save(*snapshots.take(self._job, combiner_state))
        self._steps.saved_at = time.monotonic()

    def _export(self) -> None:
        """Write the averaged, unsplit model."""
        job, what = self._job, "while exporting"
        if not job.keeps_model:
            with job.method.combiner.averaged():
                state: Any = job.learner.full_state_dict()
                self.channel.from_first(lambda: job.folder.write_model(state), what, self.channel.patience)
        self.channel.from_first(job.folder.mark_finished, what)
