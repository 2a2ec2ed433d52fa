"""Wires: what travels in place of the parameters. Importing this table loads no torch."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from decentsgd.errors import InputError

if TYPE_CHECKING:
    from decentsgd.exchange.wires.base import Wire

#: Each wire's module, its class there, and the argument of that class.
WIRES: dict[str, tuple[str, str, object]] = {
    "fp32": ("rounded", "Rounded", "float32"),
    "bf16": ("rounded", "Rounded", "bfloat16"),
    "fp16": ("rounded", "Rounded", "float16"),
    **{f"diff{bits}": ("difference", "Difference", bits) for bits in range(2, 9)},
}


def check_wire(name: object) -> None:
    if name not in (None, *WIRES):
        raise InputError(f"wire must be one of {', '.join(WIRES)}, not {name!r}")


def build_wire(name: str | None) -> Wire:
    """None sends the parameters in their own type."""
    module, kind, argument = ("rounded", "Rounded", None) if name is None else WIRES[name]
    return getattr(import_module(f"{__name__}.{module}"), kind)(argument)
