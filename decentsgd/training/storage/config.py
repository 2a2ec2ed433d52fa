"""Read a run's config.json."""

import json
from pathlib import Path
from typing import Any

from decentsgd.errors import Damaged, InputError
from decentsgd.storage import Format

FORMAT = Format("run")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        if not path.is_file():
            raise InputError(f"{folder} is not a run: {_why_not_a_run(folder)}")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    try:
        config = json.loads(content)
    except ValueError as error:
        raise InputError(f"{path} is damaged ({error}); restore it or leave this run out") from None
    try:
        config = FORMAT.upgrade(config, path)
    except Damaged:
        config = {}
    if not isinstance(config.get("options"), dict):
        raise InputError(f"{folder} is not a run: python -m decentsgd.train did not write its config.json")
    return dict(config)


def _why_not_a_run(folder: Path) -> str:
    if not folder.exists():
        return "there is no such folder"
    if not folder.is_dir():
        return "it is a file; give the folder that train wrote"
    return "it has no config.json; give the folder that train wrote (its --out)"
