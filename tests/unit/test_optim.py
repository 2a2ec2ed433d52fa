import copy

import numpy as np
import pytest
import torch

from decentsgd import InputError
from decentsgd.optim import QGM


@pytest.mark.parametrize("nesterov", [False, True])
def test_qgm_follows_its_recurrence_through_gossip_a_changing_rate_and_a_resume(nesterov):
    random = np.random.default_rng(0)
    x, m, before, last_lr = random.normal(size=5), np.zeros(5), None, None
    parameter = torch.nn.Parameter(torch.tensor(x))
    optimizer = QGM([parameter], lr=1, momentum=0.9, weight_decay=0.01, nesterov=nesterov, mu=0.8)
    for t, lr in enumerate([0.1, 0.1, 0.05, 0.2, 0.01, 0.1]):
        gradient, gossip = random.normal(size=(2, 5))
        if before is not None:
            m = 0.8 * m + 0.2 * (before - x) / last_lr
        g, before, last_lr = gradient + 0.01 * x, x, lr
        x = x - lr * (g + 0.9 * (0.9 * m + g) if nesterov else 0.9 * m + g) + gossip

        if t == 3:
            state, optimizer = copy.deepcopy(optimizer.state_dict()), QGM([parameter], lr=1)
            optimizer.load_state_dict(state)
        optimizer.param_groups[0]["lr"] = lr
        parameter.grad = torch.tensor(gradient)
        optimizer.step()
        parameter.data += torch.tensor(gossip)
        np.testing.assert_allclose(parameter.detach().numpy(), x, rtol=1e-12)


def test_a_zero_rate_or_a_missing_gradient_moves_nothing():
    parameter = torch.nn.Parameter(torch.ones(2))
    optimizer = QGM([parameter], lr=0)
    for lr, gradient in ((0, torch.ones(2)), (1, None), (1, torch.zeros(2))):
        optimizer.param_groups[0]["lr"], parameter.grad = lr, gradient
        optimizer.step()
    assert parameter.tolist() == [1, 1]


def test_bad_settings_are_refused():
    with pytest.raises(InputError, match="below 1"):
        QGM([torch.nn.Parameter(torch.ones(1))], lr=0.1, momentum=1)
