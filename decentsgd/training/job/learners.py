"""This rank's part of the model, and how a batch goes through it: whole, under DDP, or as one stage."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from decentsgd.comm import devices
from decentsgd.engine.averaging import preserved
from decentsgd.errors import InputError
from decentsgd.training.options.resolved import Options
from decentsgd.training.storage.constants import Constants
from decentsgd.training.tasks.base import Task
from decentsgd.world import World

Batch = tuple[Any, Any]


class Outcome(NamedTuple):
    """A batch's mean loss, its metrics' sums (none on stages before the last), and the waits for messages.

    A figure that lies on a GPU is a tensor of one float64, because reading it would stop the GPU.
    """

    loss: float | Tensor
    sums: Mapping[str, float | Tensor]
    waits: Sequence[tuple[devices.Moment, devices.Moment]] = ()


class Learner:
    """The whole model on one rank. `replica` numbers the copies of the model, which mix over `group`."""

    ties_span_ranks = False
    balance: list[int] | None = None

    def __init__(self, model: nn.Module, task: Task, world: World, measures: bool) -> None:
        """`measures` says whether training batches have metrics beside the loss."""
        self.module = model.to(world.device)
        self.device = world.device
        self.group: Any = world.group
        self.replica, self.replicas = world.group.rank, world.group.size
        self._task, self._measures = task, measures
        self._network: Any = self.module

    def compile(self) -> None:
        """Train through torch.compile. Evaluation is too rare to repay a graph of its own."""
        self._network = torch.compile(self._network)

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """The training batches, on their way to the device."""
        return devices.prefetched(batches, self.device) if self.device.type == "cuda" else batches

    def backward(self, batch: Batch, rows: int, scale: float, amp: torch.autocast, last: bool) -> Outcome:
        """Add `scale` times the batch's gradient to `.grad`. `last` marks the last batch of a step."""
        x, y = map(self._here, batch)
        with amp:
            output = self._network(x)
            loss = self._task.loss(output, y)
        (loss if scale == 1 else loss * scale).backward()
        return Outcome(_figure(loss), self._sums(output, y, rows) if self._measures else {})

    def measure(self, output: Any, target: Any, rows: int) -> dict[str, float]:
        """Each metric's sum over a batch."""
        return {name: float(total) for name, total in self._sums(output, target, rows).items()}

    @torch.no_grad()
    def _sums(self, output: Any, target: Any, rows: int) -> dict[str, float | Tensor]:
        if output is None:
            return {}
        metrics = self._task.metrics(output, self._here(target))
        values = {name: torch.as_tensor(value, dtype=torch.float64) for name, value in metrics.items()}
        return {
            name: _figure(v.sum() if v.numel() == rows else v.mean() * rows) for name, v in values.items()
        }

    def clip(self, max_norm: float) -> float | Tensor:
        """Clip the whole model's gradient, and return its norm from before."""
        return nn.utils.clip_grad_norm_(self.module.parameters(), max_norm)

    def predict(self, x: Any) -> Any:
        return self.module(self._here(x))

    def full_state_dict(self) -> Mapping[str, Any] | None:
        """The unsplit model's state, at least on the first rank of each replica."""
        return self.module.state_dict()

    def close(self) -> None:
        """Free what `__init__` opened."""

    def _here(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self.device)
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), value)


class DdpLearner(Learner):
    """The whole model under PyTorch's DistributedDataParallel, which averages gradients in `backward`."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        world: World,
        measures: bool,
        options: Options,
        settings: dict[str, Any],
        example: Batch,
    ) -> None:
        from decentsgd.comm.torch_dist.process_group import NCCL_OR_GLOO, open_group

        super().__init__(model, task, world, measures)
        backend = options.backend or NCCL_OR_GLOO
        self._group = open_group(world.group, backend, timeout=options.timeout, device=self.device)
        trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        x, y = map(self._here, example)
        with preserved(self.module):
            task.loss(self.module(x), y).backward()
            unused = any(parameter.grad is None for parameter in trainable)
        # Buffers stay local, as under gossip. Recent versions of torch have renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        settings = {**settings, "forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._network = self._ddp = DistributedDataParallel(
            self.module,
            process_group=self._group,
            find_unused_parameters=unused,
            gradient_as_bucket_view=True,
            **settings,
        )
        # DDP lays its buckets out again after its first step, and the layout decides the order of the sums.
        # With that step spent here, the first step after a resume rounds as it would have without one.
        with preserved(self.module):
            task.loss(self._ddp(x), y).backward()
        self.module.zero_grad()
        self._last_gradient = devices.now(self.device)
        self._latest: Tensor | None = None
        self._came_last: Tensor | None = None
        for parameter in trainable:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_gradient(self, parameter: Tensor) -> None:
        self._latest = parameter
        if parameter.is_cpu or self._came_last is None or parameter is self._came_last:  # events are dear
            self._last_gradient = devices.now(self.device)

    def backward(self, batch: Batch, rows: int, scale: float, amp: torch.autocast, last: bool) -> Outcome:
        self._came_last, self._last_gradient = self._latest, devices.now(self.device)
        with contextlib.nullcontext() if last else self._ddp.no_sync():
            outcome = super().backward(batch, rows, scale, amp, last)
        # What follows the last gradient is the part of the all-reduce that backward did not hide.
        return outcome._replace(waits=[(self._last_gradient, devices.now(self.device))]) if last else outcome

    def close(self) -> None:
        from decentsgd.comm.torch_dist.process_group import close_group

        del self._network, self._ddp
        close_group(self._group)


class StageLearner(Learner):
    """One stage of one pipeline. It mixes with the same stage of the other pipelines."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        world: World,
        measures: bool,
        options: Options,
        balance: list[int] | None,
    ) -> None:
        from decentsgd.pipeline import Pipeline

        if not isinstance(model, nn.Sequential):
            raise InputError(
                f"--stages needs an nn.Sequential to cut, but the model is a {type(model).__name__}"
            )
        self._task, self._measures = task, measures
        self._pipe = pipe = Pipeline(
            model,
            stages=options.stages,
            microbatches=options.microbatches,
            schedule=options.pipeline_schedule,
            balance=balance,
            comm=world.group,
            timeout=options.timeout,
            device=world.device,
            backend=options.backend,
        )
        self.module, self.device, self.group = pipe.module, world.device, pipe.replicas
        self.replica, self.replicas = pipe.replica_index, pipe.num_replicas
        self.balance, self.ties_span_ranks = list(pipe.balance), pipe.has_tied_weights

    def compile(self) -> None:
        raise InputError("--compile cannot go with --stages; leave one of them out")

    def feed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        return batches  # the pipeline moves what this stage needs of them

    def backward(self, batch: Batch, rows: int, scale: float, amp: torch.autocast, last: bool) -> Outcome:
        with amp:
            loss = self._pipe.train_step(
                *batch, self._task.loss, loss_scale=scale, keep_output=self._measures
            )
        return Outcome(loss, self.measure(self._pipe.last_output, batch[1], rows))

    def clip(self, max_norm: float) -> float:
        return self._pipe.clip_grad_norm_(max_norm)

    def predict(self, x: Any) -> Any:
        return self._pipe.predict(x)

    def full_state_dict(self) -> Mapping[str, Any] | None:
        return self._pipe.full_state_dict()

    def close(self) -> None:
        self._pipe.close()


def build_learner(
    options: Options,
    model: nn.Module,
    task: Task,
    metrics: list[str],
    world: World,
    fixed: Constants,
    example: Batch,
) -> Learner:
    measures = metrics != ["loss"]
    devices.tune(world.device, options.deterministic)
    if options.channels_last:
        _lay_channels_last(model)
    learner: Learner
    if options.stages > 1:
        learner = StageLearner(model, task, world, measures, options, fixed.balance)
    elif options.algorithm == "ddp":
        learner = DdpLearner(model, task, world, measures, options, fixed.ddp, example)
    else:
        learner = Learner(model, task, world, measures)
    if options.compile:
        learner.compile()
    return learner


def _lay_channels_last(model: nn.Module) -> None:
    """A convolution's output takes its weight's layout, so the images need no conversion."""
    if not (kernels := [parameter for parameter in model.parameters() if parameter.ndim == 4]):
        raise InputError("--channels-last has no effect on a model without 2-D convolutions; leave it out")
    for kernel in kernels:
        kernel.data = kernel.data.to(memory_format=torch.channels_last)


def _figure(value: Tensor) -> float | Tensor:
    return value.item() if value.is_cpu else value.detach().double().reshape(())
