"""After average(), every rank holds one model, and it is a usable one."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from decentsgd import Gossip, InputError, NonFinite, simulate
from decentsgd.algorithms import Algorithm
from decentsgd.engine import averaging
from dense import Vector

pair = pytest.mark.virtual(2)


def assert_one_model(model, comm):
    first, second = comm.allgather(model.state_dict())
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pair
def test_frozen_parameters_that_differ_are_averaged_and_an_equal_base_never_travels(comm):
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"base": nn.Linear(300, 300), "teacher": nn.Linear(2, 2), "student": nn.Linear(2, 2)}
    )
    model.base.requires_grad_(False), model.teacher.requires_grad_(False)
    model.register_buffer("mask", torch.full([3], -torch.inf))
    gossip = Gossip(model)
    model.teacher.weight.fill_(comm.rank)
    with gossip.averaged():
        assert (model.teacher.weight == 0.5).all()
    assert (model.teacher.weight == comm.rank).all()
    gossip.average()
    assert (model.teacher.weight == 0.5).all() and model.mask.isinf().all()
    assert gossip._channel.bytes_sent < 1000


def test_broadcast_false_keeps_each_ranks_own_and_overwriting_a_trained_model_warns():
    seen = []

    class Remembering(Algorithm):
        def initial_state(self, x, constant):
            seen.append(x.tolist())
            return {}

        def update(self, x, neighbours):
            pass

    def program(world, **options):
        model = Vector(2).requires_grad_(bool(options))
        model.x.data.fill_(world.rank)
        gossip = Gossip(model, algorithm=Remembering(), **options)
        before = model.x.tolist()
        gossip.average()
        return before, model.x.tolist()

    assert simulate(lambda world: program(world, broadcast=False), 2) == [
        ([0, 0], [0.5] * 2),
        ([1, 1], [0.5] * 2),
    ]
    assert seen == [[0.5, 0.5]] * 2
    with pytest.warns(UserWarning, match="broadcast=False keeps"):
        assert simulate(program, 2) == [([0, 0], [0, 0])] * 2


@pair
@pytest.mark.parametrize("normalised", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_a_spectral_norm_is_one_in_the_mean_model(comm, normalised):
    gossip = Gossip(layer := normalised(nn.Linear(16, 8, bias=False)))
    for _ in range(50):
        layer(torch.eye(16))
    for vector in layer.buffers():
        vector *= 1 - 2 * comm.rank  # just as good a singular vector
    gossip.average()
    assert torch.linalg.matrix_norm(layer.eval()(torch.eye(16)), 2).item() == pytest.approx(1, abs=0.02)
    assert_one_model(layer, comm)


@pair
def test_masks_bases_and_counts_come_from_the_first_rank_and_caches_stay(comm):
    model = nn.Sequential(nn.Linear(4, 4), parametrizations.orthogonal(nn.Linear(4, 4)), nn.BatchNorm1d(4))
    prune.identity(model[0], "weight")
    model.register_buffer("cache", torch.ones(1 + comm.rank), persistent=False)
    gossip = Gossip(model)
    model[0].weight_mask[comm.rank] = 0
    model[1].weight = torch.linalg.qr(torch.randn(4, 4)).Q
    model[2].num_batches_tracked += 5 + comm.rank
    gossip.average()
    assert model[0].weight_mask[:, 0].tolist() == [0, 1, 1, 1] and model[2].num_batches_tracked == 5
    torch.testing.assert_close(model[1].weight @ model[1].weight.T, torch.eye(4))
    assert len(model.cache) == 1 + comm.rank
    assert_one_model(model, comm)


def test_a_saved_buffer_that_has_grown_on_one_rank_is_named():
    def program(world):
        (model := nn.Linear(1, 1)).register_buffer("table", torch.ones(2))
        gossip = Gossip(model)
        model.table = torch.ones(2 + world.rank)
        gossip.average()

    with pytest.warns(UserWarning, match="table cannot be averaged"):
        simulate(program, 2)


@pair
def test_statistics_that_are_not_finite_are_named_and_change_nothing(comm):
    gossip = Gossip(model := nn.BatchNorm1d(2))
    model.weight.data.fill_(comm.rank)
    model.running_var.fill_([1, torch.inf][comm.rank])
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(NonFinite, match="rank 1 had NaN or infinity in the model's running_var"):
        gossip.average()
    torch.testing.assert_close(model.state_dict(), before)


@pair
def test_a_large_tensor_is_averaged_in_small_bundles(comm, monkeypatch):
    monkeypatch.setattr(averaging, "_BUNDLE_BYTES", 400)
    tensors, sizes = [torch.full([30, 7, 50], 1.0).transpose(0, 2), torch.ones(1, 1000), torch.ones(3)], []
    averaging._in_bundles(tensors, lambda flat: sizes.append(flat.mul_(2).nbytes))
    assert max(sizes) <= 800 and all((tensor == 2).all() for tensor in tensors)


@pair
def test_a_layer_that_is_added_later_is_mixed(comm):
    gossip = Gossip(model := nn.Sequential(nn.Linear(2, 2)), overlap=True)
    gossip.step()
    nn.init.constant_(model.append(nn.Linear(2, 2))[1].weight, comm.rank)
    gossip.step()
    gossip.close()
    assert (model[1].weight == 0.5).all()


@pytest.mark.virtual(1)
def test_lazy_buffers_and_changed_options_are_refused(comm):
    with pytest.raises(InputError, match="buffer running_mean has no values yet"):
        Gossip(nn.LazyBatchNorm1d(affine=False))
    gossip = Gossip(Vector())
    with pytest.raises(AttributeError, match="budget cannot change"):
        gossip.budget = 0.1
    gossip.label = "mine"
    assert gossip.label == "mine"
