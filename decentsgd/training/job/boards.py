"""Figures by step, for TensorBoard and for Weights & Biases. Only the rank that writes the logs calls it."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from decentsgd.errors import InputError
from decentsgd.training.options.resolved import Options


class Boards:
    """A rank opens a board when it first needs it, since it may have taken over from one that died."""

    def __init__(self, options: Options, folder: Path) -> None:
        self._options, self._folder = options, folder
        self._tensorboard: Any = None
        self._wandb: Any = None

    def open(self) -> None:
        """Raises InputError if Weights & Biases will not have the run."""
        if self._options.wandb is None or self._wandb is not None:
            return
        import wandb

        earlier = sorted(path.name.partition("run-")[2] for path in self._folder.glob("wandb/*run-*"))
        try:
            self._wandb = wandb.init(
                project=self._options.wandb,
                name=self._folder.resolve().name,
                id=earlier[-1].partition("-")[2] if earlier and self._options.resume else None,  # TIME-ID
                resume="allow",
                dir=self._folder,
                config=self._options.record(),
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            raise InputError(
                f"--wandb: {str(error).rstrip('.')}; run `wandb login`, or set WANDB_MODE=offline"
            ) from None
        self._wandb.define_metric("*", step_metric="step")  # its own counter cannot go back after a resume

    def log(self, step: int, ranks: Mapping[str, float]) -> None:
        """The ranks' figures. The run folder writes the job's own to TensorBoard."""
        if self._options.tensorboard:
            if self._tensorboard is None:
                from torch.utils.tensorboard import SummaryWriter

                self._tensorboard = SummaryWriter(str(self._folder / "tensorboard/ranks"), purge_step=step)
            for name, value in ranks.items():
                self._tensorboard.add_scalar(name, value, step)
            self._tensorboard.flush()
        self.log_line({"step": step, **ranks})

    def log_line(self, line: Mapping[str, float]) -> None:
        """A line of metrics.jsonl or steps.jsonl, for Weights & Biases."""
        self.open()
        if self._wandb is not None:
            self._wandb.log(dict(line))

    def close(self) -> None:
        if self._tensorboard is not None:
            self._tensorboard.close()
        if self._wandb is not None:
            self._wandb.finish()
