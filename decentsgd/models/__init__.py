"""The built-in networks. Only `build` is public. Importing this loads no torch."""

from decentsgd.models.catalog import NAMES, build

__all__ = ["NAMES", "build"]
