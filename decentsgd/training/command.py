"""From a command line to an exit code. Whatever can be refused without torch is refused before it loads."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import gc
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from decentsgd import world
from decentsgd.comm.agreement import Agreement, Difference
from decentsgd.comm.attaching import attach
from decentsgd.comm.group import Group
from decentsgd.comm.launch import launched_count, launcher_rank
from decentsgd.comm.local.launch import VirtualLaunch
from decentsgd.commands import BAD_INPUT, DONE, FAILED, STOPPED, print_error
from decentsgd.errors import InputError
from decentsgd.formatting import counted
from decentsgd.training import signals, sweep

if TYPE_CHECKING:
    import networkx as nx

    from decentsgd.training.options.command_line import Experiment, Request
    from decentsgd.training.options.resolved import Options

#: Under --meet a graph is only loaded to check its name and choose its schedule. A ring of 3 is complete.
_ENOUGH_RANKS = 16


class Reporter(Protocol):
    """The command that compares runs."""

    def check_flags(self, flags: Sequence[str]) -> None: ...
    def main(self, argv: Sequence[str]) -> int: ...


def run(argv: Sequence[str], comm: Any, reporter: Callable[[], Reporter]) -> int:
    """`decentsgd.train.run`. `reporter` is called only for a config file that has a table [report]."""
    with signals.listening(), contextlib.ExitStack() as start_up:
        if gc.isenabled():  # collecting while torch loads frees nothing, and takes a quarter of the time
            gc.disable()
            start_up.callback(gc.enable)
        # Imported here, as is torch below, so that a stop signal during these seconds is already handled.
        from decentsgd.training.options import command_line

        argv, prints = [str(word) for word in argv], _own_rank(comm) == 0
        if command_line.wants_help(argv):
            if prints:
                print(command_line.help_text(), end="")
            return DONE
        try:
            experiment, group = _read(argv, comm, reporter)
        except InputError as error:
            if prints:
                print_error(str(error))
            return BAD_INPUT

        def train(request: Request) -> int:
            return _train(request, group, prints, start_up.close)

        if experiment.sweep is None:
            code = train(experiment.requests[0])
        else:
            code = sweep.run_all(experiment.requests, train, group, prints)
        if experiment.report is None or code in (BAD_INPUT, STOPPED):
            return code
        outs = (str(request.options.out) for request in experiment.requests)
        folders = [out for out in outs if os.path.exists(os.path.join(out, "config.json"))]
        words = [*experiment.report, *map(os.path.abspath, folders)]
        failed = reporter().main(words) if prints and folders else 0
        return FAILED if (group.gather_live(failed, "after the report")[0] if group else failed) else code


def _train(request: Request, group: Group | None, prints: bool, started: Callable[[], None]) -> int:
    """One run. There is no group if its ranks are to be virtual."""
    try:
        if group is None:
            ranks = request.options.virtual or 1
            request, graph = _for_ranks(request, ranks, None)
        else:
            with contextlib.closing(Agreement(group)) as ranks_agree:
                hosts = ranks_agree.hosts("at start-up") if request.options.sites == "host" else []
                checks = functools.partial(_for_ranks, request, group.size, group, hosts)
                request, graph = ranks_agree.together(checks, "at start-up")
    except InputError as error:
        if prints:
            print_error(str(error))
        return BAD_INPUT

    loads_torch = "torch" not in sys.modules
    from decentsgd.training.job.run import run_job

    if loads_torch:  # its objects are never freed, and the first steps would walk through them all, twice
        gc.freeze()
    if group is not None:
        return run_job(request, group, graph, started)
    return world.simulate(lambda w: run_job(request, w.group, graph, started), ranks)[0]


def _own_rank(comm: Any) -> int:
    """Without starting anything, since `--help` and bad flags need no other rank."""
    if comm is None and (virtual := VirtualLaunch.current()) is not None:
        comm = virtual.everyone()
    rank = getattr(comm, "rank", launcher_rank())
    return rank() if callable(rank) else rank


def _read(argv: list[str], comm: Any, reporter: Callable[[], Reporter]) -> tuple[Experiment, Group | None]:
    """Read the command line on every rank. Anything wrong on one rank is raised on all.

    There is no group if the ranks are to be virtual.
    """
    from decentsgd.training.options.declared import LOCAL, having

    if comm is None and VirtualLaunch.current() is None and launched_count() == 1:
        experiment = _parse(argv, reporter)
        if any(request.options.virtual for request in experiment.requests):
            return experiment, None
        if (options := experiment.requests[0].options).meet:
            met = world.init(
                None, options.device, meet=options.meet, min_ranks=options.min_ranks, timeout=options.timeout
            )
            return experiment, met.group
    try:
        group = attach(comm)
    except InputError:
        _parse(argv, reporter)  # a bad flag is the more useful thing to hear of
        raise
    with contextlib.closing(Agreement(group)) as ranks_agree:
        experiment = ranks_agree.together(lambda: _parse(argv, reporter), "at start-up")
        records, local = [request.options.record() for request in experiment.requests], having(LOCAL)
        shared = {name: [record[name] for record in records] for name in records[0] if name not in local}
        ranks_agree.require_same(shared | {"config": [experiment.report]}, "at start-up", _explain)
    return experiment, group


def _parse(argv: list[str], reporter: Callable[[], Reporter]) -> Experiment:
    from decentsgd.training.options.command_line import parse_experiment

    experiment = parse_experiment(argv)
    if experiment.report is not None:
        try:
            reporter().check_flags(experiment.report)
        except InputError as error:
            raise InputError(f"in the config file, under [report], {error}") from None
    return experiment


def _explain(found: Difference) -> str:
    from decentsgd.training.options.command_line import show
    from decentsgd.training.options.declared import flag

    return (
        f"{flag(found.name)} is {show(found.value)} on rank {found.rank} but {show(found.other_value)} "
        f"on rank {found.other_rank}; give all ranks the same flags"
    )


def _for_ranks(
    request: Request, ranks: int, group: Group | None, hosts: Sequence[int] = ()
) -> tuple[Request, nx.Graph | None]:
    from decentsgd.algorithms import RULES
    from decentsgd.graph_manager import default_name

    options = request.options
    if options.schedule is None and options.algorithm in RULES:
        options = dataclasses.replace(options, schedule=RULES[options.algorithm].schedule)
    if options.virtual and group is not None:
        raise InputError(
            "--virtual runs all ranks in one process; start it with plain python, or leave it out"
        )
    if ranks > world.MOST_VIRTUAL_RANKS and group is None:
        raise InputError(f"--virtual is {ranks}, and the limit is {world.MOST_VIRTUAL_RANKS}")
    if options.algorithm == "ddp" and (group is None or group.in_one_process):
        raise InputError("--algorithm ddp cannot run on virtual ranks; use allreduce, or mpirun or torchrun")
    if options.meet and not (group and group.elastic):
        raise InputError("--meet needs no launcher; start each rank with plain python, or leave it out")
    graph = _graph_for(options, _ENOUGH_RANKS if options.meet else ranks, hosts)
    if graph is not None and options.schedule is None:
        options = dataclasses.replace(options, schedule=default_name([graph]))
    return dataclasses.replace(request, options=options), graph


def _graph_for(options: Options, ranks: int, hosts: Sequence[int]) -> nx.Graph | None:
    """Check the options against the size of the job, and load the graph that its replicas gossip on."""
    stages = options.stages
    if ranks % stages:
        fewer = ranks - ranks % stages
        sizes = " or ".join(str(size) for size in (fewer, fewer + stages) if size)
        divisors = ", ".join(str(count) for count in range(1, ranks + 1) if ranks % count == 0)
        raise InputError(
            f"--stages {stages} does not divide {ranks} rank{'s' * (ranks > 1)}; "
            f"use a multiple of {stages} such as -np {sizes}, or --stages {divisors}"
        )
    if options.algorithm == "ps" and ranks == 1:
        raise InputError("--algorithm ps needs a server and a worker; use -np 2 or more")
    nodes = _count_sites(options, ranks // stages, hosts) if options.sites else ranks // stages
    if not options.gossips:
        return None

    from decentsgd.graph_manager import is_directed, load_graph

    try:
        return load_graph(options.graph, nodes, seed=options.seed, directed=is_directed(options.schedule))
    except InputError as error:
        if stages == 1 and not options.sites:
            raise
        cause, kind = (
            (f"--sites {options.sites}", "site") if options.sites else (f"--stages {stages}", "replica")
        )
        raise InputError(
            f"{error} (with {cause} the graph's nodes are the {counted(nodes, kind)})"
        ) from error


def _count_sites(options: Options, replicas: int, hosts: Sequence[int]) -> int:
    if options.sites != "host":
        if replicas % (sites := int(options.sites or 1)):
            what = counted(replicas, "rank" if options.stages == 1 else "replica")
            raise InputError(f"--sites {sites} does not divide {what}; use a divisor, or --sites host")
        return sites
    pipelines = [set(hosts[first : first + options.stages]) for first in range(0, len(hosts), options.stages)]
    if any(len(each) > 1 for each in pipelines):
        raise InputError("--sites host needs all stages of a pipeline on one host; use --sites N")
    return len(set(hosts)) or 1
