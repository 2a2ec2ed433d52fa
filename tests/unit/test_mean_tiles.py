import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import dense_mean as dense
from decentsgd.algorithms.mean.owner import even
from decentsgd.algorithms.mean.tiles import SHORT_SIDE, blocks_in, deal, slice_starts, slices_of
from decentsgd.algorithms.meeting import Part

PERCEPTRON = [(128, 784), (128, 1), (10, 128), (10, 1)]
GPT2_LAYER = [(768, 2304), (768, 768), (768, 3072), (3072, 768), (2304, 1), (3072, 1), *[(768, 1)] * 6]
SIDES = st.sampled_from([1, 2, 16, 17, 31, 64, 257, 1000])


def parts(shapes, embeddings=0):
    found, offset = [], 0
    for index, (rows, columns) in enumerate(shapes):
        found.append(Part(str(index), offset, rows, columns, torch.float32, index < embeddings))
        offset += rows * columns
    return tuple(found)


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(SIDES, SIDES), min_size=1, max_size=4), st.integers(2, 130), st.integers(0, 9))
def test_every_value_has_one_owner(shapes, owners, count):
    tensors = parts(shapes, embeddings=count % 2)
    seen, starts = torch.zeros(sum(part.size for part in tensors)), slice_starts(tensors, count)
    for start, piece in zip(starts, slices_of(tensors, starts), strict=True):
        dealt = deal(piece, owners)
        assert 0 < len(dealt) <= owners
        for tile in (tile for tiles in dealt for tile in tiles):
            assert tile.blocks
            tile.of(seen[start:]).add_(1)
    assert (seen == 1).all()


@pytest.mark.parametrize("owners", [2, 3, 7, 8, 31, 32])
@pytest.mark.parametrize("shapes", [PERCEPTRON, GPT2_LAYER])
def test_no_owner_has_much_more_than_its_share(shapes, owners):
    loads = [blocks_in(tiles) for tiles in deal(parts(shapes), owners)]
    assert max(loads) <= 1.08 * sum(loads) / owners + 1


def test_tables_and_thin_matrices_are_not_evened_and_slices_divide_no_other_matrix():
    tensors = parts([(1000, 64), (64, 64), (16, 4000)], embeddings=1)
    evened = torch.zeros(1000 * 64 + 64 * 64 + 16 * 4000)
    for tile in (tile for tiles in deal(tensors, 4) for tile in tiles if tile.evened):
        tile.of(evened).fill_(1)
    assert evened.sum() == tensors[1].of(evened).sum() == 64 * 64
    assert slice_starts(tensors, 4) == [0, 516 * 64, 64000, 64000 + 4096 + 8 * 4000]


@pytest.mark.parametrize("shape", [(768, 3072), (3072, 768), (129, 129), (4096, 16384), (100_000, 130)])
def test_no_evened_tile_has_a_short_side_that_the_gpus_kernel_cannot_hold(shape):
    assert max(min(tile.shape) for tiles in deal(parts([shape]), 2) for tile in tiles) <= SHORT_SIDE


@pytest.mark.parametrize("shape", [(20, 30), (20, 200), (200, 20)])
@pytest.mark.parametrize("rank", [1, 20])
def test_evening_does_to_the_singular_values_what_the_polynomial_does(shape, rank):
    random = np.random.default_rng(0)
    matrix = dense.unit(random.normal(size=(shape[0], rank)) @ random.normal(size=(rank, shape[1])))
    dense.assert_near(even(torch.tensor(matrix).float()[None])[0].numpy(), dense.evened(matrix), 2e-3)
