import errno
import json
import math
import os
import shutil
import signal

import numpy as np
import pytest
import torch

import toys
from datafiles import write_cifar10
from launching import ROOT

METHODS = [
    "",
    "--graph ring --schedule matcha --budget 0.5 --overlap --wire bf16",
    "--graph ring --budget 0.3 --optimizer qgm --average-every 7 --lr-schedule cosine --warmup-epochs 1",
    "--graph star --schedule fixed --rotate 3 --algorithm leader --leader-every 3 --optimizer adam",
    "--graph ring --schedule matcha --budget 0.5 --algorithm choco --algorithm-option compressor=randk:0.3",
    "--schedule toys:Ring --algorithm toys:timid_leader --algorithm-option pull=0.2 --amp fp16",
    "--algorithm allreduce --accumulate 2 --batch-size 2",
    "--algorithm ring-allreduce",
    "--algorithm ps",
    "--algorithm ddp",
    "--stages 2 --microbatches 2 --overlap --batch-size 8",
]


def interrupt(comm, out, *flags, batch=3):
    with toys.signalling(batch, enabled=comm.rank == comm.size - 1 or "--stages" in flags):
        toys.train(comm, out, *flags, expect=75)
    return toys.manifest(toys.checkpoints(out)[-1])


def contents(folder):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()
    }


@pytest.mark.ranks(4)
@pytest.mark.parametrize("flags", METHODS)
def test_a_resume_from_the_middle_of_an_epoch_is_bit_identical(comm, shared_path, flags):
    flags = ["--batch-size", "3", *flags.split()]
    straight = toys.train(comm, shared_path / "straight", *flags)
    out = shared_path / "resumed"
    assert interrupt(comm, out, *flags, "--checkpoint-every", "3")["step_in_epoch"] > 0
    assert not (out / "model.pt").exists()
    comm.Barrier()
    toys.assert_same_run(toys.train(comm, out, *flags, "--resume"), straight)


@pytest.mark.ranks(2)
def test_augmentation_resumes_and_paths_may_move(comm, shared_path):
    def prepare():
        write_cifar10(shared_path / "data", train=100, test=20)
        (shared_path / "graph.txt").write_text("0 1\n")

    def move():
        for name in ("data", "graph.txt", "run"):
            (shared_path / name).rename(shared_path / f"moved-{name}")

    def flags(prefix):
        paths = ["--data-root", shared_path / f"{prefix}data", "--graph", shared_path / f"{prefix}graph.txt"]
        return ["--dataset", "cifar10", "--model", "lenet", *paths]

    toys.on_first(comm, prepare)
    straight = toys.train(comm, shared_path / "straight", *flags(""))
    toys.train(comm, shared_path / "run", *flags(""), "--checkpoint-every", "20")
    toys.on_first(comm, lambda: shutil.rmtree(toys.checkpoints(shared_path / "run")[-1]))
    toys.on_first(comm, (shared_path / "run/model.pt").unlink)
    toys.on_first(comm, move)
    toys.assert_same_run(toys.train(comm, shared_path / "moved-run", *flags("moved-"), "--resume"), straight)


@pytest.mark.ranks(2)
def test_sigterm_stops_it_and_more_epochs_continue_it(comm, shared_path, capsys):
    straight = toys.train(comm, shared_path / "straight", "--epochs", "3")
    out = shared_path / "extended"
    with toys.signalling(2, number=signal.SIGTERM):
        toys.train(comm, out, "--resume", expect=75)
    stdout, _ = toys.printed(comm, capsys)
    assert "starts afresh" in stdout and stdout.count("received SIGTERM") == 1
    toys.train(comm, out, "--resume")
    toys.assert_same_run(toys.train(comm, out, "--resume", "--epochs", "3"), straight)
    assert [folder.name for folder in toys.checkpoints(out)] == ["step-00000030", "step-00000045"]


@pytest.mark.ranks(2)
def test_a_cosine_keeps_its_horizon(comm, shared_path, capsys):
    flags = ["--lr-schedule", "cosine", "--model", "toys:plain"]
    two_epochs = toys.weights(toys.train(comm, shared_path / "straight", *flags))
    interrupt(comm, shared_path / "run", *flags)
    toys.train(comm, shared_path / "run", *flags, "--resume", "--epochs", "3")
    torch.testing.assert_close(toys.weights(shared_path / "run"), two_epochs)
    assert "the rate is 0 after epoch 2" in toys.printed(comm, capsys)[0]


@pytest.mark.ranks(2)
def test_resuming_a_finished_run_changes_nothing(comm, shared_path):
    before = contents(toys.train(comm, shared_path))
    model = toys.weights(shared_path)
    assert contents(toys.train(comm, shared_path, "--resume")) == before

    # A kill just after the last checkpoint leaves no model, and a line too few.
    toys.on_first(comm, (shared_path / "model.pt").unlink)
    toys.on_first(comm, lambda: (shared_path / "metrics.jsonl").write_text('{"epoch": 1, "st'))
    toys.train(comm, shared_path, "--resume")
    torch.testing.assert_close(toys.weights(shared_path), model, rtol=0, atol=0)
    assert (shared_path / "metrics.jsonl").read_bytes() == before[shared_path / "metrics.jsonl"][1]


def truncate(path):
    path.write_bytes(path.read_bytes()[:200])


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "damage"),
    [("rank-1.pt", flip_a_bit), ("rank-0.pt", os.unlink), ("checkpoint.json", truncate)],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(comm, shared_path, capsys, name, damage):
    straight = toys.train(comm, shared_path / "straight", "--epochs", "3")
    out = toys.train(comm, shared_path / "run")
    toys.on_first(comm, lambda: damage(toys.checkpoints(out)[-1] / name))
    toys.assert_same_run(toys.train(comm, out, "--resume", "--epochs", "3"), straight)
    assert f"step-00000030/{name}" in toys.printed(comm, capsys)[0]

    toys.on_first(comm, lambda: [damage(folder / name) for folder in toys.checkpoints(out)])
    before = contents(out)
    assert contents(toys.train(comm, out, "--resume", "--epochs", "4", expect=2)) == before
    assert toys.printed(comm, capsys)[1].count("error: no checkpoint") == 1


@pytest.mark.ranks(2)
def test_a_full_disk_keeps_the_last_checkpoint(comm, shared_path, capsys, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fill_the_disk(batch, x):
        if comm.rank == 1 and batch == 20:
            monkeypatch.setattr(os, "fsync", full)
        return x

    straight, out = toys.train(comm, shared_path / "straight"), shared_path / "run"
    with toys.watching(fill_the_disk):
        toys.train(comm, out, expect=1)
    monkeypatch.undo()
    error = toys.printed(comm, capsys)[1]
    assert "on rank 1" in error and "No space left" in error and "step-00000015" in error
    assert [folder.name for folder in toys.checkpoints(out)] == ["step-00000015"]
    toys.assert_same_run(toys.train(comm, out, "--resume"), straight)


@pytest.mark.ranks(3)
def test_what_would_change_the_maths_is_refused_by_name(comm, shared_path, capsys):
    graph, out = shared_path / "graph.txt", shared_path / "run"
    toys.on_first(comm, lambda: graph.write_text("0 1\n1 2\n"))
    before = contents(toys.train(comm, out, "--graph", graph))

    def refusal(*flags):
        toys.train(comm, out, "--graph", graph, *flags, expect=2)
        return toys.printed(comm, capsys)[1]

    assert "already holds a run" in refusal()
    error = refusal("--resume", "--lr", "0.5", "--overlap")
    assert "--lr was 0.03 and is now 0.5" in error and "--overlap was off and is now on" in error
    assert "--epochs is 1" in refusal("--resume", "--epochs", "1")
    toys.on_first(comm, lambda: graph.write_text("0 2\n1 2\n"))
    assert "another graph: --graph" in refusal("--resume")
    assert contents(out) == before

    newest = toys.checkpoints(out)[-1]
    newer = json.dumps({**toys.manifest(newest), "format_version": 99})
    toys.on_first(comm, lambda: (newest / "checkpoint.json").write_text(newer))
    assert "format 99" in refusal("--resume")
    toys.on_first(comm, lambda: shutil.rmtree(out / "checkpoints"))
    assert "no checkpoint to resume from" in refusal("--resume")


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "flags", ["--budget 0.1", "--stages 2 --microbatches 1 --budget 0.1", "--algorithm ps"]
)
def test_another_number_of_ranks_starts_from_the_averaged_model(comm, shared_path, capsys, flags):
    # After its horizon a cosine schedule has the rate 0, so the last epoch shows where it started.
    flags = [*flags.split(), "--model", "toys:plain", "--lr-schedule", "cosine"]
    average = toys.weights(toys.train(comm, shared_path, *flags))
    half = comm.Split(comm.rank // 2)
    if comm.rank < 2:
        toys.train(half, shared_path, *flags, "--resume", "--epochs", "3")
    half.Free()
    assert "this job has 2: resuming from the averaged model" in toys.printed(comm, capsys)[0]
    torch.testing.assert_close(toys.weights(shared_path), average)
    assert [(line["epoch"], line["ranks"]) for line in toys.metrics(shared_path)] == [(1, 4), (2, 4), (3, 2)]


@pytest.mark.ranks(3)
def test_log_files_have_every_epoch_once_when_ranks_join(comm, shared_path):
    flags = ["--savePath", f"{shared_path}/", "--graph", "ring", "--lr", "0.05", "--epochs", "3"]
    pair = comm.Split(comm.rank // 2)
    if comm.rank < 2:
        assert interrupt(pair, shared_path / "run", *flags, batch=17)["epoch"] == 1
    pair.Free()
    comm.Barrier()
    toys.train(comm, shared_path / "run", *flags, "--resume")
    losses = np.loadtxt(shared_path / f"default_toys:noisy/dsgd-lr0.05-budgetNone-r{comm.rank}-losses.log")
    assert [math.isnan(loss) for loss in losses] == [comm.rank == 2, False, False]


@pytest.mark.ranks(2, 3)
def test_a_run_folder_of_format_1_still_resumes(comm, shared_path):
    fixture, out = ROOT / "tests/fixtures/run-v1", shared_path / "run"
    flags = ["--graph", "ring", "--schedule", "matcha", "--budget", "0.5", "--overlap"]
    toys.on_first(comm, lambda: shutil.copytree(fixture, out))
    toys.train(comm, out, *flags, "--resume", "--epochs", "3")
    assert toys.metrics(out)[:2] == toys.metrics(fixture)
    assert toys.metrics(out)[2]["train_loss"] < toys.metrics(fixture)[0]["train_loss"]
    # Another torch may draw other dropout masks. Other processors round differently: close, and not equal.
    written_with = json.loads((fixture / "config.json").read_text())["versions"]["torch"]
    if comm.size == 2 and torch.__version__.partition("+")[0] == written_with:
        straight = toys.train(comm, shared_path / "straight", *flags, "--epochs", "3")
        torch.testing.assert_close(toys.weights(out), toys.weights(straight), rtol=1e-3, atol=1e-4)
