"""The two residual networks of the MATCHA and AL-DSGD experiments."""

import torch
from torch import nn

from decentsgd.models.blocks import activation, conv, head

_EXPANSION = 4


class Residual(nn.Module):
    """after(body(x) + shortcut(x))."""

    def __init__(self, body: nn.Module, shortcut: nn.Module, after: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut, self.after = body, shortcut, after

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        out: torch.Tensor = self.after(self.body(x) + self.shortcut(x))
        return out


def res(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """A narrow bottleneck ResNet (He et al., arXiv 1512.03385) with stages of 3, 4 and 6 blocks."""
    channels = 16
    model = nn.Sequential(nn.Sequential(conv(shape[0], channels, 3), *activation(channels)))
    for depth, width, stride in ((3, 16, 1), (4, 32, 2), (6, 64, 2)):
        for index in range(depth):
            model.append(_bottleneck(channels, width, stride if index == 0 else 1))
            channels = _EXPANSION * width
    return model.append(head(channels, classes))


def wrn(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """WRN-28-10 (Zagoruyko and Komodakis, arXiv 1605.07146), without dropout."""
    channels = 16
    model = nn.Sequential(conv(shape[0], channels, 3))
    for width, stride in ((160, 1), (320, 2), (640, 2)):
        for index in range(4):
            model.append(_wide_block(channels, width, stride if index == 0 else 1))
            channels = width
    return model.append(nn.Sequential(*activation(channels), *head(channels, classes)))


def _bottleneck(inputs: int, width: int, stride: int) -> Residual:
    outputs = _EXPANSION * width
    body = nn.Sequential(
        conv(inputs, width, 1),
        *activation(width),
        conv(width, width, 3, stride),
        *activation(width),
        conv(width, outputs, 1),
        nn.BatchNorm2d(outputs),
    )
    shortcut: nn.Module = nn.Identity()
    if stride != 1 or inputs != outputs:
        shortcut = nn.Sequential(conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
    return Residual(body, shortcut, nn.ReLU(inplace=True))


def _wide_block(inputs: int, width: int, stride: int) -> Residual:
    body = nn.Sequential(
        *activation(inputs), conv(inputs, width, 3), *activation(width), conv(width, width, 3, stride)
    )
    shortcut = conv(inputs, width, 1, stride) if stride != 1 or inputs != width else nn.Identity()
    return Residual(body, shortcut, nn.Identity())
