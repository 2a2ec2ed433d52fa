"""Shared memory, messages and staging give the same bits, without allocating in a step."""

import errno
import gc
import os
import pickle
import threading

import pytest
import torch

import dense
from decentsgd import Gossip
from decentsgd.algorithms import Algorithm, Choco
from decentsgd.comm.mpi import library
from dense import Vector, train
from examples.own_codec import Threshold
from pretend_gpu import pretending

CASES = [
    {},
    {"overlap": True},
    {"wire": "bf16"},
    {"graph": "ring", "schedule": "matcha", "budget": 0.6},
    {"graph": "star", "schedule": "fixed", "overlap": True, "wire": "fp16"},
    {"graph": "ring", "overlap": True},
]


def run(comm, dtype=torch.float32, device="cpu", **options):
    model = Vector(1237, dtype).to(device)
    with Gossip(model, comm=comm, **options) as gossip:
        train(gossip, model, comm, range(7))
        carried = gossip._channel.bytes_sent
    return model.x.detach().cpu().view(torch.uint8), carried


@pytest.mark.ranks(5)
@pytest.mark.parametrize(
    ("options", "dtype"),
    [(options, torch.float32) for options in CASES]
    + [(options, torch.bfloat16) for options in CASES if "wire" not in options],  # no wire is narrower
    ids=str,
)
def test_placement_and_piece_size_change_no_bit(comm, monkeypatch, options, dtype):
    expected, on_one_host = run(comm, dtype, **options)
    assert torch.equal(run(comm, dtype, piece_bytes=1000, **options)[0], expected)

    monkeypatch.setattr(library, "host_ranks", lambda comm: [0, 1, 2] if comm.rank < 3 else [3, 4])
    assert torch.equal(run(comm, dtype, piece_bytes=700, **options)[0], expected)

    monkeypatch.setenv("DECENTSGD_SHARED_MEMORY", "0")
    result, by_message = run(comm, dtype, **options)
    assert torch.equal(result, expected)
    assert by_message > on_one_host + 1237  # so the first run really used shared memory

    monkeypatch.setenv("DECENTSGD_STAGING", "1")
    assert torch.equal(run(comm, dtype, piece_bytes=400, **options)[0], expected)


@pytest.mark.ranks(3)
def test_the_number_of_difference_units_in_flight_changes_no_bit(comm):
    def mixed(piece_bytes):
        model = Vector(5 * 2**18 + 9, torch.float32)
        with Gossip(model, "star", "fixed", wire="diff4", piece_bytes=piece_bytes, comm=comm) as gossip:
            model.x.data.normal_(generator=torch.Generator().manual_seed(comm.rank))
            before = gossip.disagreement()
            gossip.step()
            assert gossip.disagreement() < 0.5 * before
        return model.x.detach()

    one_at_a_time = mixed(16)
    assert torch.equal(mixed(70_000), one_at_a_time) and torch.equal(mixed(None), one_at_a_time)


@pytest.mark.ranks(2)
def test_short_shared_memory_on_one_rank_falls_back_to_messages(comm, monkeypatch):
    expected, in_shared_memory = run(comm)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    if comm.rank == 1:
        monkeypatch.setattr(os, "posix_fallocate", full)
    result, by_message = run(comm)
    assert torch.equal(result, expected) and by_message > in_shared_memory + 1237


@pytest.mark.ranks(2)
def test_the_model_outlives_its_gossip(comm):
    model = Vector(2**18)
    Gossip(model, comm=comm).close()
    gc.collect()
    model.x.data.fill_(comm.rank)
    comm.Barrier()
    model.x.sum().backward()
    assert (model.x == comm.rank).all()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("memory", ["0", "1"], ids=["messages", "shared"])
@pytest.mark.parametrize("options", [{}, {"graph": "star", "schedule": "fixed", "wire": "bf16"}], ids=str)
def test_a_step_allocates_and_pickles_nothing(comm, monkeypatch, options, memory):
    monkeypatch.setenv("DECENTSGD_SHARED_MEMORY", memory)
    gossip = Gossip(Vector(2**20), comm=comm, **options)
    for _ in range(3):
        gossip.step()
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True)
    with monkeypatch.context() as patch, profiler as profile:
        patch.setattr(pickle, "dumps", None)
        torch.empty(25)  # shows that the profiler sees allocations
        for _ in range(3):
            gossip.step()
    assert max(event.cpu_memory_usage for event in profile.events()) == 100


@pytest.mark.ranks(2)
def test_overlap_completes_while_the_user_makes_no_call(comm):
    finished = threading.Event()

    class Signalling(Algorithm):
        def update(self, x, neighbours):
            neighbours.mix_(x)
            finished.set()

    model = Vector(2**21)
    with Gossip(model, algorithm=Signalling(), overlap=True, comm=comm) as gossip:
        model.x.data.fill_(comm.rank)
        gossip.step()
        assert finished.wait(120)
        assert (model.x == comm.rank).all()
    assert (model.x == 0.5).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("overlap", [False, True])
def test_messages_of_varying_size_give_the_same_bits_on_every_route_of_a_gpu(comm, overlap):
    options = {"algorithm": Choco(Threshold(1.5)), "overlap": overlap, "timeout": 60}
    expected, _ = run(comm, **options)
    for gpu, device in [("shared", "cuda"), (comm.rank, "cuda"), (comm.rank, "cuda" if comm.rank else "cpu")]:
        with pretending(gpu):
            assert torch.equal(run(comm, device=device, **options)[0], expected)


@pytest.mark.cuda
@pytest.mark.ranks(3)
@pytest.mark.parametrize("options", CASES, ids=str)
def test_a_cuda_model_stays_there_and_matches_the_reference(comm, options):
    model = Vector().to(f"cuda:{comm.rank % torch.cuda.device_count()}")
    with Gossip(model, piece_bytes=256, comm=comm, **options) as gossip:
        train(gossip, model, comm, range(7))
    rounding = dense.rounding_to(options.get("wire"))
    rule = lambda X, arcs, t: dense.mix(X, arcs, t, rounding)  # noqa: E731
    assert model.x.is_cuda
    dense.assert_row(model, dense.recurrence(gossip.schedule, 3, 7, rule, "overlap" in options), comm, 1e-9)


@pytest.mark.cuda
@pytest.mark.ranks(3)
def test_choco_and_the_exact_mean_on_cuda(comm):
    model = Vector().cuda()
    gossip = Gossip(model, "ring", "fixed", algorithm="choco", comm=comm)
    train(gossip, model, comm, range(7))
    gossip.average()
    mean = dense.recurrence(gossip.schedule, 3, 7, dense.choco(dense.top_tenth)).mean(axis=0)
    dense.assert_row(model, [mean] * 3, comm, 1e-9)
