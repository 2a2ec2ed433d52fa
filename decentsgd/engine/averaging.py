"""Whole-model collectives: one rank's state for all, and the exact mean. All ranks call them."""

import warnings
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from decentsgd.comm.agreement import digest
from decentsgd.comm.channel import Channel
from decentsgd.engine import derived_buffers
from decentsgd.engine.layout import trainable, untrained
from decentsgd.engine.sharding import is_sharded, local
from decentsgd.errors import NonFinite
from decentsgd.exchange.arithmetic import is_finite
from decentsgd.formatting import name_ranks

_BUNDLE_BYTES = 2**24
_CHECKSUM_WORDS = 2**18
_AVERAGING = "to average the model"
MEASURING = "to measure disagreement"

Relays = Sequence[Sequence[int]]  # the steps of a broadcast that this rank is in, each from its first rank


def broadcast_(
    model: nn.Module, channel: Channel, counterparts: Channel | None = None, relays: Relays = ()
) -> list[str]:
    """Give every rank the first rank's parameters and buffers. Returns the names of those that differed.

    Shards come from the first of their `counterparts`.
    """
    what, differed = "for the initial model", []
    everything = dict(model.named_parameters()) | dict(model.named_buffers())
    for holders, tensors in _by_holders(everything, channel, counterparts):
        names, _ = _compare(tensors, holders, what)
        _from_first_([tensors[name] for name in names], holders, what, relays if holders is channel else ())
        differed += names
    return differed


@contextmanager
def preserved(model: nn.Module, also: Iterable[str] = ()) -> Iterator[dict[str, Tensor]]:
    """Put the trainable parameters, all buffers and the parameters named `also` back as they were. Local.

    Yields the saved values by name. Those that the block takes out are not put back.
    """
    changing = {*also, *dict(trainable(model)), *dict(model.named_buffers())}
    saved = {name: tensor.detach().clone() for name, tensor in _dense(model).items() if name in changing}
    try:
        yield saved
    finally:
        for name, tensor in _dense(model).items():
            if name in saved and saved[name].shape == tensor.shape:
                assign(tensor, saved[name])


def _dense(model: nn.Module) -> dict[str, Tensor]:
    """This rank's part of each dense parameter and buffer."""
    tensors = {name: local(whole) for name, whole in (*model.named_parameters(), *model.named_buffers())}
    return {name: t for name, t in tensors.items() if t.layout == torch.strided and not t.is_quantized}


class Rest:
    """The frozen parameters and saved buffers in which the ranks differ. The others need not travel."""

    def __init__(
        self,
        model: nn.Module,
        channel: Channel,
        counterparts: Channel | None = None,
        trained: Container[str] = (),
    ) -> None:
        self._model = model
        self.names: list[str] = []
        self._parts: list[tuple[Channel, dict[str, Tensor], dict[str, Tensor]]] = []
        for holders, tensors in _by_holders(untrained(model, trained), channel, counterparts):
            names, misshapen = _compare(tensors, holders, _AVERAGING)
            if misshapen and channel.is_first:
                warnings.warn(
                    f"{', '.join(misshapen)} cannot be averaged, since the ranks differ in the shape; "
                    "register a cache with persistent=False",
                    stacklevel=2,
                )
            if names:
                fixed = derived_buffers.find(model)
                means = {n: tensors[n] for n in names if _is_inexact(tensors[n]) and n not in fixed}
                require_finite({name: [tensor] for name, tensor in means.items()}, holders, _AVERAGING)
                self._parts.append((holders, means, {n: tensors[n] for n in names if n not in means}))
                self.names += names

    def average_(self) -> None:
        """Call it once the trainable parameters are equal. What has no mean is taken from the first rank."""
        for holders, means, taken in self._parts:
            mean_(means.values(), holders, _AVERAGING)
            derived_buffers.refit_(self._model, taken)
            _from_first_(taken.values(), holders, _AVERAGING)


@contextmanager
def averaged(
    model: nn.Module,
    channel: Channel,
    average_parameters: Callable[[], None],
    counterparts: Channel | None = None,
    keep_writes: bool = False,
    trained: Collection[str] = (),
) -> Iterator[None]:
    """The mean model inside the block, and this rank's own afterwards.

    With `keep_writes`, a tensor that the block has changed stays as the block left it. `trained` names the
    frozen parameters that `average_parameters` sees to.
    """
    rest = Rest(model, channel, counterparts, trained)
    with preserved(model, [*rest.names, *trained]) as saved:
        average_parameters()
        rest.average_()
        means = {name: _checksum(t) for name, t in _dense(model).items() if keep_writes and name in saved}
        try:
            yield
        finally:
            for name, tensor in _dense(model).items():
                if name in means and _checksum(tensor) != means[name]:
                    del saved[name]


def average_parameters_(model: nn.Module, channel: Channel) -> None:
    """The plain mean of the trainable parameters, for a model that no rule looks after."""
    tensors = [tensor for _, tensor in trainable(model)]
    require_finite({"parameters": tensors}, channel, _AVERAGING)
    mean_(tensors, channel, _AVERAGING)


def mean_(tensors: Iterable[Tensor], channel: Channel, what: str) -> None:
    _in_bundles(tensors, partial(channel.mean_, what=what))


def require_finite(named: Mapping[str, Iterable[Tensor]], channel: Channel, what: str) -> None:
    """Raise NonFinite on all ranks if any has a value that is not finite."""
    mine = next((name for name, each in named.items() if not all(is_finite(t.detach()) for t in each)), None)
    if spoilt := {rank: name for rank, name in channel.gather(mine, what).items() if name}:
        ranks = tuple(channel.job_ranks[rank] for rank in spoilt)
        raise not_finite(ranks, next(iter(spoilt.values())), f"when the ranks met {what}")


def not_finite(ranks: tuple[int, ...], name: str, when: str) -> NonFinite:
    return NonFinite(
        f"{name_ranks(ranks)} had NaN or infinity in the model's {name} {when}, and no other rank has taken "
        "those values in; check the data, the loss and the learning rate there",
        ranks,
    )


def disagreement(tensors: Iterable[Tensor], channel: Channel) -> float:
    """The mean over ranks of the squared distance to the mean."""
    totals = channel.gather(distance(tensors, channel), MEASURING)
    return sum(totals.values()) / len(totals)


def distance(tensors: Iterable[Tensor], channel: Channel, among: Sequence[int] | None = None) -> float:
    """This rank's squared distance to the mean."""
    total = 0.0
    for tensor in tensors:
        for block in tensor.detach().reshape(-1).split(_BUNDLE_BYTES // 8):
            mean = block.to(torch.promote_types(block.dtype, torch.float32), copy=True)
            channel.mean_(mean, MEASURING, among)
            total += mean.sub_(block).abs().double().square_().sum().item()
    return total


def _by_holders(
    tensors: Mapping[str, Tensor], channel: Channel, counterparts: Channel | None
) -> Iterator[tuple[Channel, dict[str, Tensor]]]:
    """The tensors that all ranks hold, then this rank's shards. Each kind comes with its ranks."""
    yield channel, {name: tensor for name, tensor in tensors.items() if not is_sharded(tensor)}
    if counterparts is not None:
        yield counterparts, {name: local(tensor) for name, tensor in tensors.items() if is_sharded(tensor)}


def _compare(tensors: Mapping[str, Tensor], channel: Channel, what: str) -> tuple[list[str], list[str]]:
    """The tensors whose values differ between the ranks, and those whose shapes or types do."""
    if len(channel.members) == 1:
        return [], []
    mine = {
        name: ((str(tensor.dtype), tuple(tensor.shape)), _checksum(tensor))
        for name, tensor in tensors.items()
        if tensor.layout == torch.strided and not tensor.is_quantized
    }
    if len(set(channel.gather(digest(mine.items()), what).values())) == 1:
        return [], []
    first = channel.from_first(lambda: mine, what)
    unlike = {name for name in mine.keys() | first.keys() if mine.get(name) != first.get(name)}
    odd = {name for name in unlike if mine.get(name, [None])[0] != first.get(name, [None])[0]}
    heard = channel.gather((unlike, odd), what).values()
    unlike, odd = (set().union(*sets) for sets in zip(*heard, strict=True))
    return [name for name in first if name in unlike - odd], sorted(odd)


def _checksum(tensor: Tensor) -> int:
    """Of the bits, in wrapping integer arithmetic, so that it is exact on any device."""
    data = tensor.detach().resolve_conj().resolve_neg().contiguous()
    data = data.as_strided([data.numel()], [1]).view(torch.uint8)
    words = data.view({1: torch.uint8, 2: torch.int16}.get(tensor.element_size(), torch.int32))
    weights = torch.arange(1, min(len(words), _CHECKSUM_WORDS) + 1, device=words.device)
    weights = (weights * 0x2545F4914F6CDD1D).square_().bitwise_or_(1)  # so that no two places weigh alike
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(_CHECKSUM_WORDS)]
    return hash(tuple(torch.stack(sums).tolist()))


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _from_first_(tensors: Iterable[Tensor], channel: Channel, what: str, relays: Relays = ()) -> None:
    def send(flat: Tensor) -> None:
        for ranks in relays or [channel.members]:
            channel.broadcast_(flat, ranks[0], what, ranks)

    _in_bundles(tensors, send)


def _in_bundles(tensors: Iterable[Tensor], collective: Callable[[Tensor], None]) -> None:
    """Run an in-place collective on many tensors. Small ones are joined, to save latency."""
    bundles: dict[torch.dtype, list[Tensor]] = {}
    filled: dict[torch.dtype, int] = {}

    def run(bundle: list[Tensor]) -> None:
        flat = torch.cat([tensor.reshape(-1).to(bundle[0].device) for tensor in bundle])
        collective(flat)
        for tensor, values in zip(bundle, flat.split([tensor.numel() for tensor in bundle]), strict=True):
            assign(tensor, values.view(tensor.shape))

    for part in (part for tensor in tensors for part in _small_parts(tensor.detach())):
        bundles.setdefault(part.dtype, []).append(part)
        filled[part.dtype] = filled.get(part.dtype, 0) + part.nbytes
        if filled[part.dtype] >= _BUNDLE_BYTES:
            run(bundles.pop(part.dtype))
            del filled[part.dtype]
    for bundle in bundles.values():
        run(bundle)


def _small_parts(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor, so that no bundle has to copy the whole of a large one."""
    if tensor.nbytes <= _BUNDLE_BYTES or 0 in tensor.stride():
        yield tensor
    elif len(tensor) == 1:
        yield from _small_parts(tensor[0])
    else:
        for rows in tensor.split(max(1, _BUNDLE_BYTES // tensor[0].nbytes)):
            yield from _small_parts(rows)


def assign(tensor: Tensor, values: Tensor) -> None:
    # An expanded tensor holds each value once, and torch refuses to write it several times.
    once = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    with torch.inference_mode(tensor.is_inference()):  # a buffer that an evaluation made
        tensor.detach()[once].copy_(values[once])
