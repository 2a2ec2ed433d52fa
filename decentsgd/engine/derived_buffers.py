"""Float buffers of torch's own layers that have no useful mean.

Two ranks' singular vectors may point opposite ways, and cancel. A mean of pruning masks is no mask, one of
orthogonal bases is not orthogonal, and a quantizer's scale belongs with its integer zero point.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize
from torch.nn.utils import parametrizations, parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm

from decentsgd.engine.kinds import class_names

_POWER_ITERATIONS = 30


def find(model: nn.Module) -> set[str]:
    """Their names."""
    names = set()
    for prefix, module in model.named_modules():
        whole = isinstance(module, parametrizations._SpectralNorm | parametrizations._Orthogonal)
        if whole or class_names(module) & {"ObserverBase", "FakeQuantizeBase"}:
            names |= {name for name, _ in module.named_buffers(prefix)}
        for hook in _hooks(module):
            if isinstance(hook, SpectralNorm):
                names |= {_join(prefix, f"{hook.name}_{vector}") for vector in "uv"}
            elif isinstance(hook, prune.BasePruningMethod):
                names.add(_join(prefix, f"{hook._tensor_name}_mask"))
    return names


@torch.no_grad()
def refit_(model: nn.Module, names: Collection[str]) -> None:
    """Fit the spectral norms' vectors among `names` to the weights as they are now."""
    for name, matrix, u, v in _spectral_norms(model) if names else ():
        for _ in range(_POWER_ITERATIONS * (name in names)):
            v.copy_(normalize(matrix.T.conj() @ u, dim=0))
            u.copy_(normalize(matrix @ v, dim=0))


def _spectral_norms(model: nn.Module) -> Iterator[tuple[str, Tensor, Tensor, Tensor]]:
    """The name of each one's u, its weight as a matrix, u and v."""
    module: Any
    for prefix, module in model.named_modules():
        if isinstance(module, parametrize.ParametrizationList) and module.is_tensor:
            first: Any = module[0]  # a later one's weight is another's output, which may have side effects
            if isinstance(first, parametrizations._SpectralNorm) and hasattr(first, "_u"):
                yield f"{prefix}.0._u", first._reshape_weight_to_matrix(module.original), first._u, first._v
        for hook in _hooks(module):
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield _join(prefix, f"{hook.name}_u"), hook.reshape_weight_to_matrix(weight), u, v


def _hooks(module: nn.Module) -> list[Any]:
    return list(getattr(module, "_forward_pre_hooks", {}).values())


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name
