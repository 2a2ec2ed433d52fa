"""A sequential model cut into stages, one a rank."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, Self, TypeVar

import torch
from torch import nn

from decentsgd.comm import devices
from decentsgd.comm.agreement import Difference
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.errors import InputError
from decentsgd.pipeline.layers import Layer, build_stage, choose_balance, name_layers, survey
from decentsgd.pipeline.link import Link
from decentsgd.pipeline.runner import BatchRunner, LossFunction, Objective
from decentsgd.pipeline.schedules import SCHEDULES, forward_only
from decentsgd.pipeline.shares import LossWeight, loss_shares
from decentsgd.pipeline.ties import TiedWeights, find_ties
from decentsgd.pipeline.values import count_rows, join, map_tensors, split
from decentsgd.world import init

T = TypeVar("T")


class Pipeline:
    """This rank's stage of a model. All ranks of `comm` construct it, with the same model and options.

    `model` is an `nn.Sequential`, or a list of layers and of functions that build one; a rank keeps only
    its own. Rank r holds stage `r % stages` of replica `r // stages`; by default there is one replica.
    `balance` gives each stage's number of layers, and by default spreads the parameters evenly. All the
    stages of a replica call each method together.
    """

    def __init__(
        self,
        model: nn.Sequential | Sequence[Layer],
        stages: int | None = None,
        microbatches: int = 8,
        schedule: str = "1f1b",
        balance: Sequence[int] | None = None,
        comm: Any = None,
        *,
        timeout: float = 600.0,
        device: torch.device | str | None = None,
        backend: str | None = None,
    ) -> None:
        ranks = attach(comm)
        self.stages = ranks.size if stages is None else stages
        self.microbatches = microbatches
        self._outputs: list[Any] = []
        self._closed = False
        self.device: torch.device
        self.module: nn.Sequential
        what = "while building the pipeline"
        with ExitStack() as resources:
            everyone = Channel(ranks, timeout=timeout)
            resources.callback(everyone.close)

            def describe() -> tuple[dict[str, Any], Any, int]:
                self.device = init(ranks, device).device
                _check_options(self.stages, microbatches, schedule, ranks.size)
                layers = name_layers(model)
                weights = survey(layers, self.device)
                options = {"stages": self.stages, "microbatches": microbatches, "schedule": schedule}
                options |= {"backend": backend, "layers": list(layers)}
                options["balance"] = choose_balance(weights, self.stages, balance)
                # Ready-made layers need no seed, and then the global generator is left as it was.
                factories = not all(isinstance(layer, nn.Module) for layer in layers.values())
                return options, weights, int(torch.randint(2**62, (), device="cpu")) if factories else 0

            options, weights, own_seed = everyone.together(describe, what)
            facts = {"weights": [weight for layer in weights for weight in layer]}
            everyone.require_same(facts | {name: [value] for name, value in options.items()}, what, _explain)
            seed = everyone.from_first(lambda: own_seed, what)
            self.balance: list[int] = options["balance"]
            self._schedule = SCHEDULES[schedule]
            ties = find_ties(weights, self.balance)
            self.has_tied_weights = bool(ties)

            self.num_replicas = ranks.size // self.stages
            self.replica_index, self.stage = divmod(ranks.rank, self.stages)
            self.is_first, self.is_last = self.stage == 0, self.stage == self.stages - 1

            def build() -> None:
                mine = range(sum(self.balance[: self.stage]), sum(self.balance[: self.stage + 1]))
                self.module = build_stage(name_layers(model), mine, seed, self.device)
                self.module.training = getattr(model, "training", True)

            everyone.together(build, what)
            self.module._tied_across_stages = bool(ties)  # type: ignore[assignment]  # Gossip asks
            own_stages = everyone.group.split(self.replica_index, self.stage)
            replicas = everyone.group.split(self.stage, self.replica_index)
            assert own_stages is not None and replicas is not None
            resources.callback(own_stages.close)
            resources.callback(replicas.close)
            self.stage_comm, self.replicas = own_stages.handle, replicas.handle
            self._channel = Channel(own_stages, timeout=timeout)
            resources.callback(self._channel.close)
            self._link = Link(self.stage_comm, backend=backend, timeout=timeout, device=self.device)
            resources.callback(self._link.close)
            self._tied = TiedWeights(ties, self.module, self._channel)
            resources.callback(self._tied.close)
            self._resources = resources.pop_all()

    def train_step(
        self,
        x: Any,
        y: Any,
        loss_fn: LossFunction,
        *,
        loss_scale: float = 1.0,
        keep_output: bool = False,
        loss_weight: LossWeight | None = None,
    ) -> float:
        """Add the batch's gradient, times `loss_scale`, to `.grad`; return its mean loss on every stage.

        Only the first stage reads `x`, and only the last reads `y` and `loss_fn`. `loss_fn(output, target)`
        returns the mean over a micro-batch, and `loss_weight(target)` what that mean divides by: by default
        the labels that are not ignored, or else the rows. `keep_output` saves the whole batch's output as
        `last_output`, which costs memory.
        """
        cut: list[Any] = []

        def describe() -> tuple[int | None, int | None, set[str]]:
            if self.is_last and not callable(loss_fn):
                raise InputError(f"the last stage needs a loss function, but loss_fn is {loss_fn!r}")
            inputs = count_rows(x, "x on the first stage") if self.is_first else None
            targets = count_rows(y, "y on the last stage") if self.is_last and y is not None else None
            if targets:  # here, so that all stages hear of a refusal
                own_sizes = self._microbatch_sizes(targets)
                cut[:] = (parts := split(y, own_sizes)), loss_shares(loss_fn, loss_weight, parts, own_sizes)
            return inputs, targets, self._tied.frozen()

        inputs, targets, frozen = zip(*self._meet("train_step", describe), strict=True)
        if inputs[0] == 0:
            raise InputError("the batch is empty and has no mean loss; skip it on every stage")
        if targets[-1] not in (None, inputs[0]):
            raise InputError(
                f"x has {inputs[0]} rows on the first stage but y has {targets[-1]} on the last; "
                "give both the same batch (shard data by replica_index, not by rank)"
            )
        self._tied.check_frozen_alike(set().union(*frozen))
        self._outputs = []
        sizes = self._microbatch_sizes(inputs[0])
        parts, shares = cut or ([None] * len(sizes), [size / inputs[0] for size in sizes])
        objective = Objective(parts, shares, loss_fn, loss_scale, keep_output)
        runner = BatchRunner(self.module, self._link, sizes, x, objective)
        with self._tied.summing(), self._own_randomness():
            runner.run(self._schedule(self.stage, self.stages, len(sizes)))
        self._outputs, self._output_sizes = runner.outputs, sizes
        return runner.loss

    @property
    def last_output(self) -> Any:
        """The detached output that the latest `train_step` kept, on the last stage; else None. Local."""
        return join(self._outputs, self._output_sizes) if self._outputs else None

    @torch.no_grad()
    def predict(self, x: Any) -> Any:
        """The model's output on the last stage and None elsewhere. It does not switch to `eval()` mode."""
        rows = self._meet("predict", lambda: count_rows(x, "x on the first stage") if self.is_first else 0)
        sizes = self._microbatch_sizes(rows[0])
        runner = BatchRunner(self.module, self._link, sizes, x)
        with self._own_randomness():
            runner.run(forward_only(self.stage, self.stages, len(sizes)))
        # Weights that autocast cached here have no graph; a train_step in the same block would reuse them.
        torch.clear_autocast_cache()
        return join(runner.outputs, sizes) if self.is_last else None

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float) -> float:
        """Scale the whole model's gradient to a 2-norm of at most `max_norm`; return its norm before that.

        Every stage gets the same number. If it is not finite, the gradients are left alone: skip the update.
        """
        gradients = {each: each.grad for each in self.module.parameters() if each.grad is not None}
        copies = self._tied.copies()

        def describe() -> tuple[float, float]:
            if not max_norm > 0:
                raise InputError(
                    f"max_norm must be positive, not {max_norm}; math.inf only measures the norm"
                )
            return max_norm, _norm([gradient for each, gradient in gradients.items() if each not in copies])

        limits, norms = zip(*self._meet("clip_grad_norm_", describe), strict=True)
        if other := next((stage for stage, limit in enumerate(limits) if limit != limits[0]), 0):
            raise InputError(_explain(Difference("max_norm", 0, limits[0], other, limits[other])))
        norm = math.hypot(*norms)
        scale = max_norm / (norm + 1e-6)  # as torch.nn.utils.clip_grad_norm_
        if math.isfinite(norm) and scale < 1:
            for gradient in gradients.values():
                gradient.mul_(scale)
        return norm

    def full_state_dict(self) -> dict[str, Any] | None:
        """A CPU copy of the unsplit model's state_dict on this replica's first stage, and None elsewhere."""
        self._meet("full_state_dict", lambda: None)
        with Link(self.stage_comm, timeout=self._channel.timeout, device="cpu") as link:
            if not self.is_first:
                link.send(self.module.state_dict(), 0)
                return None
            state: Any = map_tensors(lambda each: each.to("cpu", copy=True), self.module.state_dict())
            for stage in range(1, self.stages):
                part = link.receive(stage)
                state.update(part)
                state._metadata.update(part._metadata)
            return state

    def close(self) -> None:
        """Free the communicators, `replicas` among them; `module` stays usable. Forgetting it is harmless."""
        self._closed = True
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _meet(self, method: str, describe: Callable[[], T]) -> list[T]:
        """Begin a method together with the other stages, and learn what `describe` gives on each."""
        if self._closed:
            raise InputError(f"{method} was called after close(); build a new Pipeline")
        what = f"at the start of {method}"
        heard = self._channel.collect(lambda: (method, describe(), devices.first_seed(self.device)), what)
        methods, results, seeds = zip(*heard.values(), strict=True)
        self._seeded_alike = len(set(seeds)) < len(seeds)
        if len(set(methods)) > 1:
            raise InputError(f"the stages called {', '.join(methods)}; all must make the same calls in order")
        return list(results)

    def _own_randomness(self) -> AbstractContextManager[None]:
        """Stages that were seeded alike would draw the same dropout masks, which one model never does."""
        return devices.branched(self.stage, self.device) if self._seeded_alike else nullcontext()

    def _microbatch_sizes(self, rows: int) -> list[int]:
        """As `torch.tensor_split` cuts, but with no empty piece unless the batch is empty."""
        count = max(1, min(self.microbatches, rows))
        return [rows // count + (index < rows % count) for index in range(count)]


def _explain(found: Difference) -> str:
    name, rank, value, other_rank, other_value = found
    if name == "weights":
        return (
            f"rank {rank}'s model has {value} where rank {other_rank}'s has {other_value}; "
            "give every rank the whole model, the same on each"
        )
    return (
        f"rank {rank} has {name}={value!r} but rank {other_rank} has {name}={other_value!r}; "
        "give every rank the same model and options"
    )


def _check_options(stages: int, microbatches: int, schedule: str, ranks: int) -> None:
    for name, count in ("stages", stages), ("microbatches", microbatches):
        if not isinstance(count, int) or count < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {count!r}")
    if schedule not in list(SCHEDULES):
        raise InputError(f"unknown pipeline schedule {schedule!r}; use {' or '.join(SCHEDULES)}")
    if ranks % stages:
        divisors = ", ".join(str(count) for count in range(1, ranks + 1) if ranks % count == 0)
        raise InputError(
            f"{ranks} ranks cannot form pipelines of {stages} stages; use {stages}, {2 * stages}, "
            f"{3 * stages}, ... ranks, or one of these stage counts: {divisors}"
        )


def _norm(gradients: list[torch.Tensor]) -> float:
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norms = [
        torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in dense
    ]
    return math.hypot(*torch.stack(norms).tolist()) if norms else 0.0
