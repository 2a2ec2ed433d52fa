"""Networks small enough to train on a CPU."""

import math

import torch
from torch import Tensor, nn

_LENET_SIDE = 32


class MaxPool2d(nn.MaxPool2d):
    """Over 2x2 values. With torch's own, an evaluation on a CPU spends half its time on unused indices."""

    def __init__(self) -> None:
        super().__init__(2)

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or not input.is_cpu:
            return super().forward(input)
        rows = torch.maximum(input[..., :-1:2, :], input[..., 1::2, :])
        return torch.maximum(rows[..., :-1:2], rows[..., 1::2])


def lenet(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """LeNet-5 (LeCun et al. 1998) with ReLU and max-pooling. Images under 32x32 are padded up to it."""
    channels, height, width = shape
    pad_y, pad_x = (max(0, math.ceil((_LENET_SIDE - side) / 2)) for side in (height, width))
    rows, columns = (((side - 4) // 2 - 4) // 2 for side in (height + 2 * pad_y, width + 2 * pad_x))
    # Pooling commutes with ReLU, and going first leaves it a quarter of the values.
    model = nn.Sequential(
        nn.Conv2d(channels, 6, 5, padding=(pad_y, pad_x)),
        MaxPool2d(),
        nn.ReLU(),
        nn.Conv2d(6, 16, 5),
        MaxPool2d(),
        nn.ReLU(),
        *_perceptron(16 * rows * columns, 120, 84, classes),
    )
    for layer in model:
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def mlp(shape: tuple[int, ...], classes: int) -> nn.Sequential:
    """Two hidden layers of 500 units on the flattened input."""
    return nn.Sequential(*_perceptron(math.prod(shape), 500, 500, classes))


def _perceptron(inputs: int, first: int, second: int, classes: int) -> list[nn.Module]:
    return [
        nn.Flatten(),
        nn.Linear(inputs, first),
        nn.ReLU(),
        nn.Linear(first, second),
        nn.ReLU(),
        nn.Linear(second, classes),
    ]
