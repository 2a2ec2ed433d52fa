"""Pieces that the convolutional networks share."""

from torch import nn


def conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    """A convolution that keeps the image's size at stride 1. It has a bias, as in the MATCHA experiments."""
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2)


def activation(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def head(channels: int, classes: int) -> nn.Sequential:
    """Average over the image, whatever its size, and classify."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
