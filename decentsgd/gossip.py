"""The class that users call. It checks what they give it, and hands the work to the engine."""

from __future__ import annotations

import inspect
import logging
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeAlias, TypeVar

import networkx as nx
from torch import Tensor, nn
from torch.optim import Optimizer

from decentsgd.algorithms import Algorithm, Outer
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.comm.elastic.group import Alone, Lane
from decentsgd.engine import averaging, ddp, membership, planner, saving, sharding, sites, tracing
from decentsgd.engine.engine import Engine
from decentsgd.engine.joining import Join
from decentsgd.engine.layout import lay_out
from decentsgd.engine.optimizers import checked_optimizers
from decentsgd.engine.plan import Plan, make_plan
from decentsgd.engine.resuming import Resumption
from decentsgd.engine.survival import Survival
from decentsgd.errors import InputError
from decentsgd.exchange.arithmetic import is_finite
from decentsgd.graph_manager import Schedule

T = TypeVar("T")
GraphSource: TypeAlias = str | os.PathLike[str] | nx.Graph

_LOSS_PATIENCE_STEPS = 200
_START = "at start-up"
_GIVE_SAVED = "give the state as Gossip(..., saved=state)"

_log = logging.getLogger("decentsgd")


class Gossip:
    """Keeps the ranks' models together. Call `step()` after each optimizer step.

    All ranks construct it, with the same arguments; they then hold rank 0's parameters and buffers.
    Steps exchange the parameters that are, or have been, trainable. Buffers and optimizer state stay local.

    Args:
        graph: a built-in name, a file or a networkx graph; or a list of them, used in turn. By default every
            rank can reach every other.
        schedule: a built-in name, a Schedule, or a mixing matrix, a list of them or their file. None is the
            rule's usual one, or else one-peer on a complete graph and planned on any other.
        optimizer: the model's optimizer, or a list of them, for rules that use gradients or learning rates.
        traffic: the most that a rank sends, as a share of DDP's bytes. It chooses the settings that are not
            given, so that DDP's optimizer and learning rate work unchanged.
        comm_seconds: the seconds that a step spends on its rounds, on average, by the `bandwidth_mbit` and
            `latency_ms` of the graph's edges. It implies the link-aware schedule. `traffic` may lower it.
        budget: the fraction of the schedule's full traffic, from 0 to 1, which is the default.
        algorithm: a built-in method's name, or an Algorithm.
        overlap: exchange in the background.
        delay: under overlap, the steps that a slice of the model may take to arrive.
        wire: what travels: "fp32", "bf16", "fp16", or differences in "diff2" to "diff8" bits a value.
        outer: an outer step with momentum.
        drift: the gain of the drift correction.
        average_every: every so many steps, take the exact mean of the parameters instead of gossiping.
        site: this rank's site, as a name or a number, or "host". The ranks of a site hold one model, and the
            graph's nodes are the sites, in sorted order. Give it the DDP or FSDP2 model, if a site has one.
        broadcast: False keeps each rank's own parameters and buffers at the start.
        piece_bytes: the size of the pieces that gossip sends a model in. It does not alter what is mixed.
        seed: for random graphs, schedules, wires and compressors.
        timeout: seconds after which a silent peer raises PeerTimeout. At a meeting point, a rank that holds
            the others up for this long is dropped instead.
        trace: a file for a timeline of all ranks, which Perfetto opens.
        survive: go on without ranks that die. It needs `mpirun --with-ft ulfm`.
        carry: at a meeting point, objects with `state_dict` that a newcomer receives too, by name.
        saved: at a meeting point, a `state_dict()` that any rank has saved. The job goes on from the newest.
        group: the ranks, as `world.group`, a torch.distributed group or an mpi4py communicator; by default
            the whole job. `comm` is another name for it.
    """

    #: A subclass's own settings, by name. A rank at a meeting point is refused if they are not the job's.
    _facts: Mapping[str, str] = {}

    def __init__(
        self,
        model: nn.Module,
        graph: GraphSource | Sequence[GraphSource] | None = None,
        schedule: Any = None,
        *,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        traffic: float | None = None,
        comm_seconds: float | None = None,
        budget: float | None = None,
        algorithm: str | Algorithm | None = None,
        overlap: bool = False,
        delay: int | None = None,
        wire: str | None = None,
        outer: Outer | None = None,
        drift: float | None = None,
        average_every: int | None = None,
        site: str | int | None = None,
        broadcast: bool = True,
        piece_bytes: int | None = None,
        seed: int = 0,
        timeout: float = 600.0,
        trace: str | os.PathLike[str] | None = None,
        survive: bool = False,
        carry: Mapping[str, Any] | None = None,
        saved: dict[str, Any] | None = None,
        group: Any = None,
        comm: Any = None,
    ) -> None:
        if group is not None and comm is not None:
            raise InputError("group and comm both name the ranks; give only one")
        self._model = model
        ranks = attach(comm if group is None else group)
        survive = survive or ranks.elastic
        self._channel = channel = Channel(
            Lane([]) if ranks.elastic else ranks, timeout=timeout, survive=survive
        )

        def check() -> tuple[Plan, list[Optimizer], dict[str, list[str]]]:
            if not isinstance(model, nn.Module):
                raise InputError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
            if overlap:
                channel.group.worker().close()
            membership.check_options(ranks, carry, saved, site, broadcast)
            sharding.check(model, site is not None, channel.job_ranks)
            optimizers = checked_optimizers(optimizer, model)
            given = make_plan(
                algorithm,
                graph,
                schedule,
                bool(optimizers) or not lay_out(model),  # a pipeline's stage may have no parameters
                wire=wire,
                overlap=overlap,
                outer=outer,
                drift=drift,
                traffic=traffic,
                comm_seconds=comm_seconds,
                budget=budget,
                seed=seed,
                average_every=average_every,
                piece_bytes=piece_bytes,
                delay=delay,
                survive=survive and not ranks.elastic,
            )
            given = membership.surviving(given) if ranks.elastic else given
            options = given.maths() | {"piece_bytes": str(piece_bytes), "broadcast": str(bool(broadcast))}
            options["site"] = sites.describe_site(site, given.rule, survive)
            if trace is not None:
                tracing.check_path(trace)
            options["trace"] = "none" if trace is None else "a file"
            return given, optimizers, {name: [value] for name, value in options.items()}

        given, optimizers, facts = channel.together(check, _START)
        channel.require_same(facts, _START)
        self._nodes = nodes = sites.find_nodes(site, model, channel)
        if isinstance(ranks, Alone):  # the method is fitted once, and alike on every machine
            nodes.count = max(2, ranks.settings.min_ranks)
        nodes.require_same_model(model, _START)
        plan, exchange, cautions = planner.complete(given, nodes, graph, schedule, model, optimizers)
        under_ddp = nodes.caution_of_ddp(ddp.kept_equal_with(model))
        self._seeks_ddp = channel.is_first and not under_ddp
        cautions = cautions + nodes.cautions + under_ddp + (self._broadcast(optimizers) if broadcast else [])
        self._engine = Engine(model, optimizers, nodes, plan, exchange, equal=bool(broadcast))
        self._announce(self.choice if plan.traffic else None, cautions)
        self._survival = Survival(self._engine) if survive and not ranks.elastic else None
        self._join: Join | None = None
        self._awaits_loss = self.algorithm.uses_loss
        self._averaged = self._closed = self._warned_of_floor = False
        self._membership: membership.Membership | None = None
        if isinstance(ranks, Alone):
            self._membership = membership.Membership(self._engine, ranks, optimizers, carry or {})
            del facts["trace"]
            self._membership.enter(saved, facts | {name: [str(value)] for name, value in self._facts.items()})
        self._trace = (
            None if trace is None else tracing.Trace(trace, channel, self._engine.events, not self.steps)
        )

    @property
    def schedule(self) -> Schedule | None:
        """The schedule in use, if the method has one. Its node i is rank `alive[i]`, or site i."""
        topology = self._engine.exchange.topology
        return topology.schedule if topology else None

    @property
    def algorithm(self) -> Algorithm:
        return self._engine.plan.rule

    @property
    def choice(self) -> str | None:
        """What `traffic` chose, or how often a method without a graph meets, in words."""
        return self._engine.exchange.choice

    @property
    def route(self) -> str | None:
        """How a GPU's parameters travel and why, in words. None without a GPU or another rank."""
        return self._engine.exchange.route

    @property
    def steps(self) -> int:
        """How often `step` has been called. At a meeting point it is the job's step, which can jump."""
        return self._engine.steps

    @property
    def alive(self) -> list[int]:
        """The ranks that are left. It changes on all of them in the same call."""
        return list((self._membership or self._channel).members)

    @property
    def shard(self) -> tuple[int, int]:
        """This rank's place among `alive`, and their number. Train on that share of the data."""
        return self.alive.index((self._membership or self._channel).rank), len(self.alive)

    @property
    def bytes_sent(self) -> int:
        """The payload that this rank has sent to other nodes, but for the start and for averaged models.

        What is in flight counts once it has arrived.
        """
        return self._engine.counters.bytes_sent

    def stats(self) -> dict[str, float]:
        """This rank's figures, for a log. It sends nothing and waits for nothing.

        `wait_seconds` is how long training has stood still for exchanges. `slowest_peer` is the rank that was
        most waited for of late, or -1. `disagreement` is an estimate from just before a recent exchange.
        """
        return {"steps": self.steps, "members": len(self.alive), **self._engine.counters.figures()}

    def step(self, loss: float | Tensor | None = None) -> None:
        """Take the method's next step. All ranks call it equally often.

        `loss` is for rules that use it: with the leader rule, give it on all ranks to make a leader step.
        """
        self._open()
        if self._join is not None:
            self._join.announce(loss is not None)
        self._step(loss)

    @contextmanager
    def join(self) -> Iterator[None]:
        """Ranks may leave the block after different numbers of steps. All ranks enter it.

        A rank that has run out of data goes on mixing until the last has finished. Calls that need all ranks,
        such as `average`, must wait until after the block. An exception leaves the ranks out of step, except
        for StopIteration, which is raised once all have finished.
        """
        self._refuse_at_meeting_point("join", "a rank that has run out of data can leave()")
        self._open_for_all("join")
        self._join = join = Join(self._channel, self.algorithm.uses_loss)
        try:
            yield
        except StopIteration:  # `next(batches)` has run out
            self._keep_company(join)
            raise
        finally:
            self._join = None
        self._keep_company(join)

    def finish(self) -> None:
        """Complete and apply the exchanges in flight, if there are any. All ranks call it."""
        self._open_for_all("finish").finish()
        self._report_checks(wait=True)

    def average(self) -> None:
        """Finish, then leave one model on every rank: the exact mean. All ranks call it."""
        engine = self._open_to_average("average")
        engine.finish()
        engine.exchange.checks.update(wait=True)
        engine.exchange.checks.not_finite.clear()  # the average names such a rank on all ranks
        rest = averaging.Rest(self._model, self._channel, self._nodes.counterparts, engine.model.trained)
        engine.average(lasts=True)
        rest.average_()
        all_trace = self._membership is None or all(self.gather(self._trace is not None))
        if self._trace is not None and all_trace:  # many programs end here
            self._trace.collect()
        self._expect_loss(None, patience=1)

    @contextmanager
    def averaged(self, keep_writes: bool = False) -> Iterator[None]:
        """The mean model inside the block; afterwards training goes on as if it had not been entered.

        All ranks enter it. With `keep_writes`, the parameters and buffers that the block changes stay so.
        """
        engine = self._open_to_average("averaged")
        with engine.model.current():  # taking in a new layout changes the model for good, so it comes first
            pass
        mean = averaging.averaged(
            self._model,
            self._channel,
            lambda: engine.average(lasts=False),
            self._nodes.counterparts,
            keep_writes,
            engine.model.trained,
        )
        with engine.masters.preserved(), mean:
            self._averaged = True
            try:
                yield
            finally:
                self._averaged = False
                self._nodes.reshard()

    def disagreement(self, exact: bool = True) -> float:
        """The mean over ranks, or sites, of the squared distance to the mean model. All ranks call it.

        The exact figure sends as much as a step of DDP. Otherwise a few kilobytes give it to some percent.
        """
        return self._open_for_all("disagreement", reading=True).disagreement(exact, counts=not self._averaged)

    def gather(self, value: T) -> list[T]:
        """Every live rank's value, which may hold plain data and tensors. All ranks call it."""
        self._open_for_all("gather", reading=True)
        return list(self._channel.gather(value, "in gather").values())

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's parameters and communication state. Local; it does not alter the run.

        At a meeting point it also holds the buffers, the optimizers and `carry`, as a whole checkpoint.
        """
        channel, engine = self._channel, self._open()
        with engine.model.current():
            if not all(map(is_finite, engine.model.buffers)):  # it would replace a good checkpoint
                raise averaging.not_finite(
                    (channel.job_ranks[channel.rank],), "parameters", "when it was to be saved"
                )
            return self._membership.state_dict() if self._membership else saving.save(engine)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from this rank's own saved state. All ranks call it, with states of the same step."""
        self._refuse_at_meeting_point("load_state_dict", _GIVE_SAVED)
        engine, state = self._open(), saving.readable(state)
        if state.get("replaced") and engine.plan.traffic:
            self.resume(state)
            return
        engine.model.take_trained(state["parameters"])
        with engine.model.current():
            saving.load(state, engine)
        self._awaits_loss = False

    def resume(self, states: dict[str, Any] | Iterable[dict[str, Any]]) -> str:
        """Continue from a job's saved states, also on other ranks or with other options. All ranks call it.

        Each gives the old ranks' states that it can reach: all, its own or none. They are read one at a time.
        Those of the newest step are used, and one is enough.
        Returns and logs a sentence on what was kept and what was reset.
        """
        self._refuse_at_meeting_point("resume", _GIVE_SAVED)
        said = Resumption(self._open_for_all("resume")).take_up(states)
        self._awaits_loss = False
        self._announce(said, [])
        return said

    def leave(self) -> None:
        """Leave a job at a meeting point, which goes on without this rank, and close."""
        if self._membership is None:
            raise InputError("only a job at a meeting point can be left; see decentsgd.init(meet=...)")
        self._membership.leave(finished=False)
        self.close()

    def close(self) -> None:
        """Finish, and give the model ordinary memory back. All ranks call it, or none: that is harmless."""
        if not self._closed:
            self._refuse_in_join("close")
            self._nodes.reshard()
            self._engine.close()
            self._closed = True
            if self._trace is not None and self._membership is None:
                self._trace.collect()
            if self._trace is not None:
                self._trace.close()
            self._nodes.close()
            self._channel.close()
            self._expect_loss(None, patience=1)
            if self._membership is not None:
                self._membership.leave(finished=True)
            self._report_checks(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:  # a failing rank must not wait for the others
            self.close()
        elif self._membership is not None:
            self._membership.leave(finished=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(self) is Gossip and name in _OPTIONS:  # a subclass may have its own use for the name
            raise AttributeError(f"{name} cannot change in a running Gossip; close it and make another")
        super().__setattr__(name, value)

    def _open(self, reading: bool = False) -> Engine:
        if self._closed:
            raise RuntimeError("this Gossip has been closed")
        if self._averaged and not reading:
            raise RuntimeError("inside averaged() the model is the mean; make this call outside the block")
        self._nodes.reshard()
        return self._engine

    def _open_for_all(self, call: str, reading: bool = False) -> Engine:
        self._refuse_in_join(call)
        return self._open(reading)

    def _open_to_average(self, call: str) -> Engine:
        engine = self._open_for_all(call)
        if self._membership is not None:
            self._membership.before_average()
        return engine

    def _refuse_in_join(self, call: str) -> None:
        if self._join is not None:
            raise RuntimeError(
                f"{call}() needs all ranks, and some may have left join(); call it after the block"
            )

    def _refuse_at_meeting_point(self, call: str, advice: str) -> None:
        if self._membership is not None:
            raise InputError(f"{call}() needs all ranks, but at a meeting point they come and go; {advice}")

    def _keep_company(self, join: Join) -> None:
        engine = self._open()

        def step(loss: float | None) -> None:
            engine.hooks.take_no_gradient()
            self._step(loss)

        join.keep_company(step)

    def _step(self, loss: float | Tensor | None) -> None:
        if (members := self._membership or self._survival) is not None:
            members.before_step()
        if self._seeks_ddp:  # a framework may have wrapped the model since
            self._seeks_ddp = False
            self._announce(None, self._nodes.caution_of_ddp(ddp.wrapped_among(self._model)))
        self._expect_loss(loss)
        self._engine.step(loss)
        if self._membership is not None:
            self._membership.after_step()
        self._report_checks()

    def _broadcast(self, optimizers: list[Optimizer]) -> list[str]:
        """Returns a warning if what it overwrote looks like more than a random start."""
        differed = self._nodes.broadcast_(self._model)
        trained = any(each.state for each in optimizers) or not any(
            p.requires_grad for p in self._model.parameters()
        )
        advice = (
            "the ranks' models differed, and all now hold rank 0's; broadcast=False keeps each rank's own"
        )
        return [advice] if differed and trained else []

    def _announce(self, choice: str | None, cautions: list[str]) -> None:
        if self._channel.is_first:
            if choice:
                _log.warning(f"note: {choice}")
            for caution in cautions:
                warnings.warn(caution, stacklevel=3)

    def _report_checks(self, wait: bool = False) -> None:
        checks = self._engine.exchange.checks
        checks.update(wait)
        if checks.at_rounding_floor and not self._warned_of_floor:
            self._warned_of_floor = True
            floor = (
                f"the {self._engine.plan.wire} wire's rounding outweighs the ranks' disagreement, so it adds "
                "more noise than it removes; use the diff8 or the fp32 wire"
            )
            self._announce(None, [floor])
        if checks.not_finite:
            spoilt, checks.not_finite = checks.not_finite, {}
            ranks = tuple(sorted(self._channel.job_ranks[rank] for rank in spoilt))
            error = averaging.not_finite(ranks, "parameters", f"in step {min(spoilt.values())}")
            error.step = min(spoilt.values())
            raise error

    def _expect_loss(self, loss: object, patience: int = _LOSS_PATIENCE_STEPS) -> None:
        if loss is not None:
            self._awaits_loss = False
        elif self._awaits_loss and self.steps >= patience:
            self._awaits_loss = False
            name = type(self.algorithm).__name__
            warnings.warn(f"{name} has had no loss in {self.steps} steps; call step(loss)", stacklevel=3)


_OPTIONS = frozenset(inspect.signature(Gossip).parameters) - {"model", "optimizer", "comm", "group"}
