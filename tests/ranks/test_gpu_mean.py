"""The mean on GPUs. The pretend one notices any wait of the host and any access that could be reordered."""

import contextlib
import copy
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch import nn

import dense_mean as dense
from decentsgd import Gossip
from decentsgd.algorithms import Mean
from decentsgd.comm.attaching import attach
from decentsgd.comm.torch_dist.process_group import close_group, open_group
from pretend_gpu import pretending


def meet(comm, device, while_stepping=contextlib.nullcontext, graph=None, **options):
    """The model after two meetings, and their route."""
    model = dense.model().to(device)
    rule = Mean(period=2, graph=graph)
    with Gossip(model, algorithm=rule, wire="diff8", comm=comm, timeout=60, **options) as gossip:
        dense.add(model, dense.push(0)[comm.rank])
        gossip.step()
        loss = torch.ones((), device=device)
        with while_stepping():
            for _ in range(4):
                gossip.step(loss)
    return dense.values(model), gossip.route


def assert_common_and_near(comm, result, expected):
    dense.assert_near(result, expected, share=0.1)  # a GPU evens in 16 bits
    np.testing.assert_allclose(comm.allgather(result), [result] * comm.size, atol=1e-8)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("route", "overlap", "graph"),
    [("NCCL", False, None), ("NCCL", True, None), ("NCCL", True, "star"), ("staged", True, None)],
)
def test_a_gpu_finds_the_cpus_step_and_on_nccl_the_host_never_waits(comm, route, overlap, graph):
    expected, _ = meet(comm, "cpu", graph=graph, overlap=overlap)
    with pretending(comm.rank if route == "NCCL" else "shared") as gpu:
        watch = gpu.never_waiting if route == "NCCL" else contextlib.nullcontext
        result, taken = meet(comm, "cuda", watch, graph, overlap=overlap)
    assert taken.startswith(route)
    assert_common_and_near(comm, result, expected)


@pytest.mark.any_mpi
@pytest.mark.ranks(2)
@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
@pytest.mark.skipif(torch.cuda.is_available(), reason="the interpreter leaves Triton unable to compile")
@pytest.mark.parametrize("cpus", [0, 1])
def test_tritons_kernels_find_the_cpus_step_also_beside_a_cpu(comm, cpus):
    expected, _ = meet(comm, "cpu", overlap=True)
    with pretending(comm.rank, triton="interpret") as gpu:
        result, _ = meet(comm, "cpu" if comm.rank < cpus else "cuda", gpu.never_waiting, overlap=True)
    assert gpu.counts["Triton kernels"] == (0 if comm.rank < cpus else 3 * 5)  # five in each meeting
    assert_common_and_near(comm, result, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("own_gpus", [True, False])
def test_a_loaded_state_is_not_freed_under_the_exchange_and_a_rate_on_the_gpu_is_not_read(comm, own_gpus):
    with pretending(comm.rank if own_gpus else "shared") as gpu:
        model = dense.model().cuda()
        optimizer = torch.optim.SGD(model.parameters(), torch.ones((), device="cuda"))
        with Gossip(model, optimizer=optimizer, algorithm=Mean(period=1), overlap=True, comm=comm) as gossip:
            gossip.step()
            gossip.load_state_dict(gossip.state_dict())
            with gpu.never_waiting():
                for _ in range(2):
                    optimizer.step()
                    gossip.step()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("ordered", "route"), [("0", "staged"), ("1", "NCCL")])
def test_nccl_is_left_to_a_sites_own_group_unless_their_launches_are_ordered(
    comm, monkeypatch, ordered, route
):
    monkeypatch.setenv("NCCL_LAUNCH_ORDER_IMPLICIT", ordered)
    site = comm.Split(comm.rank // 2)
    with pretending(comm.rank):
        group = open_group(attach(site), "nccl", device="cuda")
        with Gossip(dense.model().cuda(), site=comm.rank // 2, traffic=0.01, comm=comm) as gossip:
            assert gossip.route.startswith(route)
        close_group(group)
    site.Free()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("captured", ["before", "after"])
def test_weights_keep_the_addresses_that_a_cuda_graph_holds(comm, captured):
    def capture():
        gpu.pools.append((0, 1))
        return [p.data_ptr() for p in model]

    with pretending(comm.rank) as gpu:
        model = dense.model().cuda()
        held = capture() if captured == "before" else None
        with Gossip(model, comm=comm, overlap=True) as gossip:
            held = held or capture()
            dense.add(model, dense.push(0)[comm.rank])
            gossip.step()
        assert [p.data_ptr() for p in model] == held
        dense.assert_near(dense.values(model), dense.push(0)[:2].mean(0))


@contextlib.contextmanager
def refusing_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def own_gpu(comm):
    torch.cuda.set_device(gpu := torch.device("cuda", comm.rank % torch.cuda.device_count()))
    return gpu


@pytest.mark.cuda
@pytest.mark.ranks(3)
@pytest.mark.parametrize(("overlap", "cpus"), [(False, 0), (True, 0), (True, 1)])
def test_real_gpus_find_the_cpus_step_also_beside_a_cpu(comm, overlap, cpus):
    result, _ = meet(comm, "cpu" if comm.rank < cpus else own_gpu(comm), overlap=overlap)
    assert_common_and_near(comm, result, meet(comm, "cpu", overlap=overlap)[0])


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_on_real_nccl_the_mean_finds_the_staged_bits_and_the_host_never_waits(comm, monkeypatch):
    gpu, results = own_gpu(comm), []
    for overlap in (False, True):
        result, route = meet(comm, gpu, overlap=overlap)
        if not route.startswith("NCCL"):
            pytest.skip(route)
        results.append(result)
    with monkeypatch.context() as patch:
        patch.setenv("DECENTSGD_NCCL", "0")
        np.testing.assert_array_equal(results, [meet(comm, gpu, overlap=each)[0] for each in (False, True)])
    meet(comm, gpu, refusing_syncs, overlap=True)


def small_problem(comm):
    """Sizes that are odd leave some parameters unaligned in the flat buffer."""
    torch.manual_seed(0)
    gpu, model = own_gpu(comm), nn.Sequential(nn.Linear(32, 67), nn.Tanh(), nn.Linear(67, 3))
    inputs = torch.randn(comm.size, 16, 32)[comm.rank].to(gpu)
    return model.to(gpu), inputs


def learner(model, inputs, forward):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def learn():
        optimizer.zero_grad()
        (forward(inputs) - 1).square().mean().backward()
        optimizer.step()

    return learn


def trained(comm, model, learn, **options):
    with Gossip(model, comm=comm, overlap=True, timeout=90, **options) as gossip:
        for _ in range(8):
            learn()
            gossip.step()
    learn()
    return dense.values(model)


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_a_loop_under_reduce_overhead_learns_what_an_eager_one_does(comm):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    model, inputs = small_problem(comm)
    start, other, options = dense.values(model), copy.deepcopy(model), {"algorithm": Mean(2), "wire": "diff8"}
    expected = trained(comm, other, learner(other, inputs, other), **options)
    compiled = torch.compile(model, mode="reduce-overhead")
    result = trained(comm, model, learner(model, inputs, compiled), **options)
    dense.assert_near(result - start, expected - start, share=0.05)
    assert (
        any(get_manager(inputs.device.index).roots.values()) and not counters["inductor"]["cudagraph_skips"]
    )


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_a_graph_that_was_captured_before_goes_on_training_the_model(comm):
    model, inputs = small_problem(comm)
    other = copy.deepcopy(model)
    eager, captured = learner(other, inputs, other), learner(model, inputs, model)
    eager()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # capturing needs a warm-up on a side stream
        captured()
    torch.cuda.synchronize()
    expected = trained(comm, other, eager, broadcast=False)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured()
    dense.assert_near(trained(comm, model, graph.replay, broadcast=False), expected)
