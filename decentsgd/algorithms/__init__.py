"""Update rules: what a rank does, in one round, with what it hears. Subclass `Algorithm` for your own."""

import inspect
from collections.abc import Callable
from typing import Any

from decentsgd.algorithms.base import Algorithm
from decentsgd.algorithms.choco import Choco
from decentsgd.algorithms.leader import Leader
from decentsgd.algorithms.mix import Mix
from decentsgd.algorithms.neighbours import Neighbours
from decentsgd.errors import InputError
from decentsgd.factories import is_factory, load_factory

__all__ = ["Algorithm", "Choco", "Leader", "Mix", "Neighbours"]

_RULES: dict[str, Callable[..., Algorithm]] = {"mix": Mix, "leader": Leader, "choco": Choco}


def build(name: str, /, **options: Any) -> Algorithm:
    """The rule with this name, or the one that `package.module:factory` returns."""
    if name not in _RULES and not is_factory(name):
        raise InputError(f"unknown algorithm {name!r}; use {', '.join(_RULES)} or package.module:factory")
    factory = _RULES.get(name) or load_factory(name)
    signature = inspect.signature(factory)
    try:
        signature.bind(**options)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "none"
        raise InputError(f"algorithm {name}: {error}; its options are: {known}") from None
    rule = factory(**options)
    if not isinstance(rule, Algorithm):
        raise InputError(f"{name} returned a {type(rule).__name__}, not a decentsgd.algorithms.Algorithm")
    return rule
