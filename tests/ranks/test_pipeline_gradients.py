"""A pipeline against the unsplit model, tensor by tensor."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss

from decentsgd import Gossip
from decentsgd.pipeline import Pipeline

both_schedules = pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


class Apply(nn.Module):
    """`function(self, input)`, with the given layers as attributes."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, value):
        return self.function(self, value)


def linear():
    return nn.Linear(4, 4)


def mlp():
    return nn.Sequential(*(layer for _ in range(4) for layer in (linear(), nn.Tanh())))


def batch(*shape):
    return torch.randn(*shape, 4), torch.randn(*shape, 4)


def cut(model, comm, **options):
    return Pipeline(
        copy.deepcopy(model), comm=comm, timeout=120, device="cpu", **{"microbatches": 4} | options
    )


def close(ours, theirs, tolerance=1e-10):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def same_gradients(pipe, model, tolerance=1e-10):
    for name, parameter in pipe.module.named_parameters():
        close({name: parameter.grad}, {name: model.get_parameter(name).grad}, tolerance)


def step_both(pipe, model, x, y, loss_fn=mse_loss):
    """Only the stages that need x and y are given them."""
    loss = pipe.train_step(
        x if pipe.is_first else None, y if pipe.is_last else None, loss_fn, keep_output=True
    )
    output = model(x)
    expected = loss_fn(output, y)
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-10)
    assert len(set(pipe.stage_comm.allgather(loss))) == 1
    close(pipe.last_output, output if pipe.is_last else None)
    same_gradients(pipe, model)


@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize(("schedule", "backend"), [("1f1b", "gloo"), ("gpipe", "mpi")])
def test_gradients_accumulate_over_batches_of_any_size_and_length(comm, schedule, backend):
    model = mlp()
    with cut(model, comm, schedule=schedule, backend=backend) as pipe:
        for shape in (8, 3), (11, 5), (3, 2), (1, 7), (5,):
            step_both(pipe, model, *batch(*shape))


@pytest.mark.ranks(3)
@both_schedules
def test_activations_too_large_for_any_buffer(comm, schedule):
    model = nn.Sequential(linear(), linear(), linear())
    with cut(model, comm, schedule=schedule) as pipe:
        step_both(pipe, model, *batch(4, 100_000))


@pytest.mark.ranks(4)
def test_tuples_integers_and_outputs_that_get_no_gradient(comm):
    def first(self, inputs):
        hidden = self.embed(inputs["tokens"]) * inputs["gain"]
        return hidden, inputs["tokens"], self.ignored(hidden), hidden.detach() * 2, None

    def second(self, inputs):
        hidden, tokens, ignored, constant, _ = inputs
        return self.layer(hidden) + constant, (tokens > 2, hidden.shape[1]), ignored, hidden

    def third(self, inputs):
        hidden, (mask, length), _, skip = inputs
        return (hidden * mask[..., None] + skip).sum(1) / length

    model = nn.Sequential(
        Apply(first, embed=nn.Embedding(6, 4), ignored=linear()),
        Apply(second, layer=linear(), never_called=linear()),
        Apply(third),
        Apply(lambda self, hidden: (self.head(hidden), hidden), head=linear()),
    )
    with cut(model, comm) as pipe:
        for rows, length in (7, 3), (2, 5):
            x = {"tokens": torch.randint(6, (rows, length)), "gain": torch.rand(rows, 1, 1)}
            y = torch.randint(4, (rows,)), torch.randn(rows, 4)
            step_both(pipe, model, x, y, lambda out, y: cross_entropy(out[0], y[0]) + mse_loss(out[1], y[1]))
    assert model[0].ignored.weight.grad is None


def frozen(layer):
    return layer.requires_grad_(False)


def twice(layer):
    return [layer, nn.Tanh(), layer]


# Each gives the layers of three stages.
AWKWARD = {
    "in-place start": lambda: [
        [linear()],
        [nn.ReLU(inplace=True), linear()],
        [nn.SiLU(inplace=True), linear()],
    ],
    "no parameters": lambda: [[nn.Tanh()], [linear()], [nn.Tanh()]],
    "identity": lambda: [[linear()], [nn.Identity()], [nn.Identity()]],
    "frozen first stages": lambda: [[frozen(linear())], [frozen(linear())], [linear()]],
    "frozen later stages": lambda: [[linear()], [frozen(linear())], [frozen(linear())]],
    "detached": lambda: [[linear()], [Apply(lambda _, x: x.detach())], [linear()]],
    "integer bottleneck": lambda: [
        [linear()],
        [Apply(lambda _, x: (x > 0).long().sum(1))],
        [nn.Embedding(5, 4)],
    ],
    "one module twice in a stage": lambda: [[linear()], twice(linear()), [linear()]],
    "one module in two stages": lambda: [[layer] for layer in twice(linear())],
    "one module in every stage": lambda: [[linear(), nn.Tanh()]] * 3,
    "aliases changed in place": lambda: [
        [linear(), Apply(lambda _, x: (x, x))],
        [Apply(lambda _, pair: pair[0].relu_() + pair[1])],
        [linear()],
    ],
    "strides that a view relies on": lambda: [
        [linear(), Apply(lambda _, x: x.view(-1, 2, 2).transpose(1, 2))],
        [Apply(lambda _, x: x.transpose(1, 2).view(-1, 4))],
        [linear()],
    ],
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_stages(comm, case):
    stages = AWKWARD[case]()
    model = nn.Sequential(*(layer for stage in stages for layer in stage))
    with cut(model, comm, balance=[len(stage) for stage in stages]) as pipe:
        for rows in 9, 2:
            step_both(pipe, model, *batch(rows))


@pytest.mark.ranks(2)
def test_an_in_place_first_layer_leaves_the_batch_alone(comm):
    model = nn.Sequential(nn.ReLU(inplace=True), linear(), linear())
    x, y = batch(8)
    with cut(model, comm, balance=[2, 1], schedule="gpipe") as pipe:
        pipe.train_step(x, y, mse_loss)
        assert x.min() < 0
        mse_loss(model(x), y).backward()
        same_gradients(pipe, model)


@pytest.mark.ranks(3)
@both_schedules
def test_batch_norm_on_the_same_microbatches(comm, schedule):
    blocks = [nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*blocks).to(memory_format=torch.channels_last)
    x, y = batch(10, 2, 4)
    with cut(model, comm, schedule=schedule) as pipe:
        loss = pipe.train_step(x, y, mse_loss)
        expected = mse_loss(torch.cat([model(part) for part in x.tensor_split(4)]), y)
        expected.backward()
        assert loss == pytest.approx(expected.item(), abs=1e-10)
        same_gradients(pipe, model)
        close(pipe.full_state_dict(), model.state_dict() if pipe.is_first else None)


def tied_model(sparse=False):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=sparse), linear(), nn.Tanh(), nn.Linear(4, 5))
    model[3].weight = model[0].weight
    return model


@pytest.mark.ranks(4)
@pytest.mark.parametrize("sparse", [False, True])
def test_tied_weights_train_like_the_unsplit_model(comm, sparse):
    model = tied_model(sparse)
    with cut(model, comm) as pipe:
        assert pipe.has_tied_weights
        modules = [module for module in (model, pipe.module) if list(module.parameters())]
        optimizers = [torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9) for module in modules]
        for limit in 0.05, 100, 0.05:
            for rows in 7, 3:
                step_both(pipe, model, *torch.randint(5, (2, rows)), cross_entropy)
            expected = nn.utils.clip_grad_norm_(model.parameters(), limit).item()
            assert 0.05 < expected < 100
            assert pipe.clip_grad_norm_(limit) == pytest.approx(expected, abs=1e-10)
            same_gradients(pipe, model)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad(set_to_none=limit < 1)
        state = pipe.full_state_dict()
        if pipe.is_first:
            close(state, model.state_dict())
            assert torch.equal(state["0.weight"], state["3.weight"])


@pytest.mark.ranks(2)
def test_tied_weights_that_some_or_all_stages_leave_unused(comm):
    once, never = linear(), linear()
    model = nn.Sequential(
        Apply(lambda self, x: self.own(x), own=linear(), once=once, never=never),
        Apply(lambda self, x: self.once(x), once=once, never=never),
    )
    with cut(model, comm) as pipe:
        for _ in range(2):
            step_both(pipe, model, *batch(5))
    assert never.weight.grad is None


@pytest.mark.ranks(3)
@pytest.mark.parametrize("poison", [math.inf, math.nan])
def test_one_stage_overflowing_is_seen_by_all(comm, poison):
    with cut(mlp(), comm) as pipe:
        pipe.train_step(*batch(4), mse_loss)
        gradient = next(pipe.module.parameters()).grad
        before = gradient.clone()
        assert math.isfinite(pipe.clip_grad_norm_(math.inf))
        if pipe.stage == 1:
            gradient[0, 0] = poison
        assert not math.isfinite(pipe.clip_grad_norm_(1e-3))
        assert torch.equal(gradient[1:], before[1:])


@pytest.mark.ranks(2)
def test_autocast_and_loss_scale(comm):
    model = mlp().float()
    x, y = (each.float() for each in batch(8))
    autocast_in_backward = []
    with cut(model, comm) as pipe:
        next(pipe.module.parameters()).register_hook(
            lambda _: autocast_in_backward.append(torch.is_autocast_enabled("cpu"))
        )
        with torch.autocast("cpu", torch.bfloat16):
            pipe.predict(x)
            loss = pipe.train_step(x, y, mse_loss, loss_scale=1024, keep_output=True)
        expected = 0
        for inputs, targets in zip(x.chunk(4), y.chunk(4), strict=True):
            with torch.autocast("cpu", torch.bfloat16):
                part = mse_loss(model(inputs), targets) / 4
            (part * 1024).backward()
            expected += part.item()
        assert loss == expected
        same_gradients(pipe, model, tolerance=0)
        assert autocast_in_backward == [False] * 4
        assert pipe.last_output is None or pipe.last_output.dtype == torch.bfloat16


@pytest.mark.ranks(3)
@both_schedules
def test_how_many_microbatches_a_stage_holds(comm, schedule):
    alive, counts = weakref.WeakSet(), []

    def watch(self, x):
        hidden = self.layer(x).sin()
        alive.add(hidden)
        counts.append(len(alive))
        return hidden.sin()  # keeps `hidden` for its backward pass

    model = nn.Sequential(*(Apply(watch, layer=linear()) for _ in range(3)))
    with cut(model, comm, schedule=schedule, microbatches=8) as pipe:
        pipe.train_step(*batch(16), mse_loss)
        assert max(counts) == (3 - pipe.stage if schedule == "1f1b" else 8)
        assert not alive and pipe.last_output is None


@pytest.mark.ranks(1, 3)
def test_predict_gives_the_output_and_builds_no_graph(comm):
    model = mlp()
    with cut(model, comm) as pipe:
        graphs = []
        pipe.module.register_forward_hook(lambda module, x, output: graphs.append(output.grad_fn))
        for rows in 9, 2, 0:
            x, _ = batch(rows, 3)
            close(pipe.predict(x if pipe.is_first else None), model(x) if pipe.is_last else None)
        assert graphs == [None] * (4 + 2 + 1)


@pytest.mark.ranks(6)
def test_replicas_are_independent_pipelines(comm):
    model = tied_model()
    with cut(model, comm, stages=2) as pipe:
        assert (pipe.replica_index, pipe.stage) == divmod(comm.rank, 2)
        assert pipe.num_replicas == comm.size // 2
        assert pipe.replicas.allgather(comm.rank) == list(range(pipe.stage, comm.size, 2))
        torch.manual_seed(pipe.replica_index)
        step_both(pipe, model, *torch.randint(5, (2, 3 + pipe.replica_index)), cross_entropy)


@pytest.mark.ranks(6)
@pytest.mark.parametrize("options", [{}, {"graph": "ring", "schedule": "fixed", "overlap": True}], ids=str)
def test_tied_weights_stay_bit_equal_under_gossip(comm, options):
    # Odd sizes put the two copies at different alignments in their stages' flat vectors.
    model = nn.Sequential(nn.Embedding(37, 5), nn.Linear(5, 7), nn.Linear(7, 5), nn.Linear(5, 37)).float()
    model[3].weight = model[0].weight
    with (
        cut(model, comm, stages=2, balance=[2, 2]) as pipe,
        Gossip(pipe.module, comm=pipe.replicas, **options) as gossip,
    ):
        optimizer = torch.optim.AdamW(pipe.module.parameters(), lr=0.1)
        torch.manual_seed(pipe.replica_index)
        for _ in range(6):
            optimizer.zero_grad()
            pipe.train_step(*torch.randint(37, (2, 9)), cross_entropy)
            pipe.clip_grad_norm_(0.1)
            optimizer.step()
            gossip.step()
            assert torch.equal(*pipe.stage_comm.allgather(pipe.module[-pipe.stage].weight.detach().clone()))
        assert not torch.equal(pipe.module[-pipe.stage].weight, model[0].weight)


@pytest.mark.cuda
@pytest.mark.ranks(2)
def test_stages_on_gpus(comm):
    model, (x, y) = tied_model(), torch.randint(5, (2, 7))
    with Pipeline(copy.deepcopy(model), comm=comm, device="cuda") as pipe:
        step_both(pipe, model.to(pipe.device), x.to(pipe.device), y.to(pipe.device), cross_entropy)
