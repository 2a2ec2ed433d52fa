"""AsyncGossip, with what the training loop needs in order to know when the ranks should meet."""

from __future__ import annotations

from decentsgd.asynchronous.gossip import AsyncGossip


class CountedGossip(AsyncGossip):
    @property
    def awaited(self) -> bool:
        """Whether another rank has begun a collective call."""
        return bool(self._threads.waiting)

    @property
    def steps_by_rank(self) -> list[int]:
        """Exact, and equal on all ranks, from a collective call until any rank's next step."""
        return self._threads.steps.tolist()

    def count_from(self, step: int) -> None:
        """Credit each rank with the steps that other ranks took before. Collective, and before any step."""
        self._meet("count_from()")
        self._set_steps(step, "at start-up")
