"""What an exchange has noticed about the numbers. It may run in a thread, so it notes and does not raise."""

import torch
from torch import Tensor

from decentsgd.comm.devices import LateReads

_SAMPLE_EVERY = 256  # steps that mix; before the first such, each power of two is sampled


class Checks:
    def __init__(self) -> None:
        #: The ranks whose values were not finite, each with the step. Those values were left out.
        self.not_finite: dict[int, int] = {}
        #: Whether a narrow wire's rounding has outweighed the disagreement in two samples in a row.
        self.at_rounding_floor = False
        self._step: int | None = None
        self._steps = 0
        self._energies: Tensor | None = None  # of the rounding and of the difference, in this step
        self._was_at_floor = False
        self._masks: list[tuple[int, Tensor]] = []
        self._late = LateReads()
        #: Take in what has come from a GPU by now, or with `wait` all that is on its way.
        self.update = self._late.deliver

    def refuse(self, rank: int, step: int) -> None:
        self.not_finite.setdefault(rank, step)

    def note_finite(self, rank: int, finite: Tensor) -> Tensor:
        """Keep a mask of that rank's values for `start_reading`, and return it."""
        self._masks.append((rank, finite))
        return finite

    def start_reading(self, step: int) -> None:
        """Start reading the masks, all in one copy. A later `update` refuses the ranks that they show."""
        if not self._masks:
            return
        (ranks, masks), self._masks = zip(*self._masks, strict=True), []

        def judge(answers: list[bool]) -> None:
            for rank, finite in zip(ranks, answers, strict=True):
                if not finite:
                    self.refuse(rank, step)

        self._late.add(torch.stack(masks), judge)

    def samples(self, step: int) -> bool:
        """Whether this step's pieces should be given to `weigh`."""
        if step != self._step:
            if self._energies is not None and self._energies.is_cpu:
                self._compare(self._energies.tolist())
            elif self._energies is not None:
                self._late.add(self._energies, self._compare)
            self._step, self._steps, self._energies = step, self._steps + 1, None
        due = self._steps.bit_count() == 1 or self._steps % _SAMPLE_EVERY == 0
        return due and self._steps > 1 and not self.at_rounding_floor

    def weigh(self, rounding: Tensor, difference: Tensor) -> None:
        """Count one piece's own rounding error, and its rounded difference from a neighbour."""
        energies = torch.stack([torch.dot(rounding, rounding), torch.dot(difference, difference)]).double()
        self._energies = energies if self._energies is None else self._energies.to(energies.device) + energies

    def _compare(self, energies: list[float]) -> None:
        rounding, difference = energies
        if rounding:
            at_floor = 0 < difference < 4 * rounding  # two roundings add twice one's energy to the difference
            self.at_rounding_floor |= at_floor and self._was_at_floor
            self._was_at_floor = at_floor
