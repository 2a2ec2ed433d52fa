"""How large a graph may be. Within these limits, solving and analysing it fits in 4 GB."""

from __future__ import annotations

from decentsgd.errors import InputError

MAX_NODES = 4096
#: A complete graph may have more as long as nothing is solved on it, as under one-peer.
MAX_EDGES = 1_000_000
#: Of all the graphs in a list together.
MAX_LISTED_NODES = 32 * MAX_NODES
#: Of a file, packed or unpacked.
MAX_BYTES = 4 * 2**20


def check_nodes(count: int, name: str) -> None:
    if count > MAX_NODES:
        raise InputError(f"{name} has {count:,} nodes, and the limit for a graph is {MAX_NODES:,}")


def check_edges(count: int, name: str) -> None:
    if count > MAX_EDGES:
        raise InputError(
            f"{name} has {count:,} edges, and the limit is {MAX_EDGES:,}; use a sparser graph, "
            "or the graph 'complete' with the one-peer schedule"
        )


def check_list(nodes: int, edges: int) -> None:
    if nodes > MAX_LISTED_NODES or edges > MAX_EDGES:
        raise InputError(
            f"the graphs to rotate through have {nodes:,} nodes and {edges:,} edges or more in all, and "
            f"the limits are {MAX_LISTED_NODES:,} and {MAX_EDGES:,}; use fewer or sparser graphs"
        )


def check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(
            f"it is larger than the limit of {MAX_BYTES >> 20} MiB, once unpacked; if it is the right file, "
            "save it as a plain edge list or pass a networkx graph"
        )
