"""The test metrics of a saved model, as its run would have measured them."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from decentsgd import models, world
from decentsgd.commands import BAD_INPUT, DONE, print_error
from decentsgd.errors import InputError
from decentsgd.factories import is_factory
from decentsgd.training.options.command_line import read_flags, wants_help
from decentsgd.training.options.declared import FLAGS, flag
from decentsgd.training.options.resolved import Options
from decentsgd.training.storage.config import read_config
from decentsgd.training.tasks import TASKS

# What the run's config.json supplies, and then what only a flag does.
_STORED = ("task", "task_option", "model", "classes", "dataset", "data_root", "split", "batch_size", "seed")
_FLAGS = (*_STORED, "workers", "device", "virtual")

_HELP = f"""\
usage: python -m decentsgd.evaluate RUN [flags]

Print a saved model's test metrics, as one line of JSON. RUN is a folder that train wrote, or a model.pt.
The task, model and data are those in the config.json beside it. Code is run only if you name it, so repeat
any package.module:factory or Hugging Face model as a flag. These flags of train replace config.json's:

  {" ".join(map(flag, _FLAGS[:6]))}
  {" ".join(map(flag, _FLAGS[6:]))}"""


def main(argv: Sequence[str]) -> int:
    """Return the exit code: 0, or 2 for bad input."""
    if wants_help(argv):
        print(_HELP)
        return DONE
    try:
        if not argv or argv[0].startswith("-"):
            raise InputError("give a run's folder or a model.pt first, and then any flags; see --help")
        path = locate(argv[0])
        options, replicas = _options(path, read_flags(argv[1:]))
        print(json.dumps(world.simulate(lambda _: _measure(path, options, replicas), 1)[0]))
    except InputError as error:
        print_error(str(error))
        return BAD_INPUT
    return DONE


def locate(run: str) -> Path:
    """The model.pt that `run` is or holds."""
    path = Path(run).expanduser()
    if path.is_dir():
        path /= "model.pt"
    if not path.is_file():
        raise InputError(f"there is no {path}; train writes it when a run has finished")
    return path


def read_state(path: Path) -> dict[str, Any]:
    import torch

    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch raises many kinds for a damaged file
        raise InputError(f"{path} is damaged, or is not a state dict that torch.save wrote") from None


def _options(path: Path, flags: dict[str, Any]) -> tuple[Options, int]:
    """And the number of replicas, on which a task's data may depend."""
    for name in flags.keys() - _FLAGS:
        raise InputError(f"{flag(name)} has no effect on an evaluation; leave it out")
    config = read_config(path.parent) if path.with_name("config.json").exists() else {"options": {}}
    record = config["options"]
    stored = checked(record, path.with_name("config.json"))
    task = stored.pop("task", "classification")
    stages = stored.pop("stages", 1)
    if flags.get("task", task) != task:
        stored = {}
    _refuse_code(path.with_name("config.json"), {"task": task} | stored, flags)
    task_options = [*stored.pop("task_option", {}).items(), *flags.get("task_option", ())]
    options = Options.resolve({"task": task} | flags | {"task_option": task_options}, {})
    replicas = options.virtual or config.get("ranks", 1) // stages
    if options.convex and not (options.virtual or record):
        raise InputError("a convex task depends on its ranks; give their number as --virtual, and the --seed")
    return dataclasses.replace(options, **{k: v for k, v in stored.items() if k not in flags}), replicas


def checked(record: dict[str, Any], path: Path) -> dict[str, Any]:
    """The stored options that matter here, each read as its flag would be."""
    stored = {
        name: record[name] for name in (*_STORED, "algorithm", "stages") if record.get(name) is not None
    }
    try:
        for field in FLAGS:
            if field.name in stored.keys() - {"task_option"}:
                stored[field.name] = field.metadata["argparse"]["type"](str(stored[field.name]))
        return stored | {"task_option": dict(stored.get("task_option", {}))}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}); restore it") from None


def _refuse_code(path: Path, stored: dict[str, Any], flags: dict[str, Any]) -> None:
    """A run's folder may be a stranger's, so what it names is never imported or downloaded on its word."""
    built_in = {"task": TASKS, "model": [name.lower() for name in models.NAMES]}
    needed = [
        f"{flag(name)} {shlex.quote(value)}"
        for name in ("task", "model", "dataset")
        if (value := stored.get(name)) and name not in flags
        if is_factory(value) or value.lower() not in built_in.get(name, [value.lower()])
    ]
    needed += [  # a task of the user's may call them
        f"--task-option {shlex.quote(f'{key}={value}')}"
        for key, value in stored.get("task_option", {}).items()
        if is_factory(str(value)) and key not in dict(flags.get("task_option", ()))
    ]
    if needed:
        raise InputError(
            f"{path} names code that is not part of decentsgd, which is run only at your word. If you trust "
            f"it, add: {' '.join(needed)}"
        )


def _measure(path: Path, options: Options, replicas: int) -> dict[str, float]:
    import torch

    from decentsgd.data.across_ranks import alone
    from decentsgd.training.job import evaluation, progress
    from decentsgd.training.job.batches import seed_generators
    from decentsgd.training.job.learners import Learner
    from decentsgd.training.tasks import workload

    state = read_state(path)
    work = workload.load(options, replicas, alone, None)
    example = work.example()
    seed_generators(options.seed, torch.device("cpu"))
    model, _ = work.build_model(example)
    try:
        model.load_state_dict(state)
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{path} does not fit {work.model_name}; give the --task, --model and --dataset that it was "
            f"trained with ({' '.join(str(error).split())[:200]})"
        ) from None
    learner = Learner(model, work.task, world.init(device=options.device), measures=True)
    return progress.means(work.task, "test", evaluation.own_sums(learner, work.test, options), len(work.test))
