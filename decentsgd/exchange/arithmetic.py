"""x += Σ w (x_peer − x), on one piece.

Every route does the same IEEE operations in the same order, never a fused multiply-add with an inexact
product. So results do not depend on the piece size or on where the ranks run.

A NaN or an infinity must not reach another rank's model. On a CPU a wire checks a sum of the piece, which is
cheap because the piece is in the cache by then. Reading that sum would make the host wait for a GPU, so there
the answer stays on the device, as a mask that zeroes the bad term.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from decentsgd.exchange.scratch import Scratch


def is_finite(x: Tensor) -> bool:
    """It tries the sum first, which is many times faster than `isfinite` but may overflow."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return math.isfinite(x.sum()) or bool(x.isfinite().all())


def finite_mask(x: Tensor) -> Tensor:
    """`is_finite` as a tensor on x's device. x is real and not empty."""
    return torch.linalg.vector_norm(x, math.inf) < math.inf


def both_finite(a: Tensor, b: Tensor) -> bool:
    quick = a.element_size() >= 4 and math.isfinite(torch.dot(a, b))
    return quick or (is_finite(a) and is_finite(b))


def meet_halfway(low: Tensor, high: Tensor, out: Tensor) -> None:
    """The mean of two ranks' values. `low` is the lower rank's on both, so that both get the same bits."""
    torch.lerp(low, high, 0.5, out=out)


def pull(
    mine: Tensor,
    heard: Mapping[int, Tensor],
    weights: Mapping[int, float],
    scratch: Scratch,
    usable: Mapping[int, Tensor] | None = None,
) -> Tensor:
    """Σ w (heard − mine), in scratch memory of mine's type. A false mask in `usable` zeroes a term."""
    total = scratch.get("sum", mine) if heard else scratch.get("sum", mine).zero_()
    for index, (peer, theirs) in enumerate(heard.items()):
        term = scratch.get("term", mine) if index else total
        widened = theirs if theirs.dtype == mine.dtype else term.copy_(theirs)
        torch.sub(widened, mine, out=term).mul_(weights[peer])
        if usable is not None:
            term.masked_fill_(~usable[peer], 0)
        if index:
            total += term
    return total
