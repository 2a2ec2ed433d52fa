"""What people do to a model and an optimizer while they train must work as it does under DDP."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from decentsgd import Gossip, InputError
from decentsgd.algorithms import DiLoCo, Outer, PowerSGD, SparseLoCo
from decentsgd.optim import QGM

pair = pytest.mark.virtual(2)
TRAFFIC = {"traffic": 0.05, "overlap": True}


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64))


def vector(module):
    return parameters_to_vector(module.parameters()).detach().float()


def apart(comm, module):
    return torch.dist(*comm.allgather(vector(module))).item()


def pull(comm, module):
    """Each rank's data pulls every weight its own way."""
    for parameter in (each for each in module.parameters() if each.requires_grad):
        parameter.grad = parameter.detach() - (2 * comm.rank - 1)


def train(comm, model, optimizer, gossip, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        pull(comm, model)
        optimizer.step()
        if gossip:
            gossip.step()


@pair
@pytest.mark.parametrize(
    "options",
    [
        TRAFFIC,
        {"outer": Outer(0.7, 0.8), "overlap": True, "delay": 3, "budget": 0.3},
        {"algorithm": DiLoCo(4, bits=4), "overlap": True},
        {"algorithm": SparseLoCo(4)},
        {"algorithm": PowerSGD(period=4, momentum=0.5)},
        {"algorithm": "relay"},
    ],
    ids=str,
)
@pytest.mark.parametrize("before", [0, 10])
def test_weights_that_are_loaded_stay(comm, options, before):
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.002)
    gossip, loaded = Gossip(model, **options), network(1)
    train(comm, model, optimizer, gossip, before)
    if before:
        for ours, theirs in zip(model.parameters(), loaded.parameters(), strict=True):
            ours.data.copy_(theirs)
    else:
        model.load_state_dict(loaded.state_dict())
    optimizer.param_groups[0]["lr"] = 0
    for _ in range(25):
        train(comm, model, optimizer, gossip, 1)
        assert torch.dist(vector(model), vector(loaded)) < 1e-3 * vector(loaded).norm()


@pair
def test_weights_that_are_loaded_at_the_end_stay_also_without_an_optimizer(comm):
    for steps in range(2, 6):
        gossip = Gossip(model := network(), **TRAFFIC)
        for _ in range(steps):
            model[0].weight.data += 0.01 * torch.randn(
                64, 64, generator=torch.Generator().manual_seed(comm.rank)
            )
            gossip.step()
        model.load_state_dict(network(1).state_dict())
        gossip.average()
        assert torch.equal(vector(model), vector(network(1)))


@pair
def test_lookahead_is_no_overwrite(comm):
    optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.001)
    gossip, slow = Gossip(model, algorithm=DiLoCo(12, 1, 0)), [p.detach().clone() for p in model.parameters()]
    for step in range(1, 49):
        train(comm, model, optimizer, None, 1)
        for kept, parameter in zip(slow, model.parameters(), strict=True) if step % 6 == 0 else ():
            parameter.data.copy_(kept.lerp_(parameter.data, 0.5))
        gossip.step()
    assert gossip.bytes_sent == 4 * vector(model).nbytes


@pair
def test_a_load_is_remembered_by_a_state_that_is_saved_before_the_next_step(comm):
    def start():
        optimizer = torch.optim.SGD((model := network()).parameters(), lr=0)
        return model, optimizer, Gossip(model, optimizer=optimizer, algorithm=DiLoCo(2))

    first, second = start(), start()
    first[0].load_state_dict(network(1).state_dict())
    second[2].load_state_dict(first[2].state_dict())
    train(comm, *second, 6)
    assert torch.equal(vector(second[0]), vector(network(1)))


@pair
def test_clipping_and_a_look_at_other_weights_are_no_overwrite(comm):
    def run(swaps):
        optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.01)
        gossip = Gossip(model, algorithm=DiLoCo(2))
        for _ in range(10):
            pull(comm, model)
            optimizer.step()
            model[0].weight.data.clamp_(-0.12, 0.12)
            for state in (network(1).state_dict(), copy.deepcopy(model.state_dict())) if swaps else ():
                model.load_state_dict(state)
            gossip.step()
        assert gossip.bytes_sent == 5 * vector(model).nbytes
        return vector(model)

    assert torch.equal(run(True), run(False))


class WithMasters(torch.optim.Optimizer):
    """SGD on its own copy z of the weights. As a schedule-free optimizer does, it can evaluate from that."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            z = self.state[p].setdefault("z", p.clone())
            p.copy_(z.sub_(p.grad, alpha=self.param_groups[0]["lr"]))

    def eval(self):
        for p in self.param_groups[0]["params"]:
            p.data.copy_(self.state[p]["z"])


class OutsideMasters:
    """Mixed precision by hand: a plain optimizer steps copies, which are then written to the model."""

    def __init__(self, parameters, lr):
        self.pairs = [(p, p.detach().clone()) for p in parameters]
        self.inner = torch.optim.SGD([master for _, master in self.pairs], lr)
        self.zero_grad = self.inner.zero_grad

    def step(self):
        for p, master in self.pairs:
            master.grad = p.grad
        self.inner.step()
        for p, master in self.pairs:
            p.data.copy_(master)


@pair
@pytest.mark.parametrize("kind", [WithMasters, OutsideMasters])
def test_an_optimizer_with_its_own_copy_of_the_weights_trains_as_a_plain_one(comm, kind):
    def run(kind):
        optimizer = kind((model := network()).parameters(), lr=0.01)
        gossip = Gossip(model, budget=0.3, overlap=True)
        train(comm, model, optimizer, gossip, 20)
        gossip.average()
        train(comm, model, optimizer, None, 1)
        return vector(model)

    torch.testing.assert_close(run(kind), run(torch.optim.SGD))


@pair
def test_an_optimizer_that_evaluates_from_its_own_copy_gives_one_model(comm):
    optimizer = WithMasters((model := network()).parameters(), lr=0.01)
    gossip = Gossip(model, budget=0.3)
    train(comm, model, optimizer, gossip, 5)
    own = (z := optimizer.state[model[0].bias]["z"]).add_(0.01 * comm.rank).clone()
    with gossip.averaged():
        optimizer.eval()
        assert apart(comm, model) == 0
    assert torch.equal(z, own)
    gossip.average()
    optimizer.eval()
    assert apart(comm, model) == 0


@pair
@pytest.mark.parametrize("options", [TRAFFIC, {"algorithm": DiLoCo(4, 1, 0)}], ids=str)
def test_networks_that_take_turns_to_be_frozen_are_exchanged_as_if_they_never_were(comm, options):
    def run(freezes):
        nets = nn.ModuleList([network(), network(1)])
        optimizers = [torch.optim.SGD(net.parameters(), lr=0.01) for net in nets]
        gossip = Gossip(nets, **options)
        for turn in (0, 0, 1) * 7:
            nets.requires_grad_(not freezes)
            train(comm, nets[turn].requires_grad_(True), optimizers[turn], None, 1)
            nets.requires_grad_(not freezes)
            gossip.step()
        gossip.finish()
        return vector(nets), gossip.bytes_sent

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)


@pair
@pytest.mark.parametrize(
    "options", [TRAFFIC, {"algorithm": DiLoCo(4, 1, 0)}, {"budget": 0.3, "drift": 0.1}], ids=str
)
def test_unfreezing_sends_at_most_the_new_layer_and_a_frozen_layer_resumes(comm, options):
    def start():
        (model := network())[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        return model, optimizer, Gossip(model, optimizer=optimizer, **options)

    model, optimizer, gossip = start()
    train(comm, model, optimizer, gossip, 8)
    gossip.finish()
    before = gossip.bytes_sent
    train(comm, model[0].requires_grad_(True), optimizer, None, 1)
    model[0].requires_grad_(False)  # only the optimizer has seen it trainable
    at_first = apart(comm, model[0])
    gossip.finish()
    assert gossip.bytes_sent - before == (0 if gossip.schedule else vector(model[0]).nbytes)
    gossip.step()
    (second := start())[2].load_state_dict(gossip.state_dict())
    for each in ((model, optimizer, gossip), second):
        train(comm, *each, 40)
    assert torch.equal(vector(second[0]), vector(model))
    assert apart(comm, model[0]) < at_first / 3


@pair
@pytest.mark.parametrize("options", [TRAFFIC, TRAFFIC | {"graph": "ring"}], ids=str)
def test_the_learning_rate_is_never_written(comm, options):
    optimizer, seen = torch.optim.SGD((model := network()).parameters(), lr=0.1), []
    gossip = Gossip(model, optimizer=optimizer, **options)

    def closure():
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.param_groups[0]["lr"] /= 2

    for _ in range(3):
        optimizer.step(closure)
        gossip.step()
    assert seen == [0.1, 0.05, 0.025]


@pair
def test_an_optimizer_that_is_made_anew_is_followed(comm):
    def run(anew):
        optimizer = torch.optim.SGD((model := network()).parameters(), lr=0.1)
        gossip = Gossip(model, optimizer=optimizer, algorithm="gradient-tracking", schedule="fixed")
        for _ in range(3):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1) if anew else optimizer
            train(comm, model, optimizer, gossip, 2)
        return vector(model)

    assert torch.equal(run(True), run(False))


@pair
def test_quasi_global_momentum_that_would_diverge_is_refused_also_if_it_was_not_named(comm):
    gossip = Gossip(model := network(), budget=0.01)
    with pytest.raises(InputError, match="quasi-global momentum drives the ranks apart"):
        train(comm, model, QGM(model.parameters(), lr=0.1), gossip, 1)
