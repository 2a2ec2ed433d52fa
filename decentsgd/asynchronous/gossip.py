"""Binds a model to the threads that gossip for it."""

from __future__ import annotations

import gc
import logging
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import networkx as nx
import torch
from torch import Tensor, nn

from decentsgd.asynchronous import saving
from decentsgd.asynchronous.shadow import Shadow
from decentsgd.asynchronous.threads import GossipThreads
from decentsgd.comm.agreement import digest
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.engine import averaging, ddp, sharding
from decentsgd.engine.layout import describe_model
from decentsgd.errors import InputError
from decentsgd.exchange.wires import check_wire
from decentsgd.formatting import name_ranks
from decentsgd.graph_manager import load_graph, whole_number

NOT_REPRODUCIBLE = "asynchronous gossip is not reproducible bit for bit: who meets whom depends on timing"
_START = "at start-up"

_log = logging.getLogger("decentsgd")


class AsyncGossip:
    """Gossip in which no step waits for a peer (after AD-PSGD; Lian et al. 2018, arXiv 1710.06952).

    After each `step()`, a thread finds a free neighbour, and the two meet halfway. The model takes in the
    result at its next step. The sum of the ranks' models is kept, to rounding. Ranks may take different
    numbers of steps, and a fast rank's data then weighs more. Runs are not reproducible bit for bit.

    All ranks construct it, and all call every method but `step`. Those calls wait for the ranks that are
    still stepping, and complete all exchanges. A parameter is mixed once any rank has trained it.

    Args:
        graph: who may meet: a built-in name, a file or a networkx graph.
        wire: what travels, as for Gossip.
        broadcast: False starts from each rank's own parameters and buffers, and not from rank 0's.
        seed: for random graphs and wires, and the order in which neighbours are asked.
        timeout: seconds after which a peer that neither answers nor steps raises PeerTimeout.
        group: the ranks, as for Gossip. They cannot be virtual.
    """

    # So that setting an option later fails, and is not ignored.
    __slots__ = ("__weakref__", "_averaged", "_channel", "_closed", "_model", "_said", "_shadow", "_threads")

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
            if channel.group.elastic:
                raise InputError("AsyncGossip cannot run at a meeting point; use Gossip with overlap=True")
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
        with torch.inference_mode(False):
            self._shadow = Shadow(model, channel, wire, int(seed))
        self._threads = GossipThreads(channel.group, links[channel.rank], int(seed), self._shadow.exchange)
        weakref.finalize(self, self._threads.start_leaving).atexit = False
        self._averaged = self._closed = False
        self._said = set[str]()
        if channel.is_first and torch.are_deterministic_algorithms_enabled():
            warnings.warn(NOT_REPRODUCIBLE, stacklevel=2)

    @property
    def steps(self) -> int:
        """How often this rank has called `step`."""
        return int(self._threads.steps[self._channel.rank])

    @property
    def total_steps(self) -> int:
        """The steps of all ranks together, as far as this one has heard. It never counts too many."""
        return int(self._threads.steps.sum())

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent. An exchange in flight counts once it is done."""
        return self._shadow.mixer.bytes_sent

    def step(self, loss: float | Tensor | None = None) -> None:
        """Take in the exchanges that have ended, and offer the model for the next. `loss` is not used."""
        self._require_open()
        self._shadow.update()
        self._threads.count_step()
        if gone := self._threads.gone.copy():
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
        self._shadow.take_not_finite()  # the average names such a rank on all ranks
        with self._trainable_alike():
            rest = averaging.Rest(self._model, self._channel)
            averaging.average_parameters_(self._model, self._channel)
            rest.average_()

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Finish. Inside the block the model is the mean, and afterwards this rank's own again."""
        model, channel = self._model, self._channel
        self._meet("averaged()")
        with ExitStack() as stack:
            with self._trainable_alike():
                mean = averaging.averaged(
                    model, channel, lambda: averaging.average_parameters_(model, channel)
                )
                stack.enter_context(mean)
            self._averaged = True
            try:
                yield
            finally:
                self._averaged = False

    def disagreement(self) -> float:
        """Finish, and return the mean over ranks of the squared distance to the mean model."""
        if not self._averaged:
            self._meet("disagreement()")
        return averaging.disagreement(self._trained(), self._channel)

    def state_dict(self) -> dict[str, Any]:
        """Finish, and return a copy of this rank's parameters and counts.

        Unlike Gossip's it is collective, or one rank could save an exchange that its partner has not.
        """
        steps = self._meet("state_dict()")
        averaging.require_finite({"parameters": self._trained()}, self._channel, "to save it")
        return saving.save(self._channel.rank, steps, self._shadow)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from this rank's own saved state. The graph, the wire and the seed may be other ones."""
        channel, what = self._channel, "in load_state_dict()"
        self._meet("load_state_dict()")
        state = channel.together(lambda: saving.own(state, self._shadow, channel.rank, channel.size), what)
        saving.require_one_call(channel.gather(state["steps"], what).values())
        self._load(state, what)

    def resume(self, states: dict[str, Any] | Iterable[dict[str, Any]]) -> str:
        """Continue from any of the states that one call of `state_dict` gave, on any number of ranks.

        Each rank gives those that it can reach: all, its own or none. Unless every rank has its own, all
        continue from the mean of the given ones. Returns and logs a sentence that says which.
        """
        self._meet("resume()")
        given = [states] if isinstance(states, dict) or not isinstance(states, Iterable) else states
        state, said = saving.combined(given, self._shadow, self._channel)
        self._load(state, "in resume()")
        if self._channel.is_first:
            _log.warning(f"note: {said}")
        return said

    def close(self) -> None:
        """Finish, and end the threads. All ranks call it, or none."""
        if self._closed:
            return
        self._meet("close()", strict=False)
        self._threads.leave()
        self._closed = True
        self._shadow.close()
        self._channel.close()
        self._report_checks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # a failing rank must not wait for the others
            self.close()

    def _require_open(self) -> None:
        if self._closed:
            raise RuntimeError("this AsyncGossip has been closed")
        if self._averaged:
            raise RuntimeError("inside averaged() the model is the mean; make this call outside the block")

    def _meet(self, call: str, strict: bool = True) -> list[int]:
        """Afterwards the models hold all exchanges so far, and the ranks agree on what has been trained."""
        self._require_open()
        self._shadow.update(strict)
        steps = self._threads.meet(f"in {call}")
        self._shadow.update(strict)
        heard = self._channel.gather((call, self._shadow.unfrozen), f"in {call}")
        for rank, (theirs, unfrozen) in heard.items():
            if theirs != heard[0][0]:
                first, other = self._channel.job_ranks[0], self._channel.job_ranks[rank]
                raise InputError(
                    f"rank {first} called {heard[0][0]} while rank {other} called {theirs}; all ranks must "
                    "make the same calls, but for step()"
                )
            self._shadow.trained.update(unfrozen)
        return steps

    def _trained(self) -> list[nn.Parameter]:
        return [each for name, each in self._shadow.parameters().items() if name in self._shadow.trained]

    @contextmanager
    def _trainable_alike(self) -> Iterator[None]:
        """Ranks at different steps may have switched `requires_grad` off for different parameters."""
        frozen = [each.requires_grad_() for each in self._trained() if not each.requires_grad]
        try:
            yield
        finally:
            for each in frozen:
                each.requires_grad_(False)

    def _load(self, state: dict[str, Any], what: str) -> None:
        shadow, parameters = self._shadow, self._shadow.parameters()
        for name, value in state["parameters"].items():
            parameters[name].data.copy_(value)
        shadow.trained.update(state["parameters"])
        shadow.take_not_finite()
        shadow.mixer.bytes_sent = max(shadow.mixer.bytes_sent, state["bytes_sent"])
        self._set_steps(state["steps"], what)

    def _set_steps(self, steps: int | list[int], what: str) -> None:
        self._threads.steps[:] = steps
        self._channel.barrier(what)  # or a rank that steps could hear of the old counts

    def _report_checks(self) -> None:
        if self._channel.is_first and self._shadow.mixer.checks.at_rounding_floor:
            self._warn_once(
                "floor", "the wire's rounding outweighs the ranks' disagreement; use diff8 or fp32"
            )
        if not_finite := self._shadow.take_not_finite():
            ranks = tuple(sorted(self._channel.job_ranks[rank] for rank in not_finite))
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
