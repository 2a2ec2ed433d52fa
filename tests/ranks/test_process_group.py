import copy

import pytest
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import nn

import decentsgd.pipeline  # noqa: F401
from decentsgd.comm.attaching import attach
from decentsgd.comm.torch_dist import process_group
from decentsgd.comm.torch_dist.process_group import close_group, open_group
from decentsgd.errors import InputError, PeerTimeout

both_backends = pytest.mark.parametrize("backend", ["mpi", "gloo"])


def pass_round_the_ring(group, comm, value):
    sent, received = torch.full((70_000,), float(value + comm.rank)), torch.empty(70_000)
    works = [
        group.send([sent], (comm.rank + 1) % comm.size, 0),
        group.recv([received], (comm.rank - 1) % comm.size, 0),
    ]
    for work in works:
        work.wait()
    assert received.unique().tolist() == [value + (comm.rank - 1) % comm.size]


@pytest.mark.ranks(4)
@both_backends
def test_groups_on_reordered_halves_do_not_cross(comm, backend):
    half = comm.Split(comm.rank % 2, -comm.rank)
    first, second = (open_group(attach(half), backend, timeout=60) for _ in range(2))
    assert (first.rank(), first.size()) == (half.rank, 2)
    peer = 1 - half.rank
    sent = [torch.tensor([comm.rank]), torch.tensor([comm.rank + 100])]
    works = [
        dist.isend(each, group=group, group_dst=peer)
        for each, group in zip(sent, [first, second], strict=True)
    ]
    received = torch.empty(2, dtype=torch.int64)
    dist.recv(received[1:], group=second, group_src=peer)
    dist.recv(received[:1], group=first, group_src=peer)
    for work in works:
        work.wait()
    assert received.tolist() == [comm.rank ^ 2, (comm.rank ^ 2) + 100]
    assert not dist.is_initialized()
    close_group(first)
    close_group(second)
    half.Free()


@pytest.mark.ranks(2)
@both_backends
def test_a_default_group_may_come_and_go(comm, backend, shared_path):
    before = open_group(attach(comm), backend, timeout=60)
    dist.init_process_group(
        "gloo", f"file://{shared_path}/store-{backend}", rank=comm.rank, world_size=comm.size
    )
    during = open_group(attach(comm), backend, timeout=60)
    pass_round_the_ring(before, comm, 10)
    pass_round_the_ring(during, comm, 20)
    close_group(during)
    total = torch.tensor(comm.rank + 1)
    dist.all_reduce(total)
    assert total == 3
    dist.destroy_process_group()
    pass_round_the_ring(before, comm, 30)
    close_group(before)


@pytest.mark.ranks(3)
@both_backends
def test_batched_transfers(comm, backend):
    group = open_group(attach(comm), backend, timeout=60)
    world_ranks = comm.allgather(MPI.COMM_WORLD.rank)
    received = torch.empty(3)
    operations = [
        dist.P2POp(dist.isend, torch.arange(3.0) + comm.rank, world_ranks[(comm.rank + 1) % 3], group),
        dist.P2POp(dist.irecv, received, world_ranks[comm.rank - 1], group),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert torch.equal(received, torch.arange(3.0) + (comm.rank - 1) % 3)
    close_group(group)


@pytest.mark.ranks(3)
@both_backends
def test_ddp_gives_the_gradient_of_the_whole_batch(comm, backend):
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 1)).double()
    x = torch.randn(comm.size, 2, 4, dtype=torch.float64)
    model = copy.deepcopy(reference)
    model[0].bias.data += comm.rank
    group = open_group(attach(comm), backend, timeout=60)
    wrapped = nn.parallel.DistributedDataParallel(model, process_group=group)
    for _ in range(3):
        wrapped(x[comm.rank]).mean().backward()
        reference(x).mean().backward()
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-12)
    close_group(group)


@pytest.mark.ranks(3)
def test_the_registered_backend_can_be_the_default_group(comm):
    dist.init_process_group(
        "decentsgd", store=dist.HashStore(), rank=comm.rank, world_size=3, pg_options=comm
    )
    pass_round_the_ring(dist.group.WORLD, comm, 5)
    ends = dist.new_group([0, 2])
    if comm.rank != 1:
        total = torch.tensor([comm.rank + 1.0])
        dist.all_reduce(total, group=ends)
        assert total == 4
    with pytest.raises(InputError, match="SUM or AVG"):
        dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.ranks(2)
def test_a_silent_peer_is_named(comm):
    group = open_group(attach(comm), "mpi", timeout=60)
    group.channel.group.timeout = 0.1
    if comm.rank == 0:
        work = dist.irecv(torch.empty(1), group=group, group_src=1)
        with pytest.raises(PeerTimeout, match="rank 1"):
            work.wait()
    comm.Barrier()
    close_group(group)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("backends", "message"),
    [
        (["mpi", "ucc"], "unknown backend 'ucc'"),
        (["mpi", "gloo"], "rank 1 for gloo"),
        (["nccl"] * 2, "needs a GPU"),
    ],
)
def test_bad_backends_are_refused_everywhere(comm, backends, message):
    with pytest.raises(InputError, match=message):
        open_group(attach(comm), backends[comm.rank], timeout=60, device="cpu")


@pytest.mark.ranks(2)
def test_ranks_that_share_a_gpu_get_gloo(comm, monkeypatch):
    monkeypatch.setattr(process_group.devices, "nccl_identity", lambda device: "one GPU")
    with pytest.raises(InputError, match="a GPU for each rank"):
        open_group(attach(comm), "nccl", timeout=60)
    group = open_group(attach(comm), process_group.NCCL_OR_GLOO, timeout=60)
    pass_round_the_ring(group, comm, 1)
    close_group(group)
