import copy

import pytest
import torch
from torch import nn

from decentsgd import models
from decentsgd.muon import Muon, hidden_matrices


def test_embeddings_and_the_outer_layers_are_not_hidden():
    layers = ("query_key_value", "project", "expand", "contract")
    assert hidden_matrices(models.build("gpt", (8,), 256)) == {
        f"{block}.{layer}.weight" for block in (1, 2) for layer in layers
    }
    assert hidden_matrices(models.build("lenet", (1, 28, 28), 10)) == {"3.weight", "7.weight", "9.weight"}
    tied = nn.Sequential(
        nn.Embedding(9, 4), nn.Embedding(4, 4), nn.Linear(4, 9), nn.Linear(9, 4), nn.Linear(4, 4)
    )
    tied[2].weight = tied[0].weight
    assert hidden_matrices(tied) == {"3.weight"}


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs torch 2.9")
def test_it_steps_as_torchs_muon_and_adamw_do_through_a_resume():
    torch.manual_seed(0)
    ours = [nn.Parameter(torch.randn(shape)) for shape in ((48, 32), (8, 4, 3, 3), (5, 7), (7,))]
    theirs = [nn.Parameter(x.detach().clone().flatten(1) if x.ndim > 1 else x.detach().clone()) for x in ours]
    references = (
        torch.optim.Muon(theirs[:2], lr=0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(theirs[2:], lr=0.1, weight_decay=0.1),
    )
    optimizer = Muon(ours, lr=0.1, weight_decay=0.1, hidden=ours[:2])
    for step in range(4):
        if step == 2:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), Muon(ours, lr=1, hidden=ours[:2])
            optimizer.load_state_dict(state)
        for x, y in zip(ours, theirs, strict=True):
            y.data.copy_(x.view_as(y))
            x.grad = torch.randn_like(x)
            y.grad = x.grad.view_as(y).clone()
        decayed = [0.99 * x.detach().flatten() for x in ours[:2]]
        for each in (optimizer, *references):
            each.step()
        for x, y, start in zip(ours, theirs, decayed, strict=False):
            moved, reference = x.flatten() - start, y.flatten() - start
            assert torch.cosine_similarity(moved, reference, 0) > 0.999
            assert moved.square().mean().sqrt().item() == pytest.approx(0.02, rel=1e-3)
        torch.testing.assert_close(ours[2:], theirs[2:])


def test_a_zero_gradient_moves_nothing():
    x = nn.Parameter(torch.ones(3, 3))
    x.grad = torch.zeros(3, 3)
    Muon([x], lr=1).step()
    assert x.eq(1).all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("shape", [(8, 8), (24, 8)])
def test_a_gradient_that_is_not_finite_shows_in_the_weights_where_train_looks_for_it(shape, bad):
    x = nn.Parameter(torch.ones(shape))
    x.grad = torch.full(shape, bad)
    Muon([x], lr=1).step()
    assert x.isnan().all()


def test_it_takes_a_models_parameters_as_they_come():
    optimizer = Muon(nn.Linear(3, 3).parameters(), lr=1)
    assert [len(group["params"]) for group in optimizer.param_groups] == [1, 1]
