"""What real models and training loops do to their parameters."""

import copy

import pytest
import torch
from torch import nn

import dense
from decentsgd import Gossip
from dense import Vector

pair = pytest.mark.virtual(2)


def fill(model, value):
    for tensor in model.parameters():
        tensor.data.fill_(value)


def all_equal(model, value):
    return all((tensor == value).all() for tensor in model.parameters())


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
        self.half_precision = nn.Linear(5, 3).bfloat16()
        self.embedding, self.head = nn.Embedding(7, 5), nn.Linear(5, 7)
        self.head.weight = self.embedding.weight
        self.transposed = nn.Parameter(torch.randn(4, 6, dtype=torch.float64).t())
        self.alias = nn.Parameter(self.transposed.detach().t())
        self.gaps = nn.Parameter(torch.randn(4, 6)[:, ::2])
        self.complex = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.scalar, self.empty = nn.Parameter(torch.randn(())), nn.Parameter(torch.empty(0))
        self.frozen = nn.Parameter(torch.randn(1000), requires_grad=False)
        self.register_buffer("expanded", torch.randn(1, 3).expand(4, 3))
        self.register_buffer("mask", torch.rand(5) > 0.5)


def unusual(seed):
    torch.manual_seed(seed)
    return Unusual()


@pair
@pytest.mark.parametrize("overlap", [False, True])
def test_dtypes_strides_and_ties_are_kept(comm, overlap):
    model, first, second = unusual(comm.rank), unusual(0), unusual(1)
    gossip = Gossip(model, overlap=overlap, comm=comm)
    torch.testing.assert_close(model.state_dict(), first.state_dict(), rtol=0, atol=0)
    for mine, theirs in zip(model.parameters(), unusual(comm.rank).parameters(), strict=True):
        if mine.requires_grad:
            mine.data.copy_(theirs)
    gossip.step()
    gossip.finish()
    for (name, mine), a, b in zip(
        model.named_parameters(), first.parameters(), second.parameters(), strict=True
    ):
        loose = {"atol": 1e-2, "rtol": 0} if mine.dtype == torch.bfloat16 else {}
        torch.testing.assert_close(mine, a if name == "frozen" else (a + b) / 2, **loose)
        assert name == "gaps" or mine.stride() == a.stride()
    assert model.head.weight is model.embedding.weight
    assert model.alias.data_ptr() == model.transposed.data_ptr()
    assert gossip.bytes_sent == sum(
        p.nbytes for n, p in model.named_parameters() if n not in ("frozen", "alias")
    )
    gossip.average()
    assert torch.equal(model.expanded, first.expanded)


@pytest.mark.virtual(1)
@pytest.mark.parametrize("overlap", [False, True])
def test_one_rank_equals_the_bare_optimizer(comm, overlap):
    torch.manual_seed(0)
    bare = nn.Sequential(nn.Linear(7, 33), nn.BatchNorm1d(33), nn.Linear(33, 1))
    wrapped, x = copy.deepcopy(bare), torch.randn(16, 7)
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (bare, wrapped)]
    gossip = Gossip(wrapped, overlap=overlap, comm=comm)
    for _ in range(5):
        for model, optimizer in zip((bare, wrapped), optimizers, strict=True):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        gossip.step()
    gossip.average()
    torch.testing.assert_close(wrapped.state_dict(), bare.state_dict(), rtol=0, atol=0)


@pair
def test_a_skipped_update_and_an_unused_layer_do_not_stop_gossip(comm):
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)])
    fill(model, 1)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1), torch.amp.GradScaler("cpu")
    gossip = Gossip(model, comm=comm)
    scaler.scale(model[comm.rank](torch.tensor([[4.0, float("inf")][comm.rank]])).sum()).backward()
    scaler.step(optimizer)
    gossip.step()
    assert [layer.weight.item() for layer in model] == [-1, 1]


@pair
def test_parameters_replaced_on_one_rank_are_taken_in(comm):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    gossip = Gossip(model, comm=comm)
    fill(model[0], 0)
    fill(model[1], 2)
    if comm.rank:
        model[0].weight.data, model[1].weight.data = model[1].weight.data, model[0].weight.data
        model[0].bias = nn.Parameter(torch.full([4], 2.0))
        model[1].bias.data = torch.zeros(4)
    gossip.step()
    assert all_equal(model, 1)


@pair
@pytest.mark.parametrize("overlap", [False, True])
def test_casting_and_unfreezing_are_taken_in_with_the_exchange_in_flight(comm, overlap):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4).requires_grad_(False))
    gossip = Gossip(model, budget=0.5, overlap=overlap, comm=comm)
    fill(model, 2 * comm.rank)
    gossip.step(), gossip.step()
    model.double().requires_grad_(True)
    gossip.finish()
    assert all_equal(model[0], 1) and all_equal(model[1], 2 * comm.rank)
    gossip.step(), gossip.step()
    gossip.finish()
    assert all_equal(model, 1) and model[1].weight.dtype == torch.float64


@pair
def test_choco_starts_again_from_a_common_point_when_the_layout_changes(comm):
    model = Vector(20, torch.float32)
    gossip = Gossip(model, algorithm="choco", comm=comm)
    fill(model, 2 * comm.rank)
    model.double()
    for _ in range(300):
        gossip.step()
    torch.testing.assert_close(model.x.detach(), torch.ones(20, dtype=torch.float64))


@pytest.mark.virtual(4)
def test_two_models_messages_never_cross(comm):
    models = [Vector(), Vector()]
    gossips = [
        Gossip(model, graph, overlap=True, comm=comm)
        for model, graph in zip(models, ("ring", "star"), strict=True)
    ]
    for t in range(8):
        for which in (comm.rank % 2, 1 - comm.rank % 2):
            dense.train(gossips[which], models[which], comm, [t])
    for gossip, model in zip(gossips, models, strict=True):
        gossip.finish()
        dense.assert_row(model, dense.recurrence(gossip.schedule, 4, 8, overlap=True), comm)


@pair
def test_batchnorm_statistics_are_local_in_steps_and_averaged_for_evaluation(comm):
    model = nn.BatchNorm1d(3)
    gossip = Gossip(model, comm=comm)
    model.running_mean.fill_(comm.rank)
    gossip.step()
    with gossip.averaged():
        assert (model.running_mean == 0.5).all()
        model(torch.randn(4, 3))
    assert (model.running_mean == comm.rank).all() and model.num_batches_tracked == 0
    gossip.average()
    assert (model.running_mean == 0.5).all()


@pair
def test_a_parameter_frozen_inside_averaged_gets_its_own_value_back(comm):
    model = nn.Linear(2, 2)
    gossip = Gossip(model, comm=comm)
    model.bias.data.fill_(comm.rank)
    with gossip.averaged():
        model.requires_grad_(False)
        assert (model.bias == 0.5).all()
    assert (model.bias == comm.rank).all()


@pair
def test_what_the_averaged_block_writes_can_be_kept(comm):
    model = nn.BatchNorm1d(3)
    gossip = Gossip(model, group=comm)
    for tensor in (model.weight.data, model.bias.data, model.running_mean, model.running_var):
        tensor.fill_(comm.rank)
    with gossip.averaged(keep_writes=True):
        model.weight.data.fill_(7)
        model.running_mean += 1
    assert (model.weight == 7).all() and (model.running_mean == 1.5).all()
    assert (model.bias == comm.rank).all() and (model.running_var == comm.rank).all()


@pair
def test_disagreement_is_counted_and_its_estimate_is_cheap(comm):
    model = nn.Linear(300, 300, bias=False)
    gossip = Gossip(model, group=comm)
    model.weight.data += torch.randn(300, 300, generator=torch.Generator().manual_seed(comm.rank))
    estimate, cheap = gossip.disagreement(exact=False), gossip.bytes_sent
    assert estimate == pytest.approx(gossip.disagreement(), rel=0.2)
    assert (cheap, gossip.bytes_sent - cheap) == (509 * 8, 4 * 300 * 300)


@pair
def test_a_model_without_parameters_and_a_first_step_in_inference_mode(comm):
    with Gossip(nn.ReLU(), overlap=True, comm=comm) as gossip:
        gossip.step()
        gossip.average()
        assert (gossip.disagreement(), gossip.bytes_sent) == (0, 0)
    model = Vector()
    gossip = Gossip(model, wire="bf16", comm=comm)
    with torch.inference_mode():
        gossip.step()
    fill(model, comm.rank)
    gossip.step()
    assert all_equal(model, 0.5)
