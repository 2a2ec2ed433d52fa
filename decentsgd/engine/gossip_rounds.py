"""Gossip: the schedule says who talks to whom in a step, and the rule is run once for each round."""

from collections import Counter, deque
from collections.abc import Sequence

import torch
from torch import Tensor

from decentsgd.algorithms import Neighbours, Step
from decentsgd.comm import devices
from decentsgd.comm.worker import Worker
from decentsgd.engine.exchange import Exchange, Rounds
from decentsgd.engine.layout import Slot
from decentsgd.engine.nodes import Nodes
from decentsgd.engine.plan import Plan
from decentsgd.engine.slices import Slice
from decentsgd.engine.topology import Topology
from decentsgd.exchange.links import Links
from decentsgd.exchange.mixer import Mixer
from decentsgd.exchange.wires import build_wire


class GossipRounds(Exchange):
    topology: Topology

    def __init__(self, plan: Plan, nodes: Nodes, topology: Topology) -> None:
        self._plan, self._nodes, self.topology = plan, nodes, topology
        wire, in_place = build_wire(plan.wire), not plan.overlap and nodes.place() is None
        self._mixer = Mixer(nodes.channel, wire, plan.piece_bytes, in_place)
        self.rule, self.checks = plan.wrapped_rule(), self._mixer.checks
        self.choice, self.trips, self.turns = plan.choice, wire.trips, plan.turns

    def allocate(self, numel: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        return self._mixer.allocate(numel, dtype, device)

    def prepare(self, slots: Sequence[Slot], buffers: Sequence[Tensor]) -> list[Slice]:
        self._mixer.prepare(buffers)
        self.route, slices = self._mixer.route, self._plan.slices(slots)
        self._leads = {part.lead for part in slices}
        return slices

    def worker(self) -> Worker:
        return self._mixer.worker()

    def talks(self, t: int) -> bool:
        return any(self.topology.schedule.rounds_at(t + lead) for lead in self._leads)

    def rounds(self, part: Slice, t: int) -> list[Links]:
        plan, carriers = self._plan, self._nodes.carriers(part.stripe)
        return [
            self.topology.links(round_, t, (plan.seed, t, number, part.index), plan.relaxation, carriers)
            for number, round_ in enumerate(self.topology.schedule.rounds_at(t + part.lead))
        ]

    def peers(self, part: Slice, rounds: Rounds) -> tuple[int, ...]:
        return tuple(peer for links in rounds for peer in links.weights)

    def reach(self, part: Slice, rounds: Rounds) -> float:
        """For ranks that have strayed independently, each as far as the others."""
        size = len(self._nodes.carriers(part.stripe) or self._nodes.channel.members)
        shares = Counter[int]()
        for links in rounds:
            stays = 1 - sum(links.weights.values())
            shares = Counter({peer: stays * share for peer, share in shares.items()})
            shares.update(links.weights)
        squares = sum(shares.values()) ** 2 + sum(share**2 for share in shares.values())
        return self._plan.rule._share_of_mixing(part.sizes) ** 2 * squares * size / max(1, size - 1)

    def run(self, x: Tensor, part: Slice, rounds: Rounds, step: Step, loss: float | None) -> int:
        channel, mixer, before = self._nodes.channel, self._mixer, self._mixer.bytes_sent
        size = len(self._nodes.carriers(part.stripe) or channel.members)
        devices.used_here(part.state)
        for links in rounds:
            self.rule.update(x, Neighbours(channel.rank, links, x, loss, part.state, part.sizes, mixer, size))
        return mixer.bytes_sent - before

    def has_shortcut(self, rounds: Rounds) -> bool:
        """One round of the plain weighted average. A subclass's own `update` does not inherit the mark."""
        plain = getattr(self.rule.update, "only_mixes", False) and not self.rule._has_own("after_rounds")
        return plain and len(rounds) == 1

    def run_to_change(self, x: Tensor, part: Slice, rounds: Rounds, step: Step) -> int:
        before, (links,) = self._mixer.bytes_sent, rounds
        links = links._replace(key=(*links.key, 0))  # as in a round's first `mix_`
        deque(self._mixer.stream(x, links, change=True), maxlen=0)
        return self._mixer.bytes_sent - before

    def set_members(self, members: Sequence[int]) -> None:
        self.topology.replan()  # which also finds any rank that has died since
        self.rule = self._plan.fitted_to(self.topology.schedule).wrapped_rule()

    def close(self) -> None:
        self._mixer.close()
