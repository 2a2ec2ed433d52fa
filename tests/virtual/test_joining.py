import numpy as np
import pytest
import torch

import dense
from decentsgd import Gossip
from joining import check_join


@pytest.mark.virtual(4)
@pytest.mark.parametrize("lengths", [(5, 5, 5, 5), (0, 7, 3, 6), (70, 1, 2, 69)], ids=str)
@pytest.mark.parametrize("options", [{"budget": 0.3}, {"overlap": True}, {"leader": True}], ids=str)
def test_finished_ranks_go_on_mixing_until_the_last_has_finished(comm, lengths, options):
    check_join(comm, lengths, **options)


@pytest.mark.virtual(4)
@pytest.mark.parametrize("sited", [False, True])
def test_drift_correction_still_keeps_the_mean(comm, sited):
    model = dense.Vector()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    site = comm.rank // 2 if sited else None
    gossip = Gossip(model, optimizer=optimizer, drift=0.2, budget=0.5, site=site, group=comm)
    with gossip.join():
        for _ in range(3 + 4 * comm.rank):
            model.x.grad = torch.full_like(model.x, comm.rank)
            optimizer.step()
            gossip.step()
    gossip.average()
    moved = 0.1 * np.mean([rank * (3 + 4 * rank) for rank in range(4)])
    np.testing.assert_allclose(model.x.detach(), dense.start(1)[0] - moved, atol=1e-12)


@pytest.mark.virtual(2)
@pytest.mark.parametrize("call", ["average", "averaged", "disagreement", "finish", "close", "join"])
def test_a_call_that_needs_all_ranks_is_refused_inside(comm, call):
    gossip = Gossip(dense.Vector(), group=comm)
    with gossip.join(), pytest.raises(RuntimeError, match=rf"{call}\(\) needs all ranks"):
        getattr(gossip, call)().__enter__()
    assert gossip.disagreement() == 0


@pytest.mark.virtual(3)
def test_gradient_tracking_forgets_the_gradient_of_a_finished_rank(comm):
    """Rank 0 stops after one step towards 100. The others pull to 1 and 2, so all must end between those."""
    model = dense.Vector(3)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    gossip = Gossip(model, "ring", optimizer=optimizer, algorithm="gradient-tracking", group=comm)
    with gossip.join():
        for _ in range(200 if comm.rank else 1):
            model.x.grad = model.x.detach() - (comm.rank or 100)
            optimizer.step()
            gossip.step()
    np.testing.assert_allclose(model.x.detach(), 1.5, atol=1e-6)


@pytest.mark.virtual(3)
def test_a_rank_whose_iterator_runs_out_has_finished(comm):
    model, batches = dense.Vector(), iter(range(2 + comm.rank))
    gossip = Gossip(model, group=comm)
    with pytest.raises(StopIteration), gossip.join():
        while True:
            model.x.data += next(batches)
            gossip.step()
    gossip.average()
    assert gossip.steps == 4
    np.testing.assert_allclose(model.x.detach(), dense.start(1)[0] + (1 + 3 + 6) / 3)
