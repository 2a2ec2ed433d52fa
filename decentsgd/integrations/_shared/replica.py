"""One rank's model under a framework that takes all ranks' models to be equal."""

import logging
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.comm.group import TIMEOUT_S
from decentsgd.engine import averaging
from decentsgd.engine.layout import trainable, untrained
from decentsgd.engine.optimizers import checked_optimizers
from decentsgd.errors import InputError
from decentsgd.formatting import name_ranks
from decentsgd.gossip import Gossip
from decentsgd.integrations._shared.rank_files import RankFiles
from decentsgd.integrations._shared.refusing import require_independent
from decentsgd.integrations._shared.requests import Requests
from decentsgd.integrations._shared.sketching import sketch

SAVING, _RESUMING = "to save a checkpoint", "to resume from a checkpoint"

_log = logging.getLogger("decentsgd")


class Replica:
    """Gossip, and what a framework needs around it. All ranks construct it and call its methods.

    `parts` names what else differs between the ranks and belongs in a checkpoint, such as a gradient scaler:
    anything with `state_dict` and `load_state_dict`, or None.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], options: Mapping[str, Any], **parts: Any
    ) -> None:
        optimizers = checked_optimizers(list(optimizers), model)
        require_independent(model, optimizers)
        everyone = attach()
        for name in ("group", "comm"):
            if options.get(name) is not None and attach(options[name]).size != everyone.size:
                raise InputError(
                    f"{name} must hold all ranks, since the framework works on all; leave it out"
                )
        self.gossip = Gossip(model, optimizer=optimizers or None, **options)
        self.channel = Channel(everyone, timeout=options.get("timeout", TIMEOUT_S))
        self.requests = Requests(self.channel.group)
        #: Whether the ranks' models may differ.
        self.training = True
        self.model = model
        self._parts = {f"optimizer {index}": each for index, each in enumerate(optimizers)}
        self._parts |= {name: part for name, part in parts.items() if part is not None}
        self._trained = set(dict(trainable(model)))
        self._loss: Tensor | None = None
        self._mean: ExitStack | None = None

    def add_loss(self, loss: Tensor) -> None:
        """Count a batch's loss towards the step's, for rules that use it. Local."""
        if self.gossip.algorithm.uses_loss:
            self._loss = loss.detach() + (0 if self._loss is None else self._loss)

    def step(self) -> None:
        """Call it after each optimizer step, also one that a gradient scaler skipped on this rank."""
        loss, self._loss = self._loss, None
        self.gossip.step(loss)

    def finish(self) -> None:
        """Leave the mean on every rank."""
        if self.training:
            self.requests.settle(0, meeting=True)
            self.gossip.average()
            self.training = False

    def abandon(self) -> None:
        """After an error, wait for the other ranks no more. Local."""
        self.leave_mean()
        self.training = False

    def close(self) -> None:
        self.gossip.close()
        self.channel.close()

    def metrics(self) -> dict[str, float]:
        """What loggers show. The exact disagreement would cost a step of DDP, so it is estimated."""
        mine = sketch(tensor for _, tensor in trainable(self.model))
        return {
            "bytes_sent": self.gossip.bytes_sent,
            "disagreement": averaging.disagreement([mine], self.channel),
        }

    @contextmanager
    def mean(self) -> Iterator[None]:
        """`Gossip.averaged`, but it nests, and after training it does nothing."""
        outermost = self._mean is None
        self.enter_mean()
        try:
            yield
        finally:
            if outermost:
                self.leave_mean()

    def enter_mean(self) -> None:
        if self.training and self._mean is None:
            stack = ExitStack()
            stack.enter_context(self.gossip.averaged())
            self._mean = stack

    def leave_mean(self) -> None:
        if self._mean is not None:
            self._mean.close()
            self._mean = None

    def mean_weights(self, state_dict: Callable[[], MutableMapping[str, Any]]) -> Any:
        """The mean's `state_dict()`, to keep. What training does not change is not copied."""
        with self.mean():
            weights, copies = state_dict(), {}
            changing = {tensor.data_ptr() for tensor in self._changing().values()}
            for name, tensor in weights.items():
                if isinstance(tensor, Tensor) and tensor.data_ptr() in changing:
                    place = tensor.data_ptr(), tensor.shape, tensor.stride()  # tied weights stay tied
                    if place not in copies:
                        copies[place] = tensor.to("cpu", copy=True)
                    weights[name] = copies[place]
            return weights

    def save(self, files: RankFiles, mark: str | None = None) -> None:
        """Store what is this rank's own. `mark` ties it to a framework's file whose name may recur."""
        channel = self.channel

        def write() -> None:
            state = self.gossip.state_dict()
            rest = {n: t.detach() for n, t in self._changing().items() if n not in state["parameters"]}
            parts = {name: part.state_dict() for name, part in self._parts.items()}
            files.write(
                channel.rank, channel.size, {"mark": mark, "gossip": state, "rest": rest, "parts": parts}
            )

        channel.together(files.remove, SAVING)
        with self._own():
            channel.together(write, SAVING, channel.patience)

    def await_saved(self) -> None:
        """Return once the framework has written its own files, on whichever ranks it does."""
        self.channel.barrier(SAVING, self.channel.patience)

    def resume(self, files: RankFiles, mark: str | None = None) -> None:
        """Call it once the framework has given all ranks the mean model and rank 0's optimizer."""
        channel, visible = self.channel, sorted(files.visible())
        seen = channel.gather(visible, _RESUMING, channel.patience)
        sizes = {size for each in seen.values() for _, size in each}

        def read(rank: int, size: int, lazily: bool = False) -> dict[str, Any]:
            content = files.read(rank, size, lazily)
            if content["mark"] != mark:
                raise InputError(f"{files.path(rank, size)} is left from another checkpoint; {files.way_out}")
            return content

        if not sizes:
            if channel.is_first:
                _log.warning(
                    "note: this checkpoint has no files of the ranks' own, so all go on from its one model "
                    "and optimizer, and gossip starts afresh"
                )
        elif channel.size not in sizes:
            with self._trainable_as(lambda: read(*visible[0], lazily=True) if visible else None):
                self.gossip.resume(read(rank, size, lazily=True)["gossip"] for rank, size in visible)
        elif lacking := [rank for rank, each in seen.items() if (rank, channel.size) not in each]:
            raise InputError(
                f"{name_ranks(lacking)} cannot go on without {files.path(lacking[0], channel.size)}; bring "
                f"each rank's file to its host, or {files.way_out}"
            )
        else:
            own = channel.together(lambda: read(channel.rank, channel.size), _RESUMING, channel.patience)
            with self._trainable_as(lambda: own):
                self.gossip.resume(own["gossip"])
            self._assign(own["rest"])
            for name in own["parts"].keys() & self._parts.keys():
                self._parts[name].load_state_dict(own["parts"][name])

    @contextmanager
    def _trainable_as(self, content: Callable[[], dict[str, Any] | None]) -> Iterator[None]:
        """A script that unfreezes layers as it goes has yet to do so when the framework resumes."""
        saved = self.channel.collect(
            lambda: set(found["gossip"]["parameters"]) if (found := content()) else set(),
            _RESUMING,
            self.channel.patience,
        )
        names: set[str] = set().union(*saved.values())
        changed = [p for name, p in self.model.named_parameters() if p.requires_grad != (name in names)]
        for parameter in changed:
            parameter.requires_grad ^= True
        try:
            yield
        finally:
            for parameter in changed:
                parameter.requires_grad ^= True

    def _changing(self) -> dict[str, Tensor]:
        """The buffers, and the parameters that have been trained. LoRA's frozen base is not among them."""
        self._trained.update(dict(trainable(self.model)))
        parameters = dict(self.model.named_parameters())
        tensors = untrained(self.model) | parameters
        return {
            name: each for name, each in tensors.items() if name in self._trained or name not in parameters
        }

    @contextmanager
    def _own(self) -> Iterator[None]:
        """This rank's own model, also inside the mean, to which it returns without averaging again."""
        if (stack := self._mean) is None:
            yield
            return
        mean = {name: tensor.detach().clone() for name, tensor in self._changing().items()}
        stack.close()
        yield
        stack.enter_context(averaging.preserved(self.model, mean))
        self._assign(mean)

    def _assign(self, values: Mapping[str, Tensor]) -> None:
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        for name, value in values.items():
            with torch.inference_mode(tensors[name].is_inference()):
                tensors[name].detach().copy_(value)
