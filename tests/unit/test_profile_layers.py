"""The layer profiler, on a clock that only the test's own layers advance."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from decentsgd.comm import devices
from decentsgd.errors import InputError
from decentsgd.profiling import partition, profile_layers


class Spend(torch.autograd.Function):
    now = 0.0

    @staticmethod
    def forward(context, x, forward_s, backward_s):
        Spend.now += forward_s
        context.backward_s = backward_s
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        Spend.now += context.backward_s
        return gradient, None, None


class Costly(nn.Linear):
    def __init__(self, forward_s, backward_s, outputs=4):
        super().__init__(4, outputs, bias=False)
        self.costs = forward_s, backward_s

    def forward(self, x):
        return Spend.apply(super().forward(x), *self.costs)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(4))
        self.frozen = Costly(1, 1000).requires_grad_(False)
        self.twice = Costly(2, 4)
        self.relu = nn.ReLU(inplace=True)
        self.unused = Costly(1000, 1000)
        self.head = Costly(8, 16, outputs=2)

    def forward(self, x, shift=0):
        x = Spend.apply(self.frozen(x) * self.scale, 32, 64) + shift
        x = x + self.twice(self.relu(self.twice(x) * 2))
        return self.head(x=x)


@pytest.fixture
def scripted_time(monkeypatch):
    monkeypatch.setattr(devices, "now", lambda device: Spend.now)


def batch():
    return torch.randn(3, 4), torch.tensor([0, 1, 0])


def times(profile):
    return {layer.name: (layer.calls, layer.forward_s, layer.backward_s) for layer in profile.layers}


def test_each_cost_goes_to_its_own_layer(scripted_time):
    profile = profile_layers(Awkward(), *batch(), repeats=2)
    assert times(profile) == {
        "(model)": (1, 32, 64),
        "frozen": (1, 1, 0),
        "twice": (2, 4, 8),
        "relu": (1, 0, 0),
        "unused": (0, 0, 0),
        "head": (1, 8, 16),
    }
    assert profile.layer_sum_s == profile.step_s == 133
    assert [layer.parameter_bytes for layer in profile.layers] == [16, 64, 64, 0, 64, 32]
    assert [layer.output_bytes for layer in profile.layers] == [24, 48, 96, 48, 0, 24]
    assert [(each.name, each.size_bytes, each.ready_s) for each in profile.gradients] == [
        ("head.weight", 32, 45 + 16),
        ("twice.weight", 64, 45 + 16 + 8),
        ("scale", 16, 133),
    ]
    assert profile.trainable_bytes == 16 + 64 + 64 + 32


def test_a_sequential_has_one_layer_for_each_entry(scripted_time):
    shared = Costly(1, 2)
    model = nn.Sequential(nn.ReLU(inplace=True), shared, nn.Sequential(Costly(4, 8), Costly(4, 8)), shared)
    x, y = batch()
    original = x.clone()
    profile = profile_layers(model, x, y, lambda out, y: Spend.apply(out, 16, 32).sum(), repeats=1)
    assert times(profile) == {"0": (1, 0, 0), "1": (1, 1, 2), "2": (1, 8, 16), "3": (1, 1, 2)}
    assert [layer.parameter_bytes for layer in profile.layers] == [0, 64, 128, 0]
    assert profile.loss_s == 48
    assert torch.equal(x, original)
    assert partition(profile).balance(2) == [3, 1]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_time(scripted_time, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Costly(1, 2), nn.Sequential(Costly(4, 8), nn.Tanh())

        def forward(self, x):
            return checkpoint(self.second, self.first(x), use_reentrant=reentrant)

    profile = profile_layers(Checkpointed(), *batch(), repeats=1)
    assert sum(layer.forward_s for layer in profile.layers) == 5
    assert sum(layer.backward_s for layer in profile.layers) == 2 + 8 + 4
    assert [each.name for each in profile.gradients] == ["second.0.weight", "first.weight"]


@pytest.mark.parametrize("x", [(torch.ones(3, 4), 1.0), {"x": torch.ones(3, 4), "shift": 1.0}])
def test_several_inputs_and_a_loss_without_targets(scripted_time, x):
    assert profile_layers(Awkward(), x, loss_fn=torch.sum, repeats=1).step_s == 133


class Restless(nn.Module):
    """Changes everything that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4, max_norm=0.1)
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, tokens):
        self.steps = self.steps + 1
        return self.layers(self.table(tokens)) + random.random() + np.random.rand()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("fails", [False, True])
def test_the_model_and_the_random_state_are_left_alone(fails, device):
    model = Restless().to(device)
    gradient = model.layers[2].weight.grad = torch.ones(2, 4, device=device)
    before = copy.deepcopy(model.state_dict())

    def seed():
        torch.manual_seed(1), random.seed(1), np.random.seed(1)

    def draw():
        return torch.rand(1, device=device).item(), random.random(), np.random.rand()

    seed()
    expected = draw()
    seed()
    if fails:
        with pytest.raises(ZeroDivisionError):
            profile_layers(model, torch.arange(5), loss_fn=lambda output: 1 // 0)
    else:
        profile_layers(model, torch.arange(5), loss_fn=torch.sum, repeats=2)
    assert draw() == expected
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.layers[2].weight.grad is gradient and gradient.eq(1).all()
    assert sum(parameter.grad is not None for parameter in model.parameters()) == 1
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not any(parameter._post_accumulate_grad_hooks for parameter in model.parameters())


def test_a_pending_backward_pass_still_works():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    twin, (x, y) = copy.deepcopy(model), batch()
    loss = model(x).square().sum()
    profile_layers(model, x, y, repeats=1)
    loss.backward()
    twin(x).square().sum().backward()
    assert torch.equal(model[0].weight.grad, twin[0].weight.grad)


def test_a_transformer_under_autocast_with_its_own_optimizer():
    built = []

    def adam(parameters):
        built.append(torch.optim.Adam(parameters))
        return built[0]

    model = nn.TransformerEncoderLayer(8, 2, 16)
    options = {"optimizer": adam, "autocast": torch.bfloat16, "repeats": 1}
    profile = profile_layers(model, torch.randn(5, 3, 8), loss_fn=torch.mean, **options)
    assert {each.name for each in profile.gradients} == dict(model.named_parameters()).keys()
    assert sum(layer.parameter_bytes for layer in profile.layers) == profile.trainable_bytes
    assert next(layer for layer in profile.layers if layer.name == "linear1").output_bytes == 5 * 3 * 16 * 2
    assert len(built[0].state) == len(profile.gradients)
    with pytest.raises(InputError, match="Sequential"):
        partition(profile, stages=2)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nn.Linear(4, 2), {}, "there is no loss"),
        (nn.Linear(4, 2), {"y": torch.sum}, "goes in loss_fn"),
        (nn.Linear(4, 2), {"loss_fn": torch.abs}, r"one element, not shape \[3, 2\]"),
        (nn.Linear(4, 2), {"loss_fn": lambda output: output.detach().sum()}, "detached"),
        (nn.Linear(4, 2), {"loss_fn": torch.sum, "repeats": 0}, "at least 1"),
        (nn.Linear(4, 2).requires_grad_(False), {"loss_fn": torch.sum}, "no trainable parameter"),
        (nn.Linear(4, 2, device="meta"), {"loss_fn": torch.sum}, "one CPU or CUDA device"),
        (nn.LazyLinear(2), {"loss_fn": torch.sum}, "lazy"),
        (torch.relu, {"loss_fn": torch.sum}, "must be a torch.nn.Module"),
    ],
)
def test_bad_input_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        profile_layers(model, torch.ones(3, 4), **options)
