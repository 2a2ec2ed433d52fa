"""Binds a model to the threads that gossip for it."""

from __future__ import annotations

import gc
import os
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import networkx as nx
import torch
from torch import Tensor, nn

from decentsgd.asynchronous import saving
from decentsgd.asynchronous.courier import Courier
from decentsgd.asynchronous.stand_in import StandIn
from decentsgd.comm.agreement import Difference, digest
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging, ddp, sharding
from decentsgd.engine.flat import FlatState
from decentsgd.engine.layout import describe_model
from decentsgd.errors import InputError
from decentsgd.exchange.wires import check_wire
from decentsgd.formatting import name_ranks
from decentsgd.graph_manager import load_graph, whole_number

NOT_REPRODUCIBLE = "asynchronous gossip is not reproducible bit for bit: who meets whom depends on timing"
_START = "at start-up"


class AsyncGossip:
    """Gossip in which no step waits for a peer (after AD-PSGD; Lian et al. 2018, arXiv 1710.06952).

    After each `step()`, a thread finds a free neighbour, and the two meet halfway. The model takes in the
    result at its next step. The sum of the ranks' models is kept, to rounding. Ranks may take different
    numbers of steps, and a fast rank's data then weighs more. Runs are not reproducible bit for bit.

    All ranks construct it, and all call every method but `step`. Those calls wait for the ranks that are
    still stepping, and complete all exchanges.

    Args:
        graph: who may meet: a built-in name, a file or a networkx graph.
        wire: what travels, as for Gossip.
        broadcast: False starts from each rank's own parameters and buffers, and not from rank 0's.
        seed: for random graphs and wires, and the order in which neighbours are asked.
        timeout: seconds after which a peer that neither answers nor steps raises PeerTimeout.
        group: the ranks, as for Gossip. They cannot be virtual.
    """

    # So that setting an option later fails, and is not ignored.
    __slots__ = ("__weakref__", "_averaged", "_channel", "_courier", "_flat", "_model", "_said", "_stand_in")

    def __init__(
        self,
        model: nn.Module,
        graph: str | os.PathLike[str] | nx.Graph = "complete",
        *,
        wire: str | None = None,
        broadcast: bool = True,
        seed: int = 0,
        timeout: float = 600.0,
        group: Any = None,
    ) -> None:
        self._model = model
        self._channel = channel = Channel(attach(group), timeout=timeout)

        def check() -> tuple[nx.Graph, dict[str, list[str]]]:
            _require_threads(channel)
            _require_own_model(model)
            check_wire(wire)
            links = load_graph(graph, channel.size, seed=whole_number(seed, "seed", least=0))
            edges = f"{links.size()} edges ({digest(sorted(map(sorted, links.edges)))})"
            options = {"seed": seed, "graph": edges, "wire": wire, "broadcast": bool(broadcast)}
            return links, {name: [str(value)] for name, value in options.items()} | describe_model(model)

        links, facts = channel.together(check, _START)
        channel.require_same(facts, _START)
        if broadcast:
            averaging.broadcast_(model, channel)
        with torch.inference_mode(False), torch.no_grad():
            self._flat: FlatState | None = FlatState(model)
            with self._flat.current():
                self._stand_in = StandIn(self._flat.parameters, channel, wire, int(seed))
        self._courier = Courier(channel.group, links[channel.rank], int(seed), self._stand_in.exchange)
        weakref.finalize(self, self._courier.dismiss).atexit = False
        self._averaged, self._said = False, set[str]()
        if channel.is_first and torch.are_deterministic_algorithms_enabled():
            warnings.warn(NOT_REPRODUCIBLE, stacklevel=2)

    @property
    def steps(self) -> int:
        """How often this rank has called `step`."""
        return int(self._courier.steps[self._channel.rank])

    @property
    def total_steps(self) -> int:
        """The steps of all ranks together, as far as this one has heard. It never counts too many."""
        return int(self._courier.steps.sum())

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent. An exchange in flight counts once it is done."""
        return self._stand_in.mixer.bytes_sent

    def step(self, loss: float | Tensor | None = None) -> None:
        """Take in the exchanges that have ended, and offer the model for the next. `loss` is not used."""
        with self._parameters() as buffers:
            self._stand_in.catch_up(buffers)
        self._courier.count_step()
        if gone := self._courier.gone.copy():
            ranks = name_ranks(sorted(self._channel.job_ranks[rank] for rank in gone))
            self._warn_once("gone", f"{ranks} left without close(), and the others go on without it")
        self._report_checks()

    def finish(self) -> None:
        """Wait for all ranks, and take in every exchange."""
        self._meet("finish()")
        self._report_checks()

    def average(self) -> None:
        """Finish, then leave one model on every rank: the exact mean."""
        self._meet("average()")
        self._stand_in.take_spoilt()  # the average names such a rank on all ranks
        rest = averaging.Rest(self._model, self._channel)
        averaging.average_parameters_(self._model, self._channel)
        rest.average_()
        self._start_anew("in average()")

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Finish. Inside the block the model is the mean, and afterwards this rank's own again."""
        model, channel = self._model, self._channel
        self._meet("averaged()")
        with averaging.averaged(model, channel, lambda: averaging.average_parameters_(model, channel)):
            self._averaged = True
            try:
                yield
            finally:
                self._averaged = False

    def disagreement(self) -> float:
        """Finish, and return the mean over ranks of the squared distance to the mean model."""
        if not self._averaged:
            self._meet("disagreement()")
        with self._parameters(reading=True) as buffers:
            return averaging.disagreement(buffers, self._channel)

    def state_dict(self) -> dict[str, Any]:
        """Finish, and return a copy of this rank's parameters and counts.

        Unlike Gossip's it is collective, or one rank could save an exchange that its partner has not.
        """
        steps = self._meet("state_dict()")
        with self._parameters() as buffers:
            averaging.require_finite({"parameters": buffers}, self._channel, "to save it")
            return saving.save(self._channel.rank, steps, self.bytes_sent, self._open())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from this rank's own saved state. The graph, the wire and the seed may be other ones."""
        channel, what = self._channel, "in load_state_dict()"
        self._meet("load_state_dict()")
        state = channel.together(
            lambda: saving.checked(state, channel.rank, channel.size, self._open()), what
        )
        channel.require_same({"steps": [state["steps"]]}, what, saving.from_different_calls)
        with self._parameters() as buffers:
            for slot in self._open().slots:
                slot.view(buffers).copy_(state["parameters"][slot.name])
        self._courier.steps[:], self._stand_in.mixer.bytes_sent = state["steps"], state["bytes_sent"]
        self._stand_in.take_spoilt()
        self._start_anew(what)

    def close(self) -> None:
        """Finish, end the threads, and give the model ordinary memory back. All ranks call it, or none."""
        if self._flat is None:
            return
        flat = self._open()
        self._courier.meet("in close()")
        self._require_same_call("close()")
        self._courier.leave()
        with torch.inference_mode(False), torch.no_grad():
            flat.release()
            flat.add_to_model(self._stand_in.owed)
        self._flat = None
        self._stand_in.close()
        self._channel.close()
        self._report_checks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # a failing rank must not wait for the others
            self.close()

    def _open(self, reading: bool = False) -> FlatState:
        if self._flat is None:
            raise RuntimeError("this AsyncGossip has been closed")
        if self._averaged and not reading:
            raise RuntimeError("inside averaged() the model is the mean; make this call outside the block")
        return self._flat

    @contextmanager
    def _parameters(self, reading: bool = False) -> Iterator[list[Tensor]]:
        flat = self._open(reading)
        with torch.inference_mode(False), torch.no_grad():
            in_place = flat.in_place()
            if not (in_place or flat.fits()):
                raise InputError(
                    "the model's parameters have been cast, frozen, unfrozen or added to, and ranks that "
                    "step at their own pace cannot follow that; close this AsyncGossip and make another"
                )
            with flat.current(in_place):
                yield flat.parameters

    def _meet(self, call: str) -> list[int]:
        """Afterwards the models hold all exchanges so far, and later ones reach only the stand-ins."""
        self._open()
        steps = self._courier.meet(f"in {call}")
        with self._parameters() as buffers:
            self._stand_in.catch_up(buffers)
        self._require_same_call(call)
        return steps

    def _require_same_call(self, call: str) -> None:
        def explain(found: Difference) -> str:
            return (
                f"rank {found.rank} called {found.value} while rank {found.other_rank} called "
                f"{found.other_value}; all ranks must make the same calls, but for step()"
            )

        self._channel.require_same({"call": [call]}, f"in {call}", explain)

    def _start_anew(self, what: str) -> None:
        """No rank may meet a stand-in for parameters that have been replaced."""
        with self._parameters() as buffers:
            self._stand_in.catch_up(buffers)
        self._channel.barrier(what)

    def _report_checks(self) -> None:
        if self._channel.is_first and self._stand_in.mixer.checks.at_rounding_floor:
            self._warn_once(
                "floor", "the wire's rounding outweighs the ranks' disagreement; use diff8 or fp32"
            )
        if spoilt := self._stand_in.take_spoilt():
            ranks = tuple(sorted(self._channel.job_ranks[rank] for rank in spoilt))
            raise averaging.not_finite(ranks, "parameters", "in an exchange")

    def _warn_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(text, stacklevel=3)


def _require_own_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"AsyncGossip takes a torch.nn.Module as its model, not a {type(model).__name__}")
    sharding.reshard(model)
    if ddp.wrapped_among(model):
        gc.collect()  # a wrapper that the user has dropped does no harm
    partners = ddp.kept_equal_with(model) | ddp.wrapped_among(model) | ddp.split_among(model)
    if any(map(sharding.is_sharded, model.parameters())) or len(partners) > 1:
        raise InputError(
            "under DDP or FSDP the ranks wait for each other in every step; do not wrap the model, or use "
            "Gossip with sites"
        )


def _require_threads(channel: Channel) -> None:
    if channel.group.in_one_process:
        raise InputError(
            "AsyncGossip needs mpirun or torchrun: virtual ranks take turns, so one that never waits would "
            "take all of its steps before the next began"
        )
    try:
        channel.group.worker().close()
    except InputError:
        raise InputError(
            "AsyncGossip needs MPI_THREAD_MULTIPLE; leave mpi4py.rc.thread_level at its default, or use a "
            "thread-safe MPI"
        ) from None
