"""`train` on the pretend GPU."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

import toys
from decentsgd.training.job.ledger import Ledger
from pretend_gpu import CUDA, pretending

SHORT = ["--model", "toys:plain", "--batch-size", "10", "--epochs", "1"]


def convolutional():
    layers = nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 4, (2, 1)), nn.Flatten(), nn.Linear(8, toys.CLASSES)
    return nn.Sequential(*layers)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("own_gpus", "flags"),
    [
        (True, "--clip-norm 1 --optimizer adamw --accumulate 2 --batch-size 5"),
        (True, "--overlap --delay 2 --wire bf16 --drift 0.5"),
        (False, "--overlap"),
    ],
)
def test_steps_between_logs_never_sync_and_log_what_a_cpu_does(comm, shared_path, capsys, own_gpus, flags):
    flags, syncs, enter = [*SHORT, *flags.split()], [], Ledger.enter
    expected = toys.train(comm, shared_path / "cpu", *flags)
    with pretending(comm.rank if own_gpus else "shared") as gpu, pytest.MonkeyPatch.context() as patch:
        patch.setattr(Ledger, "enter", lambda *args: (enter(*args), syncs.append(gpu.counts["syncs"])))
        result = toys.train(comm, shared_path / "gpu", *flags, "--device", "cuda")
        assert torch.backends.cudnn.benchmark
    assert len(syncs) == 6 and syncs[0] == syncs[-1]
    torch.testing.assert_close(toys.weights(result), toys.weights(expected))
    assert toys.untimed(result)[0] == pytest.approx(toys.untimed(expected)[0], rel=1e-4)
    assert f"route    {'NCCL' if own_gpus else 'staged'}" in toys.printed(comm, capsys)[0]
    (line,) = toys.metrics(result)
    assert 0 < line["comm_s"] < line["comm_s"] + line["compute_s"] <= line["elapsed_s"] + 1e-6


@pytest.mark.ranks(2)
def test_a_late_report_names_the_rank_and_the_step(comm, shared_path, capsys):
    calls = []

    def spoiling(optimizer, *_):
        calls.append(optimizer)
        if comm.rank == 1 and len(calls) == 2:
            optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)

    with pretending(comm.rank), register_optimizer_step_post_hook(spoiling):
        toys.train(comm, shared_path, *SHORT, "--device", "cuda", expect=1)
    assert "rank 1 had NaN or infinity in the parameters in step 2" in toys.printed(comm, capsys)[1]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "flags", ["--overlap --wire diff4 --amp fp16", "--algorithm ddp --backend gloo", "--stages 2"]
)
def test_a_deterministic_run_resumes_exactly(comm, shared_path, monkeypatch, flags):
    flags = [*SHORT, "--batch-size", "30", "--device", "cuda", "--deterministic", *flags.split()]
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    try:
        with pretending(comm.rank):
            whole = toys.train(comm, shared_path / "whole", *flags, "--epochs", "2")
            toys.train(comm, shared_path / "parts", *flags)
            parts = toys.train(comm, shared_path / "parts", *flags, "--epochs", "2", "--resume")
            assert torch.are_deterministic_algorithms_enabled() and not torch.backends.cudnn.benchmark
    finally:
        torch.use_deterministic_algorithms(False)
    toys.assert_same_run(whole, parts)


@pytest.mark.ranks(2)
def test_compiled_and_channels_last_learn_the_same(comm, shared_path, monkeypatch, capsys):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):  # Inductor would need a C++ compiler, and a minute
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda model: compile_(model, backend=backend))
    flags = [*SHORT, "--model", f"{__name__}:convolutional"]
    expected = toys.weights(toys.train(comm, shared_path / "plain", *flags))
    result = toys.weights(toys.train(comm, shared_path / "fast", *flags, "--compile", "--channels-last"))
    torch.testing.assert_close(result, expected)
    assert len(graphs) == 1 and result["1.weight"].stride(1) == 1

    toys.train(comm, shared_path / "flat", *SHORT, "--channels-last", expect=2)
    toys.train(comm, shared_path / "cut", *SHORT, "--compile", "--stages", "2", expect=2)
    errors = toys.printed(comm, capsys)[1]
    assert "without 2-D convolutions" in errors and "--compile cannot go with --stages" in errors


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("own_gpus", "only", "count"), [(True, ["round"], 5), (False, ["NCCL", "toy"], 3)])
def test_the_benchmark_fills_its_table(comm, monkeypatch, own_gpus, only, count):
    from benchmarks.speed import gpu_pair as benchmark

    workload = {"toy": lambda size: (toys.plain(), torch.ones(size, toys.FEATURES), torch.zeros(size).long())}
    for name, value in {"WORKLOADS": workload, "ROUNDS": 1, "WARM_UP": 1}.items():
        monkeypatch.setattr(benchmark, name, value)
    options = SimpleNamespace(only=only, without=None, steps=2, batch_size=2, parameters=100)
    with pretending(comm.rank if own_gpus else "shared"):
        rows = list(benchmark.measure(SimpleNamespace(comm=comm, device=CUDA), options))
    _, table, shares = benchmark.paragraphs(rows, options)
    assert len(rows) == count == table.count("\n") - 1
    assert shares.count("not measured") == (1 if own_gpus else 2)
