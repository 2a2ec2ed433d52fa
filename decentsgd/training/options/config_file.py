"""Options from a TOML file: keys named as the flags are, and the tables [sweep], [[case]] and [report]."""

from __future__ import annotations

import difflib
import itertools
import math
import re
import tomllib
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decentsgd.errors import InputError
from decentsgd.training.options import values
from decentsgd.training.options.declared import ASSIGNMENTS, FLAGS

MOST_RUNS = 10_000
_MOST_CHARACTERS = 10**6
_LONGEST_NAME_BYTES = 200
_FIELDS = {field.name: field for field in FLAGS}

#: Values by option. One of a task or a rule has a key of its own, such as `task_option.noise`.
#: None takes an option back to its default.
Settings = dict[str, Any]


@dataclass(frozen=True)
class Config:
    base: Settings
    axes: dict[str, list[Any]]
    cases: list[tuple[str | None, Settings]]
    #: The flags of `report`.
    report: list[str] | None

    @property
    def is_sweep(self) -> bool:
        return bool(self.axes or self.cases)

    def runs(self, flags: Mapping[str, Any]) -> Iterator[tuple[list[tuple[str, str]], dict[str, Any]]]:
        """Each run's options, after the words that set it apart, each with the option that it is about.

        Flags beat cases, and cases beat axes.
        """
        fixed = {name: value for name, value in flags.items() if name not in ASSIGNMENTS}
        fixed |= {f"{name}.{key}": value for name in ASSIGNMENTS for key, value in flags.get(name, ())}
        for name, case in self.cases or [(None, {})]:
            axes = [[fixed[k]] if k in fixed else [case[k]] if k in case else v for k, v in self.axes.items()]
            for choice in itertools.product(*axes):
                point = dict(zip(self.axes, choice, strict=True))
                chosen: Settings = {}
                for layer in (self.base, point, case, fixed):
                    if layer.get("epochs"):  # or the steps from a weaker layer would win
                        chosen.pop("steps", None)
                    chosen |= layer
                own = [key for key in case if key not in point and not name]
                words = [(key, _word(key, chosen.get(key))) for key in (*own, *point)]
                yield [("", name), *words] if name else words, _nested(chosen)


def read(path: str) -> Config:
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise ValueError("a config file may have at most 1 MB")
        return _config(tomllib.loads(text))
    except OSError as error:
        raise InputError(f"cannot read the config file {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as that") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not TOML: {error}. Lines look like lr = 0.1, overlap = true and graph = 'ring'"
        ) from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _config(content: dict[str, Any]) -> Config:
    sweep, cases, report = content.pop("sweep", {}), content.pop("case", []), content.pop("report", None)
    if not isinstance(sweep, dict) or not isinstance(report, dict | None):
        raise ValueError(
            "sweep and report are tables; write each as a line [sweep] or [report] above its keys"
        )
    if not isinstance(cases, list) or not all(isinstance(case, dict) for case in cases):
        raise ValueError("each case starts with a line [[case]], in double brackets")
    axes = {}
    for key, choices in _flat(sweep).items():
        if not isinstance(choices, list) or not choices:
            raise ValueError(
                f"{key} under [sweep] must be a list of values; a key for all runs goes above the first table"
            )
        axes[key] = [_value(key, choice) for choice in choices]
    if (count := math.prod(map(len, axes.values())) * max(1, len(cases))) > MOST_RUNS:
        raise ValueError(f"the sweep has {count:,} runs, and the limit is {MOST_RUNS:,}; split it")
    named = [(str(case.pop("name", "")) or None, _settings(case)) for case in cases]
    if any({"out", "resume"} & keys.keys() for keys in (axes, *(case for _, case in named))):
        raise ValueError("a sweep names and resumes its runs itself; give `out` once, above the first table")
    return Config(_settings(content), axes, named, None if report is None else _report_flags(report))


def _settings(table: Mapping[str, Any]) -> Settings:
    return {key: _value(key, value) for key, value in _flat(table).items()}


def _flat(table: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for written, value in table.items():
        name = written.lstrip("-").replace("-", "_")
        name = "asynchronous" if name == "async" else name
        if name not in _FIELDS:
            close = difflib.get_close_matches(name.lower(), [*_FIELDS, "sweep", "case", "report"])
            hint = f"did you mean {close[0]}?" if close else "the keys are the flags that --help lists"
            raise ValueError(f"unknown key {written!r}; {hint}")
        entries = {name: value}
        if name in ASSIGNMENTS:
            if not isinstance(value, dict):
                words = value if isinstance(value, list) else [value]
                if not all(isinstance(word, str) and "=" in word for word in words):
                    raise ValueError(f"{written} takes keys of its own, as in {written}.KEY = VALUE")
                value = dict(map(values.assignment, words))
            entries = {f"{name}.{key}": item for key, item in value.items()}
        if entries.keys() & flat.keys():
            raise ValueError(f"{name} is given twice, in different spellings")
        flat |= entries
    return flat


def _value(key: str, value: Any) -> Any:
    """Checked by the flag's own reader, so that a file and a command line cannot disagree."""
    if key not in _FIELDS:
        if not isinstance(value, str | int | float | list):
            raise ValueError(f"{key} must be a number, a text, a truth value or a list, not {value}")
        return value
    field = _FIELDS[key]
    flag = field.metadata["argparse"]
    if value is False and not field.default and isinstance(field.default, bool | None):
        return None
    if "type" not in flag or (value is True and "const" in flag):
        if value is not True:
            raise ValueError(f"{key} must be true or false, without quotes, not {value!r}")
        return flag.get("const", True)
    if isinstance(value, list) and flag["type"] is values.counts:
        value = ",".join(map(str, value))
    if isinstance(value, list):
        raise ValueError(f"{key} takes one value; to try several, put the list under [sweep]")
    if isinstance(value, bool | dict):
        raise ValueError(f"{key} takes a value ({flag['metavar']}), not {str(value).lower()}")
    if isinstance(value, float) and value.is_integer():  # as in steps = 1e4
        value = int(value)
    try:
        return flag["type"](str(value))
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def _report_flags(table: Mapping[str, Any]) -> list[str]:
    flags = []
    for key, value in table.items():
        word = ",".join(map(str, value)) if isinstance(value, list) else value
        flags += [] if value is False else [f"--{key}" if value is True else f"--{key}={word}"]
    return flags


def _nested(settings: Settings) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key, value in settings.items():
        name, dot, inner = key.partition(".")
        if dot:
            given.setdefault(name, []).append((inner, value))
        elif value is not None:
            given[name] = value
    return given


def _word(key: str, value: Any) -> str:
    shown = "off" if value is None else "on" if value is True else value
    if type(value) in (tuple, list):
        shown = "+".join(map(str, value))
    return f"{key.rpartition('.')[2]}={shown}"


def folder_name(words: list[str]) -> str:
    """One plain folder on any file system, whatever a user's words hold."""
    name = re.sub(r'^\.|[\x00-\x1f/\\:*?"<>|]', lambda m: f"%{ord(m[0]):02X}", ",".join(words) or "base")
    if len(encoded := name.encode(errors="replace")) <= _LONGEST_NAME_BYTES:
        return name
    return f"{encoded[:_LONGEST_NAME_BYTES].decode(errors='ignore')}-{zlib.crc32(encoded):08x}"
