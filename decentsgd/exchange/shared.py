"""Memory that the ranks of one host can all see.

It is a file in /dev/shm that never has a name, so no kill can leave it behind; the other ranks open it
through /proc. Unlike an MPI window, it fails cleanly when space is short, and stays valid after MPI has
ended for as long as a tensor refers to it.
"""

import contextlib
import mmap
import os
import shutil
import tempfile
from contextlib import AbstractContextManager
from typing import IO

import torch
from torch import Tensor

from decentsgd.comm.channel import Channel
from decentsgd.comm.environment import switch
from decentsgd.exchange.forking import ForkSafeMap

_FOLDER = "/dev/shm"

_Address = tuple[str, tuple[int, int]]  # a path, and the device and inode that it must lead to


class Shared(dict[int, Tensor]):
    """A tensor of bytes for each rank of the host; empty if the host has none."""

    own: ForkSafeMap | None = None

    def exposed(self) -> AbstractContextManager[None]:
        """A context in which other ranks may use this rank's model. Outside it, a fork may unshare it."""
        return contextlib.nullcontext() if self.own is None else self.own.exposed()


class Host:
    """The ranks of a channel that share this host. Collective to construct."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._ranks = [] if channel.survive else channel.group.host_ranks()
        self._allowed = switch("DECENTSGD_SHARED_MEMORY") is not False and len(self._ranks) > 1

    def share(self, nbytes: int, wanted: bool, for_model: bool = False) -> Shared:
        """A block for each rank of the host, or none at all if any cannot have one. Collective."""
        what, blocks, group = "to set up shared memory", Shared(), self._channel.group
        if self._channel.survive:
            return blocks
        if group.in_one_process:  # a model needs no file there, and an outbox would gain nothing
            own = torch.empty(nbytes, dtype=torch.uint8) if wanted and self._allowed and for_model else None
            return group.combine(own, _all_or_none, what)
        with contextlib.ExitStack() as stack:
            file = self._create(nbytes, stack) if wanted and self._allowed and nbytes else None
            addresses = self._channel.gather(None if file is None else _address_of(file), what)
            try:
                blocks |= {rank: _as_tensor(_map(addresses[rank])) for rank in self._ranks}
                if for_model and file is not None:
                    blocks.own = ForkSafeMap.of(file.fileno())
                    blocks[self._channel.rank] = _as_tensor(blocks.own)
            except OSError:
                blocks = Shared()
            mapped = self._channel.gather(bool(blocks), what)
        return blocks if all(mapped[rank] for rank in self._ranks) else Shared()

    def _create(self, nbytes: int, stack: contextlib.ExitStack) -> IO[bytes] | None:
        try:
            if 2 * nbytes * len(self._ranks) > shutil.disk_usage(_FOLDER).free:
                return None  # MPI and data loaders need some too
            file = stack.enter_context(tempfile.TemporaryFile(dir=_FOLDER))  # noqa: SIM115
            os.posix_fallocate(file.fileno(), 0, nbytes)  # an error now, instead of SIGBUS on first use
        except OSError:
            return None
        return file


def _all_or_none(blocks: list[Tensor | None]) -> Shared:
    present = Shared({rank: block for rank, block in enumerate(blocks) if block is not None})
    return present if len(present) == len(blocks) else Shared()


def _address_of(file: IO[bytes]) -> _Address:
    status = os.fstat(file.fileno())
    return f"/proc/{os.getpid()}/fd/{file.fileno()}", (status.st_dev, status.st_ino)


def _map(address: _Address | None) -> mmap.mmap:
    if address is None:
        raise FileNotFoundError
    path, identity = address
    status = os.stat(path)
    if (status.st_dev, status.st_ino) != identity:  # in another container the number is another process's
        raise FileNotFoundError(path)
    with open(path, "r+b") as file:
        return mmap.mmap(file.fileno(), 0)


def _as_tensor(memory: mmap.mmap) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
