"""The built-in networks. Private; importing it loads no torch."""

from decentsgd.models.catalog import NAMES, build

__all__ = ["NAMES", "build"]
