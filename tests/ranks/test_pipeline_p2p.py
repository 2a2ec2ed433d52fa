import os
from collections import namedtuple

import pytest
import torch
import torch.distributed as dist

from decentsgd import pipeline as p2p
from decentsgd.errors import InputError, PeerTimeout
from decentsgd.pipeline import Link

SHAPE = (32, 128, 512)
Pair = namedtuple("Pair", "hidden mask")


@pytest.fixture(params=["mpi", "gloo", "mpi-staged"])
def link(request, comm, monkeypatch):
    if not comm:
        yield None
        return
    if request.param == "mpi-staged":
        monkeypatch.setenv("DECENTSGD_STAGING", "1")
    with Link(comm, backend=request.param.removesuffix("-staged"), timeout=120, device="cpu") as link:
        yield link


def marked(number):
    """Every element differs from its neighbours, and from those of any other number."""
    return (torch.arange(32 * 128 * 512) * 8 + number).float().view(SHAPE)


def expect(received, number, at_the_end):
    assert received is None if at_the_end else torch.equal(received, marked(number))


@pytest.mark.ranks(4)
def test_every_function_on_every_stage(comm, link):
    stage = link.stage
    assert (stage, link.stages, link.is_first, link.is_last) == (comm.rank, 4, stage == 0, stage == 3)

    assert p2p.recv_tensor_meta(link) == (None if link.is_first else ((*SHAPE, stage - 1), torch.bfloat16))
    p2p.send_tensor_meta(torch.empty(*SHAPE, stage, dtype=torch.bfloat16, device="meta"), link)

    expect(p2p.recv_forward(link), stage - 1, link.is_first)
    p2p.send_forward(marked(stage), link)
    expect(p2p.recv_backward(link), stage + 5, link.is_last)
    p2p.send_backward(marked(stage + 4), link)

    expect(p2p.send_backward_recv_forward(marked(stage + 4), link), stage - 1, link.is_first)
    expect(p2p.send_forward_recv_backward(marked(stage), link), stage + 5, link.is_last)


@pytest.mark.ranks(2)
def test_a_combined_call_can_meet_two_separate_ones(comm, link):
    if link.is_first:
        expect(p2p.send_forward_recv_backward(marked(1), link), 2, False)
    else:
        p2p.send_backward(p2p.recv_forward(link) + 1, link)


@pytest.mark.ranks(2)
def test_values_arrive_as_they_were(comm, link):
    torch.manual_seed(0)
    tensors = [
        torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).requires_grad_(),
        torch.randn(3, 4).bfloat16().T,
        torch.randn(4, dtype=torch.complex64).conj(),
        torch.rand(5) > 0.5,
        torch.tensor(2**53 + 1),
        torch.empty(0, 7),
        torch.randn(4, 6)[:, ::2],
        torch.randn(3).expand(2, 3),
        torch.randn(4)[2::5],
    ]
    p2p.send_forward({"all": tensors, "pair": Pair(tensors[0], None), "length": 3}, link)
    if received := p2p.recv_forward(link):
        assert received["length"] == 3 and received["pair"].mask is None
        assert received["pair"].hidden is received["all"][0]
        for ours, theirs in zip(received["all"], tensors, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
            assert ours.is_leaf and ours.requires_grad == theirs.requires_grad
        assert [each.stride() for each in received["all"][:2]] == [each.stride() for each in tensors[:2]]


@pytest.mark.ranks(2)
def test_descriptions_on_either_side_of_the_header_size(comm, link):
    exchange = p2p.send_forward_recv_backward if link.is_first else p2p.send_backward_recv_forward
    for length in [*range(975, 990), 100_000]:
        assert exchange(str(link.stage) * length, link) == str(1 - link.stage) * length


@pytest.mark.ranks(3)
@pytest.mark.parametrize("backend", ["mpi", "gloo"])
def test_a_timeout_names_the_stage_and_its_rank(comm, backend):
    pair = comm.Split(comm.rank == 1)
    with Link(pair, backend=backend, timeout=120, device="cpu") as link:
        if comm.rank == 0:
            # Shortened only now, because a loaded machine can be slow to connect.
            link._timeout = 0.2
            if backend == "mpi":
                link._group.channel.group.timeout = 0.2
            with pytest.raises(PeerTimeout, match=r"stage 1 did not send to stage 0: .*0\.2 s for rank 2"):
                p2p.recv_backward(link)
        comm.Barrier()
    pair.Free()


@pytest.mark.ranks(2)
def test_a_link_outlives_the_default_group(comm, link):
    dist.init_process_group(
        "decentsgd", store=dist.HashStore(), rank=comm.rank, world_size=2, pg_options=comm
    )
    dist.destroy_process_group()
    p2p.send_forward(marked(3), link)
    expect(p2p.recv_forward(link), 3, link.is_first)


@pytest.mark.ranks(2)
def test_misuse_is_explained(comm):
    with Link(comm, device="cpu") as link:
        with pytest.raises(InputError, match="cannot talk to stage 2"):
            link.receive(2)
        with pytest.raises(InputError, match="a function cannot be sent"):
            link.send(lambda: None, 1 - link.stage)
    with pytest.raises(InputError, match="closed"):
        link.receive(1 - link.stage)


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("backend", ["mpi", "gloo", "nccl"])
def test_tensors_on_gpus(comm, backend):
    if backend == "nccl" and torch.cuda.device_count() < 2 and "NCCL_HOSTID" not in os.environ:
        pytest.skip("NCCL needs a GPU for each rank")
    with Link(comm, backend=backend, timeout=120, device="cuda") as link:
        exchange = p2p.send_forward_recv_backward if link.is_first else p2p.send_backward_recv_forward
        received = exchange(marked(link.stage).to(link.device), link)
        assert received.device == link.device
        expect(received.cpu(), 1 - link.stage, False)
