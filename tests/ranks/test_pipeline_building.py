"""How a model becomes stages, and what is refused."""

import gc
import weakref
from collections import OrderedDict
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from decentsgd.errors import InputError
from decentsgd.pipeline import Pipeline

linear = partial(nn.Linear, 4, 4)


def cut(model, comm, **options):
    return Pipeline(model, comm=comm, **{"timeout": 120, "device": "cpu"} | options)


def layers(count=4):
    return nn.Sequential(*(linear() for _ in range(count)))


@pytest.mark.ranks(2)
def test_a_rank_keeps_only_its_stage_under_the_original_names(comm):
    model = nn.Sequential(OrderedDict(stem=linear(), norm=nn.BatchNorm1d(4), head=linear())).eval()
    alive = weakref.WeakValueDictionary(model.named_children())
    versions = model.state_dict()._metadata
    generator = torch.get_rng_state()
    with cut(model, comm, balance=[1, 2]) as pipe:
        del model
        gc.collect()
        assert (
            list(alive) == list(dict(pipe.module.named_children())) == [["stem"], ["norm", "head"]][comm.rank]
        )
        assert not pipe.module.training and not pipe.has_tied_weights
        assert torch.equal(generator, torch.get_rng_state())
        if state := pipe.full_state_dict():
            assert state._metadata == versions
            state["stem.weight"].zero_()
            assert pipe.module.stem.weight.any()


@pytest.mark.ranks(3)
def test_the_default_balance_spreads_parameters_and_leaves_no_stage_empty(comm):
    for model, balance in [
        ([nn.Linear(40, 40), linear(), linear(), linear(), linear()], [1, 2, 2]),
        ([nn.ReLU(), nn.ReLU(), nn.Linear(40, 40)], [1, 1, 1]),
        ([nn.ReLU()] * 6, [2, 2, 2]),
    ]:
        with cut(model, comm) as pipe:
            assert pipe.balance == balance and len(pipe.module) == balance[comm.rank]


@pytest.mark.ranks(4)
def test_factories_build_only_this_stage_and_the_cut_does_not_matter(comm):
    built = []

    def factory(index):
        layer = linear()
        if not layer.weight.is_meta:
            built.append(index)
        return layer

    states = []
    for seed, stages, balance in (1, 4, None), (1, 2, [1, 5]), (1, 1, None), (2, 1, None):
        torch.manual_seed(seed + 10 * comm.rank)
        built.clear()
        with cut(
            [partial(factory, index) for index in range(6)], comm, stages=stages, balance=balance
        ) as pipe:
            assert built == [int(name) for name, _ in pipe.module.named_children()]
            assert len(built) == pipe.balance[pipe.stage]
            states += [state for state in comm.allgather(pipe.full_state_dict()) if state]
    *same_seed, other_seed = states[:8]
    for state in same_seed:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)
    assert not torch.equal(other_seed["0.weight"], states[0]["0.weight"])
    assert not torch.equal(states[0]["1.weight"], states[0]["0.weight"])


@pytest.mark.ranks(2)
def test_factories_that_need_real_values_are_built_one_at_a_time(comm):
    alive, counts = weakref.WeakSet(), []

    def factory():
        layer = linear()
        layer.largest = layer.weight.max().item()
        alive.add(layer)
        counts.append(len(alive))
        return layer

    with cut([factory] * 6, comm) as pipe:
        assert max(counts) == len(pipe.module) == 3 and not pipe.has_tied_weights


@pytest.mark.ranks(2)
def test_factories_tie_a_shared_parameter_and_the_copies_start_equal(comm):
    torch.manual_seed(comm.rank)
    shared = nn.Parameter(torch.randn(4, 4))
    first_value = comm.bcast(shared.tolist())

    def tied():
        layer = linear()
        layer.weight = shared
        return layer

    with cut([tied, tied], comm) as pipe:
        assert pipe.has_tied_weights and pipe.module[0].weight.tolist() == first_value


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


# Arguments for rank r of two, and the message that both must get.
REFUSED = {
    "stages do not divide": (lambda r: {"stages": 3}, r"use 3, 6, 9, \.\.\. ranks, or .*: 1, 2$"),
    "no stages": (lambda r: {"stages": 2 * r}, "stages must be a whole number"),
    "no microbatches": (lambda r: {"microbatches": 1 - r}, "microbatches must be a whole number"),
    "schedule": (lambda r: {"schedule": "zigzag"}, "use 1f1b or gpipe"),
    "backend": (lambda r: {"backend": "tcp"}, "unknown backend"),
    "device": (lambda r: {"device": ["cpu", "tpu"][r]}, "unknown device"),
    "timeout": (lambda r: {"timeout": 0}, "positive"),
    "too few layers": (lambda r: {"model": layers(1)}, "1 layers into 2 stages"),
    "no layers": (lambda r: {"model": []}, "0 layers into 2 stages"),
    "empty stage": (lambda r: {"balance": [4, 0]}, "2 positive layer counts"),
    "balance sum": (lambda r: {"balance": [2, 3]}, "4 layers"),
    "balance length": (lambda r: {"balance": [4]}, "2 positive layer counts"),
    "not sequential": (lambda r: {"model": linear()}, "cannot cut a Linear"),
    "own forward": (lambda r: {"model": Residual(linear(), linear())}, "Residual has a forward"),
    "not a layer": (lambda r: {"model": [linear, 3]}, "layer 1 is a int"),
    "plain function": (lambda r: {"model": [linear, torch.relu]}, "layer 1 is not a module"),
    "factory result": (lambda r: {"model": [linear, dict]}, "returned a dict"),
    "meta layer": (lambda r: {"model": [linear(), linear(device="meta")]}, "layer 1 is on the meta device"),
    "lazy layer": (lambda r: {"model": [linear(), nn.LazyLinear(3)]}, "no shape yet"),
    "shared statistics": (lambda r: {"model": [nn.BatchNorm1d(4)] * 2}, "one running statistic"),
    "different stages": (lambda r: {"stages": 1 + r}, "rank 0 has stages=1 but rank 1 has stages=2"),
    "different microbatches": (lambda r: {"microbatches": 1 + r}, "rank 1 has microbatches=2"),
    "different schedules": (lambda r: {"schedule": ["1f1b", "gpipe"][r]}, "rank 1 has schedule='gpipe'"),
    "different backends": (lambda r: {"backend": ["mpi", "gloo"][r]}, "rank 1 has backend='gloo'"),
    "different balances": (lambda r: {"balance": [1 + r, 3 - r]}, r"rank 1 has balance=\[2, 2\]"),
    "different depths": (lambda r: {"model": layers(3 + r)}, r"rank 1's has .*3\.weight"),
    "different widths": (lambda r: {"model": [linear(), nn.Linear(4, 5 + r)]}, r"\(5, 4\).*\(6, 4\)"),
}


@pytest.mark.ranks(2)
def test_bad_arguments_are_refused_on_every_rank(comm):
    for arguments, message in REFUSED.values():
        with pytest.raises(InputError, match=message):
            cut(comm=comm, **{"model": layers()} | arguments(comm.rank))


@pytest.mark.ranks(3)
def test_bad_calls_are_refused_on_every_stage_and_lose_nothing(comm):
    shared = linear()
    x = torch.randn(6, 4)
    with cut([shared, linear(), shared], comm) as pipe:
        loss = pipe.train_step(x, x, mse_loss)
        before = [parameter.grad.clone() for parameter in pipe.module.parameters()]
        for call, message in [
            (lambda: pipe.train_step(None, x, mse_loss), "x on the first stage must be a tensor"),
            (lambda: pipe.train_step(x, x.numpy(), mse_loss), "y on the last stage must be a tensor"),
            (lambda: pipe.train_step((x, x[:2]), x, mse_loss), r"\(6, 4\), \(2, 4\)"),
            (lambda: pipe.train_step(x, x[:5], mse_loss), "6 rows .* 5 on the last"),
            (lambda: pipe.train_step(x[:0], x[:0], mse_loss), "empty"),
            (lambda: pipe.train_step(x, x, None), "needs a loss function"),
            (lambda: pipe.train_step(x, x, torch.sub), r"loss_fn returned shape \(1, 4\)"),
            (lambda: pipe.predict(torch.tensor(1.0)), "first dimension"),
            (lambda: pipe.clip_grad_norm_(-1), "must be positive"),
            (lambda: pipe.clip_grad_norm_(1 + pipe.stage), "rank 1 has max_norm=2"),
            (lambda: pipe.predict(x) if pipe.stage else pipe.full_state_dict(), "full_state_dict, predict"),
        ]:
            with pytest.raises(InputError, match=message):
                call()
        shared.requires_grad_(not pipe.is_first)
        with pytest.raises(InputError, match="only some of them are frozen"):
            pipe.train_step(x, x, mse_loss)
        shared.requires_grad_(True)
        torch.testing.assert_close([each.grad for each in pipe.module.parameters()], before, rtol=0, atol=0)
        assert pipe.train_step(x, x, mse_loss) == loss
    pipe.close()
    with pytest.raises(InputError, match="after close"):
        pipe.predict(x)
