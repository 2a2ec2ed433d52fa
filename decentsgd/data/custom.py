"""A user's own data set, from a factory that returns (train, test) torch datasets."""

import operator
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from decentsgd.comm.environment import host_identity
from decentsgd.data.across_ranks import Gather, agreed
from decentsgd.data.on_demand import OnDemand, as_input, require_pairs, seeded
from decentsgd.data.samples import Data, Indices, Labels
from decentsgd.errors import InputError
from decentsgd.factories import call_factory

_SPOT_CHECKS = 32
_MOST_CLASSES = 1_000_000


def load_custom(name: str, root: Path, gather: Gather) -> Data:
    """Collective. The factory may download, so the first rank calls it, then each host's first, then all."""
    me = host_identity(), uuid.uuid4().hex
    everybody = [who for _, who in sorted(gather(me).items())]
    first_on_my_host = next(who for who in everybody if who[0] == me[0])
    my_turn = 0 if me == everybody[0] else 1 if me == first_on_my_host else 2
    for _ in range(my_turn):
        agreed(lambda: None, gather)
    data = agreed(lambda: _build(name, root), gather)
    for _ in range(my_turn, 2):
        agreed(lambda: None, gather)
    return data


def _build(name: str, root: Path) -> Data:
    # One seed on all ranks, so that a random_split or generated data comes out the same everywhere.
    with seeded(0):
        parts = call_factory(name, {"root": str(root), "data_root": str(root)})
        if not isinstance(parts, tuple | list) or len(parts) != 2:
            raise InputError(f"{name} returned {type(parts).__name__}, not a pair (train, test) of datasets")
        train, test = parts
        shape = _input_shape(f"the training set of {name}", train)
        if (test_shape := _input_shape(f"the test set of {name}", test)) != shape:
            raise InputError(
                f"{name} has training inputs of shape {shape} but test inputs of shape {test_shape}; "
                "give both sets one shape"
            )
        train_labels, train_listed = _labels(f"the training set of {name}", train)
        test_labels, test_listed = _labels(f"the test set of {name}", test)
    classes = int(max(train_labels.max(), test_labels.max())) + 1
    parts = (
        OnDemand(train, train_labels, verify=train_listed),
        OnDemand(test, test_labels, verify=test_listed),
    )
    notes = []
    if len(unseen := np.setdiff1d(np.arange(classes), train_labels)):
        notes.append(
            f"the labels of {name} run to {classes - 1}, but no training sample has {len(unseen):,} of those "
            f"{classes:,} classes, such as {unseen[0]}"
        )
    (train_whole, train_indices), (test_whole, test_indices) = _origin(train), _origin(test)
    if train_whole is test_whole and (shared := np.isin(test_indices, train_indices).sum()):
        notes.append(
            f"the test accuracy is too high: the training set of {name} includes {shared:,} of the "
            f"{len(test):,} test samples"
        )
    return Data(name, shape, classes, *parts, name, tuple(notes))


def _origin(dataset: Any) -> tuple[Any, Indices]:
    """The dataset under any Subsets, and which of its samples are taken."""
    if not isinstance(dataset, Subset):
        return dataset, np.arange(len(dataset))
    whole, indices = _origin(dataset.dataset)
    return whole, indices[np.asarray(dataset.indices, np.int64)]


def _input_shape(what: str, dataset: Any) -> tuple[int, ...]:
    require_pairs(dataset, what)
    sample = dataset[0]
    try:
        return tuple(as_input(sample[0]).shape)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"{what} has inputs of type {type(sample[0]).__name__}; make them tensors, for instance with "
            "torchvision's ToTensor"
        ) from None


def _labels(what: str, dataset: Any) -> tuple[Labels, bool]:
    """The labels, and whether they come from the dataset's own list.

    Reading every sample is slow for images on disk, so a list is taken if it passes a spot check.
    """

    def checked(index: int, label: int) -> int:
        if not 0 <= label < _MOST_CLASSES:
            raise InputError(
                f"sample {index} of {what} has the label {label}; number the classes from 0, without gaps "
                f"and below {_MOST_CLASSES:,}, and leave out samples that have none"
            )
        return label

    def read(index: int) -> int:
        label = dataset[index][1]
        try:
            return checked(index, operator.index(label))
        except TypeError:
            raise InputError(
                f"sample {index} of {what} has the label {label!r}; labels are integers"
            ) from None

    spots = np.random.default_rng(0).permutation(len(dataset))[:_SPOT_CHECKS].tolist()
    seen = [read(index) for index in spots]
    labels = _listed_labels(dataset)
    if labels is None or labels[spots].tolist() != seen:
        return np.array([read(index) for index in range(len(dataset))], np.int64), False
    for index in (int(labels.argmin()), int(labels.argmax())):
        checked(index, labels[index])
    return labels, True


def _listed_labels(dataset: Any) -> Labels | None:
    if isinstance(dataset, Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else whole[np.asarray(dataset.indices, np.int64)]
    if isinstance(dataset, ConcatDataset):
        parts = [labels for part in dataset.datasets if (labels := _listed_labels(part)) is not None]
        return np.concatenate(parts) if len(parts) == len(dataset.datasets) else None
    if getattr(dataset, "target_transform", None) is not None:
        return None
    listed = np.asarray(
        dataset.tensors[-1] if isinstance(dataset, TensorDataset) else getattr(dataset, "targets", ())
    )
    return listed.astype(np.int64) if listed.shape == (len(dataset),) and listed.dtype.kind in "iu" else None
