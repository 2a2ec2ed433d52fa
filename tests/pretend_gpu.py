"""A GPU made of host memory, so that the CUDA branches run where there is none.

Storages are marked as lying on the device, and every operation runs at once. But each stream keeps a vector
clock, so an access that a real GPU could reorder is noticed. `Gpu.faults` lists those, and device pointers
that reached a plain MPI; mixing devices raises, as it does in torch. `Gpu.counts` has the kernels, copies and
syncs. Memory that is freed while one stream still uses it is a fault once its own stream could have it back.
It knows nothing of speed, or of several devices in one process.
"""

import contextlib
import functools
import threading
import time
import traceback
import types
from collections import Counter

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from decentsgd.algorithms.mean import kernels
from decentsgd.comm import devices
from decentsgd.comm.attaching import current_launch
from decentsgd.comm.mpi import library
from decentsgd.comm.mpi.group import MpiGroup
from decentsgd.comm.torch_dist import process_group

CUDA = torch.device("cuda", 0)
_COPIES = {"copy_", "_to_copy"}
# These hand the host a value, or need one to know their result's shape.
_READS = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_unique2"}
_MAY_MIX = {"copy_", "__set__", "backward", "__getitem__", "_has_compatible_shallow_copy_type"}


class Memory:
    """What is known of one allocation."""

    def __init__(self, on_gpu=False, pinned=False):
        self.on_gpu, self.pinned = on_gpu, pinned
        self.accesses = {}  # (stream, start, end, wrote): that stream's tick
        self.home, self.recorded = None, set()  # the stream that allocated it, and those of record_stream

    def __del__(self):
        for (stream, *_), tick in self.accesses.items():
            if self.home and stream.gpu is self.home.gpu and stream not in self.recorded:
                self.home.freed_until[stream] = max(tick, self.home.freed_until.get(stream, 0))


def _memory(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided:
            return Memory()
        return vars(tensor.untyped_storage()).setdefault("memory", Memory())


def _extent(tensor):
    with torch._C.DisableTorchFunction():
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * (
            tensor.numel() > 0
        )


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _learn(clock, other):
    clock.update({stream: max(tick, clock.get(stream, 0)) for stream, tick in list(other.items())})


class Gpu:
    def __init__(self):
        self.faults, self.counts = [], Counter()
        self.host_clock, self.messages = {}, []
        self.pools = [(0, 0)]  # a captured graph adds one
        self.default_stream = Stream(self)
        self.thread = threading.local()
        self._owner, self._lock = threading.current_thread(), threading.RLock()

    @property
    def stream(self):
        return getattr(self.thread, "stream", self.default_stream)

    @property
    def in_main_thread(self):
        return threading.current_thread() is self._owner

    def fault(self, text):
        ours = [frame for frame in traceback.extract_stack() if "/decentsgd/" in frame.filename]
        self.faults.append(text + "".join(f" at {frame.filename}:{frame.lineno}" for frame in ours[-1:]))

    def wait_for(self, clock):
        self.counts["syncs" if self.in_main_thread else "syncs in other threads"] += 1
        with self._lock:
            _learn(self.host_clock, clock)

    def launch(self, stream, used):
        """Queue work on a stream. `used` pairs each tensor with whether it is written."""
        with self._lock:
            _learn(stream.clock, self.host_clock)
            stream.clock[stream] = stream.clock.get(stream, 0) + 1
            freed, stream.freed_until = stream.freed_until, {}
            if any(tick > stream.clock.get(user, 0) for user, tick in list(freed.items())):
                self.fault("a stream may reuse freed memory that another still uses")
            for tensor, writes in used:
                self.access(tensor, writes, "a stream", stream)

    def access(self, tensor, writes, who, stream=None):
        (start, end), accesses = _extent(tensor), _memory(tensor).accesses
        clock = self.host_clock if stream is None else stream.clock

        def clashes(other_start, other_end, wrote):
            return max(start, other_start) < min(end, other_end) and (writes or wrote)

        with self._lock:
            unfinished = (
                how for (by, *how), tick in accesses.items() if by.gpu is self and tick > clock.get(by, 0)
            )
            if any(clashes(*how) for how in unfinished):
                self.fault(f"{who} races with a stream")
            self.messages = [(transfer, how) for transfer, how in self.messages if transfer._requests]
            if any(clashes(*how) for _, how in self.messages):
                self.fault(f"{who} races with MPI")
            if stream is not None:
                accesses[stream, start, end, writes] = clock[stream]

    @contextlib.contextmanager
    def never_waiting(self):
        before = self.counts["syncs"]
        yield
        assert self.counts["syncs"] == before

    @contextlib.contextmanager
    def setting(self, name, value):
        before = vars(self.thread).copy()
        setattr(self.thread, name, value)
        try:
            yield
        finally:
            vars(self.thread).clear()
            vars(self.thread).update(before)


class Stream:
    device = CUDA

    def __init__(self, gpu):
        self.gpu, self.clock = gpu, {}
        self.freed_until = {}  # for each stream, its last use of memory that has come back to this one

    def synchronize(self):
        self.gpu.wait_for(self.clock)

    def wait_event(self, event):
        _learn(self.clock, event.clock)

    wait_stream = wait_event


class Event:
    """It completes late: only when it is asked for the second time."""

    def __init__(self, gpu):
        self.gpu, self.clock, self.asked = gpu, {}, False

    def record(self, stream=None):
        self.clock, self.time = dict((stream or self.gpu.stream).clock), time.perf_counter()

    def query(self):
        complete, self.asked = self.asked, True
        if complete:
            _learn(self.gpu.host_clock, self.clock)
        return complete

    def synchronize(self):
        self.gpu.wait_for(self.clock)

    def elapsed_time(self, end):
        if any(tick > self.gpu.host_clock.get(stream, 0) for stream, tick in end.clock.items()):
            self.gpu.fault("an event was timed before it was complete")
        return 1e3 * (end.time - self.time)


class Nccl:
    """NCCL's rules on gloo: no tags, and a batch ends before the next begins. A wrong order times out."""

    _device_types = (torch.device("cuda"),)

    def __init__(self, gpu, gloo):
        self.gpu, self.gloo, self.stream, self.batch = gpu, gloo, Stream(gpu), None

    def _get_backend(self, device):
        return types.SimpleNamespace(name=lambda: "nccl")

    def _start_coalescing(self, device):
        self.batch = []

    def send(self, tensors, peer, tag):
        return self._add((tensors[0], peer, False))

    def recv(self, tensors, peer, tag):
        return self._add((tensors[0], peer, True))

    def allreduce(self, tensors):
        with _plainly():
            return self.gloo.allreduce(tensors)

    def shutdown(self):
        process_group.close_group(self.gloo)

    def _add(self, message):
        if self.batch is not None:
            return self.batch.append(message)
        self.batch = [message]
        return self._end_coalescing(CUDA)

    def _end_coalescing(self, device):
        gpu, batch, self.batch = self.gpu, self.batch, None
        if not gpu.in_main_thread:
            gpu.fault("a second thread called NCCL")
        if not all(_memory(tensor).on_gpu for tensor, _, _ in batch):
            gpu.fault("NCCL was given host memory")
        gpu.counts["NCCL batches"] += 1
        self.stream.wait_stream(gpu.stream)
        gpu.launch(self.stream, [(tensor, incoming) for tensor, _, incoming in batch])
        for tensor, _, _ in batch:
            _memory(tensor).recorded.add(self.stream)
        (done := Event(gpu)).record(self.stream)
        with _plainly():
            for work in [(self.gloo.recv if comes else self.gloo.send)([t], p, 0) for t, p, comes in batch]:
                work.wait()
        return types.SimpleNamespace(wait=lambda: gpu.stream.wait_event(done), is_completed=done.query)


@contextlib.contextmanager
def _plainly():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class _Operations(TorchDispatchMode):
    """Marks new memory, and puts each operation on the host or on a stream."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, kinds, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            result = operation(*args, **(kwargs or {}))
            if operation.namespace == "aten" and not operation.is_view:
                self._account(operation, args, kwargs or {}, result)
        return result

    def _account(self, operation, args, kwargs, result):
        gpu, name, formal = self.gpu, operation.overloadpacket.__name__, operation._schema.arguments
        given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
        used = [
            (tensor, bool(each.alias_info and each.alias_info.is_write))
            for each in formal
            for tensor in _tensors(given.get(each.name))
        ]
        known = [_memory(tensor) for tensor, _ in used]
        for tensor in _tensors(result):
            if (memory := _memory(tensor)) not in known:
                memory.on_gpu = getattr(gpu.thread, "allocates", any(each.on_gpu for each in known))
                memory.home = gpu.stream if memory.on_gpu else None
                used.append((tensor, True))
        if "empty" in name or name == "set_":
            return
        on_host = [tensor for tensor, _ in used if not _memory(tensor).on_gpu]
        if len(on_host) == len(used):
            for tensor, writes in used:
                gpu.access(tensor, writes, "the host")
        elif on_host and name in _COPIES:
            gpu.counts["uploads" if _memory(result).on_gpu else "downloads"] += 1
            gpu.launch(gpu.stream, used)
            if not (given.get("non_blocking") and _memory(on_host[0]).pinned):
                gpu.stream.synchronize()
        else:
            gpu.counts["copies on the GPU" if name in _COPIES else "kernels"] += 1
            gpu.launch(gpu.stream, [(tensor, writes) for tensor, writes in used if _memory(tensor).on_gpu])
            if name in _READS:
                gpu.stream.synchronize()


class _Placement(TorchFunctionMode):
    """Answers where a tensor lies, and turns a request for the GPU into marked host memory."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, kinds, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            field = getattr(function.__self__, "__name__", "")
            return answers[field] if field in answers and _memory(args[0]).on_gpu else function(*args)
        if name in ("device", "_parse_to"):
            return function(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        on_gpu, pinned = any(_memory(tensor).on_gpu for tensor in inputs), kwargs.pop("pin_memory", False)
        if name == "pin_memory":
            function, pinned = torch.clone, True
        elif name in ("to", "cpu", "cuda"):
            function, (on_gpu, args, kwargs) = torch.Tensor.to, _as_conversion(name, *args, **kwargs)
        elif name in ("numpy", "__array__") and on_gpu and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif name in ("numpy", "__array__", "tolist"):
            if on_gpu:
                self.gpu.stream.synchronize()
            self.gpu.access(args[0], False, "the host")
        elif kwargs.get("device") is not None:
            if on_gpu := torch.device(kwargs["device"]).type == "cuda":
                kwargs["device"] = "cpu"
        elif on_gpu and name not in _MAY_MIX and any(t.dim() and not _memory(t).on_gpu for t in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        with self.gpu.setting("allocates", on_gpu):
            result = function(*args, **kwargs)
        if name == "tensor" and on_gpu:
            _memory(result).on_gpu = True
            self.gpu.stream.synchronize()
        if pinned:
            _memory(result).pinned = True
        return result


def _as_conversion(name, tensor, *targets, device=None, dtype=None, copy=False, **options):
    was_on_gpu = _memory(tensor).on_gpu
    on_gpu, dtype = was_on_gpu if name == "to" else name == "cuda", dtype or tensor.dtype
    for target in (*targets, device):
        if isinstance(target, torch.Tensor):
            on_gpu, dtype = _memory(target).on_gpu, target.dtype
        elif isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str | torch.device):
            on_gpu = torch.device(target).type == "cuda"
    return on_gpu, (tensor, dtype), options | {"copy": copy or on_gpu != was_on_gpu}


def _triton(gpu, interprets):
    """Stand-ins that make each launch one kernel on the current stream. It wrote the tensors that changed."""
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    from decentsgd.algorithms.mean.kernels import cuda

    def run(kernel, *args, **options):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]
        if not all(_memory(tensor).on_gpu for tensor in tensors):
            gpu.fault("a Triton kernel was given host memory")
        writes = [False] * len(tensors)
        if interprets:
            with _plainly():
                before = [tensor.clone().view(torch.uint8) for tensor in tensors]
                InterpretedFunction(kernel.fn).run(*args, **options)
                writes = [not t.view(torch.uint8).equal(old) for t, old in zip(tensors, before, strict=True)]
        gpu.counts.update(["kernels", "Triton kernels"])
        gpu.launch(gpu.stream, list(zip(tensors, writes, strict=True)))

    def call(helper, *args, **options):
        return InterpretedFunction(helper.fn)(*args, **options)

    return {
        JITFunction: {"run": run, "__call__": call},
        cuda: {"usable": lambda: True},
        kernels: {"_load": functools.cache(kernels._load.__wrapped__)},
    }


def _without_triton():
    load = kernels._load
    return {kernels: {"_load": lambda device, dtype: None if device == "cuda" else load(device, dtype)}}


@contextlib.contextmanager
def pretending(identity="the one GPU", cuda_aware=False, triton=None):
    """Inside, this process has a GPU, in threads that start there too. It fails if faults are left.

    Ranks that give different identities have a GPU each. The mean runs in plain torch, unless `triton` is
    "interpret", which runs its kernels slowly, or "count", which launches them and computes nothing.
    """
    gpu, storage = Gpu(), torch.UntypedStorage
    run, start, connect = threading.Thread.run, MpiGroup.start, process_group.connect
    cut, clone, autocast = storage.__getitem__, storage.clone, torch.autocast
    sort, wrap = torch._C._group_tensors_by_device_and_dtype, DistributedDataParallel.__init__

    def run_with_gpu(thread):
        with _Placement(gpu), _Operations(gpu):
            run(thread)

    def start_checked(group, messages):
        transfers = start(group, messages)
        for transfer in (each for each in transfers if isinstance(each.message.memory, torch.Tensor)):
            memory, _, _, outgoing = transfer.message
            if _memory(memory).on_gpu and not cuda_aware:
                gpu.fault("a plain MPI was given a device pointer")
            gpu.access(memory, not outgoing, "MPI")
            gpu.messages.append((transfer, (*_extent(memory), not outgoing)))
        return transfers

    def connect_pretending(channel, backend, urgent=False):
        gloo = connect(channel, "gloo")
        return Nccl(gpu, gloo) if backend == "nccl" else gloo

    def cut_marked(whole, where):
        if isinstance(part := cut(whole, where), storage):
            vars(part).update(vars(whole))
        return part

    def clone_marked(original):
        with _plainly():
            copy = clone(original)
        copy.memory = Memory(vars(original).get("memory", Memory()).on_gpu)
        return copy

    def sort_by_place(lists, with_indices):
        groups = sort(lists, with_indices).items()
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups}

    def wrap_without_views(*args, **options):  # DDP's buckets are made in C++, and so lie on the host
        wrap(*args, **options | {"gradient_as_bucket_view": False})

    def nothing(*args, **kwargs):
        pass

    stand_ins = {
        torch.cuda: {
            "device_count": lambda: 1,
            "default_generators": (torch.default_generator,),
            "device": lambda device: contextlib.nullcontext(),
            "get_device_properties": lambda device: types.SimpleNamespace(uuid=identity),
            "Stream": lambda device=None, priority=0: Stream(gpu),
            "Event": lambda enable_timing=False: Event(gpu),
            "stream": lambda stream: gpu.setting("stream", stream),
            "get_allocator_backend": lambda: "native",
            "memory_snapshot": lambda: [{"device": 0, "segment_pool_id": pool} for pool in gpu.pools],
            "current_stream": lambda device=None: gpu.stream,
            **dict.fromkeys(("set_device", "manual_seed", "get_rng_state", "set_rng_state"), nothing),
        },
        torch: {"autocast": lambda device_type, **options: autocast("cpu", **options)},
        torch.Tensor: {"record_stream": lambda tensor, stream: _memory(tensor).recorded.add(stream)},
        torch._C: {"_group_tensors_by_device_and_dtype": sort_by_place},
        DistributedDataParallel: {"__init__": wrap_without_views},
        torch.distributed: {"is_nccl_available": lambda: True},
        storage: {"__getitem__": cut_marked, "clone": clone_marked},
        threading.Thread: {"run": run_with_gpu},
        devices: {"generator": lambda seed, device: torch.Generator().manual_seed(seed)},
        library: {"cuda_aware": lambda: cuda_aware},
        MpiGroup: {"start": start_checked},
        process_group: {"connect": connect_pretending},
        current_launch(): {"device": None},
        **(_triton(gpu, triton == "interpret") if triton else _without_triton()),
    }
    with pytest.MonkeyPatch.context() as patch, torch.backends.cudnn.flags(enabled=False):
        for owner, attributes in stand_ins.items():
            for name, value in attributes.items():
                patch.setattr(owner, name, value)
        with _Placement(gpu), _Operations(gpu):
            yield gpu
    assert not gpu.faults, Counter(gpu.faults)
