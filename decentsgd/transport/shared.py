"""Memory that the ranks of one host can all see.

It is a private file in /dev/shm, unlinked once mapped. Unlike an MPI window, that fails cleanly when space
is short, and stays valid after MPI has ended for as long as a tensor refers to it.
"""

import mmap
import os
import shutil
import tempfile

import torch
from torch import Tensor

from decentsgd.transport.channel import Channel
from decentsgd.transport.mpi import host_ranks, switch

_FOLDER = "/dev/shm"


class Host:
    """The ranks of a channel that share this host. Collective to construct."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._ranks = [channel.rank] if channel.survive else host_ranks(channel.comm)
        self._allowed = switch("DECENTSGD_SHARED_MEMORY") is not False and len(self._ranks) > 1

    def share(self, nbytes: int, wanted: bool) -> dict[int, Tensor]:
        """A byte tensor for each rank of the host, or none at all if any cannot have one. Collective."""
        what = "to set up shared memory"
        path = self._create(nbytes) if wanted and self._allowed and nbytes else None
        try:
            paths = self._channel.gather(path, what)
            try:
                blocks = {rank: _map(paths[rank]) for rank in self._ranks}
            except OSError:
                blocks = {}
            mapped = self._channel.gather(bool(blocks), what)
        finally:
            if path is not None:
                os.unlink(path)
        return blocks if all(mapped[rank] for rank in self._ranks) else {}

    def _create(self, nbytes: int) -> str | None:
        try:
            if 2 * nbytes * len(self._ranks) > shutil.disk_usage(_FOLDER).free:
                return None  # MPI and data loaders need some too
            descriptor, path = tempfile.mkstemp(prefix="decentsgd-", dir=_FOLDER)
        except OSError:
            return None
        try:
            os.posix_fallocate(descriptor, 0, nbytes)  # an error now, instead of SIGBUS on first use
        except OSError:
            os.unlink(path)
            return None
        finally:
            os.close(descriptor)
        return path


def _map(path: str | None) -> Tensor:
    if path is None:
        raise FileNotFoundError
    with open(path, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
