"""A level that a logged metric is to reach: where `train --until` ends, and what `report --target` times."""

from __future__ import annotations

import re
from collections.abc import Container, Mapping
from typing import NamedTuple

from decentsgd.training.options import values

_FALLING = ("loss", "suboptimality", "perplexity", "disagreement")
_RISING = ("acc", "bytes_sent", "elapsed_s", "modelled_s")


class Goal(NamedTuple):
    metric: str
    level: float
    rising: bool

    @classmethod
    def read(cls, word: str) -> Goal:
        """METRIC<=LEVEL or METRIC>=LEVEL. A plain = will do where the metric's name tells the direction."""
        if not (match := re.fullmatch(r"([^<>=]+?)\s*(<=?|>=?|=)\s*(.+)", word.strip())):
            raise ValueError(f"expected METRIC=LEVEL, as in suboptimality=1e-6 or acc=85, not {word!r}")
        metric, sign, level = match.groups()
        if sign == "=" and not metric.endswith(_FALLING + _RISING):
            raise ValueError(f"say which way {metric} goes: '{metric}<={level}' or '{metric}>={level}'")
        return cls(metric, values.real(level), metric.endswith(_RISING) if sign == "=" else ">" in sign)

    def met_by(self, line: Mapping[str, float]) -> bool:
        if (value := line.get(logged_name(self.metric, line))) is None:
            return False
        slack = 1e-9 * abs(self.level)  # a mean that should equal the level may round to just short of it
        return value >= self.level - slack if self.rising else value <= self.level + slack

    def __str__(self) -> str:
        return f"{self.metric}{'>=' if self.rising else '<='}{self.level!r}"


def is_tested(name: str) -> bool:
    """Whether this entry of the logs is a result of the averaged model."""
    return name.startswith("test_") or name == "suboptimality"


def logged_name(metric: str, logged: Container[str]) -> str:
    """A task's metric, such as `acc`, stands for that of the averaged model on the test set."""
    return f"test_{metric}" if metric not in logged and f"test_{metric}" in logged else metric
