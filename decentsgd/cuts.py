"""Where to cut a list of layers into pipeline stages."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from decentsgd.errors import InputError


def best_cuts(
    costs: Sequence[float], stages: int, boundary_costs: Sequence[float] | None = None
) -> list[int]:
    """Return the number of layers in each of `stages` non-empty runs, making the dearest run cheapest.

    A run costs the sum of its layers' `costs` plus, unless it is the last, `boundary_costs[i]`: the price
    of sending the output of its last layer i. An entry for the model's last layer may be given and is
    never charged. Among the optimal answers the one with the most even runs wins. Exact, in O(stages * L^2).
    """
    layers = len(costs)
    if not 1 <= stages <= layers:
        raise InputError(f"cannot cut {layers} layers into {stages} stages; use between 1 and {layers}")
    transfers = [0.0] * layers if boundary_costs is None else list(boundary_costs)
    if len(transfers) not in (layers - 1, layers):
        raise InputError(
            f"{layers} layers have {layers - 1} boundaries, but {len(transfers)} costs were given"
        )
    if not all(0 <= cost < np.inf for cost in (*costs, *transfers)):
        raise InputError("the costs of layers and boundaries must be finite and not negative")

    # run[i, j] is the cost of a stage holding layers i..j-1.
    prefix = np.cumsum([0.0, *costs])
    run = prefix[None, :] - prefix[:, None] + np.array([0.0, *transfers[: layers - 1], 0.0])
    run[np.tril_indices(layers + 1)] = np.inf

    dearest, _ = _cheapest_path(run, stages, np.maximum)
    _, counts = _cheapest_path(np.where(run <= dearest, run**2, np.inf), stages, np.add)
    return counts


def _cheapest_path(run: np.ndarray, stages: int, combine: np.ufunc) -> tuple[float, list[int]]:
    """Cover all layers with `stages` runs so that `combine` over their costs is least."""
    best = run[0]
    starts = []
    for _ in range(stages - 1):
        candidates = combine(best[:, None], run)
        starts.append(candidates.argmin(axis=0))
        best = candidates.min(axis=0)
    edges = [len(run) - 1]
    for start in reversed(starts):
        edges.append(int(start[edges[-1]]))
    return float(best[-1]), np.diff([0, *reversed(edges)]).tolist()
