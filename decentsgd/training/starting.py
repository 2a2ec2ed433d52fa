"""From a command line to an exit code. Whatever can be refused without torch is refused before it loads."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from decentsgd import world
from decentsgd.errors import InputError
from decentsgd.training import signals
from decentsgd.training.exits import BAD_INPUT, DONE, print_error

if TYPE_CHECKING:
    import networkx as nx

    from decentsgd.training.command_line import Request
    from decentsgd.training.options import Options

# What may rightly differ between the hosts of one job.
LOCAL_OPTIONS = ("data_root", "device", "workers")


def run(argv: Sequence[str], comm: Any = None) -> int:
    """Train as `python -m decentsgd.train ARGV` does, and return its exit code. All ranks of `comm` call it.

    `comm` is an mpi4py communicator, by default the whole job. The call seeds the global random generators.
    """
    with signals.listening(), contextlib.ExitStack() as start_up:
        if gc.isenabled():  # collecting while torch loads frees nothing, and takes a quarter of the time
            gc.disable()
            start_up.callback(gc.enable)
        # Imported here, as is torch below, so that a stop signal during these seconds is already handled.
        from decentsgd.training import command_line

        argv = [str(word) for word in argv]
        prints = (world.launcher_rank() if comm is None else comm.rank) == 0
        if command_line.wants_help(argv):
            if prints:
                print(command_line.help_text(), end="")
            return DONE
        try:
            request, comm, graph = _check(argv, comm)
        except InputError as error:
            if prints:
                print_error(str(error))
            return BAD_INPUT

        from decentsgd.training.job import run_job

        return run_job(request, comm, graph, started=start_up.close)


def _check(argv: list[str], comm: Any) -> tuple[Request, Any, nx.Graph | None]:
    """Read the command line on every rank. Anything wrong on one rank is raised on all."""
    from decentsgd.training.command_line import parse, show
    from decentsgd.training.options import flag

    verdict: InputError | dict[str, Any]
    try:
        request = parse(argv)
    except InputError as error:
        verdict = error
    else:
        verdict = request.options.record()
    try:
        comm = world.attach(comm)
    except InputError:
        if isinstance(verdict, InputError):
            raise verdict from None
        raise
    if not isinstance(verdict, InputError):
        try:
            graph = _graph_for(request.options, comm.size)
        except InputError as error:
            verdict = error

    # A Channel would load torch. Like MPI's own start-up just before it, this call has no timeout.
    verdicts = comm.allgather(verdict)
    for rank, found in enumerate(verdicts):
        if isinstance(found, InputError):
            raise InputError(f"on rank {rank}: {found}") if rank else found
        for name, value in found.items():
            if value != verdicts[0][name] and name not in LOCAL_OPTIONS:
                raise InputError(
                    f"{flag(name)} is {show(verdicts[0][name])} on rank 0 but {show(value)} on rank {rank}; "
                    "give all ranks the same flags"
                )
    if graph is not None and request.options.schedule is None:
        from decentsgd.graph_manager.building import default_name

        options = dataclasses.replace(request.options, schedule=default_name([graph]))
        request = dataclasses.replace(request, options=options)
    return request, comm, graph


def _graph_for(options: Options, ranks: int) -> nx.Graph | None:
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
    if not options.gossips:
        return None

    from decentsgd.graph_manager import load_graph

    try:
        return load_graph(options.graph, ranks // stages, seed=options.seed)
    except InputError as error:
        if stages == 1:
            raise
        raise InputError(
            f"{error} (with --stages {stages} the graph's nodes are the {ranks // stages} replicas)"
        ) from error
