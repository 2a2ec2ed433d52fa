"""torchvision's ResNets, laid out as one list of blocks."""

import torchvision
from torch import nn

from decentsgd.models.blocks import head

_LARGEST_SMALL_SIDE = 64


def resnet18(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    return _as_blocks(torchvision.models.resnet18(), shape, classes)


def resnet50(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    return _as_blocks(torchvision.models.resnet50(), shape, classes)


def _as_blocks(net: torchvision.models.ResNet, shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """Small images get a 3x3 stem without pooling: the usual one drops 15 of 16 positions at once."""
    channels, height, width = shape
    if max(height, width) <= _LARGEST_SMALL_SIDE:
        first = nn.Conv2d(channels, 64, 3, padding=1, bias=False)
        stem = nn.Sequential(first, net.bn1, net.relu)
    else:
        first = nn.Conv2d(channels, 64, 7, stride=2, padding=3, bias=False)
        stem = nn.Sequential(first, net.bn1, net.relu, net.maxpool)
    nn.init.kaiming_normal_(first.weight, mode="fan_out", nonlinearity="relu")
    blocks = [*net.layer1, *net.layer2, *net.layer3, *net.layer4]
    return nn.Sequential(stem, *blocks, head(net.fc.in_features, classes))
