"""Binds a model, a schedule, an update rule and a transport."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias

import networkx as nx
import torch
from torch import Tensor, nn

from decentsgd import averaging
from decentsgd.algorithms import Algorithm
from decentsgd.binding import saving
from decentsgd.binding.agreement import describe_model, require_same
from decentsgd.binding.engine import Engine
from decentsgd.binding.overlap import require_threads
from decentsgd.binding.route import Route
from decentsgd.binding.settings import Settings
from decentsgd.errors import InputError
from decentsgd.graph_manager import Schedule
from decentsgd.transport.channel import Channel
from decentsgd.transport.membership import Vote
from decentsgd.world import attach

GraphSource: TypeAlias = str | os.PathLike[str] | nx.Graph

_CENSUS_STEPS = 8  # survivors start a vote on who is alive this often, and read it that much later
_LOSS_PATIENCE_STEPS = 200


class Gossip:
    """Averages a model with its neighbours' on a graph. Call `step()` after each optimizer step.

    All ranks of `comm` construct it, with the same arguments; they then hold rank 0's parameters and buffers.
    Steps mix the trainable parameters. Buffers and optimizer state stay local.

    Args:
        graph: a built-in name, a file or a networkx graph; or a list of them, used in turn.
        schedule: "fixed", "matcha", "one-peer", "planned" or a Schedule. None is one-peer on a complete
            graph, and otherwise planned.
        budget: the fraction of the schedule's full traffic.
        algorithm: "mix", "leader", "choco" or an Algorithm.
        overlap: exchange in the background, and apply the result at the next step that communicates.
        wire_dtype: send parameters rounded to this narrower type. The mean is kept.
        average_every: every so many steps, take the exact mean of the parameters instead of gossiping.
        piece_bytes: the size of the pieces that a model is sent in. It never changes the result.
        seed: for random graphs, schedules and compressors.
        timeout: seconds after which a silent peer raises PeerTimeout.
        survive: go on without ranks that die. It needs `mpirun --with-ft ulfm`.
    """

    def __init__(
        self,
        model: nn.Module,
        graph: GraphSource | Sequence[GraphSource] = "complete",
        schedule: str | Schedule | None = None,
        *,
        budget: float = 1.0,
        algorithm: str | Algorithm = "mix",
        overlap: bool = False,
        wire_dtype: torch.dtype | None = None,
        average_every: int | None = None,
        piece_bytes: int | None = None,
        seed: int = 0,
        timeout: float = 600.0,
        survive: bool = False,
        comm: Any = None,
    ) -> None:
        def check() -> tuple[Settings, dict[str, list[str]]]:
            if not isinstance(model, nn.Module):
                raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
            if overlap:
                require_threads()
            settings = Settings.checked(
                algorithm, overlap, wire_dtype, average_every, piece_bytes, seed, survive
            )
            options = settings.maths() | {"piece_bytes": str(piece_bytes)}
            return settings, {name: [value] for name, value in options.items()} | describe_model(model)

        self._model = model
        self._channel = channel = Channel(attach(comm), timeout=timeout, survive=survive)
        self._settings, facts = channel.together(check, "at start-up")
        require_same(channel, facts, "at start-up")
        self._route = Route(channel, graph, schedule, budget, self._settings.seed)
        with _plain_tensors():
            averaging.broadcast_(model, channel)
            self._engine: Engine | None = Engine(model, channel, self._settings, self.schedule.constant)
        self._bytes_at_close = 0
        self._steps = 0
        self._census: Vote | None = None
        self._awaits_loss = self.algorithm.uses_loss
        self._averaged = False

    @property
    def schedule(self) -> Schedule:
        """The schedule in use. Its node i is rank `alive[i]`."""
        return self._route.schedule

    @property
    def algorithm(self) -> Algorithm:
        return self._settings.rule

    @property
    def steps(self) -> int:
        """How often `step` has been called."""
        return self._steps

    @property
    def alive(self) -> list[int]:
        """The ranks that are left. It changes on all of them in the same call."""
        return list(self._channel.members)

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent in steps. An exchange in flight counts once it is done."""
        return self._bytes_at_close if self._engine is None else self._engine.mixer.bytes_sent

    def step(self, loss: float | Tensor | None = None) -> None:
        """Apply the schedule's next step. All ranks call it equally often, and wait only for neighbours.

        `loss` is for rules that use it: with the leader rule, give it on all ranks to make a leader step.
        """
        engine, t, every = self._open(), self._steps, self._settings.average_every
        if self._channel.survive:
            self._follow_deaths(engine)
        self._expect_loss(loss)
        if every is not None and (t + 1) % every == 0:
            with self._current() as engine:
                engine.finish()
                before = self._channel.bytes_sent
                for x in engine.flat.parameters:
                    self._channel.mean_(x, f"in step {t}")
                engine.mixer.bytes_sent += self._channel.bytes_sent - before
        elif rounds := self._route.links_at(t):
            with self._current() as engine:
                engine.run(
                    rounds,
                    t,
                    None if loss is None else float(loss.detach() if isinstance(loss, Tensor) else loss),
                )
        self._steps += 1

    def finish(self) -> None:
        """Complete and apply the exchange in flight, if there is one. All ranks call it."""
        with self._current() as engine:
            engine.finish()

    def average(self) -> None:
        """Finish, then set the parameters and float buffers to their exact mean. All ranks call it."""
        self.finish()
        self._expect_loss(None, patience=1)
        averaging.average_(self._model, self._channel)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The mean model inside the block; afterwards training goes on as if it had not been entered.

        All ranks enter it.
        """
        with self._current() as engine:
            correction = engine.correction()
        with averaging.preserved(self._model):
            for x, change in zip(engine.flat.parameters, correction or (), strict=False):
                x += change
            averaging.average_(self._model, self._channel)
            self._averaged = True
            try:
                yield
            finally:
                self._averaged = False

    def disagreement(self) -> float:
        """The mean over ranks of the squared distance to the mean model. All ranks call it."""
        with self._current(reading=True) as engine:
            engine.correction()
            return averaging.disagreement(engine.flat.parameters, self._channel)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's parameters and communication state. Local; it does not alter the run."""
        with self._current() as engine:
            return saving.save(self._channel, self._settings, self._route, engine) | {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from this rank's own saved state. Local, but all ranks must load the same step."""
        with self._current() as engine:
            saving.load(state, self._channel, self._settings, self._route, engine)
        self._steps = state["steps"]
        self._awaits_loss = False

    def close(self) -> None:
        """Finish, and free the thread and the MPI objects. All ranks call it, or none: that is harmless."""
        if self._engine is not None:
            with _plain_tensors():
                self._engine.flat.adopt()
                self._engine.finish()
            self._expect_loss(None, patience=1)
            self._bytes_at_close = self.bytes_sent
            self._engine.close()
            self._engine = None
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # a failing rank must not wait for the others
            self.close()

    def _open(self, reading: bool = False) -> Engine:
        if self._engine is None:
            raise RuntimeError("this Gossip has been closed")
        if self._averaged and not reading:
            raise RuntimeError("inside averaged() the model is the mean; make this call outside the block")
        return self._engine

    @contextmanager
    def _current(self, reading: bool = False) -> Iterator[Engine]:
        """The engine, brought up to date with whatever the user has done to the model."""
        engine = self._open(reading)
        with _plain_tensors():
            engine.follow_model()
            yield engine

    def _follow_deaths(self, engine: Engine) -> None:
        """Until all ranks have agreed on a death, its neighbours simply mix without it."""
        if self._steps % _CENSUS_STEPS == 0:
            if self._census is not None:
                self._census.result(f"in step {self._steps}")
            self._census = self._channel.vote(False)
        if self._channel.members != self._route.members:
            engine.correction()
            self._route.replan()

    def _expect_loss(self, loss: object, patience: int = _LOSS_PATIENCE_STEPS) -> None:
        if loss is not None:
            self._awaits_loss = False
        elif self._awaits_loss and self._steps >= patience:
            self._awaits_loss = False
            name = type(self.algorithm).__name__
            warnings.warn(f"{name} has had no loss in {self._steps} steps; call step(loss)", stacklevel=3)


@contextmanager
def _plain_tensors() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield
