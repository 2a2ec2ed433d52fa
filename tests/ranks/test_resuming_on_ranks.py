"""`Gossip.resume` where states travel between processes, where the model is sharded, and on a GPU."""

import pytest
import torch
from test_sites_on_ranks import mesh, network, sharded, train, whole  # noqa: F401

import toys
from decentsgd import Gossip, InputError
from pretend_gpu import pretending


@pytest.mark.ranks(4)
def test_shards_resume_in_the_same_place_of_any_site(comm, mesh):  # noqa: F811
    model = sharded(network(), mesh["inside"])
    gossip = Gossip(model, site=comm.rank // 2, overlap=True, comm=comm)
    train(gossip, model, torch.optim.SGD(model.parameters(), 0.1), comm.rank)
    states = comm.gather(gossip.state_dict(), root=3) or []
    gossip.finish()
    own = whole(model)
    gossip.average()

    same = sharded(network(), mesh["inside"])
    assert "another overlap" in Gossip(same, site=comm.rank // 2, comm=comm).resume(states)
    torch.testing.assert_close(whole(same), own, rtol=0, atol=0)

    crosswise = sharded(network(), mesh["across"])
    assert "mean of 2 sites" in Gossip(crosswise, site=comm.rank % 2, comm=comm).resume(states)
    torch.testing.assert_close(whole(crosswise), whole(model), rtol=0, atol=1e-14)

    with pytest.raises(InputError, match="saved in 2 shards, but is now whole"):
        Gossip(network(), comm=comm).resume(states)


@pytest.mark.ranks(2)
def test_a_gpu_goes_on_with_other_options_as_a_cpu_does(comm, shared_path):
    def changed(device):
        flags = ["--model", "toys:plain", "--device", device, "--resume", "--drift", "0.5"]
        toys.train(comm, shared_path / device, *flags, "--epochs", "1", "--overlap", "--delay", "2")
        return toys.train(comm, shared_path / device, *flags, "--budget", "0.5")

    with pretending(comm.rank):
        result = changed("cuda")
    torch.testing.assert_close(toys.weights(result), toys.weights(changed("cpu")))
