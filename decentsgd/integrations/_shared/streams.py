"""Iterable data sets under accelerate. Each rank reads the stream and keeps its own batches."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

_UNKNOWN = 2**62


class _Counted(IterableDataset):
    """A stream that notes how many rows each of a loader's workers has found in it.

    It also keeps accelerate from dealing a Hugging Face stream out by files, which gives the ranks different
    numbers of steps.
    """

    def __init__(self, stream: Any, workers: int) -> None:
        self._stream = stream
        self.counts = torch.full([max(workers, 1)], _UNKNOWN).share_memory_()

    def __iter__(self) -> Iterator[Any]:
        count, worker = 0, get_worker_info()
        for row in self._stream:
            count += 1
            yield row
        self.counts[worker.id if worker else 0] = count

    def __len__(self) -> int:
        return len(self._stream)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stream, name)

    def batch_sizes(self, full: int) -> Iterator[int]:
        """The real rows in each batch. Ask for one only once it has been loaded. The workers take turns."""
        for start, worker in ((s, w) for s in itertools.count(0, full) for w in range(len(self.counts))):
            if (left := int(self.counts[worker]) - start) > 0:
                yield min(left, full)
            elif start >= self.counts.max():
                return


def shard_streams(accelerator: Any) -> None:
    """By default, rank 0 would read a stream and send each batch out. A loader gains `real_rows`."""
    plain_prepare = accelerator.prepare_data_loader
    accelerator.dataloader_config.dispatch_batches = False

    def prepare_data_loader(loader: Any, *args: Any, **kwargs: Any) -> Any:
        shards = accelerator.dispatch_batches is False and accelerator.num_processes > 1
        is_new = not getattr(loader, "_is_accelerate_prepared", False)
        if not (shards and is_new and isinstance(loader.dataset, IterableDataset)):
            return plain_prepare(loader, *args, **kwargs)
        stream, loader = _Counted(loader.dataset, loader.num_workers), copy.copy(loader)
        vars(loader)["dataset"] = stream  # a DataLoader refuses a plain assignment
        prepared = plain_prepare(loader, *args, **kwargs)
        if not loader.drop_last:
            ranks = 1 if accelerator.split_batches else accelerator.num_processes
            _follow_batches(prepared, stream, loader.batch_size * ranks)
        return prepared

    accelerator.prepare_data_loader = prepare_data_loader


def drop_padding(accelerator: Any) -> None:
    """Make `gather_for_metrics` leave out the rows that fill up a stream's last batch."""
    plain_gather = accelerator.gather_for_metrics

    def gather_for_metrics(*args: Any, **kwargs: Any) -> Any:
        loader = accelerator.gradient_state.active_dataloader
        if not hasattr(loader, "real_rows"):
            return plain_gather(*args, **kwargs)
        before = loader.end_of_dataloader, loader.remainder
        loader.end_of_dataloader, loader.remainder = True, loader.real_rows  # each worker has a last batch
        try:
            return plain_gather(*args, **kwargs)
        finally:
            loader.end_of_dataloader, loader.remainder = before

    accelerator.gather_for_metrics = gather_for_metrics


def _follow_batches(loader: Any, stream: _Counted, full: int) -> None:
    """Set `loader.real_rows` for each batch: the real rows over all ranks, or 0 if all are real."""
    plain_begin, plain_update = loader.begin, loader._update_state_dict
    sizes: Iterator[int] = iter(())

    def begin() -> None:
        nonlocal sizes
        stream.counts.fill_(_UNKNOWN)
        sizes = stream.batch_sizes(full)
        plain_begin()

    def update() -> None:  # accelerate calls it for each batch, and once more at the end
        if not loader.end_of_dataloader:
            loader.real_rows = next(sizes, full) % full
        plain_update()

    loader.begin, loader._update_state_dict = begin, update
