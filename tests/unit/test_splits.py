import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decentsgd import data
from decentsgd.errors import InputError

BALANCED = np.arange(10_000) % 10
KINDS = ["iid", "major", "dirichlet:0.1", "dirichlet:1e-300", "dirichlet:1e300"]


def histograms(labels, kind, ranks, seed=0):
    shards = data.split(labels, kind, ranks, seed)
    return np.array([np.bincount(labels[shard], minlength=labels.max() + 1) for shard in shards])


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("kind", KINDS)
@settings(deadline=None, max_examples=30, derandomize=True, database=None)
@given(
    counts=st.lists(st.integers(0, 300), min_size=1, max_size=12),
    ranks=st.integers(1, 40),
    seed=st.integers(0),
)
def test_shards_are_equal_disjoint_and_waste_less_than_a_sample_a_rank(kind, counts, ranks, seed):
    labels = np.repeat(np.arange(len(counts) + 1), [ranks, *counts])
    shards = data.split(labels, kind, ranks, seed)
    assert [len(shard) for shard in shards] == [len(labels) // ranks] * ranks
    used = np.concatenate(shards)
    assert len(set(used) & set(range(len(labels)))) == len(used)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_the_seed_alone_decides(kind):
    first, again, other = (data.split(BALANCED, kind, 8, seed) for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert set(first[0]) != set(other[0])


def test_iid_mixes_sorted_labels_between_and_within_shards():
    labels = np.sort(BALANCED)
    assert np.abs(histograms(labels, "iid", 4) - 250).max() < 60
    assert len(set(labels[data.split(labels, "iid", 4, 0)[0][:100]])) == 10


def test_major_gives_ranks_in_turn_two_fifths_of_their_classes():
    held = histograms(BALANCED, "major", 8)
    majors = [(0, 1), (2, 3), (4, 5), (6, 7), (8, 9), (0, 1), (2, 3), (4, 5)]
    assert [tuple(np.flatnonzero(row >= 400)) for row in held] == majors
    # A rank's other 450 samples come from a pool of 3,600, of which a class taken twice has 200.
    assert held[[0, 5], 0].mean() == pytest.approx(400 + 450 * 200 / 3600, abs=12)


def test_a_major_class_is_given_while_it_lasts():
    labels = np.repeat([0, 1], [100, 9900])
    assert histograms(labels, "major", 8)[:, 0].tolist() == [40, 0, 40, 0, 20, 0, 0, 0]


@pytest.mark.parametrize("alpha", [0.1, 1, 100])
def test_dirichlet_is_as_skewed_as_its_distribution(alpha):
    """In a Dirichlet mix of K classes, two samples share one with chance (alpha + 1)/(K alpha + 1)."""
    mixes = np.vstack([histograms(BALANCED, f"dirichlet:{alpha}", 50, seed) for seed in range(5)]) / 200
    assert (mixes**2).sum(axis=1).mean() == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.08)


@pytest.mark.parametrize(
    "kind", ["IID", "major:2", "dirichlet", "dirichlet:0", "dirichlet:nan", "dirichlet:x"]
)
def test_a_bad_split_is_named(kind):
    with pytest.raises(InputError, match=f"'{kind}'.*dirichlet:"):
        data.check_split(kind)


def test_more_ranks_than_samples():
    with pytest.raises(InputError, match="3 training samples between 4 ranks"):
        data.split([0, 1, 2], "iid", 4, 0)
