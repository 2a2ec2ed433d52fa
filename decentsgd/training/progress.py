"""How far a run has come, and the figures of its epochs."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any


@dataclass
class Tally:
    """One rank's sums over the epoch in progress."""

    examples: int = 0
    loss: float = 0.0
    correct: int = 0
    compute_s: float = 0.0
    comm_s: float = 0.0
    elapsed_s: float = 0.0
    bytes_sent: int = 0


@dataclass(frozen=True)
class Scores:
    """One rank's evaluation: its right answers with its own model, and its stage's disagreement."""

    replica: int
    own_correct: int
    disagreement: float


@dataclass
class Progress:
    """The position, and the lines of metrics.jsonl. Every rank keeps them, as any may have to write them."""

    epoch: int = 0
    step_in_epoch: int = 0
    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    own_history: list[dict[str, float]] = field(default_factory=list)

    def close_epoch(
        self, rank: int, reports: dict[int, tuple[Tally, Scores]], test_correct: int, test_size: int
    ) -> None:
        """Turn all ranks' reports into the job's line and this rank's own, and start the next epoch."""
        tallies = [tally for tally, _ in reports.values()]
        scores = [score for _, score in reports.values()]
        replicas = len({score.replica for score in scores})
        stages = len(reports) // replicas
        before = self.history[-1] if self.history else {}
        this_epoch = {
            "compute_s": fmean(tally.compute_s for tally in tallies),
            "comm_s": fmean(tally.comm_s for tally in tallies),
            "elapsed_s": max(tally.elapsed_s for tally in tallies),
            "bytes_sent": sum(tally.bytes_sent for tally in tallies),
        }
        self.epoch += 1
        self.history.append(
            {
                "epoch": self.epoch,
                "step": self.step,
                "ranks": len(reports),
                **_training_figures(tallies, stages),
                "test_acc": 100 * test_correct / test_size,
                "local_test_acc": 100 * sum(score.own_correct for score in scores) / (replicas * test_size),
                "disagreement": sum(score.disagreement for score in scores) / replicas,
                **{name: before.get(name, 0) + value for name, value in this_epoch.items()},
            }
        )
        mates = [report for report in reports.values() if report[1].replica == reports[rank][1].replica]
        self.own_history.append(
            {
                **_training_figures([tally for tally, _ in mates], stages),
                "test_acc": 100 * sum(score.own_correct for _, score in mates) / test_size,
                **{name: getattr(self.tally, name) for name in ("compute_s", "comm_s", "elapsed_s")},
            }
        )
        self.step_in_epoch, self.tally = 0, Tally()


def _training_figures(tallies: list[Tally], stages: int) -> dict[str, float]:
    """Every stage counts the examples and the loss, but only the last one sees the answers."""
    examples = sum(tally.examples for tally in tallies) or float("nan")
    return {
        "train_loss": sum(tally.loss for tally in tallies) / examples,
        "train_acc": 100 * stages * sum(tally.correct for tally in tallies) / examples,
    }


def absent_epochs(epochs: int) -> Iterable[dict[str, float]]:
    """A rank's own records for epochs that ended before it joined the run."""
    names = ("train_loss", "train_acc", "test_acc", "compute_s", "comm_s", "elapsed_s")
    return [dict.fromkeys(names, float("nan")) for _ in range(epochs)]
