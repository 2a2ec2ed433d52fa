"""The mean on a sparse graph: sums go up a spanning tree, and the step comes down it.

The root owns all tiles. Each rank adds what its children sent to its own movement, and rounds that sum anew
for its parent, with error feedback. The root's message is passed on unchanged, so all ranks decode the same.
"""

from collections import deque
from itertools import count

import networkx as nx
import torch
from torch import Tensor

from decentsgd.algorithms.mean.formats import Format, movement
from decentsgd.algorithms.mean.layout import Seat
from decentsgd.algorithms.mean.owner import outer_step
from decentsgd.algorithms.mean.parts import memory, message_bytes, trip
from decentsgd.algorithms.mean.tiles import deal
from decentsgd.algorithms.meeting import Meeting, Part
from decentsgd.codecs.packing import pack_bits, packed_bytes, unpack_bits


class Tree:
    """A spanning tree with few links at any rank, since each costs a message, that is not very deep."""

    def __init__(self, graph: nx.Graph) -> None:
        root = min(nx.center(graph, usebounds=True))
        deepest = max(4, 2 * nx.eccentricity(graph, root))
        for most in count(2):
            self._grow(graph, root, most)
            if len(self.children) == len(graph) and self.depth <= deepest:
                break

    def _grow(self, graph: nx.Graph, root: int, most: int) -> None:
        """Breadth first, with at most so many links at a rank. Ranks with few edges are taken first."""
        self.parent, self.children = dict[int, int](), {root: list[int]()}
        waiting = deque([(root, 0)])
        while waiting:
            rank, self.depth = waiting.popleft()
            free = sorted(
                graph[rank].keys() - self.children.keys(), key=lambda peer: (len(graph[peer]), peer)
            )
            for child in free[: most - (rank != root)]:
                self.parent[child], self.children[child] = rank, []
                self.children[rank].append(child)
                waiting.append((child, self.depth + 1))

    def bytes_by_rank(self, code: Format, tensors: tuple[Part, ...], ranks: int) -> list[int]:
        """What each rank sends in a turn."""
        (tiles,) = deal(tensors, 1)
        message = message_bytes(code, tiles) + 4 * len(tiles) + packed_bytes(ranks, 1)
        return [message * (len(self.children[rank]) + (rank in self.parent)) for rank in range(ranks)]

    def seat_in(self, everyone: Meeting, device: torch.device) -> Seat:
        return Seat(deal(tuple(everyone.tensors), 1), None if everyone.index in self.parent else 0, device)

    def take_turn(self, x: Tensor, everyone: Meeting, seat: Seat, code: Format, mu: float) -> None:
        theta, ranks, rank = everyone.state["theta"], everyone.size, everyone.index
        children, parent, on_ranks = self.children[rank], self.parent.get(rank), packed_bytes(ranks, 1)
        layout, tiles, kept = seat.all, seat.all.tiles, memory(everyone, seat)
        there, back = 2 * everyone.step, 2 * everyone.step + 1

        d, finite = movement(x, theta, layout)
        energy = layout.energies(d)
        spoilt = pack_bits(((torch.arange(ranks, device=x.device) == rank) & ~finite).byte(), 1)
        expected = dict.fromkeys(children, (tiles, energy.nbytes + on_ranks))
        heard, flags = trip(everyone, code, {}, spoilt, expected)
        for message, told in zip(heard, flags.view(-1, energy.nbytes + on_ranks), strict=True):
            code.add_(d, [message], layout, there, 1)
            energy += told[:-on_ranks].clone().view(torch.float32)
            spoilt |= told[-on_ranks:]

        if parent is None:
            old = kept["momentum"]
            kept["momentum"], agreed = outer_step(d.div_(ranks), energy / ranks, old, layout, ranks, mu)
            answer, left = code.encode(d, kept["owner_error"], layout, back)
            kept["owner_error"] = left.masked_fill_(layout.per_block(agreed), 0)
            flags = torch.cat([agreed.byte(), spoilt])
        else:
            before = layout.energies(d)
            sent, kept["error"] = code.encode(d, kept["error"], layout, there)
            code.add_(rounded := d.zero_(), sent, layout, there, 1)
            # Rounding shortens the sum, which must not look like disagreement.
            energy *= layout.energies(rounded) / (before + 1e-30)
            trip(everyone, code, {parent: sent[0]}, torch.cat([energy.view(torch.uint8), spoilt]), {})
            answer, flags = trip(everyone, code, {}, spoilt, {parent: (tiles, len(tiles) + on_ranks)})
        trip(everyone, code, dict.fromkeys(children, answer[0]), flags, {})

        for other, was_spoilt in enumerate(unpack_bits(flags[len(tiles) :], 1, ranks).bool()):
            everyone.report(other, ~was_spoilt)
        stays = flags[: len(tiles)].bool() | ~finite
        everyone.state.update(kept)
        code.land(x, theta, kept["error"], layout, back, answer, stays, everyone.as_change)
