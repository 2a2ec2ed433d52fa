"""A meeting works on blocks of 256 values that hold the tiles end to end, each padded to whole blocks."""

from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, chain

import torch
from torch import Tensor

from decentsgd.algorithms.mean.tiles import Deal, blocks_in
from decentsgd.codecs.hadamard import BLOCK
from decentsgd.comm import devices


class Layout:
    """Where some owners' tiles lie in the blocks. Its tables go to the device once, so keep it."""

    def __init__(self, deal: Deal, device: torch.device) -> None:
        self.deal, self.tiles, self.device = deal, tuple(chain(*deal)), device
        self.blocks_by_owner = [blocks_in(tiles) for tiles in deal]
        *self._starts, self.blocks = accumulate((tile.blocks for tile in self.tiles), initial=0)

    def matrices(self, blocks: Tensor) -> Iterator[Tensor]:
        """Each tile's matrix in the blocks."""
        for tile, start in zip(self.tiles, self._starts, strict=True):
            yield blocks[start:].as_strided(tile.shape, (tile.shape[1], 1))

    def per_tile(self, values: Tensor) -> Tensor:
        """For a value of each block, each tile's sum. Unlike `index_add_`, it adds in a fixed order."""
        return torch.segment_reduce(values, "sum", lengths=self._lengths, unsafe=True)

    def energies(self, blocks: Tensor) -> Tensor:
        """Each tile's squared norm."""
        return self.per_tile(blocks.norm(dim=1).square())

    def per_block(self, values: Tensor) -> Tensor:
        """A value for each tile, as a column with a value for each block."""
        return values.index_select(0, self.tile_of_block)[:, None]

    def empty(self, dtype: torch.dtype) -> Tensor:
        return torch.empty((self.blocks, BLOCK), dtype=dtype, device=self.device)

    @cached_property
    def table(self) -> Tensor:
        """For the kernels, a row a tile: its first block, shape, strides and offset, and if it is evened."""
        rows = [
            [start, *tile.shape, *tile.strides, tile.offset, tile.evened]
            for tile, start in zip(self.tiles, self._starts, strict=True)
        ]
        return devices.upload(torch.tensor(rows, device="cpu"), self.device)

    @cached_property
    def tile_of_block(self) -> Tensor:
        return torch.repeat_interleave(self._lengths, output_size=self.blocks).int()

    @cached_property
    def _lengths(self) -> Tensor:
        return devices.upload(torch.tensor([tile.blocks for tile in self.tiles], device="cpu"), self.device)


class Seat:
    """What one rank of a meeting works on: all tiles of the slice, and those that it owns."""

    def __init__(self, deal: Deal, owner: int | None, device: torch.device) -> None:
        self.all = Layout(deal, device)
        self.own = Layout(() if owner is None else deal[owner : owner + 1], device)
