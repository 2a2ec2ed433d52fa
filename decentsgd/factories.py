"""A user's own code, named as `package.module:factory`."""

import inspect
from collections.abc import Callable, Mapping
from functools import reduce
from importlib import import_module
from typing import Any

from decentsgd.errors import InputError


def is_factory(text: str) -> bool:
    module, _, name = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), *name.split(".")))


def load_factory(text: str) -> Callable[..., Any]:
    if not is_factory(text):
        raise InputError(f"{text!r} is not of the form package.module:factory")
    module_name, _, name = text.partition(":")
    try:
        module = import_module(module_name)
    except ImportError as error:
        if error.name == module_name and module_name.endswith(".py"):
            raise InputError(f"{text} names a file; give the module, as {module_name[:-3]}:{name}") from None
        raise InputError(
            f"cannot import {text}: {error}; it must be installed, in the current folder or on PYTHONPATH"
        ) from error
    try:
        factory = reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"cannot load {text}: {module_name} has no {name!r}") from None
    if not callable(factory):
        raise InputError(f"{text} is a {type(factory).__name__}, not a function or a class")
    return factory


def call_factory(text: str, facts: Mapping[str, Any]) -> Any:
    """Call the factory with those of the facts that its signature names."""
    factory = load_factory(text)
    signature = inspect.signature(factory)
    arguments = {name: value for name, value in facts.items() if name in signature.parameters}
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise InputError(f"cannot call {text}: {error}; it may ask for {', '.join(facts)}") from None
    return factory(**arguments)
