"""How tensors reach other ranks: as they are or, from a GPU, through pinned memory, or over NCCL."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor

from decentsgd.comm import devices
from decentsgd.comm.channel import Channel
from decentsgd.comm.group import COLLECTIVE_TAG, Message, Transfer

Post: TypeAlias = Sequence[tuple[Tensor, int]]  # contiguous tensors on one GPU, each with its peer
#: Afterwards the current stream may read what was received, and overwrite what was sent. It returns the
#: sources that were lost with a dead rank.
Finish: TypeAlias = Callable[[], set[int]]


class Carrier:
    """Hands device pointers to the group. Batches are matched in the order in which they were started."""

    def __init__(self, channel: Channel, tag: int) -> None:
        self._channel, self._tag = channel, tag

    def start(self, sends: Post, receives: Post, what: str) -> Finish:
        """Start one batch, after the work that is queued on the current stream."""
        transfers = self._channel.start(sends, receives, self._tag)
        return lambda: self._wait(transfers, what)

    def close(self) -> None:
        """Collective."""

    def _wait(self, transfers: Sequence[Transfer], what: str) -> set[int]:
        self._channel.wait(transfers, what)
        return {each.peer for each in transfers if each.lost and not each.message.outgoing}


class Staging(Carrier):
    """Copies down on one stream and up on another, so both go on beside the wire and the arithmetic.

    A batch goes on the wire once the next one's download is queued, or when it is waited for. The pinned
    memory comes from torch's cache, which does not hand a block out again while a copy still uses it.
    """

    def __init__(self, channel: Channel, tag: int, gpu: torch.device) -> None:
        super().__init__(channel, tag)
        self._gpu, self._down, self._up = gpu, devices.side_stream(gpu), devices.side_stream(gpu)
        self._held_back: Callable[[], object] = tuple

    def start(self, sends: Post, receives: Post, what: str) -> Finish:
        ready = devices.mark(self._gpu)  # what is sent has been written, and the inboxes have been read
        self._down.wait_event(ready)
        with torch.cuda.stream(self._down):
            distinct = {id(tensor): tensor for tensor, _ in sends}
            copies = {key: devices.download(tensor) for key, tensor in distinct.items()}
            downloaded = devices.mark(self._gpu)
        inboxes = [devices.host_empty(tensor.shape, tensor.dtype, near=tensor) for tensor, _ in receives]

        @cache
        def post() -> Sequence[Transfer]:
            downloaded.synchronize()
            self._channel.bytes_sent += sum(tensor.nbytes for tensor, _ in sends)
            messages = [Message(copies[id(tensor)], peer, self._tag, True) for tensor, peer in sends]
            for inbox, (_, peer) in zip(inboxes, receives, strict=True):
                messages.append(Message(inbox, peer, self._tag, False))
            return self._channel.group.start(messages)

        def finish() -> set[int]:
            lost = self._wait(post(), what)
            if self._held_back is post:
                self._held_back = tuple
            self._up.wait_event(ready)
            with torch.cuda.stream(self._up):
                for inbox, (tensor, _) in zip(inboxes, receives, strict=True):
                    tensor.copy_(inbox, non_blocking=True)
                uploaded = devices.mark(self._gpu)
            devices.follow(uploaded, self._gpu)
            return lost

        self._held_back()
        self._held_back = post
        return finish


class Nccl(Carrier):
    """One NCCL group call for each batch. The host waits for nothing. Collective to construct.

    NCCL has no tags, and its kernels hold the GPU until their partners run. So all ranks must issue their
    calls, on all communicators, in one order. That holds if only the thread that runs the program calls this.
    """

    def __init__(self, channel: Channel, tag: int, gpu: torch.device) -> None:
        from decentsgd.comm.torch_dist.process_group import connect

        super().__init__(channel, tag)
        self._gpu, self._met = gpu, set[int]()
        self._group = connect(channel, "nccl", urgent=True)
        # The first call makes the communicator and needs all ranks, but a round may leave some out.
        self._group.allreduce([torch.zeros(1, device=gpu)]).wait()

    def start(self, sends: Post, receives: Post, what: str) -> Finish:
        sends, receives = ([(_bytes(t), peer) for t, peer in post if t.numel()] for post in (sends, receives))
        if not sends and not receives:
            return set
        self._meet({peer for _, peer in (*sends, *receives)} - self._met, what)
        group = self._group
        group._start_coalescing(self._gpu)
        for tensor, peer in sends:
            self._channel.bytes_sent += tensor.nbytes
            group.send([tensor], peer, 0)
        for tensor, peer in receives:
            group.recv([tensor], peer, 0)
        work = group._end_coalescing(self._gpu)

        def finish() -> set[int]:
            work.wait()  # given a timeout, this would hold the host and not just the stream
            return set()

        return finish

    def close(self) -> None:
        from decentsgd.comm.torch_dist.process_group import close_group

        devices.synchronize(self._gpu)
        close_group(self._group)

    def _meet(self, strangers: set[int], what: str) -> None:
        """NCCL connects two ranks at their first message, and cannot say who failed to come."""
        if strangers:
            greetings = [
                Message(bytearray(1), peer, COLLECTIVE_TAG, outgoing)
                for outgoing in (True, False)
                for peer in strangers
            ]
            self._channel.group.wait(self._channel.group.start(greetings), what)
            self._met |= strangers


def _bytes(tensor: Tensor) -> Tensor:
    """NCCL lacks some of torch's types."""
    return tensor if tensor.dtype == torch.uint8 else tensor.view(-1).view(torch.uint8)
