"""The built-in networks. Importing this package loads no torch."""

from decentsgd.models.catalog import NAMES, build

__all__ = ["NAMES", "build"]
