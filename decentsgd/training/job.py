"""Putting a run together from its options, and seeing it through to an exit code."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import networkx as nx
import torch
from torch import Tensor, nn

import decentsgd
from decentsgd import data as datasets
from decentsgd import models
from decentsgd.errors import InputError
from decentsgd.training import methods, resuming, stability, summaries, tuning
from decentsgd.training.batches import Dealer, seed_generators
from decentsgd.training.checkpoints import Checkpoints, Manifest
from decentsgd.training.command_line import Request
from decentsgd.training.console import Console
from decentsgd.training.evaluation import evaluating
from decentsgd.training.exits import BAD_INPUT, DONE, FAILED, STOPPED, Failure, print_error
from decentsgd.training.folder import RunFolder
from decentsgd.training.learners import DdpLearner, Learner, StageLearner
from decentsgd.training.loop import Training
from decentsgd.training.optimizing import LocalStep
from decentsgd.training.options import Options
from decentsgd.transport.channel import Channel

Result = TypeVar("Result")


def run_job(request: Request, comm: Any, graph: nx.Graph | None, started: Callable[[], None]) -> int:
    options = request.options
    try:
        channel = Channel(comm, timeout=options.timeout, survive=options.survive)
    except InputError as error:
        if comm.rank == 0:
            print_error(str(error))
        return BAD_INPUT
    console = Console(channel)
    # Closing these is collective, so it is skipped when an exception is about to end the job.
    opened = contextlib.ExitStack()
    with contextlib.ExitStack() as always:
        always.callback(console.close)
        try:
            training = _Assembly(request, comm, graph, channel, console, opened, always).training()
        except (InputError, Failure) as error:
            console.error(str(error))
            code = BAD_INPUT
        else:
            started()
            code = _see_through(training)
    channel.barrier("at the end")
    opened.close()
    channel.close()
    return code


def _see_through(training: Training) -> int:
    # A job that was killed after its last checkpoint has finished, and has yet to write model.pt.
    exported = training.progress.epoch == training.options.epochs and training.channel.from_first(
        lambda: training.checkpoints.precede(training.folder.model), "at start-up"
    )
    # An InputError from here on, such as an unreadable image, is one rank's alone and so ends the job.
    try:
        reason = training.train()
        if reason is None and not exported:
            training.export()
    except Failure as error:
        training.console.error(str(error))
        return FAILED
    training.console.close()
    if reason is not None:
        training.console.say(
            f"stopped after step {training.progress.step}: {reason}. The checkpoint is saved; to continue, "
            f"repeat the command with --resume --out {training.folder.path}"
        )
        return STOPPED
    training.console.say(summaries.summary(training))
    return DONE


@dataclasses.dataclass
class _Assembly:
    """The start of a run. What fails here on one rank is raised on all, and leaves the folder as it was."""

    request: Request
    comm: Any
    graph: nx.Graph | None
    channel: Channel
    console: Console
    opened: contextlib.ExitStack
    always: contextlib.ExitStack

    def __post_init__(self) -> None:
        self.options, self.notes = self.request.options, list(self.request.notes)
        self.patience = self.options.patience

    def _everywhere(self, function: Callable[[], Result]) -> Result:
        return self.channel.together(function, "at start-up", self.patience)

    def _once(self, function: Callable[[], Result]) -> Result:
        return self.channel.from_first(function, "at start-up", self.patience)

    def training(self) -> Training:
        options, graph, channel = self.options, self.graph, self.channel
        world = self._everywhere(lambda: decentsgd.init(self.comm, options.device))
        rule = self._everywhere(lambda: methods.build_rule(options))
        schedule = self._everywhere(lambda: methods.build_schedule(options, graph))
        folder = RunFolder(options.out, options.resume, channel)
        self.always.callback(folder.close)
        self.options = options = dataclasses.replace(options, out=str(folder.path))
        checkpoints = Checkpoints(folder.checkpoints)
        stored = self._find_checkpoint(folder, checkpoints) if options.resume else None

        data = datasets.load(
            options.dataset,
            options.data_root,
            gather=lambda value: channel.gather(value, "while loading the data", self.patience),
        )
        inputs = self._once(lambda: resuming.identify_inputs(options, graph, data))
        example, _ = self._everywhere(lambda: next(data.train.batches([[0, len(data.train) - 1]])))
        model = self._everywhere(lambda: _build_model(options, data, example))
        parameters = sum(parameter.numel() for parameter in model.parameters())
        if stored is None:
            chosen, notes = self._once(lambda: tuning.choose(options, model))
            self.notes += notes
        else:
            resuming.check_inputs(inputs, stored, channel.size)
            chosen = tuning.Tuning(**stored.tuning)
        resized = stored is not None and not stored.continues_exactly(channel.size)
        if stored is not None and resized:
            average, histories = self._once(lambda: resuming.average_ranks(checkpoints, stored))
            self._everywhere(lambda: resuming.load_model(model, average, options))

        learner = self._everywhere(lambda: _build_learner(options, model, world, chosen, example))
        self.opened.callback(learner.close)
        method = self._everywhere(
            lambda: methods.build_method(options, learner, graph, rule, schedule, chosen.piece_bytes)
        )
        self.opened.callback(method.mixer.close)
        if (gossip := method.gossip) is not None:
            self.notes += self._once(lambda: stability.notes(options, gossip.schedule))
        training = Training(
            options=options,
            tuning=dataclasses.replace(chosen, balance=learner.balance),
            inputs=inputs,
            channel=channel,
            console=self.console,
            data=data,
            dealer=Dealer(data.train.labels, options, range(method.first_trainer, learner.replicas)),
            learner=learner,
            local_step=LocalStep(learner, options),
            method=method,
            folder=folder,
            checkpoints=checkpoints,
            rank_logs=self.request.rank_logs,
            prunes=world.local_rank == 0 or options.survive,
        )
        if stored is not None and resized:
            training.progress = resuming.progress_after_resize(stored, histories, channel.rank)
        elif stored is not None:
            self._everywhere(lambda: resuming.restore_exactly(training, stored))
        self._announce(training, parameters)
        return training

    def _find_checkpoint(self, folder: RunFolder, checkpoints: Checkpoints) -> Manifest | None:
        stored, damage = checkpoints.find(self.channel, self.patience)
        self.notes += [f"{problem}, so an earlier checkpoint is used" for problem in damage]
        if stored is not None:
            resuming.check_options(self.options, stored, self.channel.size)
            self.notes += resuming.notes(self.options, stored, self.channel.size)
        elif self._once(folder.model.exists):
            raise InputError(
                f"{folder.path} holds a finished model but no checkpoint to resume from; use another --out"
            )
        else:
            self.notes.append(f"{folder.path} has no checkpoint, so the run starts afresh")
        return stored

    def _announce(self, training: Training, parameters: int) -> None:
        options, name = self.options, methods.method_name(self.options)
        config = {"method": name, "ranks": self.channel.size, "options": options.record()}

        def describe() -> None:
            if training.rank_logs is not None:
                training.rank_logs.describe()
            training.folder.write_config(config)

        if training.progress.epoch < options.epochs:
            self._once(describe)
        training.write_logs()
        self.console.say(summaries.header(training, name, parameters))
        for note in self.notes:
            self.console.say(f"note: {note}")


def _build_model(options: Options, data: datasets.Data, example: Tensor) -> nn.Module:
    classes = options.classes or data.classes
    if classes < data.classes:
        raise InputError(f"--classes is {classes}, but {options.dataset} has {data.classes}; leave it out")
    seed_generators(options.seed, torch.device("cpu"))
    model = models.build(options.model, data.shape, classes, options.dataset)
    misfit = f"{options.model} does not fit {options.dataset}, whose inputs have the shape {data.shape}"
    try:
        # This also gives lazy layers their parameters.
        with evaluating(model):
            output = model(example)
    except RuntimeError as error:
        raise InputError(f"{misfit}: {error}") from error
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < data.classes:
        found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"{misfit}: it returns {found}, not scores of the shape (batch, {data.classes})")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError(f"{options.model} has no trainable parameters")
    return model


def _build_learner(
    options: Options, model: nn.Module, world: decentsgd.World, chosen: tuning.Tuning, example: Tensor
) -> Learner:
    if options.stages > 1:
        return StageLearner(model, world, options, chosen.balance)
    if options.algorithm == "ddp":
        return DdpLearner(model, world, options, chosen.ddp, example)
    return Learner(model, world)
