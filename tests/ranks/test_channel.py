import re
import time

import pytest
import torch

from decentsgd import InputError, PeerTimeout
from decentsgd.comm import channel as channel_module
from decentsgd.comm.attaching import attach
from decentsgd.comm.channel import Channel
from decentsgd.comm.mpi import group as messages
from decentsgd.comm.mpi import waiting


@pytest.mark.ranks(2)
@pytest.mark.parametrize("staging", [None, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64, torch.complex64])
def test_any_tensor_arrives_as_it_was_sent(comm, monkeypatch, dtype, staging):
    monkeypatch.setattr(messages, "_MAX_BYTES", 16)  # as if it were above MPI's largest count
    channel, peer = Channel(attach(comm), staging=staging), 1 - comm.rank
    tensors = [(torch.arange(35).reshape(5, 7) % (3 + rank)).to(dtype).t() for rank in range(2)]
    received = torch.zeros(7, 10, dtype=dtype)[:, ::2]
    channel.wait([channel.irecv(received, peer), channel.isend(tensors[comm.rank], peer)], "in the test")
    assert torch.equal(received, tensors[peer])


@pytest.mark.ranks(1, 2, 3, 7)
def test_collectives(comm, monkeypatch):
    monkeypatch.setattr(channel_module, "_BLOCK_BYTES", 64)
    channel, size = Channel(attach(comm)), comm.size
    assert channel.gather("x" * comm.rank, "") == {rank: "x" * rank for rank in range(size)}
    assert channel.from_first(lambda: comm.rank + 5, "") == 5
    with pytest.raises(InputError, match="no good"):
        channel.from_first(lambda: (_ for _ in ()).throw(InputError("no good")), "")
    assert [channel.vote(flag and comm.rank == size - 1).result("") for flag in (False, True)] == [
        False,
        True,
    ]
    for root in range(size):
        channel.broadcast_(tensor := torch.tensor([comm.rank]), root, "")
        assert tensor.item() == root

    values = torch.randn(size, 5, 9, generator=torch.Generator().manual_seed(0))
    for dtype in (torch.float32, torch.bfloat16):
        channel.mean_(mean := values[comm.rank].to(dtype, copy=True).t(), "")
        assert torch.equal(mean, values.to(dtype).double().mean(dim=0).to(dtype).t())
    channel.sum_(count := torch.tensor([2**60 + 1]), "")
    assert count.item() == size * (2**60 + 1)


@pytest.mark.ranks(2)
def test_a_message_of_the_wrong_size_is_an_error(comm):
    channel, peer = Channel(attach(comm)), 1 - comm.rank
    mine = torch.zeros(2 + comm.rank)
    channel.wait([channel.isend(mine, peer)], "")
    with pytest.raises(RuntimeError, match=f"rank {peer} sent a message of another size"):
        channel.wait([channel.irecv(mine, peer)], "")


@pytest.mark.ranks(2)
def test_a_long_wait_speaks_up_once_before_its_timeout(comm, monkeypatch, caplog):
    monkeypatch.setattr(waiting, "_NOTE_S", 0.0)
    monkeypatch.setattr(waiter := attach(comm).waiter, "_noted", False)
    for _ in range(2 * (comm.rank == 0)):
        end = time.monotonic() + 2.5
        waiter.until(lambda end=end: time.monotonic() > end, 10, "in step 7", lambda: [1])
    notes = re.findall(r"waited \d+ s for rank 1 in step 7, and gives up after 10 s", caplog.text)
    assert len(notes) == (comm.rank == 0)


@pytest.mark.ranks(3)
def test_a_timeout_names_the_silent_rank_at_the_end_of_a_chain(comm, monkeypatch):
    monkeypatch.setattr("decentsgd.comm.mpi.roll_call._ANSWER_S", 4)  # for a busy machine
    channel, token = Channel(attach(comm)), torch.zeros(1)
    if comm.rank == 0:
        with pytest.raises(
            PeerTimeout, match=r"waited 0.5 s for rank 1 in step 7, and ranks? 2\b.* did not answer"
        ):
            channel.wait([channel.irecv(token, 1)], "in step 7", timeout=0.5)
        comm.send(None, 2)
    elif comm.rank == 1:
        channel.wait([channel.irecv(token, 2)], "in step 6")
        channel.wait([channel.isend(token, 0)], "")
    else:
        while not comm.iprobe(0):
            time.sleep(0.01)
        comm.recv(source=0)
        channel.wait([channel.isend(token, 1)], "")
    channel.barrier("")


@pytest.mark.ranks(2)
def test_forgotten_channels_do_not_use_up_mpis_communicators(comm):
    assert sum(Channel(attach(comm)).size for _ in range(2100)) == 4200  # MPICH has 2,048
