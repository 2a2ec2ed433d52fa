"""Gossip's CUDA branches, on the pretend GPU. The CPU's results are checked against NumPy elsewhere."""

import contextlib

import numpy as np
import pytest
import torch
from torch import nn

import pretend_gpu
from decentsgd import Gossip, init, world
from decentsgd.algorithms import Choco
from decentsgd.codecs import build
from decentsgd.codecs.packing import pack_bits
from decentsgd.comm import carriers, devices
from decentsgd.comm.mpi import library
from decentsgd.comm.stream_worker import StreamWorker
from decentsgd.errors import NonFinite, PeerTimeout
from decentsgd.exchange.mixer import GPU_PIECE_BYTES
from decentsgd.exchange.wires import WIRES, build_wire, difference
from decentsgd.pipeline.link import Link
from decentsgd.profiling import link_cost, profile_network
from dense import Vector, train
from pretend_gpu import pretending

ROUTES = {
    "staged": "staged through pinned host memory, because ranks 0 and 1 share a GPU",
    "aware": "CUDA-aware MPI, because ranks 0 and 1 share a GPU",
    "nccl": "NCCL, because each rank has a GPU of its own",
    "mixed": "staged through pinned host memory, because rank 0 has no GPU",
}


def on(route, comm):
    return pretending(comm.rank if route in ("nccl", "mixed") else "shared", cuda_aware=route == "aware")


def place(route, comm):
    return "cpu" if route == "mixed" and comm.rank == 0 else "cuda"


def run(comm, device, length=700, steps=3, **options):
    model = Vector(length, torch.float32).to(device)
    with Gossip(model, comm=comm, timeout=60, **options) as gossip:
        train(gossip, model, comm, range(steps))
    assert model.x.device.type == device
    return model.x.detach().cpu(), gossip.route


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("route", "options"),
    [
        ("staged", {}),
        ("staged", {"graph": "star", "schedule": "fixed", "overlap": True, "wire": "fp16"}),
        ("aware", {"graph": "ring", "schedule": "fixed", "overlap": True}),
        ("nccl", {"graph": "ring", "schedule": "matcha", "budget": 0.6, "wire": "bf16"}),
        ("nccl", {"graph": "star", "schedule": "fixed", "overlap": True, "delay": 2}),
        ("mixed", {"graph": "ring", "schedule": "fixed", "wire": "bf16"}),
    ],
    ids=str,
)
def test_every_route_gives_the_bits_of_the_cpu(comm, route, options):
    expected, no_route = run(comm, "cpu", **options)
    with on(route, comm):
        result, taken = run(comm, place(route, comm), piece_bytes=256, **options)
    assert torch.equal(result, expected)
    assert (taken, no_route) == (ROUTES[route], None)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("route", ["nccl", "mixed"])
def test_a_row_of_units_gives_the_difference_wires_result(comm, monkeypatch, route):
    monkeypatch.setattr(difference, "_UNIT", 2**13)
    options = {"wire": "diff3", "length": 5 * 2**13 + 77, "steps": 1, "overlap": route == "nccl"}
    expected, _ = run(comm, "cpu", **options)
    with on(route, comm):
        result, _ = run(comm, place(route, comm), piece_bytes=3 * 2**15, **options)
    errors = (result - expected).abs()  # rounding may tip a code over, but another key is off by 0.1
    assert errors.median() < 1e-6 and errors.max() < 5e-3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("compressor", ["topk:0.1", "sign"])
@pytest.mark.parametrize("route", ["nccl", "mixed"])
def test_compressed_messages_mean_the_same_on_both_devices(comm, route, compressor):
    expected, _ = run(comm, "cpu", algorithm=Choco(compressor))
    with on(route, comm):
        result, _ = run(comm, place(route, comm), algorithm=Choco(compressor))
    torch.testing.assert_close(result, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{}, {"wire": "fp16"}, {"wire": "diff4"}, {"overlap": True}, {"algorithm": "choco"}],
    ids=str,
)
def test_values_that_are_not_finite_stay_out_and_are_reported_late(comm, options):
    with on("nccl", comm):
        model = Vector(dtype=torch.float32).cuda()
        gossip = Gossip(model, comm=comm, **options)
        if comm.rank == 1:
            model.x.data[5:6].fill_(torch.inf)
        gossip.step()
        with pytest.raises(NonFinite, match=r"rank 1 had NaN .* in step 0"):
            gossip.close()
        assert comm.rank == 1 or torch.equal(model.x.cpu(), Vector(dtype=torch.float32).x)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("text", "miss"), [("randk:0.3", 0.75), ("qsgd:7", 0.6), ("qsgd:127", 0.02), ("qsgd:999", 1e-3)]
)
def test_a_cpu_reads_what_a_gpu_packs_at_random(comm, text, miss):
    compressor, v = build(text), torch.randn(203, generator=torch.Generator().manual_seed(0))
    with pretending():
        message = compressor.encode(v.cuda(), np.random.default_rng(0))
        compressor.add_(on_gpu := torch.zeros(203, device="cuda"), message)
        message, on_gpu = message.cpu(), on_gpu.cpu()
    compressor.add_(on_cpu := torch.zeros(203), message)
    torch.testing.assert_close(on_gpu, on_cpu)
    assert (on_cpu - v).square().sum() < miss * v.square().sum()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_a_gpu_packs_bits_as_a_cpu_does(comm, bits):
    codes = torch.randint(2**bits, [37], dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    with pretending():
        packed = pack_bits(codes.cuda(), bits).cpu()
    assert torch.equal(packed, pack_bits(codes, bits))


def counts_of_a_step(comm, route, length, **options):
    with on(route, comm) as gpu, Gossip(Vector(length, torch.float32).cuda(), comm=comm, **options) as gossip:
        gossip.step()
        gpu.counts.clear()
        gossip.step()
        return gpu.counts.copy()


@pytest.mark.ranks(3)
def test_a_piece_is_copied_once_each_way(comm):
    options = {"length": 640, "piece_bytes": 512, "graph": "ring", "schedule": "fixed"}
    staged, nccl = (counts_of_a_step(comm, route, **options) for route in ("staged", "nccl"))
    assert (staged["downloads"], staged["uploads"], staged["copies on the GPU"]) == (
        5 + 1,
        2 * 5,
        0,
    )  # + masks
    assert (nccl["NCCL batches"], nccl["downloads"], nccl["copies on the GPU"], nccl["syncs"]) == (5, 1, 0, 0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options",
    [{"wire": "bf16"}, {"wire": "diff3"}, *({"algorithm": Choco(q)} for q in ("sign", "qsgd:7", "randk"))],
    ids=str,
)
def test_no_codec_syncs_or_launches_more_for_more_values(comm, monkeypatch, options):
    monkeypatch.setattr(difference, "_UNIT", 2**12)
    few, many = (counts_of_a_step(comm, "nccl", units * 2**12, **options) for units in (2, 8))
    assert few == many and few["kernels"] and not few["syncs"]


@pytest.mark.ranks(1)
def test_100_million_parameters_are_at_most_64_pieces(comm):
    x = torch.empty(10**8, device="meta")
    assert max(len(build_wire(name).cut(x, GPU_PIECE_BYTES, masked=True)) for name in (None, *WIRES)) == 25


@pytest.mark.ranks(3)
def test_overlapped_gossips_and_collectives_keep_one_order_on_nccl(comm):
    settings = [{"graph": "ring", "schedule": "fixed"}, {"graph": "star", "wire": "bf16"}]
    expected = [run(comm, "cpu", overlap=True, **options)[0] for options in settings]
    with on("nccl", comm), contextlib.ExitStack() as stack:
        models = [Vector(700, torch.float32).cuda() for _ in settings]
        gossips = [
            stack.enter_context(
                Gossip(model, comm=comm, overlap=True, piece_bytes=512, timeout=60, **options)
            )
            for model, options in zip(models, settings, strict=True)
        ]
        for t in range(3):
            for gossip, model in zip(gossips, models, strict=True):
                train(gossip, model, comm, [t])
            assert gossips[0].disagreement() > 0
        stack.close()
        assert all(torch.equal(model.x.cpu(), x) for model, x in zip(models, expected, strict=True))


@pytest.mark.ranks(2)
def test_a_partner_that_never_comes_to_nccl_is_named(comm):
    with on("nccl", comm):
        gossip = Gossip(Vector().cuda(), comm=comm)
        if comm.rank == 0:
            gossip._channel.group.timeout = 0.05
            with pytest.raises(PeerTimeout, match="for rank 1 in step 0"):
                gossip.step()
        else:  # leave no message open
            comm.barrier()
            gossip._engine.exchange._mixer._transport.carrier(pretend_gpu.CUDA)._meet({0}, "late")
        if comm.rank == 0:
            comm.barrier()


@pytest.mark.ranks(2)
def test_an_rnn_keeps_its_weights_together_and_is_mixed(comm):
    with on("nccl", comm):
        model = nn.ModuleList([nn.GRU(2, 3), nn.Linear(3, 1)]).cuda()
        weights = list(model[0].parameters())
        together = torch.zeros(sum(weight.numel() for weight in weights), device="cuda")
        for weight, part in zip(weights, together.split([w.numel() for w in weights]), strict=True):
            weight.data = part.view_as(weight)
        with Gossip(model, comm=comm) as gossip:
            for parameter in model.parameters():
                parameter.data.fill_(comm.rank)
            gossip.step()
            assert model[1].weight.untyped_storage().nbytes() == model[1].weight.nbytes
        assert {weight.untyped_storage().data_ptr() for weight in weights} == {together.data_ptr()}
        assert all((parameter == 0.5).all() for parameter in model.parameters())


def blind(stream, event):
    pass


PLANTED = {
    "MPI reads an unfinished download": (
        "staged",
        False,
        pretend_gpu.Event,
        "synchronize",
        lambda event: None,
    ),
    "a download ignores the compute": ("staged", False, pretend_gpu.Stream, "wait_event", blind),
    "the arithmetic ignores the upload": ("staged", False, devices, "follow", blind),
    "MPI ignores the stream": ("aware", False, devices, "synchronize", lambda device: None),
    "a device pointer goes to plain MPI": ("staged", False, library, "cuda_aware", lambda: True),
    "the model ignores the exchange": ("nccl", True, StreamWorker, "result", blind),
    "a thread calls NCCL": (
        "nccl",
        True,
        "decentsgd.comm.transport.Transport.worker",
        lambda f: f._channel.group.worker(),
    ),
    "NCCL gets host memory": ("nccl", False, carriers, "_bytes", lambda tensor: tensor.cpu()),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("bug", PLANTED)
def test_the_pretend_gpu_finds_a_planted_bug(comm, bug):
    route, overlap, *planted = PLANTED[bug]
    with on(route, comm) as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr(*planted)
        with contextlib.suppress(NonFinite):  # an inbox may never be filled
            run(comm, "cuda", steps=1, overlap=overlap)
        assert gpu.faults
        gpu.faults.clear()


@pytest.mark.ranks(1)
def test_the_pretend_gpu_refuses_mixes_and_counts_syncs(comm):
    with pretending() as gpu:
        x = torch.ones(3, device="cuda")
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(3)
        with pytest.raises(TypeError, match="to numpy"):
            x.numpy()
        x.sum().item(), x.cpu(), x.tolist(), bool(x.any()), torch.ones(3).to("cuda", non_blocking=True)
        devices.upload(torch.ones(3), pretend_gpu.CUDA)
        assert gpu.counts["syncs"] == 5


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("route", "backend", "count"), [("staged", "gloo", "uploads"), ("nccl", "nccl", "NCCL batches")]
)
def test_the_profiler_takes_the_route_of_gossip(comm, monkeypatch, route, backend, count):
    monkeypatch.setattr(link_cost, "_TRAIN_S", 1e-9)
    monkeypatch.setattr(link_cost, "_SAMPLES", 1)
    with on(route, comm) as gpu:
        assert profile_network(comm, device="cuda", max_bytes=2**16).backend == backend
        assert gpu.counts["kernels"] > gpu.counts[count] > 0


@pytest.mark.ranks(2)
def test_a_stage_on_nccl_reads_only_the_header(comm):
    with on("nccl", comm) as gpu, Link(comm, backend="nccl", device="cuda") as link:
        mine = [torch.full([3], comm.rank + k, device="cuda") for k in range(4)]
        gpu.counts.clear()
        theirs = link.exchange(mine, 1 - comm.rank)
        assert gpu.counts["syncs"] == 1
        assert [tensor.tolist() for tensor in theirs] == [[1 - comm.rank + k] * 3 for k in range(4)]


@pytest.mark.ranks(2)
def test_groups_of_one_host_take_different_gpus(comm, monkeypatch):
    alone = comm.Split(comm.rank)
    with pretending(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        assert init(alone, "cuda").device.index == comm.rank
    assert world.current_launch().device.type == "cpu"
    alone.Free()


@pytest.mark.ranks(1)
def test_crays_variable_means_nothing_to_another_mpi(comm, monkeypatch):
    answer = library.cuda_aware()
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "1")
    assert library.cuda_aware() == answer
    monkeypatch.setattr(
        library.load_mpi(), "Get_library_version", lambda: "MPI VERSION : CRAY MPICH version 8"
    )
    assert library.cuda_aware()


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("nccl", ["0", "1"], ids=["staged", "nccl"])
@pytest.mark.parametrize("wire", ["fp32", "fp16", "diff4"])
def test_large_pieces_on_a_real_gpu(comm, monkeypatch, wire, nccl):
    monkeypatch.setenv("DECENTSGD_NCCL", nccl)
    torch.cuda.set_device(comm.rank % torch.cuda.device_count())
    options = {"length": 22 * 10**6, "wire": wire, "overlap": True, "steps": 1 if wire == "diff4" else 3}
    assert (run(comm, "cuda", **options)[0] - run(comm, "cpu", **options)[0]).abs().mean() < 1e-3


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{}, {"wire": "diff4"}, {"algorithm": Choco("sign")}], ids=str)
def test_a_real_gpu_keeps_nan_out(comm, options):
    model = Vector(dtype=torch.float32).to(f"cuda:{comm.rank % torch.cuda.device_count()}")
    gossip = Gossip(model, comm=comm, **options)
    if comm.rank == 1:
        model.x.data[5] = torch.nan
    with pytest.raises(NonFinite, match="rank 1 had NaN"):
        gossip.step()
        gossip.close()
    assert comm.rank == 1 or model.x.isfinite().all()
