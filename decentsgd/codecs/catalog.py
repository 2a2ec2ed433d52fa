"""The built-in codecs by name, and a user's own by the name of its factory."""

import contextlib
import inspect
from typing import Any

from decentsgd.codecs.base import ByteCodec, Codec
from decentsgd.codecs.guarded import Guarded
from decentsgd.errors import InputError
from decentsgd.factories import is_factory, load_factory

#: Each codec's `module:class` in this package.
CODECS = {
    "topk": "topk:TopK",
    "randk": "topk:RandomK",
    "sign": "sign:Sign",
    "qsgd": "qsgd:QSGD",
    "blocks": "blocks:Blocks",
    "chunked-topk": "sparse:ChunkedTopK",
}

_WORDS = {"true": True, "false": False, "none": None}


def build(codec: str | Codec) -> ByteCodec:
    """The codec with a built-in name, or a user's own: an object, or what `package.module:factory` returns.

    Arguments follow a name after colons, as in `topk:0.1` or `my_codecs:Largest:count=50`. A user's codec
    comes back wrapped, so that its messages are bytes and its results are checked.
    """
    made = _from_name(codec) if isinstance(codec, str) else codec
    if not isinstance(made, Codec):
        found = f"the class {made.__name__}" if isinstance(made, type) else f"a {type(made).__name__}"
        raise InputError(
            f"a compressor must be a name or a decentsgd.codecs.Codec object, but {codec!r} gives {found}"
        )
    built_in = type(made).__module__.startswith(f"{__package__}.")
    return made if built_in and isinstance(made, ByteCodec) else Guarded(made)


def _from_name(text: str) -> object:
    name, *words = text.split(":")
    if name in CODECS:
        factory = load_factory(f"{__package__}.{CODECS[name]}")
    elif words and is_factory(f"{name}:{words[0]}"):
        factory = load_factory(f"{name}:{words.pop(0)}")
    else:
        raise InputError(f"unknown compressor {text!r}; use {', '.join(CODECS)} or package.module:factory")
    plain = [_value(word) for word in words if "=" not in word]
    named = {key: _value(value) for key, equals, value in (word.partition("=") for word in words) if equals}
    try:
        inspect.signature(factory).bind(*plain, **named)
    except TypeError as error:
        known = ", ".join(inspect.signature(factory).parameters) or "none"
        raise InputError(f"compressor {text!r}: {error}; its arguments are: {known}") from None
    try:
        return factory(*plain, **named)
    except (TypeError, ValueError) as error:
        raise InputError(f"compressor {text!r}: {error}") from error


def _value(word: str) -> Any:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(word)
    return _WORDS.get(word.lower(), word)
