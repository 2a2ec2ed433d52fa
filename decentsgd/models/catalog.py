"""Turn a model's name into a network that fits the data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from decentsgd.errors import InputError
from decentsgd.factories import call_factory, is_factory

if TYPE_CHECKING:
    from torch import nn

_BUILDERS = {
    "lenet": "decentsgd.models.small:lenet",
    "mlp": "decentsgd.models.small:mlp",
    "res": "decentsgd.models.residual:res",
    "VGG": "decentsgd.models.vgg:vgg16",
    "wrn": "decentsgd.models.residual:wrn",
    "resnet18": "decentsgd.models.resnet:resnet18",
    "resnet50": "decentsgd.models.resnet:resnet50",
}
NAMES = tuple(_BUILDERS)


def build(name: str, shape: Sequence[int], classes: int, dataset: str | None = None) -> nn.Module:
    """Build a built-in network, or call a `package.module:factory`, for inputs of `shape` = (C, H, W).

    A built-in network is a flat `nn.Sequential` that can be cut between any two children. Weights come
    from torch's global generator. `dataset` matters only to `res`, which is ResNet-18 on imagenet.
    """
    if is_factory(name):
        return _call(name, tuple(shape), classes)
    known = next((known for known in NAMES if known.lower() == name.lower()), None)
    if known is None:
        raise InputError(f"unknown model {name!r}; use one of {', '.join(NAMES)}, or package.module:factory")
    if known != "mlp" and len(shape) != 3:
        raise InputError(
            f"{known} takes images of shape (channels, height, width), but the data's samples have shape "
            f"{tuple(shape)}; use mlp or a model of your own"
        )
    if known == "res" and dataset == "imagenet":
        known = "resnet18"
    return _call(_BUILDERS[known], tuple(shape), classes)


def _call(name: str, shape: tuple[int, ...], classes: int) -> nn.Module:
    """Call a factory with those facts about the data that its signature names."""
    from torch import nn

    facts = {"shape": shape, "classes": classes, "num_classes": classes}
    if shape:
        facts["in_channels"] = shape[0]
    model = call_factory(name, facts)
    if not isinstance(model, nn.Module):
        raise InputError(f"the model factory {name} returned {type(model).__name__}, not a torch.nn.Module")
    return model
