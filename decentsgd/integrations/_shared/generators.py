"""A rank's global random generators, for a framework whose checkpoints leave them out."""

import random
from typing import Any

import numpy as np
import torch


class Generators:
    def __init__(self, device: torch.device) -> None:
        self._gpus = [device] if device.type == "cuda" else []
        self._loaded: dict[str, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        kind, keys, *rest = np.random.get_state()
        return {
            "python": random.getstate(),
            "numpy": (kind, np.asarray(keys).tolist(), *rest),  # an array would not load with weights_only
            "cpu": torch.get_rng_state(),
            "cuda": [torch.cuda.get_rng_state(gpu) for gpu in self._gpus],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = state
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        for saved, gpu in zip(state["cuda"], self._gpus, strict=False):
            torch.cuda.set_rng_state(saved, gpu)

    def rewind(self) -> None:
        """Undo the draws since a state was loaded. It acts once, and not after `forget`."""
        if self._loaded is not None:
            self.load_state_dict(self._loaded)
        self.forget()

    def forget(self) -> None:
        self._loaded = None
