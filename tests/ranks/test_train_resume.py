import errno
import json
import math
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import toys
from datafiles import write_cifar10
from launching import ROOT

# Those that have messages in flight or a transport of their own. The others resume on virtual ranks.
METHODS = [
    "--graph ring --schedule matcha --budget 0.5 --overlap --wire bf16",
    "--algorithm ddp",
    "--stages 2 --microbatches 2 --overlap --batch-size 8",
]


def interrupt(comm, out, *flags, batch=3):
    with toys.signalling(batch, enabled=comm.rank == comm.size - 1 or "--stages" in flags):
        toys.train(comm, out, *flags, expect=75)
    return toys.manifest(toys.checkpoints(out)[-1])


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
def test_resuming_a_finished_run_changes_nothing(comm, shared_path):
    before = toys.contents(toys.train(comm, shared_path))
    model = toys.weights(shared_path)
    assert toys.contents(toys.train(comm, shared_path, "--resume")) == before

    # A kill just after the last checkpoint leaves no model, and a line too few.
    toys.on_first(comm, (shared_path / "model.pt").unlink)
    toys.on_first(comm, lambda: (shared_path / "metrics.jsonl").write_text('{"epoch": 1, "st'))
    toys.train(comm, shared_path, "--resume")
    torch.testing.assert_close(toys.weights(shared_path), model, rtol=0, atol=0)
    assert (shared_path / "metrics.jsonl").read_bytes() == before[shared_path / "metrics.jsonl"][1]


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
    before = toys.contents(toys.train(comm, out, "--graph", graph))

    def refusal(*flags):
        toys.train(comm, out, "--graph", graph, *flags, expect=2)
        return toys.printed(comm, capsys)[1]

    assert "already holds a run" in refusal()
    error = refusal("--resume", "--lr", "0.5", "--overlap")
    assert "--lr was 0.03 and is now 0.5" in error and "--overlap was off and is now on" in error
    assert "--epochs is 1" in refusal("--resume", "--epochs", "1")
    toys.on_first(comm, lambda: graph.write_text("0 2\n1 2\n"))
    assert "another graph: --graph" in refusal("--resume")
    assert toys.contents(out) == before

    newest = toys.checkpoints(out)[-1]
    newer = json.dumps({**toys.manifest(newest), "format_version": 99})
    toys.on_first(comm, lambda: (newest / "checkpoint.json").write_text(newer))
    assert "format 99" in refusal("--resume")
    toys.on_first(comm, lambda: shutil.rmtree(out / "checkpoints"))
    assert "no checkpoint to resume from" in refusal("--resume")


@pytest.fixture
def own_disk(comm, shared_path, monkeypatch):
    """Each rank works in a folder of its own, as on hosts that share no disk. Returns a way to change it."""

    def move_to(host):
        (shared_path / f"host{host}").mkdir(exist_ok=True)
        monkeypatch.chdir(shared_path / f"host{host}")

    if comm:
        move_to(comm.rank)
    return move_to


@pytest.mark.ranks(2)
def test_hosts_with_their_own_disks_prune_them_and_may_swap_ranks(comm, shared_path, own_disk):
    straight, out = toys.train(comm, shared_path / "straight", "--overlap"), Path("run")
    toys.train(comm, out, "--overlap", "--epochs", "1", "--checkpoint-every", "4")
    names = sorted(str(path.relative_to(out / "checkpoints")) for path in out.glob("checkpoints/*/*"))
    files = ("checkpoint.json", f"rank-{comm.rank}.pt")
    assert names == [f"step-000000{step}/{name}" for step in (12, 15) for name in files]
    comm.barrier()
    own_disk(1 - comm.rank)
    toys.train(comm, out, "--overlap", "--resume")
    toys.assert_same_run(shared_path / "host1/run", straight)


@pytest.mark.ranks(2)
def test_a_run_outlives_the_disk_of_rank_0(comm, shared_path, own_disk, capsys, monkeypatch):
    flags, out = ["--model", "toys:plain", "--budget", "0.1"], Path("run")
    toys.train(comm, out, *flags)
    history = toys.metrics(shared_path / "host0/run")
    survivor = torch.load(shared_path / "host1/run/checkpoints/step-00000030/rank-1.pt")["model"]
    toys.on_first(comm, lambda: shutil.rmtree(out))
    before = toys.contents(shared_path / "host1")
    toys.train(comm, out, *flags, expect=2)
    assert "run on the disk of rank 1 already holds a run" in toys.printed(comm, capsys)[1]
    toys.train(comm, out, *flags, "--resume", "--seed", "1", expect=2)
    assert toys.contents(shared_path / "host1") == before and not (shared_path / "host0/run").exists()

    toys.hold_still(monkeypatch)
    toys.train(comm, out, *flags, "--resume", "--epochs", "3")
    assert "rank-0.pt is missing or damaged" in toys.printed(comm, capsys)[0]
    torch.testing.assert_close(toys.weights(shared_path / "host0/run"), survivor)
    assert toys.metrics(shared_path / "host0/run")[:2] == history


@pytest.mark.ranks(2)
def test_another_runs_folder_on_one_host_is_left_alone(comm, shared_path, own_disk, capsys):
    toys.train(comm, Path("run"), "--epochs", "1", "--lr", "0.1")
    own_disk(comm.rank + 2)
    toys.train(comm, Path("run"))
    own_disk([2, 1][comm.rank])
    before = toys.contents(shared_path)
    toys.train(comm, Path("run"), "--resume", "--epochs", "3", expect=2)
    assert "rank 1 holds the results of another run: --lr was 0.1" in toys.printed(comm, capsys)[1]
    assert toys.contents(shared_path) == before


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
