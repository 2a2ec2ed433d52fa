"""A new compressor, written outside the package. From the repository's top folder:

    mpirun -np 4 python -m decentsgd.train --algorithm choco \\
        --algorithm-option compressor=examples.own_codec:Threshold:1.5

    python -m decentsgd.train --config examples/configs/own_codec.toml

In your own loop: `decentsgd.Gossip(model, algorithm=Choco(Threshold(1.5)))`.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from decentsgd.codecs import Codec


@dataclass
class Threshold(Codec):
    """Sends the entries of at least `factor` times the root mean square, so its messages differ in size."""

    factor: float = 1.0

    def encode(self, x: Tensor, random: np.random.Generator) -> tuple[Tensor, Tensor]:
        bar = torch.minimum(self.factor * x.square().mean().sqrt(), x.abs().max())
        places = ((x.abs() >= bar) & (x != 0)).nonzero().view(-1)
        return places.int(), x[places]

    def decode(self, message: tuple[Tensor, Tensor], like: Tensor) -> Tensor:
        places, values = message
        return torch.zeros_like(like).index_add_(0, places, values)
