"""A copy of the model that a thread can exchange while the rank computes with the model itself."""

import threading
from collections import Counter, deque
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from decentsgd.comm import devices
from decentsgd.comm.channel import Channel
from decentsgd.errors import InputError
from decentsgd.exchange.links import Links
from decentsgd.exchange.mixer import Mixer
from decentsgd.exchange.wires import build_wire

_TAG = 101  # the exchange has the lowest ones
_FULL_WINDOW_BYTES = 2**28  # the mixer needs no more room for a larger model


class Shadow:
    """The parameters of the last step, plus what exchanges have added since. Collective to construct.

    So a rank that is slow to step still keeps up with its neighbours, and each exchange builds on the one
    before. The copies lie in host memory, because NCCL cannot serve pairs that form by chance.
    """

    def __init__(self, model: nn.Module, channel: Channel, wire: str | None, seed: int) -> None:
        self._model, self._channel, self._seed = model, channel, seed
        parameters = self.parameters()
        self._layout = _layout(parameters)
        #: The parameters that are mixed: those that any rank is known to have trained. It only grows.
        self.trained = {name for name, each in parameters.items() if each.requires_grad}
        self._frozen_at_first = [name for name in parameters if name not in self.trained]
        self._hooks = [self._watch(name, parameters[name]) for name in self._frozen_at_first]
        self._last: dict[str, Tensor] = {}
        self._pending: dict[str, Tensor] = {}  # what exchanges have added, and the model has yet to get
        self._has_pending = False
        self._outbox: dict[torch.dtype, Tensor] = {}
        self._lock = threading.Lock()  # held for a pass over the copies, and never while waiting for a peer
        self._exchanges = Counter[int]()
        self._not_finite = set[int]()
        self.mixer = Mixer(channel, build_wire(wire), None, in_place=False)
        largest = min(sum(x.nbytes for x in parameters.values()), _FULL_WINDOW_BYTES)
        self.mixer.prepare([torch.empty(largest, dtype=torch.uint8, device="cpu")])

    @property
    def unfrozen(self) -> list[str]:
        """The trained parameters that were frozen at first."""
        return [name for name in self._frozen_at_first if name in self.trained]

    def parameters(self) -> dict[str, nn.Parameter]:
        """Those that are mixed, or would be once they are trained."""
        return {
            name: each
            for name, each in self._model.named_parameters()
            if (each.is_floating_point() or each.is_complex())
            and each.layout == torch.strided
            and each.numel()
        }

    def update(self, strict: bool = True) -> None:
        """Add the pending changes to the model, and copy the result. `strict` refuses a changed model."""
        parameters = self.parameters()
        if strict and _layout(parameters) != self._layout:
            raise InputError(
                "the model's parameters have been cast, resized or added to, and ranks that step at their "
                "own pace cannot follow that; close this AsyncGossip and make another"
            )
        self.trained.update(name for name, each in parameters.items() if each.requires_grad)
        # Parameters that share their memory are mixed once, under the first of their names.
        owners = {
            (x.device, x.data_ptr()): name for name, x in reversed(parameters.items()) if name in self.trained
        }
        with self._lock, torch.inference_mode(False):
            for name in owners.values():
                x = _real(parameters[name].data)
                if name not in self._last:
                    self._last[name] = devices.host_empty(x.shape, x.dtype, near=x)
                    self._pending[name] = devices.host_empty(x.shape, x.dtype, near=x).zero_()
                if x.shape == self._last[name].shape:
                    if self._has_pending:
                        x += self._pending[name].to(x.device, non_blocking=True)
                    self._last[name].copy_(x, non_blocking=True)
            for device in {device for device, _ in owners}:
                devices.synchronize(device)
            if self._has_pending and self._pending:
                torch._foreach_zero_(list(self._pending.values()))
            self._has_pending = False

    def exchange(self, peer: int) -> None:
        """Meet the peer's shadow halfway. One gains what the other loses, so the sum is kept."""
        self._exchanges[peer] += 1
        key = (self._seed, *sorted((self._channel.rank, peer)), self._exchanges[peer])
        for index, names in enumerate(self._in_common(peer)):
            last, pending = ([copies[name] for name in names] for copies in (self._last, self._pending))
            flat, views = self._flat_like(last)
            with self._lock:
                torch._foreach_copy_(views, last)
                torch._foreach_add_(views, pending)
            links = Links((peer,), {peer: 0.5}, True, self._exchanges.total(), (*key, index))
            deque(self.mixer.stream(flat, links, change=True), maxlen=0)
            with self._lock:
                torch._foreach_add_(pending, views)
                self._has_pending = True
                self._not_finite.update(self.mixer.checks.not_finite)
                self.mixer.checks.not_finite.clear()

    def take_not_finite(self) -> set[int]:
        """The ranks whose values were not finite, and so were left out, since the last call."""
        with self._lock:
            ranks, self._not_finite = self._not_finite, set()
        return ranks

    def close(self) -> None:
        for hook in filter(None, self._hooks):
            hook.remove()
        self.mixer.close()
        del self._last, self._pending, self._outbox

    def _watch(self, name: str, frozen: nn.Parameter) -> torch.utils.hooks.RemovableHandle | None:
        """A loop may unfreeze a parameter, train it and freeze it again between two steps, as GANs do."""
        if frozen.is_inference():
            return None
        trained = self.trained  # the hook must not keep the copies alive
        hook = frozen.requires_grad_().register_post_accumulate_grad_hook(lambda _: trained.add(name))
        frozen.requires_grad_(False)
        return hook

    def _in_common(self, peer: int) -> Iterable[list[str]]:
        """The parameters of which both ranks have a copy, by dtype. Each learns of the other's new ones."""
        with self._lock:
            names = set(self._last)
        if self._frozen_at_first:
            mine = torch.tensor([name in names for name in self._frozen_at_first], device="cpu")
            theirs = torch.empty_like(mine)
            self._channel.wait(self._channel.start([(mine, peer)], [(theirs, peer)], _TAG), "in an exchange")
            copied = {name for name, has in zip(self._frozen_at_first, theirs.tolist(), strict=True) if has}
            self.trained.update(copied)
            names -= set(self._frozen_at_first) - copied
        by_dtype: dict[torch.dtype, list[str]] = {}
        for name in filter(names.__contains__, self._layout):
            by_dtype.setdefault(self._last[name].dtype, []).append(name)
        return by_dtype.values()

    def _flat_like(self, tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """One buffer for tensors of one dtype, and its part for each."""
        dtype, lengths = tensors[0].dtype, [each.numel() for each in tensors]
        if len(self._outbox.get(dtype, ())) < sum(lengths):
            self._outbox[dtype] = torch.empty(sum(lengths), dtype=dtype, device="cpu")
        flat = self._outbox[dtype][: sum(lengths)]
        return flat, [part.view(each.shape) for part, each in zip(flat.split(lengths), tensors, strict=True)]


def _layout(parameters: dict[str, nn.Parameter]) -> dict[str, tuple[torch.dtype, torch.Size]]:
    return {name: (each.dtype, each.shape) for name, each in parameters.items()}


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
