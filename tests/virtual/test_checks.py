"""Bad numbers and useless schedules are named, and never spread or get saved."""

import math
import warnings

import pytest
import torch

import toys
from decentsgd import Gossip, NonFinite, simulate
from decentsgd.comm.attaching import attach
from decentsgd.graph_manager import Round, Schedule
from dense import Vector


@pytest.mark.virtual(4)
@pytest.mark.parametrize("options", [{"graph": "star", "schedule": "fixed"}, {"average_every": 1}], ids=str)
def test_no_neighbour_takes_a_nan_in_and_it_cannot_be_saved(comm, options):
    gossip = Gossip(model := Vector(), piece_bytes=256, **options)
    if comm.rank == 0:
        model.x.data[100] = math.nan
    with pytest.raises(NonFinite, match="rank 0 had NaN") as caught:
        gossip.step()
    assert caught.value.ranks == (0,) and model.x.isfinite().all() == (comm.rank > 0)
    if comm.rank == 0:
        with pytest.raises(NonFinite, match="to be saved"):
            gossip.state_dict()


@pytest.mark.virtual(2)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_huge_finite_values_are_no_false_alarm(comm, dtype):
    gossip = Gossip(model := Vector(1000, dtype))
    model.x.data.fill_(torch.finfo(dtype).max / 2)
    gossip.step()
    assert (model.x == torch.finfo(dtype).max / 2).all()


def warnings_of(program, ranks=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        simulate(program, ranks)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(("step_size", "warned"), [(2e-5, 1), (2e-2, 0)])
def test_a_narrow_wire_says_when_its_rounding_outweighs_the_disagreement(step_size, warned):
    def program(world):
        gossip = Gossip(model := Vector(5000, torch.float32), wire="bf16")
        for _ in range(8):
            model.x.data += step_size * torch.randn(5000)
            gossip.step()

    assert ["bf16 wire's rounding outweighs" in text for text in warnings_of(program)] == [True] * warned


class Arcs(Schedule):
    def __init__(self, *arcs):
        self.round = Round(arcs)

    def rounds_at(self, t):
        return [self.round]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": Arcs((0, 1, 0.5), (1, 2, 0.5))}, "does not keep the ranks' mean"),
        ({"schedule": Arcs((0, 1, 0.5), (1, 0, 0.5))}, "never connects"),
        ({"budget": 1e-9}, "practically silent"),
    ],
)
def test_a_schedule_that_cannot_do_its_job_gets_one_warning(options, message):
    (text,) = warnings_of(lambda world: Gossip(Vector(), **options), 3)
    assert message in text


def spoilt_training():
    train, test = toys.blobs()
    train.tensors[0][17, 0] = math.nan
    return train, test


def spoilt_test():
    train, test = toys.blobs()
    test.tensors[0].fill_(math.nan)
    return train, test


def overflowing_statistics():
    model = toys.normed()
    model[2].register_forward_hook(lambda layer, *_: layer.running_var.data.mul_(1e30).sum().item() and None)
    return model


def sparse():
    model = torch.nn.Sequential(torch.nn.EmbeddingBag(2, toys.CLASSES, sparse=True))
    model.register_forward_pre_hook(lambda _, inputs: ((inputs[0] > 0).long(),))
    return model


@pytest.mark.parametrize(
    ("flags", "code", "messages"),
    [
        (f"--dataset {__name__}:spoilt_training", 1, ["the training data holds NaN", " 17"]),
        (
            f"--dataset {__name__}:spoilt_training --algorithm allreduce",
            1,
            ["the training data holds NaN", " 17"],
        ),
        (f"--dataset {__name__}:spoilt_test", 1, ["the test data may hold NaN"]),
        (f"--model {__name__}:overflowing_statistics", 1, ["NaN or infinity in the 2.running_var"]),
        ("--batch-size 1", 2, ["cannot train on one example"]),
        ("--stages 3 --microbatches 3", 2, ["cannot train on one example"]),
    ],
)
def test_train_names_the_cause_and_saves_nothing(tmp_path, capsys, flags, code, messages):
    toys.train(None, tmp_path, "--virtual", "3", *flags.split(), expect=code)
    error = capsys.readouterr().err
    assert error.count("\n") == 1 and all(message in error for message in messages)
    assert not (tmp_path / "checkpoints").exists() and not (tmp_path / "model.pt").exists()


@pytest.mark.parametrize(
    "flags", ["", "--overlap", "--algorithm allreduce", "--traffic 0.5", "--algorithm choco"]
)
def test_train_names_the_rank_whose_gradient_failed(tmp_path, capsys, flags):
    def spoil(batch, x):
        if batch == 5 and attach().rank == 3:
            x = x.clone()
            x[0, 0] = math.inf  # tanh keeps the loss finite
        return x

    with toys.watching(spoil):
        toys.train(None, tmp_path, "--virtual", "4", "--model", "toys:plain", *flags.split(), expect=1)
    assert "rank 3 had NaN or infinity in the parameters in step" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["--optimizer adam", "--clip-norm 1 --weight-decay 0.01"])
def test_sparse_gradients_train_with_any_optimizer(tmp_path, flags):
    toys.train(None, tmp_path, "--virtual", "2", "--model", f"{__name__}:sparse", *flags.split())
    assert toys.metrics(tmp_path)[-1]["step"] == 30


def test_a_run_that_ends_before_its_ranks_are_connected_is_told(tmp_path, capsys):
    toys.train(None, tmp_path, "--virtual", "2", "--budget", "0.001")
    assert "note: the run ends before the schedule has connected the ranks" in capsys.readouterr().out
