"""A task, ready to run: built from the options, checked, and with its data as batches."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from decentsgd.data import Data
from decentsgd.data.across_ranks import Gather, agreed
from decentsgd.data.on_demand import Pairs, seeded
from decentsgd.data.samples import Samples
from decentsgd.engine.averaging import preserved
from decentsgd.errors import InputError
from decentsgd.factories import call_factory, load_factory
from decentsgd.training.options.declared import flag
from decentsgd.training.options.resolved import Options
from decentsgd.training.tasks import TASKS
from decentsgd.training.tasks.base import Task

_ASKED_BY_NAME = ("model", "dataset", "data_root", "classes")
_GIVEN_TO_CONVEX = ("split", "batch_size")


class BuiltIn(Task):
    """A task on one of the package's data sets. Its construction is collective."""

    data: Data

    def check(self, output: Any) -> None:
        """Raise InputError if the model's output for a batch cannot be right."""


@dataclass(frozen=True)
class Workload:
    task: Task
    train: Samples
    test: Samples
    #: Tells data sets apart by what they hold.
    fingerprint: str
    model_name: str
    data_name: str
    notes: tuple[str, ...] = ()
    #: By the replicas that train. Virtual ranks share a workload, so only the first of them has to deal.
    dealers: dict[Sequence[int], Any] = field(default_factory=dict)

    @property
    def in_common(self) -> str:
        """What machines at a meeting point must share of their data."""
        return self.task.data.in_common if isinstance(self.task, BuiltIn) else self.fingerprint

    def example(self) -> tuple[Any, Any]:
        return next(self.train.batches([[0, len(self.train) - 1]]))

    def build_model(self, example: tuple[Any, Any]) -> tuple[nn.Module, list[str]]:
        """The task's model and its metrics' names, from a try on a batch that also shapes lazy layers."""
        task, (x, y) = self.task, example
        if not isinstance(model := task.build_model(), nn.Module):
            raise InputError(
                f"build_model of {self.model_name} gave a {type(model).__name__}, not an nn.Module"
            )
        shape = f", whose inputs have the shape {tuple(x.shape[1:])}" if isinstance(x, Tensor) else ""
        try:
            with evaluating(model):
                output = model(x)
                if isinstance(task, BuiltIn):
                    task.check(output)
                loss, metrics = task.loss(output, y), task.metrics(output, y)
        except (RuntimeError, IndexError, InputError) as error:
            raise InputError(f"{self.model_name} does not fit {self.data_name}{shape}: {error}") from error
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError(f"the task's loss must be one tensor with the batch's mean, not {loss!r}")
        if not isinstance(metrics, dict) or not metrics or not all(isinstance(name, str) for name in metrics):
            raise InputError(f"the task's metrics must be a dict with at least one name, not {metrics!r}")
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError(f"{self.model_name} has no trainable parameters")
        return model, list(metrics)

    def refuse_lone_examples(self, model: nn.Module) -> None:
        """For a run in which some batch has one example: BatchNorm may not be able to train on it."""
        try:
            with preserved(model), torch.no_grad():
                model(next(self.train.batches([[0]]))[0])
        except ValueError as error:
            raise InputError(
                f"{self.model_name} cannot train on one example, and some batches or micro-batches would "
                f"hold only one; raise --batch-size, or use fewer --microbatches or ranks ({error})"
            ) from error


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Afterwards each layer has its own mode again: a model may keep some frozen while it trains."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def load(options: Options, replicas: int, gather: Gather, resumed: str | None) -> Workload:
    """Collective over `gather`. `resumed` is the data's fingerprint in the checkpoint, if there is one."""
    name = TASKS[options.task].factory if options.task in TASKS else options.task
    facts = {key: getattr(options, key) for key in (*_ASKED_BY_NAME, "seed")} | {"ranks": replicas}
    agreed(lambda: _refuse_unasked(options, name), gather)
    if options.convex:
        return agreed(lambda: _load_convex(options, name, facts), gather)
    if options.task in TASKS:
        task = call_factory(name, facts | {"gather": gather, "resumed": resumed} | dict(options.task_option))
        data = task.data
        return Workload(
            task, data.train, data.test, data.fingerprint, options.model, options.dataset, data.notes
        )
    return agreed(lambda: _load_users(options, facts | dict(options.task_option)), gather)


def _refuse_unasked(options: Options, name: str) -> None:
    asked = inspect.signature(load_factory(name)).parameters
    for key in options.given.intersection(_ASKED_BY_NAME).difference(asked):
        raise InputError(f"{flag(key)} has no effect: the task {options.task} takes no `{key}`")
    facts = (*_ASKED_BY_NAME, "seed", "ranks", "gather", "resumed", *_GIVEN_TO_CONVEX * options.convex)
    own = [key for key in asked if key not in facts]
    for key in dict(options.task_option).keys() - own:
        raise InputError(
            f"the task {options.task} has no option {key}; its options are: {', '.join(own) or 'none'}"
        )


def _load_convex(options: Options, name: str, facts: dict[str, Any]) -> Workload:
    record, functions = options.record(), facts["ranks"] - options.first_trainer
    facts = facts | {key: record[key] for key in _GIVEN_TO_CONVEX} | {"ranks": functions}
    task = call_factory(name, facts | dict(options.task_option))
    return Workload(task, task.train, task.test, task.description, options.task, task.description)


def _load_users(options: Options, facts: dict[str, Any]) -> Workload:
    name = options.task
    with seeded(options.seed):  # so that generated data comes out the same on all ranks
        task = call_factory(name, facts)
    if not isinstance(task, Task):
        raise InputError(f"{name} returned a {type(task).__name__}, not a decentsgd.training.Task")
    train, test = (
        Pairs(getattr(task, part, None), f"the {part} set of {name}") for part in ("train", "test")
    )
    if task.groups is not None:
        train.labels = np.asarray(task.groups)
        if train.labels.shape != (len(task.train),) or train.labels.dtype.kind not in "iu":
            raise InputError(f"the groups of {name} must be one integer for each training example")
    elif options.split != "iid":
        raise InputError(f"--split {options.split} needs the task's `groups`, and {name} has none")
    return Workload(task, train, test, f"{len(train)} + {len(test)} examples", f"the model of {name}", name)
