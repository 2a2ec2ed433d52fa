"""Gossip's options, checked."""

import dataclasses
from dataclasses import dataclass

import torch

from decentsgd import algorithms
from decentsgd.algorithms import Algorithm
from decentsgd.errors import InputError
from decentsgd.graph_manager.graphs import whole_number

_WIRES = (None, torch.bfloat16, torch.float16, torch.float32)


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
        wire_dtype: torch.dtype | None,
        average_every: int | None,
        piece_bytes: int | None,
        seed: int,
        survive: bool,
    ) -> "Settings":
        rule = algorithms.build(algorithm) if isinstance(algorithm, str) else algorithm
        if not isinstance(rule, Algorithm):
            raise InputError(f"algorithm must be a name or an instance of algorithms.Algorithm, not {rule!r}")
        if wire_dtype not in _WIRES:
            raise InputError(
                f"wire_dtype must be torch.bfloat16, torch.float16 or torch.float32, not {wire_dtype!r}"
            )
        for option, used in (("overlap", overlap), ("wire_dtype", wire_dtype), ("survive", survive)):
            if used and option not in rule.supports:
                raise InputError(
                    f"{type(rule).__name__} cannot be combined with {option}; "
                    f"it supports {', '.join(sorted(rule.supports)) or 'no such option'}"
                )
        return Settings(
            rule,
            bool(overlap),
            wire_dtype,
            None if average_every is None else whole_number(average_every, "average_every", least=1),
            None if piece_bytes is None else whole_number(piece_bytes, "piece_bytes", least=16),
            whole_number(seed, "seed", least=0),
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
