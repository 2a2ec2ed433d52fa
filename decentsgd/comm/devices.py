"""What differs between a CPU and a GPU: pinned memory, streams and generators. On a CPU these do little."""

import os
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

T = TypeVar("T")
Moment: TypeAlias = "float | torch.cuda.Event"


def host_empty(shape: Iterable[int], dtype: torch.dtype, near: Tensor) -> Tensor:
    """Host memory for staging: pinned when the tensor it serves is on a GPU."""
    return torch.empty(tuple(shape), dtype=dtype, device="cpu", pin_memory=near.is_cuda)


def synchronize(device: torch.device) -> None:
    """Wait for the work that the caller has queued on this device."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def download(tensor: Tensor) -> Tensor:
    """Queue a copy of a GPU's tensor to pinned memory. Wait for a later `mark` before reading it."""
    return host_empty(tensor.shape, tensor.dtype, near=tensor).copy_(tensor, non_blocking=True)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on that device. Unlike a copy from ordinary memory, this does not wait for a GPU."""
    if device.type == "cuda" and tensor.is_cpu and tensor.layout == torch.strided:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def side_stream(gpu: torch.device) -> torch.cuda.Stream:
    """Its kernels go first, or a neighbour would wait for this rank's whole backward pass."""
    return torch.cuda.Stream(gpu, priority=-1)


def mark(gpu: torch.device, timed: bool = False) -> torch.cuda.Event:
    """The point that the current stream's queue has reached."""
    event = torch.cuda.Event(enable_timing=timed)
    event.record(torch.cuda.current_stream(gpu))
    return event


def follow(event: torch.cuda.Event, gpu: torch.device) -> None:
    """What the current stream is given from now on comes after that point. The host does not wait."""
    torch.cuda.current_stream(gpu).wait_event(event)


def used_here(values: Any) -> None:
    """The current stream uses the tensors among these values, which another stream may have made.

    That stream would otherwise get their memory back as soon as the host drops them.
    """
    for leaf in tree_leaves(values):
        if isinstance(leaf, Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
            leaf.record_stream(torch.cuda.current_stream(leaf.device))


def now(device: torch.device) -> Moment:
    """When the device gets here."""
    return mark(device, timed=True) if device.type == "cuda" else time.perf_counter()


def seconds_between(start: Any, end: Any) -> float:
    """Of two moments that the device has passed."""
    return end - start if isinstance(start, float) else start.elapsed_time(end) / 1e3


def prefetched(batches: Iterator[T], gpu: torch.device) -> Iterator[T]:
    """The batches on a GPU. Each is uploaded on a stream of its own while the one before is in use."""
    stream, waiting = torch.cuda.Stream(gpu), deque[tuple[T, torch.cuda.Event]]()

    def hand_over() -> T:
        batch, uploaded = waiting.popleft()
        follow(uploaded, gpu)
        used_here(batch)
        return batch

    for batch in batches:
        with torch.cuda.stream(stream):
            waiting.append((tree_map_only(Tensor, lambda t: upload(t, gpu), batch), mark(gpu)))
        if len(waiting) > 1:
            yield hand_over()
    if waiting:
        yield hand_over()


def tune(device: torch.device, deterministic: bool) -> None:
    """Let cuDNN time its algorithms, unless runs have to repeat: the winner differs from run to run."""
    if device.type == "cuda":
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        cudnn = torch.backends.cudnn
        cudnn.benchmark = not (torch.are_deterministic_algorithms_enabled() or cudnn.deterministic)


def rounds_products(device: torch.device) -> bool:
    """Whether the device is set to multiply float32 matrices in TF32, with ten bits of mantissa."""
    if device.type != "cuda":
        return False
    matmul = torch.backends.cuda.matmul  # from torch 2.9 on, the older setting may refuse to be read
    return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)


def has_graphs(tensors: Iterable[Tensor]) -> bool:
    """Whether a captured CUDA graph may hold these tensors' addresses. Each has a memory pool of its own."""
    gpus = {tensor.device.index for tensor in tensors if tensor.is_cuda}
    segments = torch.cuda.memory_snapshot() if gpus and torch.cuda.get_allocator_backend() == "native" else []
    return any(each["device"] in gpus and any(each["segment_pool_id"]) for each in segments)


def nccl_identity(device: torch.device) -> str | None:
    """What tells this GPU from all others, if NCCL can use it.

    Ranks may share a GPU if NCCL_HOSTID makes NCCL take them for different hosts.
    """
    if device.type != "cuda" or not torch.distributed.is_nccl_available():
        return None
    return f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID', '')}"


def generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the CPU and this device. torch.manual_seed visits every backend, too slowly for each step."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        with torch.cuda.device(device):
            torch.cuda.manual_seed(seed)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw from `seed` inside the block, and leave torch's generators as they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed_torch(seed, device)
        yield


@contextmanager
def branched(branch: int, device: torch.device) -> Iterator[None]:
    """Draw from a stream that follows from the generator's state and from `branch`.

    Afterwards the generator has moved on by one draw if the block drew anything, and else not at all.
    """
    generator = _generator(device)
    with seeded(zlib.crc32(generator.get_state().numpy().tobytes(), branch), device):
        untouched = generator.get_state()
        yield
        drew = not torch.equal(generator.get_state(), untouched)
    if drew:
        torch.rand((), device=device)


def first_seed(device: torch.device) -> int:
    """What the device's generator was last seeded with."""
    return _generator(device).initial_seed()


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class LateReads:
    """Small tensors on their way to the host, so that nobody waits for a GPU to learn a number.

    One thread may add while another delivers.
    """

    def __init__(self) -> None:
        self._queue: deque[tuple[Tensor, torch.cuda.Event | None, Callable[[Any], None]]] = deque()

    def add(self, values: Tensor, receiver: Callable[[Any], None]) -> None:
        """A later `deliver` calls `receiver(values.tolist())`."""
        if values.is_cuda:
            self._queue.append((download(values), mark(values.device), receiver))
        else:
            self._queue.append((values, None, receiver))

    def deliver(self, wait: bool = False) -> None:
        """Hand over, in order, what has arrived, or with `wait` everything."""
        while self._queue:
            values, arrived, receiver = self._queue[0]
            if arrived is not None and not arrived.query():
                if not wait:
                    return
                arrived.synchronize()
            self._queue.popleft()
            receiver(values.tolist())
