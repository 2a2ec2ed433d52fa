"""The `train` command as a function. Importing this package loads neither torch nor MPI."""

from decentsgd.training.starting import run

__all__ = ["run"]
