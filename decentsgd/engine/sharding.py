"""Models whose parameters are DTensors, as FSDP2's `fully_shard` makes them.

Classes are recognised by name, because importing them takes a second.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from decentsgd.engine import ddp
from decentsgd.engine.kinds import class_names
from decentsgd.errors import InputError
from decentsgd.formatting import name_ranks


class Seat(NamedTuple):
    """The torch.distributed ranks that share a model, and which of them this one is."""

    mesh: tuple[int, ...]
    number: int


def is_sharded(tensor: Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"


def local(tensor: Tensor) -> Tensor:
    """The values that this rank holds. They share the tensor's memory."""
    return tensor._local_tensor.detach() if is_sharded(tensor) else tensor  # type: ignore[attr-defined]


def reshard(model: nn.Module) -> None:
    """After a forward pass without a backward pass, FSDP keeps the root's parameters gathered."""
    module: Any
    for module in model.modules():
        if "FSDPModule" in class_names(module):
            module.reshard()


def check(model: nn.Module, has_site: bool, job_ranks: Sequence[int]) -> None:
    """Refuse a sharded model that Gossip among these ranks could not keep whole."""
    if len(holders := ddp.split_among(model) & set(job_ranks)) > 1:
        raise InputError(
            f"FullyShardedDataParallel gives {name_ranks(holders)} different shards, which gossip would mix "
            "with each other; shard the model with fully_shard (FSDP2), and give Gossip each rank's site"
        )
    reshard(model)
    sharded = {name: p for name, p in model.named_parameters() if is_sharded(p)}
    if not sharded:
        return
    if not has_site:
        raise InputError(
            f"parameter {next(iter(sharded))} is a DTensor; shard the model over the ranks of one site, and "
            'give Gossip each rank\'s site, as in site="host"'
        )
    ours = _seat(next(iter(sharded.values())))
    parameter: Any
    for name, parameter in model.named_parameters():
        whole = name not in sharded or any(each.is_replicate() for each in parameter.placements)
        if parameter.requires_grad and (whole or _seat(parameter) != ours):
            raise InputError(
                f"parameter {name} is not sharded over all ranks of the site, so its copies would part; call "
                "fully_shard on the whole model, with the site as a mesh of one dimension"
            )


def seat(model: nn.Module) -> Seat | None:
    return next((_seat(p) for p in model.parameters() if is_sharded(p)), None)


def seated(sites: list[list[int]], seats: Mapping[int, Seat | None], names: Sequence[int]) -> list[list[int]]:
    """Each site's ranks in the order of their shards. `names` gives each rank's number in the job."""
    ordered = []
    for ranks in sites:
        here = name_ranks([names[rank] for rank in ranks])
        taken = {each: rank for rank in ranks if (each := seats[rank]) is not None}
        meshes = {each.mesh for each in taken}
        if len(taken) < len(ranks) or len(meshes) > 1 or len(mesh := meshes.pop()) != len(ranks):
            raise InputError(
                f"the model is sharded, but not over just the site of {here}; give fully_shard a mesh of "
                "this rank's site, on every rank"
            )
        if len(ranks) != len(sites[0]):
            raise InputError(
                f"a sharded model needs sites of one size, but one has {len(sites[0])} ranks and that of "
                f"{here} has {len(ranks)}; use DDP inside the sites, or nothing"
            )
        ordered.append([taken[Seat(mesh, index)] for index in range(len(ranks))])
    return ordered


def _seat(parameter: Any) -> Seat:
    mesh = parameter.device_mesh
    ranks = tuple(mesh.mesh.flatten().tolist())
    return Seat(ranks, ranks.index(mesh.get_rank()))
