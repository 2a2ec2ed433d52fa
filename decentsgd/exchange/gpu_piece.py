"""A piece of a model on a GPU. Its boxes are on the GPU too, and `comm/carriers.py` moves them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from decentsgd.exchange.routes import Piece


class GpuPiece(Piece):
    def offer(self, dtype: torch.dtype) -> Tensor:
        return self.x if dtype == self.x.dtype and self.x.is_contiguous() else super().offer(dtype)

    def post(self, outbox: Tensor) -> None:
        self._heard = {peer: self._slot(peer, k, outbox.dtype) for k, peer in enumerate(self.links.weights)}
        self._ship(dict.fromkeys(self.links.targets, outbox))

    def post_each(self, messages: Mapping[int, Tensor], longest: int | None = None) -> None:
        assert longest is None
        self._heard = {peer: torch.empty_like(message) for peer, message in messages.items()}
        self._ship(messages)

    def hear(self) -> dict[int, Tensor]:
        lost = self._finish()
        return {peer: message for peer, message in self._heard.items() if peer not in lost}

    def release(self) -> None:
        """Nothing is left to do, because `hear` has waited for the sends too."""

    def _ship(self, messages: Mapping[int, Tensor]) -> None:
        self._finish = self._routes.transport.carrier(self.x.device).start(
            [(sent, peer) for peer, sent in messages.items()],
            [(inbox, peer) for peer, inbox in self._heard.items()],
            self.links.what,
        )
