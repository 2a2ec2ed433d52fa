"""The work of the `train` command, and the tasks that it runs. Importing it loads no torch or MPI."""

from importlib import import_module
from typing import Any

from decentsgd.training.tasks.base import Task

__all__ = ["Task", "run"]


def __getattr__(name: str) -> Any:
    if name == "run":  # the command as a function; like all commands, it stands above the packages
        return import_module("decentsgd.train").run
    raise AttributeError(f"module 'decentsgd.training' has no attribute {name!r}")
