"""The difference wire's codec, against the true difference and a dense NumPy version."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from decentsgd.codecs.lattice import Rotated, message_bytes

KEY = (7, 0, 3)
MISSED = {2: 0.48, 3: 0.22, 4: 0.08, 5: 0.03, 6: 0.015, 7: 0.005, 8: 0.002}


def noise(count, seed=0):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def rotations(x, y, bits=3, key=KEY):
    return [Rotated(bits, values, [key]) for values in (x, y)]


def exchange(ours, theirs, count):
    """What each side takes the other's values minus its own to be."""
    (codes, scale), (their_codes, their_scale) = ours.encode(theirs.probes), theirs.encode(ours.probes)
    out = torch.zeros(2, count)
    ours.add_difference_(out[0], codes, their_codes, scale, 1.0)
    theirs.add_difference_(out[1], their_codes, codes, their_scale, 1.0)
    return out


def decoded(x, y, bits=3, key=KEY):
    forth, back = exchange(*rotations(x, y, bits, key), len(x))
    assert torch.equal(forth, -back)
    return forth


def missed(estimate, x, y):
    truth = y.double() - x.double()
    return float((estimate - truth).square().sum() / truth.square().sum())


@pytest.mark.parametrize(("bits", "reach"), [(2, 3.4), (3, 4.0), (5, 5.2), (8, 7.0)])
def test_one_block_equals_a_dense_version(bits, reach):
    x, y = noise(4096), noise(4096) + 0.1 * noise(4096, 1)
    table = np.random.default_rng(0).integers(65536, size=(2, 65536)) / 65536
    a, b, c = np.random.default_rng(KEY).integers(65536 - 4096, size=3)
    signs, dither = np.where(table[0, a : a + 4096] < 0.5, 1, -1), table[1, b : b + 4096]
    hadamard = np.array([[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)]) / 8

    def rotate(values):
        return (hadamard @ values.reshape(64, 64) @ hadamard).ravel()

    p, q = rotate(signs * x.numpy()), rotate(signs * y.numpy())
    gaps = (p - q)[(table[1, c : c + 16] * 4096).astype(int)]
    deviation, side, levels = np.abs(gaps).mean() * np.sqrt(np.pi / 2), np.sign(max(gaps, key=abs)), 2**bits
    step, offset = reach * deviation / (levels / 2), (levels + 1) / 4
    total = np.floor(offset + side * (p / step + dither)) + np.floor(offset - side * (q / step + dither))
    expected = -side * (total % levels - (levels - 1) / 2)

    worth = step * deviation**2 / (deviation**2 + step**2 / 6)
    found = rotate(signs * decoded(x, y, bits).numpy()) / worth
    # A value within rounding of a grid line may land on either side of it.
    assert (np.abs(found - expected) > 0.01).sum() <= 3


@pytest.mark.parametrize("bits", MISSED)
@pytest.mark.parametrize("apart", [1.0, 1e-4])
def test_the_error_is_a_share_of_the_disagreement(bits, apart):
    x = noise(200_001)
    y = x + apart * noise(200_001, 1)
    assert missed(decoded(x, y, bits), x, y) < MISSED[bits]


@pytest.mark.parametrize("kind", ["spike", "column", "constant", "rank one", "from zero"])
def test_structured_differences_decode_as_well(kind):
    gap = {
        "spike": torch.arange(4096) == 1234,
        "column": torch.arange(4096) % 64 == 5,
        "constant": torch.ones(4096),
        "rank one": torch.outer(noise(64, 1) ** 3, noise(64, 2) ** 3).flatten(),
        "from zero": noise(4096, 1),
    }[kind]
    x = noise(4096) * (kind != "from zero")
    y = x + 0.01 * gap
    assert np.mean([missed(decoded(x, y, key=(key,)), x, y) for key in range(20)]) < 0.27


@pytest.mark.parametrize("count", [1, 2, 7, 9, 100, 4095, 4097, 10_000])
def test_repeated_exchanges_reach_the_mean_at_any_length(count):
    x, y = noise(count), noise(count, 1)
    mean = (x + y) / 2
    for key in range(25):
        half = decoded(x, y, key=(key,)) / 2
        x, y = x + half, y - half
    torch.testing.assert_close(torch.stack([x, y]), mean.expand(2, -1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("bits", [2, 5, 8])
@pytest.mark.parametrize("count", [1, 105, 1800, 4097, 20_074, 2**18])
def test_bytes_are_counted_exactly_and_few_are_wasted(bits, count):
    rotated = Rotated(bits, noise(count), [KEY])
    sent = rotated.probes.nbytes + rotated.encode(rotated.probes)[0].nbytes
    assert sent == message_bytes(count, bits)
    assert sent <= count * (1.07 * bits + 0.125) / 8 + 72


@pytest.mark.parametrize("apart", [1e-2, 1e-5, 0.0])
def test_partners_agree_when_their_rotations_round_differently(apart):
    x = noise(40_960)
    y = x + apart * noise(40_960, 1)
    ours, theirs = rotations(x, y)
    for rounded in (theirs._values, theirs.probes):
        rounded.view(torch.int32).add_((2 * noise(rounded.numel(), 2)).int().view_as(rounded))
    assert torch.equal(ours.encode(theirs.probes)[1], -theirs.encode(ours.probes)[1])
    forth, back = exchange(ours, theirs, len(x))
    assert torch.equal(forth, -back)
    assert missed(forth, x, y) < MISSED[3] if apart else forth.abs().max() < 1e-5


def test_the_mean_is_kept_when_every_code_wraps():
    x, y = noise(5000), noise(5000, 1)
    ours, theirs = rotations(x, y)
    theirs.probes = ours.probes * 1.001
    forth, back = exchange(ours, theirs, len(x))
    assert torch.equal(forth, -back)
    assert 0 < forth.abs().max() < 0.02


@pytest.mark.parametrize("size", [0.0, 1e-42, 1e-30, 1.0, 1e37])
def test_equal_values_stay_as_they_are(size):
    x = size * noise(5000)
    assert not decoded(x, x).any()


@pytest.mark.parametrize("size", [1e-24, 1e37])
def test_huge_and_tiny_values_decode_as_well(size):
    x, y = size * noise(40_960), size * noise(40_960, 1)
    assert missed(decoded(x, y), x, y) < 0.25


def test_a_block_is_not_disturbed_by_the_scale_of_another():
    scales = torch.tensor([1e6, 0.0, 1e-6]).repeat_interleave(4096)
    x, y = scales * noise(3 * 4096), scales * noise(3 * 4096, 1)
    _, zero, small = decoded(x, y, 8).chunk(3)
    assert not zero.any()
    assert missed(small, x[-4096:], y[-4096:]) < 0.01


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, torch.finfo().max])
@pytest.mark.parametrize("where", [0, 4321, -1, slice(None)])
def test_probes_are_finite_exactly_when_the_values_are(value, where):
    x = noise(9001)
    x[where] = value
    assert Rotated(3, x, [KEY]).probes.isfinite().all() == np.isfinite(value)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_float_type_is_mixed_in_place_from_its_snapshot(dtype):
    x, y = noise(5000).to(dtype), noise(5000, 1).to(dtype)
    expected = x + 0.25 * decoded(x.float(), y.float()).double()
    with torch.autocast("cpu"):
        ours, theirs = rotations(x, y)
        y.zero_()
        (codes, scale), (their_codes, _) = ours.encode(theirs.probes), theirs.encode(ours.probes)
        ours.add_difference_(x, codes, their_codes, scale, 0.25)
    torch.testing.assert_close(x.double(), expected, rtol=0, atol=8 * torch.finfo(dtype).eps + 1e-6)


def test_only_the_key_decides_the_randomness():
    x, y = noise(500), noise(500, 1)
    state = torch.get_rng_state()
    assert torch.equal(decoded(x, y), decoded(x, y))
    assert not torch.equal(decoded(x, y), decoded(x, y, key=(7, 0, 4)))
    assert torch.equal(state, torch.get_rng_state())


def test_operations_neither_read_the_device_nor_grow_with_the_blocks():
    class Counting(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.calls += 1
            return operation(*args, **(kwargs or {}))

    def calls(count):
        # Meta tensors have no values, so any read by the host raises.
        x = torch.empty(count, device="meta")
        with Counting() as counting:
            rotated = Rotated(3, x, [KEY])
            codes, scale = rotated.encode(rotated.probes)
            rotated.add_difference_(x, codes, codes, scale, 0.5)
        return counting.calls

    calls(8192)  # The first call on a device makes the tables.
    assert calls(8192) == calls(2**18)
