"""What `python -m decentsgd.profile` does once its flags are read."""

from __future__ import annotations

import os
import sys
import tempfile
from argparse import Namespace
from contextlib import closing
from functools import partial
from pathlib import Path

import networkx as nx
import torch
from torch import nn

from decentsgd import data, models
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.comm.launch import launcher_rank
from decentsgd.commands import print_error
from decentsgd.errors import InputError
from decentsgd.factories import load_factory
from decentsgd.graph_manager import build_schedule, load_graph
from decentsgd.graph_manager.schedules.link_aware import LINK_AWARE
from decentsgd.profiling import figure
from decentsgd.profiling.advice import advise, mean_options
from decentsgd.profiling.layers import profile_layers
from decentsgd.profiling.links import MOST_EDGES, check_replaceable, measure_links, node_ranks, save_links
from decentsgd.profiling.network import profile_network
from decentsgd.profiling.partitioner import partition
from decentsgd.profiling.plan import Plan
from decentsgd.profiling.plan_file import read_plan
from decentsgd.profiling.step import is_sequential
from decentsgd.profiling.summary import as_flags, links_summary, summary
from decentsgd.world import World, init, leave

_WHAT = "while profiling"
_AUTOCAST = {None: None, "bf16": torch.bfloat16, "fp16": torch.float16}
_OPTIMIZERS = {
    "adam": "torch.optim:Adam",
    "adamw": "torch.optim:AdamW",
    "muon": "decentsgd.muon:Muon",
    "qgm": "decentsgd.optim:QGM",
}
_SWEEP_BYTES = (2**25, 2**28)


def run(options: Namespace) -> int:
    """Profile, plan and report. Bad input is found before anything is measured, where that can be done."""
    try:
        with closing(Channel(attach(), timeout=options.timeout)) as channel:
            world = channel.together(partial(init, device=options.device), _WHAT)
            ranks = node_ranks(channel, options.sites)
            graph = channel.from_first(partial(_check, options, world.size, len(ranks)), _WHAT)
            plan = _profile(options, world, channel)
            channel.from_first(partial(_report, options, plan), _WHAT)
            if graph is not None:
                measured = measure_links(channel, graph, ranks, options.link_seconds)
                channel.from_first(partial(_report_links, options, world, plan, graph, measured), _WHAT)
    except InputError as error:
        if launcher_rank() == 0:
            print_error(str(error))
        leave(2)
    return 0


def _check(options: Namespace, ranks: int, nodes: int) -> nx.Graph | None:
    """Returns the graph whose edges are to be measured."""
    for path in filter(None, (options.out, options.plot, _links_path(options))):
        _check_writable(Path(path))
    if os.path.isfile(options.out) and os.path.getsize(options.out):
        try:
            read_plan(options.out)
        except InputError:
            raise InputError(
                f"{options.out} is there already and is not a plan; remove it, or choose another --out"
            ) from None
    if options.plot:
        figure.check_format(options.plot)
    if ranks == 1:
        if given := [
            f"--{name}" for name in ("graph", "schedule", "sites", "links") if getattr(options, name)
        ]:
            raise InputError(f"{given[0]} needs a network to measure; start with mpirun -np 2 or more")
        return None
    check_replaceable(Path(_links_path(options)))
    if nodes == 1:
        raise InputError(
            f"--sites {options.sites} puts all {ranks} ranks into one site; there must be two or more"
        )
    try:
        graph = load_graph(options.graph or "complete", nodes)
    except InputError as error:
        raise InputError(f"{error} (its nodes are the {nodes} sites)") if options.sites else error from None
    if options.schedule != LINK_AWARE:
        build_schedule(graph, options.schedule)
    if graph.size() <= MOST_EDGES:
        return graph
    crowded = (
        f"the graph has {graph.size():,} edges, and at most {MOST_EDGES:,} are measured; "
        "give --sites host, or a sparser --graph such as exponential"
    )
    if options.links or options.sites or options.schedule == LINK_AWARE:
        raise InputError(crowded)
    print(f"note: no graph file will be written: {crowded}", file=sys.stderr, flush=True)
    return None


def _links_path(options: Namespace) -> str:
    return options.links or f"{os.path.splitext(options.out)[0]}-links.gml"


def _check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file")
        tempfile.TemporaryFile(
            dir=next(folder for folder in path.absolute().parents if folder.exists())
        ).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; choose another path") from error


def _profile(options: Namespace, world: World, channel: Channel) -> Plan:
    x, y, classes = _batch(options, channel)
    model = channel.together(partial(_model, options, tuple(x.shape[1:]), classes), _WHAT).to(world.device)
    if world.rank == 0:
        source = "random images (no data is read)" if data.describe(options.dataset) else options.dataset
        print(f"profiling {options.model} on {source}, in batches of shape {list(x.shape)}", flush=True)
    factory, autocast = _OPTIMIZERS.get(options.optimizer), _AUTOCAST[options.amp]
    optimizer = partial(load_factory(factory), lr=1e-3) if factory else None
    # All ranks compute at once, as they do in training, so ranks on one host compete for it here too.
    layers = channel.together(
        partial(profile_layers, model, x, y, optimizer=optimizer, autocast=autocast), _WHAT
    )
    largest = max(channel.gather(max(layer.parameter_bytes for layer in layers.layers), _WHAT).values())
    max_bytes = min(max(2 ** largest.bit_length(), _SWEEP_BYTES[0]), _SWEEP_BYTES[1])
    network = profile_network(world.group, device=world.device, max_bytes=max_bytes, timeout=options.timeout)
    # The plan's budget is for ranks on equal links. Sites and link-aware get their advice from the links.
    return partition(
        layers,
        network,
        graph="complete" if options.sites else options.graph or "complete",
        schedule=None if options.sites or options.schedule == LINK_AWARE else options.schedule,
        stages=options.stages,
        comm=world.group,
        timeout=options.timeout,
    )


def _batch(options: Namespace, channel: Channel) -> tuple[torch.Tensor, torch.Tensor, int]:
    """Random images where the data set's shape is known, so that nothing is downloaded."""
    if described := data.describe(options.dataset):
        shape, classes = described
        x, y = torch.randn(options.batch_size, *shape), torch.randint(classes, (options.batch_size,))
    else:
        loaded = data.load(options.dataset, options.data_root, gather=partial(channel.gather, what=_WHAT))
        indices = torch.arange(options.batch_size).numpy() % len(loaded.train)
        (x, y), classes = next(iter(loaded.train.batches([indices]))), loaded.classes
    if options.classes and options.classes < classes:
        raise InputError(
            f"--classes {options.classes} is below the data's {classes}; leave it out or raise it"
        )
    return x, y, options.classes or classes


def _model(options: Namespace, shape: tuple[int, ...], classes: int) -> nn.Module:
    model = models.build(options.model, shape, classes, options.dataset)
    if options.stages and not is_sequential(model):
        raise InputError(f"--stages needs an nn.Sequential, and {options.model} is not one; leave it out")
    if options.stages and options.stages > len(model._modules):
        raise InputError(f"{options.model} has {len(model._modules)} layers; give at most that many --stages")
    return model.train()


def _report(options: Namespace, plan: Plan) -> None:
    print(summary(plan), flush=True)
    plan.save(options.out)
    print(f"\nwrote {options.out}; for DDP, gossip or stages, give it to train as --plan", flush=True)
    if options.plot:
        figure.draw(plan, options.plot)
        print(f"wrote {options.plot}", flush=True)


def _report_links(options: Namespace, world: World, plan: Plan, graph: nx.Graph, measured: nx.Graph) -> None:
    print(links_summary(measured, graph.size(), "sites" if options.sites else "ranks"), flush=True)
    save_links(measured, Path(path := _links_path(options)))
    print(f"\nwrote {path}; plan and train take it as --graph", flush=True)
    if options.stages:  # a pipeline's replicas gossip, and which links they use was not planned
        return
    assert plan.network is not None
    shared = 0.0 if options.sites else plan.network.exchange.cost_s_per_byte
    model, asks_for_gossip = plan.model, options.graph or options.schedule
    advice = None if asks_for_gossip else mean_options(measured, model, shared)
    if advice is None:  # only gossip has a use for the plan
        advice = advise(graph, measured, model.compute_s, model.values, options.schedule, shared)
        source = path if advice.get("schedule") == LINK_AWARE else options.graph
        advice = {"plan": options.out, "graph": source, **advice}
    chosen = {**options.repeated, "sites": options.sites, **advice}
    hosts = plan.network.hosts
    launcher = (
        f"mpirun -np {world.size} python"
        if world.comm is not None
        else f"torchrun{f' --nnodes {hosts}' * (hosts > 1)} --nproc-per-node {world.size // hosts}"
    )
    print(f"\nTo train, on the same hosts:\n  {launcher} -m decentsgd.train {as_flags(chosen)}", flush=True)
