"""Fused kernels against the mean's plain torch. As a script, it checks Triton's without a GPU."""

import math
import sys
from itertools import product
from unittest import mock

import torch

from decentsgd.algorithms.mean import kernels
from decentsgd.algorithms.mean.fused import Fused
from decentsgd.algorithms.mean.layout import Layout
from decentsgd.algorithms.mean.owner import outer_step
from decentsgd.algorithms.mean.tiles import Tile

#: Strided, tall, padded and plain tiles, which leave the last value of the slice out.
DEAL = (
    (Tile(True, (20, 75), (150, 2), 0), Tile(True, (20, 75), (150, 2), 1), Tile(False, (1, 3), (1, 1), 3000)),
    (Tile(True, (130, 17), (17, 1), 3003), Tile(False, (1, 700), (1, 1), 5213)),
)
LENGTH = 5914


def noise(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def both(call, module, device):
    """What `call(layout, put)` gives with the kernels on the device, and in plain torch on the CPU."""
    results = []
    for chosen, where in ((module, device), (None, "cpu")):
        with mock.patch.object(kernels, "for_slice", lambda x, chosen=chosen: chosen):
            made = call(Layout(DEAL, torch.device(where)), lambda x, where=where: x.to(where, copy=True))
        results.append([each.cpu() for each in made])
    return results


def assert_near(got, wanted, share):
    assert (got.double() - wanted.double()).norm() <= share * wanted.double().norm()


def check_code(module, device, bits, dtype):
    code, layout, theta = Fused(bits), Layout(DEAL, torch.device("cpu")), noise(LENGTH, seed=0)
    x = (theta + 0.1 * noise(LENGTH, seed=1)).to(dtype)
    x[3000:3003] = theta[3000:3003]  # a tile that stands still
    error = (0.03 * noise(layout.blocks, 256, seed=2)).bfloat16()

    def said(rows):
        code.add_(values := torch.zeros(layout.blocks, 256), [rows], layout, 7, 1)
        return values

    def sending(layout, put, x=x):
        messages, left, finite = code.encode_movement(put(x), put(theta), put(error), layout, 7)
        return torch.cat(messages), left, finite

    def answering(layout, put):
        messages, left = code.encode(put(noise(layout.blocks, 256, seed=3)), put(error), layout, 7)
        return torch.cat(messages), left, torch.tensor(True)

    for call in (answering, sending):
        (rows, left, finite), (plain_rows, plain_left, _) = both(call, module, device)
        assert finite
        assert_near(said(rows), said(plain_rows), 0.05)  # a value between two levels may go either way
        assert_near(said(rows) + left, said(plain_rows) + plain_left, 0.004)
        assert left.float().norm() < 1.03 * plain_left.float().norm()
    assert not said(rows)[12].any()

    for bad in (math.nan, math.inf, 1e16):
        spoilt = x.index_fill(0, torch.tensor(4000), bad)
        for zeros, _, finite in both(lambda *where, x=spoilt: sending(*where, x), module, device):
            assert not finite and not said(zeros).any()

    def reducing(layout, put):
        return code.mean(
            [put(rows), put(plain_rows), put(both(answering, None, "cpu")[0][0])], layout.tiles, 7
        )

    for got, wanted in zip(*both(reducing, module, device), strict=True):
        assert_near(got, wanted, 2e-3)  # a GPU turns the sum in TF32

    rows[: 32 * bits], rows[32 * bits + 3 : 64 * bits + 2] = 255, 255  # the largest sums
    for as_change in (False, True):

        def landing(layout, put, as_change=as_change):
            state, stays = (put(x), put(theta), put(error)), put(torch.tensor([0, 1, 0, 0, 1]).bool())
            code.land(*state, layout, 7, [put(rows)], stays, as_change)
            return state

        assert all(map(torch.equal, *both(landing, module, device)))


def check_outer_step(module, device):
    layout = Layout(DEAL, torch.device("cpu"))
    mean, old = noise(layout.blocks, 256, seed=4), noise(layout.blocks, 256, seed=5)
    for blocks in (mean, old):  # of rank one, for the floor on the plain share
        list(layout.matrices(blocks))[1].copy_(
            noise(20, 1, seed=6) * noise(1, 75, seed=7) + noise(20, 75, seed=8) / 50
        )
    for scale, spread in (
        (1e-3, [2, 3, 1.1, 3.5, 9]),
        (1e8, [1, 2, 3, 1.1, 2]),
        (0, [1] * 5),
        (1e-25, [2] * 5),
    ):
        energy = layout.energies(scale * mean) * torch.tensor(spread)

        def stepping(layout, put, scale=scale, energy=energy):
            step = put(scale * mean)
            return step, *outer_step(step, put(energy), put((scale * old).bfloat16()), layout, 4, 0.5)

        (step, momentum, agreed), (plain_step, plain_momentum, plain_agreed) = both(stepping, module, device)
        assert torch.equal(agreed, plain_agreed) and step.isfinite().all()
        assert_near(momentum, plain_momentum, 1e-3)
        for got, wanted in zip(layout.matrices(step), layout.matrices(plain_step), strict=True):
            assert_near(got, wanted, 0.05)  # evened in 16 bits


def interpret():
    from decentsgd.algorithms.mean.kernels import cuda

    for bits, dtype in ((2, torch.float32), (3, torch.bfloat16), (8, torch.float32)):
        check_code(cuda, "cpu", bits, dtype)
    check_outer_step(cuda, "cpu")


def build():
    """Compile each kernel as a turn launches it, and see that it fits the smallest such GPU."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from decentsgd.algorithms.mean.kernels import cuda

    built = set()

    def compile_only(kernel, programs, *arguments):
        given = dict(zip(kernel.params, arguments, strict=True))
        types = {p.name: "constexpr" if p.is_constexpr else mangle_type(value) for p, value in given.items()}
        constants = {p.name: value for p, value in given.items() if p.is_constexpr}
        source, target = triton.compiler.ASTSource(kernel, types, constants), GPUTarget("cuda", arch, 32)
        compiled = triton.compile(source, target=target, options={"num_warps": 8})
        assert compiled.asm["cubin"] and compiled.metadata.shared < 99 * 1024
        built.add((kernel.__name__, arch))

    layout, theta = Layout(DEAL, torch.device("cpu")), torch.zeros(LENGTH)
    error, stays = layout.empty(torch.bfloat16), torch.zeros(5).bool()
    with (
        mock.patch.object(cuda, "_launch", compile_only),
        mock.patch.object(kernels, "for_slice", lambda x: cuda),
    ):
        for arch, code, x in ((80, Fused(3), theta.bfloat16()), (90, Fused(2), theta)):
            messages, *_ = code.encode_movement(x, theta, error, layout, 0)
            mean, _ = code.mean([torch.cat(messages)] * 2, layout.tiles, 0)
            outer_step(mean, torch.zeros(5), error, layout, 2, 0.5)
            code.land(x, theta, error, layout, 0, messages, stays, as_change=arch == 90)
    assert built == set(product(("encode", "reduce", "outer_step", "land"), (80, 90)))


if __name__ == "__main__":
    {"interpret": interpret, "build": build}[sys.argv[1]]()
