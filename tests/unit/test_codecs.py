"""Each codec against its formula, and what `build` makes of names and of a user's own codec."""

import numpy as np
import pytest
import torch

from decentsgd import InputError, algorithms
from decentsgd.codecs import Codec, build
from decentsgd.codecs.packing import pack_bits, packed_bytes, unpack_bits
from examples.own_codec import Threshold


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
    draws = torch.stack([compress(f"qsgd:{s}", v, seed=seed)[0] for seed in range(400)])
    levels = draws * (1 + min(d / s**2, d**0.5 / s)) * s / v.norm()
    torch.testing.assert_close(levels, levels.round())
    assert (levels - exact).abs().max() < 1.001
    assert (levels.mean(dim=0) - exact).abs().max() < 0.1


@pytest.mark.parametrize("text", ["topk", "randk", "sign", "qsgd", "blocks", "chunked-topk"])
def test_nothing_compresses_to_nothing(text):
    assert not compress(text, torch.zeros(30))[0].any()


def test_indices_and_norms_are_right_above_two_to_the_24():
    v = torch.ones(2**24 + 4)
    assert compress("sign", v)[0][-1].item() == pytest.approx(1, rel=1e-6)
    v[2**24 + 1] = 5  # the first index that float32 cannot hold
    assert compress("topk:1e-9", v)[0].nonzero().tolist() == [[2**24 + 1]]


@pytest.mark.parametrize("bits", range(1, 17))
def test_codes_of_any_width_come_back(bits):
    for count in (1, 8, 1001):
        codes = torch.randint(2**bits, [count], dtype=torch.uint8 if bits <= 8 else torch.int32)
        packed = pack_bits(codes, bits)
        assert packed.nbytes == packed_bytes(count, bits) < (count + 8) * bits / 8
        assert torch.equal(unpack_bits(packed, bits, count), codes)


def test_blocks_round_to_the_nearest_of_sixteen_levels():
    v = vector(600) * torch.tensor([1, 1e-6, 1e6]).repeat_interleave(256)[:600]
    q, nbytes = compress("blocks", v)
    for block, found in zip(v.split(256), q.split(256), strict=True):
        levels = (torch.arange(16) - 7.5) * (block.abs().max() / 7.5).bfloat16().float()
        assert torch.equal(found, levels[(block[:, None] - levels).abs().argmin(1)])
    assert nbytes == 3 * (128 + 2)


@pytest.mark.parametrize("length", [8192, 4096 + 5])
def test_chunked_top_k_sends_each_chunks_largest_entries_in_two_sizes(length):
    v = vector(length)
    q, nbytes = compress(f"chunked-topk:{1 / 256}", v)
    for chunk, found in zip(v.split(4096), q.split(4096), strict=True):
        padded, expected = np.pad(chunk.numpy(), (0, 4096 - len(chunk))), np.zeros(4096)
        kept = np.argsort(np.abs(padded))[-16:]
        large = np.abs(padded[kept]) > np.abs(padded[kept]).mean()
        for places in (kept[large], kept[~large]):
            expected[places] = np.sign(padded[places]) * np.abs(padded[places]).mean()
        np.testing.assert_allclose(found, expected[: len(chunk)], rtol=2**-8)
    assert nbytes == 2 * (4 + 16 * 14 // 8)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.double().view(2, -1).T,
        lambda x: [x[::3][:1]],
        lambda x: (x > 0, x.sum(), x[:0], x[:3].bfloat16(), x.to(torch.complex128), *x.long().split(1)),
        lambda x: (),
    ],
    ids=["matrix", "one strided value", "many dtypes", "nothing"],
)
def test_a_users_message_arrives_with_its_shapes_and_dtypes(make):
    class Checking(Codec):
        def encode(self, x, random):
            return make(x.mul_(2))

        def decode(self, message, like):
            torch.testing.assert_close(message, make(2 * vector(14)), rtol=0, atol=0)
            return like.fill_(3).double()

    q, _ = compress(Checking(), v := vector(14))
    assert torch.equal(q, torch.full([14], 3.0)) and torch.equal(v, vector(14))


@pytest.mark.parametrize("arguments", ["2.5", "factor=2.5"])
def test_a_factory_takes_its_arguments_from_the_name(arguments):
    v = vector()
    q, _ = compress(f"examples.own_codec:Threshold:{arguments}", v)
    assert torch.equal(q, v * (v.abs() >= 2.5 * v.square().mean().sqrt())) and q.any()


@pytest.mark.parametrize(
    ("codec", "message"),
    [
        ("topk:0", "'topk:0': the fraction must be above 0"),
        ("topk:half", "the fraction must be above 0 and at most 1, not 'half'"),
        ("qsgd:2.5", "whole number"),
        ("chunked-topk:2", "the density must be"),
        ("sign:2", "too many .* its arguments are: none"),
        ("top:0.1", "unknown compressor"),
        ("examples.own_codec:Threshold:size=1", "its arguments are: factor"),
        ("no.such.module:codec", "cannot import"),
        ("uuid:uuid4", "gives a UUID"),
        (Threshold, "gives the class Threshold"),
    ],
)
def test_bad_codecs_are_refused(codec, message):
    with pytest.raises(InputError, match=message):
        build(codec)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("choco", {"compressor": "zip"}, "unknown compressor 'zip'; use topk, "),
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
