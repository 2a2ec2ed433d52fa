"""A finished language run as a folder that transformers' `from_pretrained` loads."""

from __future__ import annotations

import importlib.util
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from decentsgd import models
from decentsgd.commands import BAD_INPUT, DONE, Parser, print_error
from decentsgd.errors import InputError
from decentsgd.factories import is_factory
from decentsgd.models.catalog import TEXT_NAMES
from decentsgd.training import saved_model
from decentsgd.training.storage.config import read_config


def main(argv: Sequence[str]) -> int:
    """Return the exit code: 0, or 2 for bad input."""
    parser = Parser(
        prog="python -m decentsgd.export",
        description="Write the model of a language run as a folder for AutoModelForCausalLM.from_pretrained.",
        allow_abbrev=False,
    )
    parser.add_argument("run", metavar="RUN", help="a folder that train wrote")
    parser.add_argument("folder", type=Path, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--model", metavar="NAME", help="the Hugging Face model that the run fine-tuned")
    try:
        asked = parser.parse_args(argv)
        _export(saved_model.locate(asked.run), asked.folder.expanduser(), asked.model)
    except InputError as error:
        print_error(str(error))
        return BAD_INPUT
    print(f"wrote {asked.folder}")
    return DONE


def _export(path: Path, folder: Path, named: str | None) -> None:
    stored = saved_model.checked(read_config(path.parent)["options"], path.with_name("config.json"))
    name = stored.get("model", "")
    built_in = name.lower() in TEXT_NAMES
    if stored.get("task") != "language" or is_factory(name):
        raise InputError(
            f"only a built-in GPT or a Hugging Face model of --task language can be exported; {path} is a "
            "plain state dict, which torch.load reads"
        )
    if built_in and named:
        raise InputError(f"--model has no effect, since the run trained the built-in {name}; leave it out")
    if not (built_in or named):  # the folder may be a stranger's
        raise InputError(
            f"nothing is downloaded on a run's word. If you trust it, add: --model {shlex.quote(name)}"
        )
    if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder; choose another")
    if not importlib.util.find_spec("transformers"):
        raise InputError("the export needs the transformers package: pip install transformers")
    state = saved_model.read_state(path)
    try:
        parts = _fine_tuned(named, state) if named else [_gpt2(name, stored["task_option"], state)]
    except (RuntimeError, LookupError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} does not fit {named or name}: {' '.join(str(error).split())[:200]}"
        ) from None
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".export-") as partial:
            for part in parts:
                part.save_pretrained(Path(partial, "model"))
            Path(partial, "model").replace(folder)
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror or error}") from None


def _gpt2(name: str, task_options: dict[str, Any], state: dict[str, Any]) -> Any:
    from decentsgd.models.gpt_export import as_gpt2

    tokens, positions = (
        state[f"0.{t}" if f"0.{t}" in state else f"0.{t}.weight"] for t in ("tokens", "positions")
    )
    size = {key: task_options[key] for key in ("layers", "width", "heads") if key in task_options}
    model: Any = models.build(name, (len(positions),), len(tokens), **size)
    model.load_state_dict(state)
    return as_gpt2(model)


def _fine_tuned(name: str, state: dict[str, Any]) -> list[Any]:
    from decentsgd.training.tasks.pretrained import Pretrained

    hub = Pretrained(name)
    model: Any = hub.build()
    model.load_state_dict(state)
    model.config.use_cache = True
    return [model, hub.tokenizer]
