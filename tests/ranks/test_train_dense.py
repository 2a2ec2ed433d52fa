"""Whole runs against a dense simulation that is given only the batches which each rank's model saw."""

import copy
import math

import pytest
import torch
from torch.nn.functional import cross_entropy

import toys

pytestmark = pytest.mark.any_mpi


def recorded_run(comm, out, *flags):
    """Each rank's training batches, without the rehearsals of DDP."""
    seen = []
    with toys.watching(lambda _, x: seen.append(x.clone()) or x):
        toys.train(comm, out, *flags)
    return comm.allgather(seen[2:] if "ddp" in flags else seen)


def replicas(factory, count):
    torch.manual_seed(0)
    first = factory()
    return [copy.deepcopy(first) for _ in range(count)]


def mix(tensors_by_model, matrix):
    with torch.no_grad():
        for tensors in zip(*tensors_by_model, strict=True):
            mixed = torch.tensordot(matrix, torch.stack(tensors).double(), 1)
            for tensor, value in zip(tensors, mixed, strict=True):
                tensor.copy_(value)


def uniform(count):
    return torch.full((count, count), 1 / count, dtype=torch.float64)


def simulate(batches, factory, optimizer, matrix, *, share_gradients=False, rate=None, clip=None, group=1):
    """Returns the ranks' models and each step's (loss, right answers, examples) over all ranks."""
    models = replicas(factory, len(batches))
    optimizers = [optimizer(model.parameters()) for model in models]
    figures = []
    for step, first in enumerate(range(0, len(batches[0]), group)):
        figures.append(torch.zeros(3))
        for model, own in zip(models, batches, strict=True):
            model.zero_grad()
            x = torch.cat(own[first : first + group])
            output, y = model(x), toys.labels_of(x)
            loss = cross_entropy(output, y)
            loss.backward()
            figures[-1] += torch.tensor([loss.item() * len(x), (output.argmax(1) == y).sum(), len(x)])
        if share_gradients:
            mix([[each.grad for each in model.parameters()] for model in models], uniform(len(models)))
        for model, each in zip(models, optimizers, strict=True):
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            if rate:
                each.param_groups[0]["lr"] = rate(step)
            each.step()
        mix([model.parameters() for model in models], matrix)
    return models, figures


def mean_model(models):
    models = copy.deepcopy(models)
    floats = [[each for each in model.state_dict().values() if each.is_floating_point()] for model in models]
    mix(floats, uniform(len(models)))
    return models[0]


def assert_exported(out, models):
    torch.testing.assert_close(toys.weights(out), mean_model(models).state_dict(), rtol=1e-4, atol=2e-5)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.03, momentum=0.9)


def accuracy(model):
    x, y = toys.blobs()[1].tensors
    return 100 * (model.eval()(x).argmax(1) == y).float().mean().item()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("algorithm", ["allreduce", "ring-allreduce", "ps", "ddp"])
def test_baseline_equals_its_dense_version(comm, shared_path, algorithm):
    # Clipping tells the mean of gradients from the mean of parameters, which plain SGD does not.
    flags = ["--algorithm", algorithm, "--model", "toys:normed", "--clip-norm", "0.5", "--batch-size", "8"]
    batches = recorded_run(comm, shared_path, *flags)
    if algorithm == "ps":
        assert batches.pop(0) == []
    count = len(batches)
    models, _ = simulate(
        batches, toys.normed, sgd, uniform(count), share_gradients=algorithm == "ddp", clip=0.5
    )
    assert_exported(shared_path, models)
    last = toys.metrics(shared_path)[-1]
    size = sum(each.nbytes for each in models[0].parameters())
    assert last["bytes_sent"] == pytest.approx(2 * (comm.size - 1) * size * last["step"], rel=0.01)
    assert last["disagreement"] < 1e-12
    own = models + [mean_model(models)] * (algorithm == "ps")
    assert last["local_test_acc"] == pytest.approx(sum(map(accuracy, own)) / comm.size, abs=1e-4)


@pytest.mark.ranks(4)
def test_metrics_of_gossip_equal_the_dense_recurrence(comm, shared_path):
    flags = ["--graph", "ring", "--schedule", "fixed", "--model", "toys:normed", "--split", "dirichlet:0.3"]
    batches = recorded_run(comm, shared_path, *flags)
    thirds = torch.tensor([[1, 1, 0, 1], [1, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 1]]).double() / 3
    models, figures = simulate(batches, toys.normed, sgd, thirds)
    assert_exported(shared_path, models)

    first, last = toys.metrics(shared_path)
    loss, correct, examples = sum(figures[8:]).tolist()
    vectors = torch.stack([torch.nn.utils.parameters_to_vector(model.parameters()) for model in models])
    expected = {
        "epoch": 2,
        "step": 16,
        "ranks": 4,
        "train_loss": loss / examples,
        "train_acc": 100 * correct / examples,
        "test_acc": accuracy(mean_model(models)),
        "local_test_acc": sum(map(accuracy, models)) / 4,
        "disagreement": (vectors - vectors.mean(0)).square().sum(1).mean().item(),
        "bytes_sent": 16 * 4 * 2 * vectors[0].nbytes,
    }
    assert toys.untimed(shared_path)[1] == pytest.approx(expected, rel=1e-3)
    assert all(last[name] > first[name] > 0 for name in ("compute_s", "comm_s", "elapsed_s"))
    epochs = [torch.cat([x for own in batches for x in own[part]]) for part in (slice(8), slice(8, None))]
    assert [len(epoch.unique(dim=0)) for epoch in epochs] == [toys.TRAIN, toys.TRAIN]
    assert not torch.equal(*epochs)


def cosine(step):
    return 0.01 + 0.09 * step / 5 if step < 5 else 0.05 * (1 + math.cos(math.pi * (step - 5) / 15))


RECIPES = {
    "--nesterov --weight-decay 0.1 --lr-schedule step --lr-milestones 1": {
        "optimizer": lambda p: torch.optim.SGD(p, 1, momentum=0.9, nesterov=True, weight_decay=0.1),
        "rate": lambda step: 0.03 if step < 10 else 0.003,
    },
    "--lr 0.1 --lr-schedule cosine --warmup-epochs 0.5 --warmup-from 0.01": {
        "optimizer": sgd,
        "rate": cosine,
    },
    "--optimizer adam --weight-decay 0.1": {"optimizer": lambda p: torch.optim.Adam(p, weight_decay=0.1)},
    "--optimizer adamw --weight-decay 0.1": {"optimizer": lambda p: torch.optim.AdamW(p, weight_decay=0.1)},
    "--accumulate 3 --batch-size 7 --clip-norm 0.3": {"optimizer": sgd, "group": 3, "clip": 0.3},
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("flags", RECIPES)
def test_one_rank_equals_the_bare_optimizer(comm, shared_path, flags):
    batches = recorded_run(comm, shared_path, "--model", "toys:plain", "--batch-size", "12", *flags.split())
    if "--accumulate" in flags:  # 120 = 17 * 7 + 1: the lone example is left out, and the last step is short
        assert [len(x) for x in batches[0]] == [7] * 34
        batches[0].insert(17, batches[0][0][:0])
    models, _ = simulate(batches, toys.plain, matrix=uniform(1), **RECIPES[flags])
    assert_exported(shared_path, models)


@pytest.mark.ranks(3)
def test_ddp_accumulates_unequal_batches(comm, shared_path):
    flags = ["--algorithm", "ddp", "--model", "toys:plain", "--accumulate", "2", "--batch-size", "12"]
    batches = recorded_run(comm, shared_path, *flags)
    assert [len(x) for x in batches[0][:4]] == [12, 12, 12, 4]
    models, _ = simulate(batches, toys.plain, sgd, torch.eye(3).double(), share_gradients=True, group=2)
    assert_exported(shared_path, models)


@pytest.mark.ranks(3)
def test_a_schedule_of_ones_own(comm, shared_path):
    batches = recorded_run(comm, shared_path, "--schedule", "toys:Ring", "--model", "toys:plain")
    models, _ = simulate(batches, toys.plain, sgd, (torch.eye(3) + torch.eye(3).roll(1, 0)).double() / 2)
    assert_exported(shared_path, models)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("flags", ["--clip-norm 0.3", "--algorithm allreduce --accumulate 2"])
def test_stages_equal_the_unsplit_model(comm, shared_path, flags):
    flags = ["--model", "toys:plain", "--batch-size", "7", *flags.split()]
    staged = toys.train(comm, shared_path / "staged", *flags, "--stages", "2", "--microbatches", "3")
    half = comm.Split(comm.rank // 2)
    whole = toys.train(half, shared_path / f"whole{comm.rank // 2}", *flags)
    half.Free()
    torch.testing.assert_close(toys.weights(staged), toys.weights(whole), rtol=1e-4, atol=1e-5)
    for one, other in zip(toys.untimed(staged), toys.untimed(whole), strict=True):
        assert one == pytest.approx({**other, "ranks": 4}, rel=1e-3, abs=1e-9)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("amp", ["bf16", "fp16"])
def test_mixed_precision_stays_near_full_precision(comm, shared_path, amp):
    flags = ["--model", "toys:plain", "--epochs", "4"]
    full = toys.weights(toys.train(comm, shared_path / "full", *flags))
    mixed = toys.weights(toys.train(comm, shared_path / "mixed", *flags, "--amp", amp))
    torch.testing.assert_close(mixed, full, rtol=0, atol=0.1)
    assert not torch.equal(mixed["1.weight"], full["1.weight"])


@pytest.mark.ranks(2)
def test_an_overflow_in_one_stage_makes_all_stages_skip(comm, shared_path):
    # Inputs this large overflow the first stage's scaled weight gradients, and no others.
    flags = ["--model", "toys:normed", "--stages", "2", "--balance", "2,3", "--microbatches", "1"]
    with toys.watching(lambda _, x: x * 1000):
        toys.train(comm, shared_path, *flags, "--amp", "fp16", "--epochs", "1")
    own = toys.checkpoints(shared_path)[-1] / f"rank-{comm.rank}.pt"
    scales = comm.allgather(torch.load(own, weights_only=True)["local_step"]["scale"])
    assert scales[0] == scales[1] < 2**16
    assert all(value.isfinite().all() for value in toys.weights(shared_path).values())
