"""The mean on the pretend GPU, which notices any wait of the host and any access that could be reordered."""

import numpy as np
import pytest

import dense_mean as dense
from decentsgd import Gossip
from decentsgd.algorithms import Mean
from pretend_gpu import pretending


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("route", "overlap", "graph"),
    [("NCCL", False, None), ("NCCL", True, None), ("NCCL", True, "star"), ("staged", True, None)],
)
def test_a_gpu_finds_the_cpus_step_and_on_nccl_the_host_never_waits(comm, route, overlap, graph):
    def run(device, gpu=None):
        model = dense.model().to(device)
        rule = Mean(period=2, graph=graph)
        with Gossip(model, algorithm=rule, wire="diff8", overlap=overlap, comm=comm, timeout=60) as gossip:
            dense.add(model, dense.push(0)[comm.rank])
            gossip.step()
            before = gpu and gpu.counts["syncs"]
            for _ in range(4):
                gossip.step()
            assert gpu is None or gossip.route.startswith(route)
            assert gpu is None or route != "NCCL" or gpu.counts["syncs"] == before
        return dense.values(model)

    expected = run("cpu")
    with pretending(comm.rank if route == "NCCL" else "shared") as gpu:
        result = run("cuda", gpu)
    dense.assert_near(result, expected, share=0.1)  # a GPU evens in bfloat16
    np.testing.assert_allclose(comm.allgather(result), [result] * 3, atol=1e-8)
