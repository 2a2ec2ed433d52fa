"""How far a run has come, and the figures of its evaluations."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from decentsgd.errors import InputError
from decentsgd.training.options.goals import Goal, logged_name
from decentsgd.training.options.resolved import Options
from decentsgd.training.tasks.base import Task

_TIMES = ("compute_s", "comm_s", "elapsed_s")


@dataclass
class Tally:
    """One rank's sums since the last evaluation. Its bytes are those that `Progress` has not yet taken."""

    examples: int = 0
    loss: float = 0.0
    sums: dict[str, float] = field(default_factory=dict)
    compute_s: float = 0.0
    comm_s: float = 0.0
    elapsed_s: float = 0.0
    bytes_sent: int = 0
    modelled_s: float | None = None
    #: For the modelled time: the step that began each exchange under way, and the seconds it has left.
    in_flight: list[tuple[int, float]] = field(default_factory=list)

    def take_costs(self, other: Tally) -> None:
        """Stand in for a rank that is gone, so that the run's time and bytes do not fall."""
        self.bytes_sent += other.bytes_sent
        self.compute_s, self.comm_s, self.elapsed_s = other.compute_s, other.comm_s, other.elapsed_s
        self.modelled_s = other.modelled_s


@dataclass(frozen=True)
class Report:
    """One rank's share of a line: its tally, the test sums of its own model, and its stage's disagreement."""

    replica: int
    tally: Tally
    own_sums: Mapping[str, float]
    disagreement: float
    unlogged: tuple[int, float]
    #: The share of a node of the graph that its replica stands for.
    weight: float


@dataclass
class Progress:
    """The position, and the lines of metrics.jsonl. Every rank keeps them, as any may have to write them.

    Steps are what counts. An epoch is a pass over each replica's shard, so its length follows the ranks.
    """

    step: int = 0
    epoch: int = 0
    step_in_epoch: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    own_history: list[dict[str, float]] = field(default_factory=list)
    #: The examples and the sum of their losses since the last line of steps.jsonl.
    unlogged: tuple[int, float] = (0, 0.0)
    #: As in `Manifest`.
    changes: list[dict[str, Any]] = field(default_factory=list)
    #: All ranks' bytes up to their last meeting, those of ranks that have since gone included.
    bytes_sent: int = 0

    def count_step(self, epoch_steps: int) -> None:
        self.step += 1
        self.epoch, self.step_in_epoch = divmod(
            self.epoch * epoch_steps + self.step_in_epoch + 1, epoch_steps
        )

    def count_examples(self, examples: int, loss: float, sums: Mapping[str, float]) -> None:
        self.tally.examples += examples
        self.tally.loss += loss * examples
        self.tally.sums = added([self.tally.sums, sums])
        self.unlogged = self.unlogged[0] + examples, self.unlogged[1] + loss * examples

    def position(self, epoch_steps: int) -> float:
        """The epochs done; a whole number at the end of one."""
        return self.epoch + self.step_in_epoch / epoch_steps if self.step_in_epoch else self.epoch

    def totals(self, reports: Mapping[int, Report]) -> dict[str, float]:
        """The figures that every log has: the disagreement now, and time and bytes since the start."""
        tallies = [report.tally for report in reports.values()]
        before = self.history[-1] if self.history else {}
        since = {
            "compute_s": fmean(tally.compute_s for tally in tallies),
            "comm_s": fmean(tally.comm_s for tally in tallies),
            "elapsed_s": max(tally.elapsed_s for tally in tallies),
        }
        if tallies[0].modelled_s is not None:
            since["modelled_s"] = tallies[0].modelled_s
        nodes = sum({report.replica: report.weight for report in reports.values()}.values())
        disagreement = sum(report.weight * report.disagreement for report in reports.values()) / nodes
        times = {name: before.get(name, 0) + since[name] for name in since}
        return {"disagreement": disagreement} | times | {"bytes_sent": self.bytes_sent}

    def step_line(self, reports: Mapping[int, Report]) -> dict[str, float]:
        """A line of steps.jsonl."""
        examples, loss = map(sum, zip(*(report.unlogged for report in reports.values()), strict=True))
        return {"step": self.step, "train_loss": loss / examples} | self.totals(reports)

    def lines(
        self,
        task: Task,
        reports: Mapping[int, Report],
        test: Mapping[str, float],
        size: int,
        epoch_steps: int,
    ) -> tuple[dict[str, Any], dict[int, dict[str, float]]]:
        """The job's line and each replica's, from the reports and the sums over `size` test examples."""
        everyone, stages = list(reports.values()), defaultdict(list)
        for report in everyone:
            stages[report.replica].append(report)
        line = (
            {"epoch": self.position(epoch_steps), "step": self.step, "ranks": len(reports)}
            | _training_figures(task, everyone)
            | means(task, "test", test, size)
            | means(task, "local_test", added(r.own_sums for r in everyone), len(stages) * size)
            | self.totals(reports)
        )
        return line, {
            replica: _training_figures(task, mates)
            | means(task, "test", added(r.own_sums for r in mates), size)
            for replica, mates in stages.items()
        }

    def add_line(self, line: dict[str, Any], own: dict[str, float]) -> None:
        self.history.append(line)
        self.own_history.append(own | {name: getattr(self.tally, name) for name in _TIMES})
        self.tally = Tally(in_flight=self.tally.in_flight)

    def has_reached(self, goal: Goal | None) -> bool:
        """Whether an evaluation at this very step has met the goal."""
        if goal is None or not self.history:
            return False
        return self.history[-1]["step"] == self.step and goal.met_by(self.history[-1])


def check_goal(options: Options, task: Task, metrics: Sequence[str]) -> None:
    """Refuse an --until whose metric this run will not log."""
    if options.until is None:
        return
    ones = dict.fromkeys(metrics, 1.0)
    tested = ones | ({"suboptimality": 1.0} if options.convex else {})
    logged = [
        *means(task, "test", tested, 1),
        *means(task, "local_test", tested, 1),
        *means(task, "train", ones | {"loss": 1.0}, 1),
        *("disagreement", "bytes_sent", "elapsed_s", *["modelled_s"] * options.models_time),
    ]
    if logged_name(options.until.metric, logged) not in logged:
        raise InputError(f"--until: this run logs no {options.until.metric}; use one of {', '.join(logged)}")


def absent_lines(count: int) -> list[dict[str, float]]:
    """A rank's own records for evaluations that came before it joined the run."""
    return [dict.fromkeys(("train_loss", "train_acc", "test_acc", *_TIMES), math.nan) for _ in range(count)]


def _training_figures(task: Task, reports: list[Report]) -> dict[str, float]:
    """Every stage counts the examples and the loss, but only the last one sees the output."""
    stages = len(reports) // _replicas(reports)
    sums = {name: stages * total for name, total in added(r.tally.sums for r in reports).items()}
    loss = {"loss": sum(report.tally.loss for report in reports)}
    if not (examples := sum(report.tally.examples for report in reports)):
        return {"train_loss": math.nan, "train_acc": math.nan}  # a parameter server
    return means(task, "train", loss | sums | loss, examples)


def means(task: Task, prefix: str, sums: Mapping[str, float], examples: float) -> dict[str, float]:
    values = {name: total / examples for name, total in sums.items()}
    return {key_of(prefix, name): value for name, value in {**values, **task.derived(values)}.items()}


def key_of(prefix: str, metric: str) -> str:
    """A metric's name in the logs. Suboptimality is not measured on a test set, and its name says none."""
    if metric == "suboptimality" and prefix.endswith("test"):
        return prefix.removesuffix("test") + metric
    return f"{prefix}_{metric}"


def added(sums: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total = Counter[str]()
    for each in sums:
        total.update(each)  # type: ignore[arg-type]
    return dict(total)


def _replicas(reports: Iterable[Report]) -> int:
    return len({report.replica for report in reports})
