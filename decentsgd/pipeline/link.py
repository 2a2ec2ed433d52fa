"""The connection between the stages of one pipeline."""

from __future__ import annotations

import time
from datetime import timedelta
from typing import Any, Self

import torch
import torch.distributed as dist

from decentsgd.comm import devices, serialization
from decentsgd.comm.torch_dist.process_group import close_group, open_group
from decentsgd.errors import InputError, PeerTimeout
from decentsgd.world import init

# A message is a header of this size, then what did not fit in it, then each tensor that has elements.
_HEADER_BYTES = 1024
_LENGTH_BYTES = 8


class Link:
    """Joins the ranks of `comm` into a chain of stages, for the p2p functions. All of them construct it.

    `backend` is "mpi", "gloo" or "nccl"; by default bytes travel as gossip's do. Tensors arrive on
    `device`, by default the one that `decentsgd.init` chose. A stage that waits `timeout` seconds for another
    raises `PeerTimeout`.
    """

    def __init__(
        self,
        comm: Any = None,
        *,
        backend: str | None = None,
        timeout: float = 600.0,
        device: torch.device | str | None = None,
    ) -> None:
        world = init(comm, device)
        self.stage, self.stages, self.device = world.rank, world.size, world.device
        self.is_first, self.is_last = self.stage == 0, self.stage == self.stages - 1
        self._backend, self._timeout = backend, timeout
        # gloo's send and receive take host memory only.
        self._wire_device = torch.device("cpu") if backend == "gloo" else self.device
        self._header_device = self.device if backend == "nccl" else torch.device("cpu")
        self._group: dist.ProcessGroup | None
        self._group = open_group(world.group, backend, timeout=timeout, device=self.device)
        self._job_ranks = world.group.job_ranks
        world.group.close()

    def send(self, value: Any, stage: int) -> None:
        """Send a value to any stage. It may block until that stage receives it."""
        self._wait(self._start_sending(value, stage), stage, "receive from")

    def receive(self, stage: int) -> Any:
        """That stage's next value. Its tensors are leaves, with the sender's `requires_grad`."""
        header = self._receive_bytes(_HEADER_BYTES, stage)
        length = serialization.checked_length(int.from_bytes(header[:_LENGTH_BYTES]), self._job_ranks[stage])
        if length > _HEADER_BYTES:
            header += self._receive_bytes(length - _HEADER_BYTES, stage)
        skeleton, layouts = serialization.decode(header[_LENGTH_BYTES:length])
        buffers = [
            torch.empty(shape, dtype=dtype, device=self._wire_device) for shape, dtype, _, _ in layouts
        ]
        self._fill(buffers, stage)
        tensors = []
        for buffer, (_, _, order, requires_grad) in zip(buffers, layouts, strict=True):
            tensor = buffer.movedim(tuple(range(len(order))), order).detach() if order else buffer
            tensors.append(tensor.to(self.device).requires_grad_(requires_grad))
        return serialization.decode(skeleton, tensors)

    def exchange(self, value: Any, stage: int) -> Any:
        """Send a value to a stage and receive one from it, without deadlock when it does the same."""
        if self._backend == "nccl" and stage < self.stage:
            # NCCL runs a pair's transfers one at a time, so one of the two has to listen first.
            received = self.receive(stage)
            self.send(value, stage)
            return received
        sending = self._start_sending(value, stage)
        received = self.receive(stage)
        self._wait(sending, stage, "receive from")
        return received

    def close(self) -> None:
        """Release the connection. Every stage calls it; a second call does nothing."""
        if self._group is not None:
            close_group(self._group)
            self._group = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _group_for(self, stage: int) -> dist.ProcessGroup:
        if self._group is None:
            raise InputError("this link has been closed; make a new one")
        if stage == self.stage or not 0 <= stage < self.stages:
            raise InputError(
                f"stage {self.stage} cannot talk to stage {stage}; name another of {self.stages}"
            )
        return self._group

    def _start_sending(self, value: Any, stage: int) -> list[Any]:
        group = self._group_for(stage)
        tensors: list[torch.Tensor] = []
        skeleton = serialization.encode(value, tensors)
        buffers, layouts = [], []
        for tensor in tensors:
            buffer, order = _as_it_lies(tensor)
            buffers.append(buffer.to(self._wire_device))
            layouts.append((tuple(buffer.shape), buffer.dtype, order, tensor.requires_grad))
        description = serialization.encode((skeleton, layouts))
        header = (_LENGTH_BYTES + len(description)).to_bytes(_LENGTH_BYTES) + description
        pieces = header[:_HEADER_BYTES].ljust(_HEADER_BYTES), header[_HEADER_BYTES:]
        parts = [torch.frombuffer(bytearray(piece), dtype=torch.uint8) for piece in pieces if piece]
        parts = [devices.upload(part, self._header_device) for part in parts] + buffers
        # Not dist.isend: torch 2.6 looks the group up in a table that destroy_process_group() clears.
        return [group.send([_real(part)], stage, 0) for part in parts if part.numel()]

    def _receive_bytes(self, count: int, stage: int) -> bytes:
        buffer = torch.empty(count, dtype=torch.uint8, device=self._header_device)
        self._fill([buffer], stage, read=True)
        return buffer.numpy(force=True).tobytes()

    def _fill(self, parts: list[torch.Tensor], stage: int, read: bool = False) -> None:
        group = self._group_for(stage)
        works = [group.recv([_real(part)], stage, 0) for part in parts if part.numel()]
        self._wait(works, stage, "send to", read)

    def _wait(self, works: list[Any], stage: int, verb: str, read: bool = False) -> None:
        """Under NCCL only the stream waits, unless the host is to `read` what comes."""
        for work in works:
            start = time.monotonic()
            try:
                if self._backend != "nccl":
                    work.wait(timedelta(seconds=self._timeout))
                    continue
                while read and not work.is_completed():  # NCCL's own timed wait sleeps 1 ms between looks
                    if (waited := time.monotonic() - start) > self._timeout:
                        raise RuntimeError("NCCL's transfer is not complete")
                    time.sleep(min(waited / 16, 1e-3))
                work.wait()
            except PeerTimeout as error:
                raise PeerTimeout(f"stage {stage} did not {verb} stage {self.stage}: {error}") from None
            except RuntimeError as error:
                # gloo and NCCL have no exception of their own for a timeout.
                if time.monotonic() - start < 0.99 * self._timeout:
                    raise
                raise PeerTimeout(
                    f"stage {stage} did not {verb} stage {self.stage}: waited {self._timeout:g} s for rank "
                    f"{self._job_ranks[stage]}; all stages must make the same calls, and a stage that is "
                    "merely slow needs a longer timeout"
                ) from error


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """NCCL has no complex types."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _as_it_lies(tensor: torch.Tensor) -> tuple[torch.Tensor, tuple[int, ...]]:
    """A contiguous tensor with the same values, and the permutation of dimensions that gave it, if any.

    A channels-last or transposed tensor is sent without a copy, and the next layer sees the strides that it
    would see in the unsplit model.
    """
    tensor = tensor.detach()
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.to_dense().resolve_conj().resolve_neg()
    if tensor.is_contiguous():
        return tensor, ()
    order = tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    permuted = tensor.permute(order)
    return (permuted, order) if permuted.is_contiguous() else (tensor.contiguous(), ())
