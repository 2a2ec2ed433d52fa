"""Codecs: how a tensor becomes a short message and comes back. Subclass `Codec` for your own.

A codec is a pair of pure functions on tensors, and knows nothing of ranks.
"""

from decentsgd.codecs.base import Codec
from decentsgd.codecs.catalog import build

__all__ = ["Codec", "build"]
