"""Turn a model's name into a network that fits the data."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

from decentsgd.errors import InputError
from decentsgd.factories import call_factory, is_factory, load_factory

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
    "gpt": "decentsgd.models.gpt:gpt",
    "gpt-wide": "decentsgd.models.gpt:gpt_wide",
    "gpt-124m": "decentsgd.models.gpt:gpt_124m",
}
NAMES = tuple(_BUILDERS)
TEXT_NAMES = ("gpt", "gpt-wide", "gpt-124m")


def build(
    name: str,
    shape: Sequence[int],
    classes: int,
    dataset: str | None = None,
    *,
    text: bool | None = None,
    **size: int,
) -> nn.Module:
    """Build a built-in network, or call a `package.module:factory`, as `train` does for `--model name`.

    `shape` is that of one input: (channels, height, width) for images, and (context,) for text, where
    `classes` is the size of the vocabulary. A built-in network is a flat `nn.Sequential` that can be cut
    between any two children. Weights come from torch's global generator.

    `dataset` matters only to `res`, which is ResNet-18 on imagenet. `text` says whether the inputs are
    tokens, which a shape cannot tell; a built-in network for the other kind is then refused. `size` may give
    a GPT's `layers`, `width` and `heads`.
    """
    shape = tuple(shape)
    if classes < 1 or any(side < 1 for side in shape):
        raise InputError(f"a model needs a positive shape and number of classes, not {shape} and {classes}")
    if is_factory(name):
        return _call(name, shape, classes, size)
    known = next((known for known in NAMES if known.lower() == name.lower()), None)
    if known is None:
        raise InputError(f"unknown model {name!r}; use one of {', '.join(NAMES)}, or package.module:factory")
    _check_fit(known, shape, text)
    if known == "res" and dataset == "imagenet":
        known = "resnet18"
    return _call(_BUILDERS[known], shape, classes, size)


def _check_fit(name: str, shape: tuple[int, ...], text: bool | None) -> None:
    if name in TEXT_NAMES:
        if text is False or len(shape) != 1:
            raise InputError(
                f"{name} is a model of text, but the data's samples are numbers of shape {shape}, not "
                "tokens; train it on text, or use a classifier such as lenet or mlp"
            )
    elif text:
        raise InputError(f"{name} is a classifier, but the data is text; use {' or '.join(TEXT_NAMES)}")
    elif name != "mlp" and len(shape) != 3:
        raise InputError(
            f"{name} takes images of shape (channels, height, width), but the data's samples have shape "
            f"{shape}; use mlp, gpt for text, or a model of your own"
        )


def _call(name: str, shape: tuple[int, ...], classes: int, size: dict[str, int]) -> nn.Module:
    """Call a factory with those facts about the data that its signature names."""
    from torch import nn

    facts = {"shape": shape, "classes": classes, "num_classes": classes}
    if shape:
        facts["in_channels"] = shape[0]
    for key in size.keys() - inspect.signature(load_factory(name)).parameters.keys():
        raise InputError(f"the option {key} has no effect: the model {name} takes no `{key}`")
    model = call_factory(name, facts | size)
    if not isinstance(model, nn.Module):
        raise InputError(f"the model factory {name} returned {type(model).__name__}, not a torch.nn.Module")
    return model
