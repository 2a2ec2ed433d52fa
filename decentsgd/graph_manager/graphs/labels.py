"""Names and numbers as people write them, and which node becomes which rank."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Iterable
from numbers import Real
from typing import Any

NUMBER = re.compile(r"[+-]?(\d{1,30}\.?\d{0,30}|\.\d{1,30})([eE][+-]?\d{1,2})?")


def as_number(value: Any) -> float:
    """Also of "0,5", "1/2" and "True". NaN for what is no number."""
    try:
        if not isinstance(value, str):
            return float(value)
        text = {"false": "0", "true": "1"}.get(value.lower(), value.replace(",", "."))
        numerator, slash, denominator = text.partition("/")
        return float(numerator) / float(denominator if slash else 1)
    except (ArithmeticError, TypeError, ValueError):
        return math.nan


def as_seen(name: str) -> str:
    """Equal for names that differ only in their Unicode form, in spacing or in invisible characters."""
    visible = "".join(each for each in name if unicodedata.category(each) != "Cf")
    return unicodedata.normalize("NFC", " ".join(visible.split()))


def in_rank_order(labels: Iterable[Any]) -> list[Any]:
    """Sorts labels as a person would: "9" before "10", "gpu9" before "gpu10", numbers before names."""
    return sorted(labels, key=_key)


def _key(label: Any) -> tuple:
    if isinstance(label, Real):
        return 0, label, ""
    if isinstance(label, str) and NUMBER.fullmatch(label.strip()):
        return 0, float(label), label
    if isinstance(label, frozenset):
        label = tuple(in_rank_order(label))
    if not isinstance(label, str | tuple) and type(label).__repr__ is object.__repr__:
        return (2,)  # its text is an address, which differs between ranks: keep the graph's own order
    text = str(label)
    pieces = re.split(r"(\d{1,30})", text)
    return 1, [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], text
