"""Sites with the user's own DDP or FSDP2 inside, on gloo."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from decentsgd import AsyncGossip, Gossip, InputError
from decentsgd.comm.channel import Channel

pytestmark = pytest.mark.any_mpi

STEPS = 5


@pytest.fixture
def mesh(comm, shared_path, monkeypatch):
    """Two sites of two ranks."""
    if not comm:
        yield None
        return
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{shared_path}/store", rank=comm.rank, world_size=comm.size)
    yield init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "inside"))
    dist.barrier()
    dist.destroy_process_group()


def network(seed=0):
    """Its rows do not divide evenly, and one rank's shards of the last layer are empty."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1)).double()


def sharded(model, mesh):
    fully_shard(model[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


def first_fsdp(mesh):
    return FullyShardedDataParallel(network(), mesh["inside"].get_group(), device_id=torch.device("cpu"))


def batch(t, *ranks):
    draws = (torch.Generator().manual_seed(10 * t + rank) for rank in ranks)
    return torch.cat([torch.randn(4, 6, dtype=torch.float64, generator=draw) for draw in draws])


def learn(model, optimizer, x):
    optimizer.zero_grad()
    (model(x) - x[:, :1]).square().mean().backward()
    optimizer.step()


def train(gossip, model, optimizer, rank, until=STEPS):
    for t in range(gossip.steps, until):
        learn(model, optimizer, batch(t, rank))
        gossip.step()


def reference():
    """Each site as one process with both batches. They go a quarter of the way to each other."""
    models = [network(), network()]
    optimizers = [torch.optim.Adam(model.parameters(), 0.05) for model in models]
    for t in range(STEPS):
        for site in (0, 1):
            learn(models[site], optimizers[site], batch(t, 2 * site, 2 * site + 1))
        for a, b in zip(*(model.parameters() for model in models), strict=True):
            a.data, b.data = 0.75 * a.data + 0.25 * b.data, 0.25 * a.data + 0.75 * b.data
    return models


def whole(model):
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("inside", ["ddp", "fsdp"])
def test_sites_match_one_process_for_each(comm, mesh, inside, monkeypatch):
    site = comm.rank // 2
    if inside == "ddp":
        model = DistributedDataParallel(network(site), process_group=mesh["inside"].get_group())
    else:
        model = sharded(network(site), mesh["inside"])
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    with warnings.catch_warnings(action="error"):
        gossip = Gossip(model, schedule=[[0.75, 0.25], [0.25, 0.75]], site=site, comm=comm)
    with monkeypatch.context() as patch:
        patch.setattr(Channel, "reduce_scatter_", None)  # the site is not averaged a second time
        if inside == "fsdp":
            patch.setattr(Channel, "all_gather_", None)
        train(gossip, model, optimizer, comm.rank)
    expected = reference()
    torch.testing.assert_close(whole(model), whole(expected[site]))
    assert sum(comm.allgather(gossip.bytes_sent)) == 2 * STEPS * 8 * 57
    if inside == "fsdp":
        assert sum(map(len, gossip._engine.model.buffers)) == [37, 20][comm.rank % 2]

    mean = copy.deepcopy(expected[0])
    for mine, other in zip(mean.parameters(), expected[1].parameters(), strict=True):
        mine.data = (mine.data + other.data) / 2
    distance = sum((a - b).square().sum() for a, b in zip(whole(mean), whole(expected[0]), strict=True))
    assert gossip.disagreement() == pytest.approx(distance.item())
    x = batch(99, 0)
    with torch.no_grad():  # which leaves FSDP's root gathered
        torch.testing.assert_close(model(x), expected[site](x))
        with gossip.averaged():
            torch.testing.assert_close(model(x), mean(x))
        torch.testing.assert_close(model(x), expected[site](x))
    gossip.average()
    gossip.close()
    torch.testing.assert_close(whole(model), whole(mean))


@pytest.mark.ranks(4)
def test_shards_stream_on_a_narrow_wire_and_resume_exactly(comm, mesh):
    def build():
        model = sharded(network().float(), mesh["inside"])
        model.register_forward_pre_hook(lambda _, x: x[0].float(), prepend=True)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        options = {"wire": "diff8", "drift": 0.1, "overlap": True, "site": comm.rank // 2}
        return Gossip(model, optimizer=optimizer, comm=comm, **options), model, optimizer

    train(*(first := build()), comm.rank, 3)
    (second := build())[0].load_state_dict(first[0].state_dict())
    for each in first, second:
        train(*each, comm.rank)
        each[0].close()
    torch.testing.assert_close(whole(first[1]), whole(second[1]), rtol=0, atol=0)


@pytest.mark.ranks(4)
def test_shards_that_do_not_fit_the_sites_are_refused(comm, mesh):
    partly = network()
    fully_shard(partly[0], mesh=mesh["inside"])
    for model, site, message in [
        (sharded(network(), mesh["inside"]), None, "give Gossip each rank's site"),
        (sharded(network(), mesh["across"]), comm.rank // 2, "not over just the site of ranks 0, 1"),
        (sharded(network(), mesh), 0, "0.weight is not sharded over all ranks"),
        (partly, comm.rank // 2, "2.weight is not sharded over all ranks"),
        (first_fsdp(mesh), comm.rank // 2, "gives ranks ., . different shards"),
        (first_fsdp(mesh), None, "gives ranks ., . different shards"),
    ]:
        with pytest.raises(InputError, match=message):
            Gossip(model, site=site, comm=comm)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("given", ["the wrapper", "the module", "the module, before it is wrapped"])
def test_gossip_between_ranks_that_ddp_keeps_equal_says_so_once(comm, mesh, given):
    model = network()
    with warnings.catch_warnings(record=True, action="always") as said:
        wrapper = None if "before" in given else DistributedDataParallel(model)
        gossip = Gossip(wrapper if given == "the wrapper" else model, comm=comm)
        train(
            gossip, wrapper or DistributedDataParallel(model), torch.optim.SGD(model.parameters()), comm.rank
        )
    text = "already keeps this model equal with that of ranks 1, 2, 3"
    assert sum(text in str(each.message) for each in said) == (comm.rank == 0)


@pytest.mark.ranks(4)
def test_asynchronous_gossip_refuses_ranks_that_step_together(comm, mesh):
    wrapper = DistributedDataParallel(model := network())
    for each in wrapper, model, sharded(network(), mesh["inside"]), first_fsdp(mesh):
        with pytest.raises(InputError, match="under DDP or FSDP"):
            AsyncGossip(each, group=comm)
