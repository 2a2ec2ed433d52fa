import numpy as np
import pytest
import torch

from decentsgd import InputError, algorithms
from decentsgd.codecs import build


def compress(text, v, sizes=None, seed=0):
    codec = build(text).for_tensors(sizes or [len(v)])
    message = codec.encode(v, np.random.default_rng(seed))
    assert codec.bytes_for(len(v), v.dtype) in (None, len(message))
    return codec.decode(message, v), message.nbytes


def vector(length=1001):
    return torch.randn(length, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("text", "share"), [("topk:0.1", 0.21), ("randk:0.1", 0.21), ("sign", 0.04), ("qsgd:7", 0.13)]
)
def test_messages_are_really_packed(text, share):
    v = vector(61706)
    assert compress(text, v, [6, 150, 61550])[1] <= share * v.nbytes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_top_k_and_sign(dtype):
    v = torch.tensor([1, -8, 2, 7, -3, 3, 0.5], dtype=dtype)
    assert compress("topk:0.3", v)[0].tolist() == [0, -8, 0, 7, 0, 0, 0]
    assert compress("sign", v[:6], [4, 2])[0].tolist() == [4.5, -4.5, 4.5, 4.5, -3, 3]


def test_random_k_keeps_entries_unscaled_and_follows_its_seed():
    v = vector()
    q, other = compress("randk:0.1", v)[0], compress("randk:0.1", v, seed=1)[0]
    assert q.count_nonzero() == 100 and torch.equal(q[q != 0], v[q != 0])
    assert not torch.equal(q, other)


@pytest.mark.parametrize("s", [1, 4, 127, 1000])
def test_qsgd_rounds_to_a_neighbouring_level_without_bias(s):
    v, d = vector(50).double(), 50
    exact = v * s / v.norm()
    draws = torch.stack([compress(f"qsgd:{s}", v, seed=seed)[0] for seed in range(1000)])
    levels = draws * (1 + min(d / s**2, d**0.5 / s)) * s / v.norm()
    torch.testing.assert_close(levels, levels.round())
    assert (levels - exact).abs().max() < 1.001
    assert (levels.mean(dim=0) - exact).abs().max() < 0.07


@pytest.mark.parametrize("text", ["topk", "randk", "sign", "qsgd"])
def test_nothing_compresses_to_nothing(text):
    assert not compress(text, torch.zeros(30))[0].any()


def test_indices_and_norms_are_right_above_two_to_the_24():
    v = torch.ones(2**24 + 4)
    assert compress("sign", v)[0][-1].item() == pytest.approx(1, rel=1e-6)
    v[2**24 + 1] = 5  # the first index that float32 cannot hold
    assert compress("topk:1e-9", v)[0].nonzero().tolist() == [[2**24 + 1]]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("choco", {"compressor": "topk:0"}, "'topk:0': the fraction must be above 0"),
        ("choco", {"compressor": "sign:2"}, "too many"),
        ("choco", {"gamma": "big"}, "gamma"),
        ("choco", {"c1": 1}, "its options are: compressor, gamma"),
        ("leader", {"c1": 0.9, "c2": 0.2}, "at most 1"),
        ("no.such.module:rule", {}, "cannot import"),
        ("uuid.py:uuid4", {}, "give the module, as uuid:uuid4"),
        ("uuid:uuid4", {}, "not a decentsgd.algorithms.Algorithm"),
    ],
)
def test_bad_rules_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        algorithms.build(name, **options)
