"""Who owns which values. An owner hears all ranks and answers all, so each must own about as much.

A large matrix is cut into tiles that take every k-th row or column. Such a tile is a sample of the whole
matrix, and evening it works nearly as well as evening the whole, which a block of neighbours does not.
Vectors, thin matrices and embedding tables are never evened, so they are cut anywhere to fill the gaps.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, pairwise, product
from typing import NamedTuple

from torch import Tensor

from decentsgd.algorithms.meeting import Part
from decentsgd.codecs.hadamard import BLOCK

_THIN = 16  # a matrix with a side of at most this is treated as a vector
SHORT_SIDE = 128  # of an evened tile, at most. The work for each value grows with it
_LARGEST = 2**20  # values in an evened tile
_LONGEST = 2**18  # values in any other tile
_AMPLE = 2**14  # values. Smaller tiles even worse, so an owner gets at most three of those
_UNEVEN = 1.06  # the busiest owner's load, over the mean load, that is not worth smaller tiles


class Tile(NamedTuple):
    """A strided matrix in a flat tensor."""

    evened: bool
    shape: tuple[int, int]
    strides: tuple[int, int]
    offset: int

    @property
    def blocks(self) -> int:
        return -(-math.prod(self.shape) // BLOCK)

    def of(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)


#: The tiles of rank 0, 1, ... A small slice leaves the last ranks out. Tiles of one shape are neighbours.
Deal = tuple[tuple[Tile, ...], ...]


def is_evened(part: Part) -> bool:
    return not part.is_embedding and min(part.rows, part.columns) > _THIN


def blocks_in(tiles: Sequence[Tile]) -> int:
    return sum(tile.blocks for tile in tiles)


@lru_cache(maxsize=256)
def deal(tensors: tuple[Part, ...], owners: int) -> Deal:
    """The largest tiles that load the owners evenly."""
    share, tried = sum(part.size for part in tensors) / owners, []
    for pieces in range(1, 1 + min(max(3, int(min(share, _LARGEST) // _AMPLE)), 16)):
        dealt = _deal(tensors, owners, max(min(share, _LARGEST) / pieces, 2 * BLOCK))
        loads = [blocks_in(tiles) for tiles in dealt]
        if max(loads) <= math.ceil(_UNEVEN * sum(loads) / owners):
            return dealt
        tried.append((max(loads), pieces, dealt))
    return min(tried)[2]


def _deal(tensors: Sequence[Part], owners: int, most: float) -> Deal:
    dealt: list[list[Tile]] = [[] for _ in range(owners)]
    loads = [(0, owner) for owner in range(owners)]
    matrices = chain.from_iterable(_cut(part, most) for part in tensors if is_evened(part))
    for tile in sorted(matrices, key=lambda tile: -tile.blocks):
        load, owner = loads[0]
        dealt[owner].append(tile)
        heapq.heapreplace(loads, (load + tile.blocks, owner))

    runs = [part for part in tensors if not is_evened(part)]
    total = sum(load for load, _ in loads) + sum(-(-part.size // BLOCK) for part in runs)
    level = -(-total // owners)
    for part in runs:
        start, stop = part.offset, part.offset + part.size
        while start < stop:
            load, owner = loads[0]
            tile = Tile(False, (1, min(stop - start, (level - load) * BLOCK, _LONGEST)), (1, 1), start)
            dealt[owner].append(tile)
            heapq.heapreplace(loads, (load + tile.blocks, owner))
            start += tile.shape[1]
    return tuple(tuple(sorted(tiles)) for tiles in dealt if tiles)


def _cut(part: Part, most: float) -> Iterator[Tile]:
    """Tiles of about `most` values, as square as they can be, or else of whole rows if they can be."""
    count = math.ceil(part.size / most)
    grids = [(down, count // down) for down in range(1, count + 1) if count % down <= count // 10]
    down, across = max(grids, key=lambda grid: min(part.rows / grid[0], part.columns / grid[1]))
    if min(part.rows / down, part.columns / across) > SHORT_SIDE:
        down = math.ceil(part.rows / SHORT_SIDE)
        across = math.ceil(count / down)
    for row, column in product(range(down), range(across)):
        shape = len(range(row, part.rows, down)), len(range(column, part.columns, across))
        yield Tile(True, shape, (down * part.columns, across), part.offset + row * part.columns + column)


def slice_starts(tensors: Sequence[Part], count: int) -> list[int]:
    """Where at most `count` slices of about equal length begin. No evened matrix is divided."""
    total, starts = sum(part.size for part in tensors), {0}
    for wanted in (total * k // count for k in range(1, count)):
        part = next(part for part in tensors if part.offset + part.size > wanted)
        unit = part.size if is_evened(part) else part.columns
        starts.add(part.offset + round((wanted - part.offset) / unit) * unit)
    return sorted(starts - {total})


def slices_of(tensors: Sequence[Part], starts: Sequence[int]) -> Iterator[tuple[Part, ...]]:
    """The parts of each slice, for starts that lie between rows."""
    for start, stop in pairwise([*starts, sum(part.size for part in tensors)]):
        spans = ((part, max(start, part.offset), min(stop, part.offset + part.size)) for part in tensors)
        yield tuple(p._replace(offset=a - start, rows=(b - a) // p.columns) for p, a, b in spans if a < b)
