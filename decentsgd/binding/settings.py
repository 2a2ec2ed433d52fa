"""Gossip's options, checked."""

import dataclasses
from dataclasses import dataclass
from numbers import Integral

import torch

from decentsgd import algorithms
from decentsgd.algorithms import Algorithm
from decentsgd.errors import InputError

_WIRES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "float32": torch.float32,
}


@dataclass(frozen=True)
class Settings:
    rule: Algorithm
    overlap: bool
    wire_dtype: torch.dtype | None
    average_every: int | None
    piece_bytes: int | None
    seed: int

    @staticmethod
    def checked(
        algorithm: str | Algorithm,
        overlap: bool,
        wire_dtype: torch.dtype | str | None,
        average_every: int | None,
        piece_bytes: int | None,
        seed: int,
        survive: bool,
    ) -> "Settings":
        rule = algorithms.build(algorithm) if isinstance(algorithm, str) else algorithm
        if not isinstance(rule, Algorithm):
            raise InputError(f"algorithm must be a name or an instance of algorithms.Algorithm, not {rule!r}")
        wire = _WIRES.get(wire_dtype, wire_dtype) if isinstance(wire_dtype, str) else wire_dtype
        if isinstance(wire, str) or not (wire is None or wire in _WIRES.values()):
            raise InputError(
                f"wire_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {wire!r}"
            )
        for option, used in (("overlap", overlap), ("wire_dtype", wire), ("survive", survive)):
            if used and option not in rule.supports:
                raise InputError(
                    f"{type(rule).__name__} cannot be combined with {option}; "
                    f"it supports {', '.join(sorted(rule.supports)) or 'no such option'}"
                )
        return Settings(
            rule,
            bool(overlap),
            wire,
            None if average_every is None else _whole("average_every", average_every, 1),
            None if piece_bytes is None else _whole("piece_bytes", piece_bytes, 16),
            _whole("seed", seed, 0),
        )

    def maths(self) -> dict[str, str]:
        """The options that shape the result, as text. A saved state fits only where they are equal."""
        rule = self.rule
        return {
            "algorithm": repr(rule) if dataclasses.is_dataclass(rule) else type(rule).__name__,
            "overlap": str(self.overlap),
            "wire_dtype": str(self.wire_dtype),
            "average_every": str(self.average_every),
            "seed": str(self.seed),
        }


def _whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
    return int(value)
