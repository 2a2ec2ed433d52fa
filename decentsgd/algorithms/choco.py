from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.codecs import Codec, build
from decentsgd.codecs.base import ByteCodec
from decentsgd.errors import InputError


@dataclass
class Choco(Algorithm):
    """CHOCO-SGD (Koloskova et al., arXiv 1902.00340): gossip on public estimates x̂, sent compressed.

        q_i = Q(x_i − x̂_i);   x̂_i += q_i;   x_i += γ Σ w_ij (x̂_j − x̂_i)

    `compressor` is a codec, or a name such as topk:0.1, as `decentsgd.codecs.build` takes it.
    Constant weights cost two model copies. Changing weights need two for each neighbour, and one more.
    Without `gamma`, γ is 0.1, or less where the compression is so strong that 0.1 would diverge.
    """

    compressor: str | Codec = "topk:0.1"
    gamma: float | None = None

    def __post_init__(self) -> None:
        self._codec = build(self.compressor)
        if self.gamma is not None and not (isinstance(self.gamma, int | float) and 0 < self.gamma <= 1):
            raise InputError(f"choco's gamma must be above 0 and at most 1, not {self.gamma!r}")

    def initial_state(self, x: Tensor, constant: bool) -> dict[str, Any]:
        if constant:
            return {"estimate": x.clone(), "pull": torch.zeros_like(x)}
        return {"origin": x.clone(), "edges": {}}

    def update(self, x: Tensor, neighbours: Neighbours) -> None:
        q = self._codec.for_tensors(neighbours.sizes)
        gamma = self._share_of_mixing(neighbours.sizes)
        if "pull" in neighbours.state:
            self._with_running_sum(x, neighbours, q, gamma)
        else:
            self._edge_by_edge(x, neighbours, q, gamma)

    def _share_of_mixing(self, sizes: tuple[int, ...]) -> float:
        return self.gamma or min(0.1, self._codec.for_tensors(sizes).stable_gamma(sum(sizes)))

    def _with_running_sum(self, x: Tensor, neighbours: Neighbours, q: ByteCodec, gamma: float) -> None:
        estimate, pull = neighbours.state["estimate"], neighbours.state["pull"]  # pull = Σ w (x̂_j − x̂_i)
        message = q.encode(x - estimate, neighbours.random)
        q.add_(estimate, message)
        q.add_(pull, message, -sum(neighbours.weights.values()))
        for peer, theirs in neighbours.exchange(message, varying=_varies(q, x)).items():
            q.add_(pull, theirs, neighbours.weights[peer])
        x.add_(pull, alpha=gamma)

    def _edge_by_edge(self, x: Tensor, neighbours: Neighbours, q: ByteCodec, gamma: float) -> None:
        """A running sum stalls when the weights change, so each edge keeps both its ends' estimates."""
        if set(neighbours.targets) != set(neighbours.weights):
            raise InputError(
                f"choco needs links that go both ways, but step {neighbours.step} has a one-way link"
            )
        edges, origin, messages = neighbours.state["edges"], neighbours.state["origin"], {}
        for peer in neighbours.targets:
            if peer not in edges:
                edges[peer] = [origin.clone(), origin.clone()]
            messages[peer] = q.encode(x - edges[peer][0], neighbours.random)
        for peer, message in neighbours.exchange(messages, varying=_varies(q, x)).items():
            mine, theirs = edges[peer]
            q.add_(mine, messages[peer])
            q.add_(theirs, message)
            x.add_(theirs - mine, alpha=gamma * neighbours.weights[peer])


def _varies(q: ByteCodec, x: Tensor) -> bool:
    return q.bytes_for(len(x), x.dtype) is None
