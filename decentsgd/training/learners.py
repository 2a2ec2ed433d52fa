"""This rank's part of the model, and how a batch goes through it: whole, under DDP, or as one stage."""

from __future__ import annotations

import contextlib
import inspect
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from decentsgd.averaging import preserved
from decentsgd.errors import InputError
from decentsgd.training.options import Options

if TYPE_CHECKING:
    from decentsgd.world import World


class Outcome(NamedTuple):
    """A batch's mean loss, its right answers (0 on stages before the last), and time spent on messages."""

    loss: float
    correct: int
    comm_s: float = 0.0


def count_correct(output: Tensor | None, labels: Tensor) -> int:
    return 0 if output is None else int((output.argmax(1) == labels.to(output.device)).sum())


class Learner:
    """The whole model on one rank. `replica` numbers the copies of the model, which mix over `comm`."""

    ties_span_ranks = False
    balance: list[int] | None = None

    def __init__(self, model: nn.Module, world: World) -> None:
        self.module = model.to(world.device)
        self.device = world.device
        self.comm = world.comm
        self.replica, self.replicas = world.rank, world.size

    def backward(self, x: Tensor, y: Tensor, scale: float, amp: torch.autocast, last: bool) -> Outcome:
        """Add `scale` times the batch's gradient to `.grad`. `last` marks the last batch of a step."""
        return self._through(self.module, x, y, scale, amp)

    def _through(
        self, network: nn.Module, x: Tensor, y: Tensor, scale: float, amp: torch.autocast
    ) -> Outcome:
        x, y = x.to(self.device), y.to(self.device)
        with amp:
            output = network(x)
            loss = cross_entropy(output, y)
        (loss if scale == 1 else loss * scale).backward()
        return Outcome(loss.item(), count_correct(output, y))

    def clip(self, max_norm: float) -> float:
        """Clip the whole model's gradient, and return its norm from before."""
        return float(nn.utils.clip_grad_norm_(self.module.parameters(), max_norm))

    def predict(self, x: Tensor) -> Tensor | None:
        return self.module(x.to(self.device))

    def full_state_dict(self) -> Mapping[str, Any] | None:
        """The unsplit model's state, at least on the first rank of each replica."""
        return self.module.state_dict()

    def close(self) -> None:
        """Free what `__init__` opened."""


class DdpLearner(Learner):
    """The whole model under PyTorch's DistributedDataParallel, which averages gradients in `backward`."""

    def __init__(
        self, model: nn.Module, world: World, options: Options, settings: dict[str, Any], example: Tensor
    ) -> None:
        from decentsgd.transport.process_group import NCCL_OR_GLOO, open_group

        super().__init__(model, world)
        backend = options.backend or NCCL_OR_GLOO
        self._group = open_group(world.comm, backend, timeout=options.timeout, device=self.device)
        trainable = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        example = example.to(self.device)
        with preserved(self.module):
            self.module(example).sum().backward()
            unused = any(parameter.grad is None for parameter in trainable)
        # Buffers stay local, as under gossip. Recent versions of torch have renamed the switch.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel.__init__).parameters
        settings = {**settings, "forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._ddp = DistributedDataParallel(
            self.module,
            process_group=self._group,
            find_unused_parameters=unused,
            gradient_as_bucket_view=True,
            **settings,
        )
        # DDP lays its buckets out again after its first step, and the layout decides the order of the sums.
        # With that step spent here, the first step after a resume rounds as it would have without one.
        with preserved(self.module):
            self._ddp(example).sum().backward()
        self.module.zero_grad()
        self._last_gradient = 0.0
        for parameter in trainable:
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def _note_gradient(self, parameter: Tensor) -> None:
        self._last_gradient = time.perf_counter()

    def backward(self, x: Tensor, y: Tensor, scale: float, amp: torch.autocast, last: bool) -> Outcome:
        with contextlib.nullcontext() if last else self._ddp.no_sync():
            outcome = self._through(self._ddp, x, y, scale, amp)
        # What follows the last gradient is the part of the all-reduce that backward did not hide.
        return outcome._replace(comm_s=time.perf_counter() - self._last_gradient) if last else outcome

    def close(self) -> None:
        from decentsgd.transport.process_group import close_group

        del self._ddp
        close_group(self._group)


class StageLearner(Learner):
    """One stage of one pipeline. It mixes with the same stage of the other pipelines."""

    def __init__(self, model: nn.Module, world: World, options: Options, balance: list[int] | None) -> None:
        from decentsgd.pipeline import Pipeline

        if not isinstance(model, nn.Sequential):
            raise InputError(
                f"--stages needs an nn.Sequential to cut, but {options.model} gave a {type(model).__name__}"
            )
        self._pipe = pipe = Pipeline(
            model,
            stages=options.stages,
            microbatches=options.microbatches,
            schedule=options.pipeline_schedule,
            balance=balance,
            comm=world.comm,
            timeout=options.timeout,
            device=world.device,
            backend=options.backend or "mpi",
        )
        self.module, self.device, self.comm = pipe.module, world.device, pipe.replicas
        self.replica, self.replicas = pipe.replica_index, pipe.num_replicas
        self.balance, self.ties_span_ranks = list(pipe.balance), pipe.has_tied_weights

    def backward(self, x: Tensor, y: Tensor, scale: float, amp: torch.autocast, last: bool) -> Outcome:
        with amp:
            loss = self._pipe.train_step(x, y, cross_entropy, loss_scale=scale, keep_output=True)
        return Outcome(loss, count_correct(self._pipe.last_output, y))

    def clip(self, max_norm: float) -> float:
        return self._pipe.clip_grad_norm_(max_norm)

    def predict(self, x: Tensor) -> Tensor | None:
        return self._pipe.predict(x)

    def full_state_dict(self) -> Mapping[str, Any] | None:
        return self._pipe.full_state_dict()

    def close(self) -> None:
        self._pipe.close()
