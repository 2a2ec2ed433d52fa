import numpy as np
import pytest
import torch

import dense_mean
from decentsgd.codecs.hadamard import BLOCK, SPACING, Hadamard, block_bytes

CPU = torch.device("cpu")


def gaussian(blocks=64):
    return torch.randn(blocks, BLOCK, generator=torch.Generator().manual_seed(0))


def through(x, bits=2, seed=5):
    code = Hadamard(bits, seed, CPU)
    rows = code.encode(x)
    assert rows.shape == (len(x), block_bytes(bits))
    return code.decode(rows)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_it_rounds_as_the_dense_rotation_does(bits):
    x = gaussian() * torch.logspace(-12, 12, 64)[:, None]
    wanted = dense_mean.rounded(x.double().numpy(), bits, 5)
    equal = np.isclose(through(x, bits), wanted, rtol=1e-6, atol=1e-6 * abs(wanted).max(1, keepdims=True))
    assert equal.all(1).sum() >= 62  # a value on the border between two levels may go either way


@pytest.mark.parametrize("bits", SPACING)
def test_the_error_is_that_of_the_best_even_levels_even_for_spiky_values(bits):
    best = {2: 0.1188, 3: 0.0374, 4: 0.01154, 5: 0.0035, 6: 0.00104, 7: 0.0003, 8: 0.000088}[bits]
    for x in (gaussian(), gaussian() ** 3, 1 + 0.1 * gaussian()):
        assert (through(x, bits) - x).square().sum() < 1.25 * best * x.square().sum()


@pytest.mark.parametrize("bits", [2, 4, 5, 8])
def test_decoding_rounds_nothing_even_if_products_take_their_inputs_in_bfloat16(bits, monkeypatch):
    code = Hadamard(bits, 1, CPU)
    rows = code.encode(gaussian())
    rows[0, :-2], rows[1, 1:-2] = 255, 255  # the largest sums
    exact, product = code.decode(rows), torch.bmm
    for inputs in (torch.float64, torch.bfloat16):
        monkeypatch.setattr(
            torch, "bmm", lambda *ab, to=inputs: product(*(x.to(to).double() for x in ab)).float()
        )
        assert torch.equal(code.decode(rows), exact)


def test_zeros_stay_zeros_and_a_lone_value_keeps_its_size():
    torch.testing.assert_close(through(torch.eye(BLOCK)), torch.eye(BLOCK), atol=0.004, rtol=0)
    assert not through(torch.zeros(1, BLOCK)).any()


def test_sending_the_error_again_with_new_signs_shrinks_it_steadily():
    left = gaussian()
    for seed in range(10):
        left = left - through(left, seed=seed)
    assert left.norm() < 0.36**10 * gaussian().norm()


def test_the_mean_of_messages_is_that_of_their_values():
    code = Hadamard(2, 3, CPU)
    rows = code.encode(gaussian(12))
    values = code.decode(rows).view(3, 4, BLOCK)
    mean, energy = code.mean(rows.view(3, 4, -1))
    torch.testing.assert_close(mean, values.mean(0))
    torch.testing.assert_close(energy, values.square().sum(2).mean(0))
