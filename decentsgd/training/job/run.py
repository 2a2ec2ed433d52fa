"""One run, from top to bottom: set it up, train, evaluate, save and export."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any, TypeVar

import networkx as nx
import torch

from decentsgd import storage
from decentsgd.comm.agreement import Agreement
from decentsgd.comm.group import Group
from decentsgd.commands import BAD_INPUT, DONE, FAILED, STOPPED, print_error
from decentsgd.data.across_ranks import alone
from decentsgd.errors import Failure, InputError, NonFinite, PeerTimeout
from decentsgd.training import signals
from decentsgd.training.job import evaluation, health, snapshots, summaries
from decentsgd.training.job.batches import Dealer, dealer_for, seed_generators
from decentsgd.training.job.clock import ModelledClock, modelled_links
from decentsgd.training.job.console import Console
from decentsgd.training.job.learners import build_learner
from decentsgd.training.job.optimizing import LocalStep
from decentsgd.training.job.progress import Progress, Report, check_goal
from decentsgd.training.job.steps import Steps
from decentsgd.training.job.stopping import StopVote
from decentsgd.training.methods import building
from decentsgd.training.options.command_line import Request
from decentsgd.training.storage import constants, resuming
from decentsgd.training.storage.checkpoints import Checkpoints
from decentsgd.training.storage.folder import RunFolder
from decentsgd.training.tasks import workload
from decentsgd.world import init

T = TypeVar("T")


def run_job(request: Request, group: Group, graph: nx.Graph | None, started: Callable[[], None]) -> int:
    """One rank's part in a run, up to its exit code."""
    try:
        channel = Agreement(group, timeout=request.options.timeout, survive=request.options.survive)
    except InputError as error:
        if group.rank == 0:
            print_error(str(error))
        return BAD_INPUT
    run, code = Run(request, channel), BAD_INPUT
    with run.local_resources:
        try:
            run.set_up(group, graph)
        except (InputError, Failure) as error:
            run.console.error(str(error))
        else:
            started()
            code = run.see_through()
    channel.barrier("at the end")
    with contextlib.suppress(NonFinite):  # which a run that has diverged has told of already
        run.shared_resources.close()  # this is collective, so it is skipped when an exception ends the job
    channel.close()
    return code


class Run:
    """One rank's view of a run. Its methods are collective, and raise Failure on all ranks or on none."""

    def __init__(self, request: Request, channel: Agreement) -> None:
        self.options, self.channel, self.in_sweep = request.options, channel, request.name is not None
        self.console = Console(channel)
        self.progress = Progress()
        self.local_resources, self.shared_resources = contextlib.ExitStack(), contextlib.ExitStack()
        self.local_resources.callback(self.console.close)
        self._rank_logs, self._notes = request.rank_logs, list(request.notes)

    def set_up(self, group: Group, graph: nx.Graph | None) -> None:
        """What fails here on one rank is raised on all, and leaves the folder as it was."""
        options, channel = self.options, self.channel
        world = self.everywhere(lambda: init(group, options.device))
        self._prunes = world.local_rank == 0 or options.survive
        rule = self.everywhere(lambda: building.build_rule(options))
        schedule = self.everywhere(lambda: building.build_schedule(options, graph))
        links = self._once(lambda: modelled_links(options, graph))

        self.folder = RunFolder(options.out, options.resume, channel)
        self.local_resources.callback(self.folder.close)
        self.options = options = dataclasses.replace(options, out=str(self.folder.path))
        self.checkpoints = Checkpoints(self.folder.checkpoints)
        stored = None
        if options.resume:
            stored, notes = resuming.find_checkpoint(options, self.folder, self.checkpoints, channel)
            self._notes += notes

        replicas = channel.size // options.stages
        self.work = work = self._load_task(replicas, stored.inputs["data"] if stored else None)
        self.inputs = self._once(lambda: resuming.identify_inputs(options, graph, work.fingerprint))
        if stored is not None:
            resuming.check_inputs(self.inputs, stored, channel.size)
        self.dealer = dealer_for(work, options, range(options.first_trainer, replicas))
        example = self.everywhere(work.example)
        seed_generators(options.seed, torch.device("cpu"))
        model, self.metrics = self.everywhere(lambda: work.build_model(example))
        check_goal(options, work.task, self.metrics)
        if self.dealer.smallest_batch < 2 * (options.microbatches if options.stages > 1 else 1):
            self.everywhere(lambda: work.refuse_lone_examples(model))
        parameters = sum(parameter.numel() for parameter in model.parameters())

        if stored is None:
            chosen, notes = self._once(lambda: constants.choose(options, model, self.dealer.steps))
            self._notes += notes
        else:
            chosen = storage.from_fields(constants.Constants, stored.tuning)
            if not stored.continues_exactly(channel.size):
                self.progress = snapshots.restore_average(self, stored, model)
        self.learner = learner = self.everywhere(
            lambda: build_learner(options, model, work.task, self.metrics, world, chosen, example)
        )
        self.shared_resources.callback(learner.close)
        self.constants = dataclasses.replace(chosen, balance=learner.balance)
        self.local_step = LocalStep(learner, options)
        optimizer = self.local_step.optimizer
        self.method = self.everywhere(
            lambda: building.build_method(
                options, learner, optimizer, graph, rule, schedule, chosen.piece_bytes
            )
        )
        self.shared_resources.callback(self.method.combiner.close)
        self._health = health.Health(learner.module)
        if stored is not None:
            self._notes += snapshots.restore(self, stored)
        self._steps = Steps(self, self._health)
        self._counted_bytes = self.method.combiner.bytes_sent
        self.clock = ModelledClock(options, self.method.combiner, channel.group, links)
        self._announce(parameters)

    def see_through(self) -> int:
        # An InputError from here on, such as an unreadable image, is one rank's alone and so ends the job.
        try:
            reason = self._train()
            if reason is None:
                self._export()
        except Failure as error:
            self.console.error(str(error))
            return FAILED
        except PeerTimeout as error:
            if self.options.survive and self._health.examine(self.progress.step) is None:
                self._steps.ledger.settle()
                self.checkpoints.save_alone(self.channel.rank, *snapshots.take(self, {}))
                error.add_note(
                    f"(this rank has saved step {self.progress.step}; --resume goes on from its model)"
                )
            raise
        self.console.close()
        if reason is not None:
            self.console.say(summaries.stop_line(self, reason))
            return STOPPED
        self.console.say(summaries.summary(self))
        return DONE

    @property
    def last_step(self) -> int:
        if self.progress.has_reached(self.options.until):
            return self.progress.step
        epochs_left = self.options.epochs - self.progress.epoch
        return (
            self.options.steps
            or self.progress.step + epochs_left * self.dealer.steps - self.progress.step_in_epoch
        )

    def _train(self) -> str | None:
        """Train to the last step and return None, or save on the way and return the reason to stop."""
        options, progress, steps = self.options, self.progress, self._steps
        vote = StopVote(self.channel, self.method.steps_in_flight(options))

        def due(every: int | None) -> bool:
            return every is not None and progress.step % every == 0

        while progress.step < self.last_step:
            for stop_asked in steps.take(vote):
                ends = progress.step == self.last_step or not (options.steps or progress.step_in_epoch)
                evaluates, saves = ends or due(options.eval_every), ends or due(options.checkpoint_every)
                if not (stop_asked or evaluates or saves or due(options.log_every) or steps.disconnected):
                    continue
                vote.finish(f"after step {progress.step}")
                reason = self._review()
                if due(options.log_every):
                    self._log_step()
                if evaluates:
                    self._evaluate()
                if saves or reason or progress.step == self.last_step:
                    self._save()
                if evaluates:
                    self._write_logs()
                    self.console.say(
                        summaries.evaluation_line(progress.history[-1], options, self.metrics[0])
                    )
                if progress.step == self.last_step:
                    break
                if reason:
                    return reason
            self._deal_to_the_living()
        # A resume with fewer --steps may end the run at the very step at which it had stopped.
        if not progress.history or progress.history[-1]["step"] < progress.step:
            self._evaluate()
            self._write_logs()
        return None

    def _review(self) -> str | None:
        """Hear every rank before anything is logged or saved. Returns the reason to stop, if there is one."""
        self._steps.ledger.settle()
        step = self.progress.step
        heard = self.channel.gather((self._health.examine(step), signals.received()), f"after step {step}")
        if troubles := {rank: trouble for rank, (trouble, _) in heard.items() if trouble}:
            raise Failure(health.diagnosis(troubles, self.options.lr))
        signalled = (f"rank {rank} received {name}" for rank, (_, name) in heard.items() if name)
        return self._steps.disconnected or next(signalled, None)

    def _reports(self, own_sums: dict[str, float], digest: Callable[[dict[int, Report]], T]) -> T:
        disagreement = self.method.combiner.disagreement()
        self._count_bytes()
        report = Report(
            self.learner.replica, self.progress.tally, own_sums, disagreement, self.progress.unlogged
        )
        return evaluation.condensed(self.channel, report, digest, f"after step {self.progress.step}")

    def _log_step(self) -> None:
        line = self._reports({}, self.progress.step_line)
        self.progress.unlogged = (0, 0.0)
        self.channel.from_first(lambda: self.folder.log_step(line), "while writing the logs")

    def _evaluate(self) -> None:
        learner, test, options = self.learner, self.work.test, self.options
        with self.method.combiner.averaged():
            sums = evaluation.shared_sums(learner, test, options, self.channel)
        if not math.isfinite(sums[self.metrics[0]]):
            raise Failure(
                f"the test {self.metrics[0]} is not finite after step {self.progress.step}, though the model "
                "is; the test data may hold NaN or infinity"
            )
        line, by_replica = self._reports(
            evaluation.own_sums(learner, test, options),
            lambda reports: self.progress.lines(self.work.task, reports, sums, len(test), self.dealer.steps),
        )
        if gossip := self.method.asynchronous:
            line |= {"fewest_steps": min(gossip.steps_by_rank), "most_steps": max(gossip.steps_by_rank)}
        self.progress.add_line(line, by_replica[learner.replica])

    def _deal_to_the_living(self) -> None:
        if self.options.survive:  # then a rank is a replica
            self.console.report_deaths(self.progress.step)
            alive = self.channel.gather(None, "at the end of an epoch")
            if (trainers := [rank for rank in self.dealer.trainers if rank in alive]) != self.dealer.trainers:
                self.dealer = Dealer(self.work.train.labels, self.options, trainers)

    def _count_bytes(self) -> None:
        """Call this when no exchange is in flight."""
        sent = self.method.combiner.bytes_sent
        self.progress.tally.bytes_sent += sent - self._counted_bytes
        self._counted_bytes = sent

    def _write_logs(self) -> None:
        options, history, logs = self.options, self.progress.history, self._rank_logs
        by_step, what = bool(options.steps or options.eval_every), "while writing the logs"
        self.channel.from_first(
            lambda: self.folder.write_metrics(history, options.tensorboard, by_step), what
        )
        if logs is not None and history:
            self.channel.together(lambda: logs.write(self.channel.rank, self.progress.own_history), what)

    def _save(self) -> None:
        combiner_state = self.method.combiner.state_dict()
        self._count_bytes()
        self.checkpoints.save(self.channel, *snapshots.take(self, combiner_state), self._prunes)

    def _export(self) -> None:
        """Write the averaged, unsplit model."""
        with self.method.combiner.averaged():
            state: Any = self.learner.full_state_dict()
            self.channel.from_first(
                lambda: self.folder.write_model(state), "while exporting", self.channel.patience
            )

    def _load_task(self, replicas: int, resumed: str | None) -> workload.Workload:
        channel, what = self.channel, "while loading the data"
        if channel.group.in_one_process:  # once, for all virtual ranks
            return channel.group.combine(
                None, lambda _: workload.load(self.options, replicas, alone, resumed), what
            )
        work = workload.load(
            self.options, replicas, lambda each: channel.gather(each, what, channel.patience), resumed
        )
        channel.require_same({"data": [work.fingerprint]}, what)
        return work

    def _announce(self, parameters: int) -> None:
        name = building.method_name(self.options)
        config = {"method": name, "ranks": self.channel.size, "options": self.options.record()}

        def describe() -> None:
            self.folder.forget_steps_after(self.progress.step)
            if self.progress.step < self.last_step or not self.folder.has_config():
                self.folder.write_config(
                    config | {"settings": self.method.choice, "changes": self.progress.changes}
                )
                if self._rank_logs is not None:
                    self._rank_logs.describe()

        self._once(describe)
        self._write_logs()
        self.console.say(summaries.header(self, name, parameters))
        notes = [*self._notes, *self.work.notes, *self.method.notes, *self.method.take_notes()]
        if self.channel.is_first:
            notes += summaries.short_run_notes(self)
        for note in notes:
            self.console.say(f"note: {note}")

    def everywhere(self, function: Callable[[], T]) -> T:
        return self.channel.together(function, "at start-up", self.channel.patience)

    def _once(self, function: Callable[[], T]) -> T:
        return self.channel.from_first(function, "at start-up", self.channel.patience)
