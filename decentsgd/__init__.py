"""Decentralized SGD for PyTorch. Importing it loads neither MPI nor torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from decentsgd.errors import Disconnected, InputError, Left, NonFinite, PeerTimeout
from decentsgd.world import World, init, simulate

if TYPE_CHECKING:
    from decentsgd.asynchronous.gossip import AsyncGossip
    from decentsgd.gossip import Gossip

__version__ = "0.3.0"
__all__ = [
    "AsyncGossip",
    "Disconnected",
    "Gossip",
    "InputError",
    "Left",
    "NonFinite",
    "PeerTimeout",
    "World",
    "__version__",
    "init",
    "simulate",
]


def __getattr__(name: str) -> Any:
    if name == "Gossip":
        return import_module("decentsgd.gossip").Gossip
    if name == "AsyncGossip":
        return import_module("decentsgd.asynchronous.gossip").AsyncGossip
    if name in (
        "algorithms",
        "codecs",
        "graph_manager",
        "models",
        "optim",
        "pipeline",
        "profiling",
        "training",
    ):
        return import_module(f"decentsgd.{name}")
    raise AttributeError(f"module 'decentsgd' has no attribute {name!r}")
