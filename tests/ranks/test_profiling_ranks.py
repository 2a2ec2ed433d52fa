"""Profiling and planning on real ranks."""

import dataclasses
import warnings

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from decentsgd.comm.attaching import attach
from decentsgd.comm.torch_dist.process_group import close_group, open_group
from decentsgd.errors import InputError
from decentsgd.profiling import link_cost, load_plan, partition, profile_layers, profile_network
from decentsgd.profiling.buckets import capped_merge, timeline
from decentsgd.profiling.measurements import LinkCost, NetworkProfile

X, Y = torch.ones(3, 8), torch.tensor([0, 1, 2])


class Shuffled(nn.Module):
    """Runs its layers in another order than it defines them, and one of them twice."""

    def __init__(self, width=40):
        super().__init__()
        self.head, self.first, self.middle = nn.Linear(width, 3), nn.Linear(8, width), nn.Linear(width, width)
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.head(self.middle(self.middle(self.first(x)).relu_()) * self.gain)


@pytest.mark.ranks(2, 3)
def test_all_ranks_get_the_same_measurements_and_plan(comm, shared_path, monkeypatch):
    monkeypatch.setattr(link_cost, "_TRAIN_S", 0.001)
    model = Shuffled()
    network = profile_network(comm, max_bytes=2**16)
    layers = profile_layers(model, X, Y, repeats=1)
    plan = partition(layers, network, comm=comm)
    assert comm.allgather(plan) == [plan] * comm.size
    assert plan.model.compute_s == max(comm.allgather(layers.compute_s))
    assert (network.ranks, network.hosts, network.backend) == (comm.size, 1, "gloo")
    assert network.exchange.sizes_bytes[-1] == network.allreduce.sizes_bytes[-1] == 2**16
    plan.save(shared_path / "plan.json")
    assert load_plan(shared_path / "plan.json", model) == plan


@pytest.mark.ranks(1)
def test_one_rank_has_no_network(comm):
    assert profile_network(comm) is None


@pytest.mark.ranks(2)
def test_ranks_that_disagree_all_get_the_error(comm):
    with pytest.raises(InputError, match="same max_bytes"):
        profile_network(comm, max_bytes=2**16 << comm.rank)
    with pytest.raises(InputError, match="different models"):
        partition(profile_layers(Shuffled(8 + comm.rank), X, Y, repeats=1), comm=comm)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("ends", [(7,), (1, 2, 3, 4, 5, 6, 7), (2, 3, 7), (5, 6, 7)])
def test_ddp_ends_up_with_the_planned_buckets(comm, ends):
    model = Shuffled()
    wire = LinkCost(1e-4, 1e-9, 1e9, 1024, 1.0, 0.0, (1024,), (1e-4,))
    plan = partition(
        profile_layers(model, X, Y, repeats=1), NetworkProfile(2, 2, "gloo", wire, wire), comm=comm
    )
    gradients = plan.model.gradients
    ddp_plan = dataclasses.replace(plan.ddp, buckets=timeline(gradients, ends, wire), single_cap_bytes=600)
    with warnings.catch_warnings(action="ignore"):
        options = dataclasses.replace(plan, ddp=ddp_plan).ddp_options()
    if "bucket_cap_mb" in options:
        ends = capped_merge(gradients, 600)

    names, seen = {parameter: name for name, parameter in model.named_parameters()}, []
    group = open_group(attach(comm), "gloo", timeout=120, device="cpu")

    def record(_, bucket):
        seen.append(tuple(names[parameter] for parameter in bucket.parameters()))
        return group.allreduce([bucket.buffer()]).get_future().then(lambda done: done.value()[0])

    ddp = DistributedDataParallel(model, process_group=group, **options)
    ddp.register_comm_hook(None, record)
    for _ in range(2):
        seen.clear()
        ddp(X).sum().backward()
    close_group(group)
    assert seen == [bucket.gradients for bucket in timeline(gradients, ends, wire)]
