"""The small networks that only the benchmarks train."""

import math

from torch import Tensor, nn


def small_mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), 128), nn.ReLU(), nn.Linear(128, classes))


def convolutional(shape: tuple[int, ...], classes: int) -> nn.Module:
    """For images of 28×28."""
    layers = [(shape[0], 32, 4, 4, 0), (32, 32, 3, 1, 1), (32, 64, 3, 2, 1)]
    blocks = [(nn.Conv2d(*each, bias=False), nn.BatchNorm2d(each[1]), nn.ReLU()) for each in layers]
    return nn.Sequential(*sum(blocks, ()), nn.Flatten(), nn.Linear(64 * 4 * 4, classes))


class Recurrent(nn.Module):
    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(classes, 32), nn.LSTM(32, 128, batch_first=True)
        self.head = nn.Linear(128, classes)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])
