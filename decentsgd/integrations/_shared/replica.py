"""One rank's model under a framework that takes all ranks' models to be equal."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.comm.group import TIMEOUT_S
from decentsgd.engine import averaging
from decentsgd.engine.layout import trainable
from decentsgd.engine.optimizers import checked_optimizers, held_by
from decentsgd.engine.stats import by_rank
from decentsgd.errors import InputError
from decentsgd.gossip import Gossip
from decentsgd.integrations._shared.members import MemberRequests
from decentsgd.integrations._shared.refusing import refuse, require_independent
from decentsgd.integrations._shared.requests import Requests


class Replica:
    """Gossip, and what a framework needs around it. All ranks construct it and call its methods.

    `optimizers` gives those in use now. `parts` names what else differs between the ranks and belongs in a
    checkpoint, such as a gradient scaler: anything with `state_dict` and `load_state_dict`, or None.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Callable[[], Sequence[Optimizer]],
        options: Mapping[str, Any],
        make_gossip: Callable[..., Gossip] = Gossip,
        **parts: Any,
    ) -> None:
        # Gossip finds by itself an optimizer that steps master copies of the parameters.
        first = checked_optimizers([each for each in optimizers() if held(each, model)], model)
        require_independent(model, first)
        everyone = attach()
        if everyone.elastic and make_gossip is Gossip:
            raise refuse("a meeting point", "here the ranks are fixed", "use GossipTrainer or your own loop")
        for name in ("group", "comm"):
            if options.get(name) is not None and attach(options[name]).size != everyone.size:
                raise InputError(
                    f"{name} must hold all ranks, since the framework works on all; leave it out"
                )
        self.gossip = make_gossip(model, optimizer=first or None, **options)
        self.channel = Channel(everyone, timeout=options.get("timeout", TIMEOUT_S))
        self.requests: Requests | MemberRequests = Requests(self.channel.group)
        #: Whether the ranks' models may differ.
        self.training = True
        #: Whether an error has ended training, so that the other ranks may be anywhere.
        self.failed = False
        self.model, self._optimizers = model, optimizers
        self._parts = {name: part for name, part in parts.items() if part is not None}
        self._loss: Tensor | None = None
        self._mean: ExitStack | None = None
        self._common: dict[str, float] = {}  # the sums of the weights when all ranks last had the same

    @property
    def parts(self) -> dict[str, Any]:
        return {f"optimizer {index}": each for index, each in enumerate(self._optimizers())} | self._parts

    def add_loss(self, loss: Tensor) -> None:
        """Count a batch's loss towards the step's, for rules that use it. Local."""
        if self.gossip.algorithm.uses_loss:
            self._loss = loss.detach() + (0 if self._loss is None else self._loss)

    def step(self) -> None:
        """Call it after each optimizer step, also one that a gradient scaler skipped on this rank."""
        loss, self._loss = self._loss, None
        self.gossip.step(loss)

    def finish(self) -> None:
        """Leave the mean on every rank. Called again, it averages what each has put in its place since."""
        if self.training:
            self.requests.settle(0, meeting=True)
        elif self.failed or not self._all_replaced():
            return
        self.gossip.average()
        self.training, self._common = False, sums(trainable(self.model))

    def abandon(self) -> None:
        """After an error, wait for the other ranks no more. Local."""
        self.leave_mean()
        self.training, self.failed = False, True

    def close(self) -> None:
        self.gossip.close()
        self.channel.close()

    def metrics(self) -> dict[str, float]:
        """What loggers show. The exact disagreement would cost a step of DDP, so it is estimated.

        Loggers listen only to the first rank, so it is given every rank's `stats`, as NAME/rank_R.
        """
        disagreement = self.gossip.disagreement(exact=False)
        own = {"bytes_sent": self.gossip.bytes_sent + self.requests.bytes_sent, "disagreement": disagreement}
        rank = self.gossip.alive[self.gossip.shard[0]]
        return own | by_rank(dict(self.gossip.gather((rank, self.gossip.stats()))))

    @contextmanager
    def mean(self) -> Iterator[None]:
        """`Gossip.averaged`, keeping what the block writes. Nested, or after training, it does nothing."""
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
            stack.enter_context(self.gossip.averaged(keep_writes=True))
            self._mean, self._common = stack, sums(trainable(self.model))

    def renew_mean(self) -> None:
        """Inside the mean, average the weights that the ranks have swapped in, such as their EMAs."""
        if self._mean is not None and self._all_replaced():
            self._show(partial(averaging.average_parameters_, self.model, self.channel))

    def leave_mean(self) -> None:
        if self._mean is not None:
            self._mean.close()
            self._mean = None

    @contextmanager
    def own(self) -> Iterator[None]:
        """This rank's own model, also inside the mean, to which it returns without sending it again."""
        if self._mean is None:
            yield
            return
        mean = self.copy_weights()
        self._mean.close()
        yield
        self._show(partial(self.assign, mean))

    def copy_weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in trainable(self.model)}

    def assign(self, values: Mapping[str, Tensor]) -> None:
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        for name, value in values.items():
            with torch.inference_mode(tensors[name].is_inference()):
                tensors[name].detach().copy_(value)

    def _show(self, set_weights: Callable[[], None]) -> None:
        assert self._mean is not None
        self._mean.enter_context(averaging.averaged(self.model, self.channel, set_weights, keep_writes=True))
        self._common = sums(trainable(self.model))

    def _all_replaced(self) -> bool:
        """Whether every rank has written other weights over the common ones, and not all the same."""
        now = sums(trainable(self.model))
        mine = sum(now.values()) if now.keys() == self._common.keys() and now != self._common else None
        heard = set(self.channel.gather(mine, "to average the model", self.channel.patience).values())
        return None not in heard and len(heard) > 1


def held(optimizer: Optimizer, model: nn.Module) -> set[int]:
    """The ids of the model's parameters that the optimizer holds."""
    return set(map(id, held_by(optimizer))).intersection(map(id, model.parameters()))


def sums(tensors: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
    """One number for each tensor, which tells its values from others."""
    real = ((name, torch.view_as_real(each) if each.is_complex() else each) for name, each in tensors)
    return {name: each.detach().sum(dtype=torch.float64).item() for name, each in real}
