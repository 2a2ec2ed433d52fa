"""The outer step that an owner takes for its tiles. It runs on one rank, so its rounding parts no ranks."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor

from decentsgd.algorithms.mean.tiles import LARGEST, Tile, energies, per_block
from decentsgd.codecs.hadamard import BLOCK
from decentsgd.comm import devices

#: Above this mean cosine between two ranks' movements, a tile only catches up with them.
_AGREED = 0.75
_LEAST_PROGRESS = 0.5
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Muon's coefficients
_TINY = 1e-30


def outer_step(
    mean: Tensor, energy: Tensor, momentum: Tensor, tiles: Sequence[Tile], ranks: int, mu: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The step, the new momentum, and for each tile whether the ranks agree.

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
    of_mean, old = energies(mean, tiles), momentum
    momentum = mean.add(old, alpha=mu).to(old.dtype)
    evened = mean.mul(1 + mu).add_(old, alpha=mu * mu)  # s, which is not kept, to save memory
    of_direction = energies(evened, tiles) + _TINY
    cosine = _even_tiles_(evened, tiles)

    r = ((energy + _TINY) / (of_mean + _TINY)).clamp(1, ranks).sqrt()
    rho = ((ranks / r.square() - 1) / (ranks - 1)).clamp(min=0)
    r = r.pow(devices.upload(torch.tensor([1 if t.evened else 0.5 for t in tiles], device="cpu"), r.device))
    a = torch.maximum(rho**3, (_LEAST_PROGRESS - r * cosine) / (1 - cosine).clamp(min=1e-3))
    agreed = rho > _AGREED
    weights = torch.stack([a, r - a]) * ((of_mean / of_direction).sqrt() * ~agreed)
    on_plain, on_evened, on_mean = per_block(torch.cat([weights, agreed[None]]), tiles)
    step = mean.mul_(on_mean + (1 + mu) * on_plain).addcmul_(evened, on_evened)
    step.addcmul_(evened.copy_(old), mu * mu * on_plain)
    return step, momentum.masked_fill_(on_mean.bool(), 0), agreed


def even(matrices: Tensor) -> Tensor:
    """Each matrix with its singular values made about equal, and its norm kept."""
    if matrices.shape[1] > matrices.shape[2]:  # so that the Gram matrix is the smaller one
        return even(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ
    norm = matrices.norm(dim=(1, 2), keepdim=True)
    x = (matrices / (norm + _TINY)).to(torch.float32 if matrices.is_cpu else torch.bfloat16)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    x = x.float()
    return x.mul_(norm / (x.norm(dim=(1, 2), keepdim=True) + _TINY))


def _even_tiles_(blocks: Tensor, tiles: Sequence[Tile]) -> Tensor:
    """Returns each tile's cosine with what it was. Tiles of one shape are evened together."""
    start, cosines = 0, []
    for (evened, shape), group in groupby(tiles, key=lambda tile: (tile.evened, tile.shape)):
        alike = list(group)
        stride = alike[0].blocks * BLOCK
        matrices = blocks.as_strided((len(alike), *shape), (stride, shape[1], 1), start)
        start += len(alike) * stride
        if not evened:
            cosines.append(blocks.new_ones(len(alike)))
            continue
        for batch in matrices.split(max(1, LARGEST // stride) if blocks.is_cpu else len(alike)):
            result = even(batch)
            cosines.append((result * batch).sum((1, 2)) / (batch.norm(dim=(1, 2)).square() + _TINY))
            batch.copy_(result)
    return torch.cat(cosines)
