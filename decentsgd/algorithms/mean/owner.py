"""The outer step that an owner takes for its tiles. It runs on one rank, so its rounding parts no ranks."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from decentsgd.algorithms.mean import kernels
from decentsgd.algorithms.mean.layout import Layout
from decentsgd.algorithms.mean.tiles import Tile

#: Above this mean cosine between two ranks' movements, a tile only catches up with them.
_AGREED = 0.75
_LEAST_PROGRESS = 0.5
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Muon's coefficients
_TINY = 1e-30
_CPU_BATCH = 2**10  # blocks at a time, which stay in the cache


def outer_step(
    mean: Tensor, energy: Tensor, momentum: Tensor, layout: Layout, ranks: int, mu: float
) -> tuple[Tensor, Tensor]:
    """Turn the mean into the step. Returns the new momentum, and for each tile whether the ranks agree.

    `mean` is the ranks' mean movement q̄ in blocks, and `energy` each tile's mean of ‖q‖². For each tile:

        m = μ m + q̄;   s = q̄ + μ m
        r = min(√n, rms‖q‖ / ‖q̄‖)              1 if the ranks agree, √n if they are independent
        ρ = (n / r² − 1) / (n − 1)             the mean cosine between two ranks' movements
        a = ρ³, or as much more as it takes for the step to lead ‖q̄‖ / 2 along s
        step = ‖q̄‖ / ‖s‖ · (a s + (r − a) even(s))

    The floor on a is for movements of low rank, which evening would bury in rounding noise. A step that is
    not evened overshoots sooner, so its length is √r ‖q̄‖. Where the ranks agree, the step is q̄ itself and
    the momentum is forgotten.
    """
    new = torch.empty_like(momentum)
    if fused := getattr(kernels.for_slice(mean), "outer_step", None):
        constants = _AGREED, _LEAST_PROGRESS, *_NEWTON_SCHULZ
        return new, fused(mean, energy, momentum, new, layout, ranks, mu, *constants)

    length = layout.energies(mean).sqrt()
    r = ((energy + _TINY) / (length.square() + _TINY)).clamp(1, ranks).sqrt()
    rho = ((ranks / r.square() - 1) / (ranks - 1)).clamp(min=0)
    agreed = rho > _AGREED
    numbers = torch.stack([length, torch.where(agreed, 1, r), torch.where(agreed, 1, rho**3), ~agreed])
    for tile, tiles, blocks in _batches(layout):
        s, old, kept = (each[blocks].view(tiles.stop - tiles.start, -1) for each in (mean, momentum, new))
        length, r, a, remembers = numbers[:, tiles, None]
        kept.copy_(m := s.add(old, alpha=mu).mul_(remembers))
        s.add_(m, alpha=mu)
        norm = s.norm(dim=1, keepdim=True).clamp_(min=_TINY**0.5)  # less may have underflowed
        if not tile.evened:
            s.mul_(r.sqrt() * length / norm)
            continue
        s = s[:, : math.prod(tile.shape)].div_(norm)
        evened = m[:, : s.shape[1]].copy_(even(s.unflatten(1, tile.shape)).flatten(1))
        size = evened.norm(dim=1, keepdim=True) + _TINY
        cosine = torch.linalg.vecdot(evened, s)[:, None] / size
        a = torch.maximum(a, (_LEAST_PROGRESS - r * cosine) / (1 - cosine).clamp(min=1e-3))
        s.mul_(a * length).addcmul_(evened, (r - a) * length / size)
    return new, agreed


def even(x: Tensor) -> Tensor:
    """Matrices of norm 1, with their singular values brought near 1 by five Newton–Schulz steps."""
    if x.shape[1] > x.shape[2]:  # so that the Gram matrix is the smaller one
        return even(x.mT).mT
    a, b, c = _NEWTON_SCHULZ
    if x.is_cpu and x.shape[2] >= 3 * x.shape[1]:  # the same steps on the singular values take two products
        squares, vectors = torch.linalg.eigh((x @ x.mT).double().nan_to_num_())  # it raises on NaN
        factors = torch.ones_like(squares)
        for _ in range(5):
            now = squares.clamp(min=0) * factors.square()
            factors *= a + now * (b + c * now)
        return (vectors * factors[:, None] @ vectors.mT).float() @ x
    x = x if x.is_cpu else x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _batches(layout: Layout) -> Iterator[tuple[Tile, slice, slice]]:
    """Neighbouring tiles of one shape: the first of them, their numbers and their blocks."""
    done = block = 0
    for _, group in groupby(layout.tiles, key=lambda tile: (tile.evened, tile.shape)):
        tile, *others = group
        stop = done + 1 + len(others)
        most = max(1, _CPU_BATCH // tile.blocks) if layout.device.type == "cpu" else stop
        while count := min(most, stop - done):
            yield tile, slice(done, done + count), slice(block, block + count * tile.blocks)
            done, block = done + count, block + count * tile.blocks
