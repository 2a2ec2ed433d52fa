"""VGG-16 (Simonyan and Zisserman, arXiv 1409.1556)."""

from torch import nn

from decentsgd.models.blocks import activation, conv, head

_DEPTHS_AND_WIDTHS = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))


def vgg16(shape: tuple[int, int, int], classes: int) -> nn.Sequential:
    """VGG-16 with batch normalisation and one linear layer as its head."""
    model, channels = nn.Sequential(), shape[0]
    for depth, width in _DEPTHS_AND_WIDTHS:
        for _ in range(depth):
            block = nn.Sequential(conv(channels, width, 3), *activation(width))
            model.append(block)
            channels = width
        # Rounding up lets images under 32x32 survive five halvings.
        block.append(nn.MaxPool2d(2, ceil_mode=True))
    return model.append(head(channels, classes))
