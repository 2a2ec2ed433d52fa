"""join() where the ranks that still train wait outside MPI, as they do on a GPU."""

import numpy as np
import pytest
import torch

import dense
from async_checks import eventually
from decentsgd import Gossip
from decentsgd.comm.agreement import Agreement
from decentsgd.comm.attaching import attach
from decentsgd.comm.mpi import library
from pretend_gpu import pretending


@pytest.mark.ranks(3)
@pytest.mark.parametrize("threads", [True, False])
def test_a_vote_is_decided_while_other_ranks_make_no_call(comm, shared_path, monkeypatch, threads):
    monkeypatch.setattr(library, "allows_threads", lambda: threads)
    ranks = Agreement(attach(comm), timeout=60)
    for reader in range(comm.size):
        vote, read = ranks.vote(comm.rank == 1), shared_path / str(reader)
        if comm.rank != reader:
            eventually(read.exists)
        assert vote.result("in the test")
        read.touch()


@pytest.mark.ranks(3)
def test_ranks_on_nccl_leave_at_different_steps(comm):
    lengths = (0, 4, 2)
    with pretending(comm.rank):
        model = dense.Vector(dtype=torch.float32).to("cuda")
        with Gossip(model, "ring", "fixed", comm=comm, timeout=60) as gossip, gossip.join():
            for _ in range(lengths[comm.rank]):
                model.x.data += 1
                gossip.step()
        assert gossip.route.startswith("NCCL") and gossip.steps == 4
        mine = model.x.detach().cpu().numpy()
    np.testing.assert_allclose(np.mean(comm.allgather(mine), 0), dense.start(1)[0] + 2, atol=1e-5)
