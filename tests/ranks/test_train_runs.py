import json
import math
import shutil

import numpy as np
import pytest
import torch

import toys
from datafiles import write_cifar10
from decentsgd import Gossip, models, training
from decentsgd.algorithms import Leader
from launching import ROOT

PUBLISHED = {
    "exp_result_MATCHA_res/dsgd-lr0.8-budget0.5": "--lr 0.8 --bs 128 --epoch 200 --matcha "
    "--budget 0.5 -n MATCHA --model res -p --description experiment --graphid 0 --dataset cifar10 "
    "--datasetRoot ./data/ --savePath ./exp_result_ --randomSeed 1234",
    "LLDSGD_DPSGD_iter1LLDSGD_DPSGD_res/dsgd-lr0.4-budget0.5": "--lr 0.4 --bs 16 --epoch 200 --budget 0.5 "
    "--LLDSGD -n LLDSGD_DPSGD --model res -p --graphid 0 --dataset cifar10 --datasetRoot ./data/ "
    "--savePath ./LLDSGD_DPSGD_iter1 --c1 0.3 --c2 0.1 --p1 0.2 --p2 0.2 --iteration 1 --isNonIID False",
}


def config(out):
    return json.loads((out / "config.json").read_text())


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("flags", "method"),
    [
        ("--schedule fixed", "D-PSGD"),
        ("--graph star --optimizer qgm --lr 0.1", "planned gossip, quasi-global momentum"),
        (
            "--schedule fixed --algorithm choco --algorithm-option compressor=sign",
            "CHOCO-SGD, compressor=sign",
        ),
        (
            "--graph star --schedule fixed --rotate 3 --algorithm leader --algorithm-option c2=0.1 "
            "--algorithm-option p1=0.2 --algorithm-option p2=0.2",
            "AL-DSGD, c2=0.1 p1=0.2 p2=0.2, 3 graphs in rotation",
        ),
        ("--stages 3", "one-peer gossip"),
        ("--algorithm allreduce", "all-reduce"),
        ("--algorithm ring-allreduce", "ring all-reduce"),
        ("--algorithm ps", "parameter server"),
        ("--algorithm ddp", "PyTorch DDP"),
    ],
)
def test_every_algorithm_learns_real_images(comm, shared_path, flags, method):
    toys.train(
        comm,
        shared_path,
        *["--dataset", "fashion-sample", "--model", "toys:for_images", "--batch-size", "50", "--epochs", "1"],
        *flags.split(),
    )
    assert toys.metrics(shared_path)[-1]["test_acc"] > 55
    assert config(shared_path)["method"] == method


@pytest.mark.ranks(2)
@pytest.mark.parametrize("model", ["res", "VGG", "resnet18"])
@pytest.mark.any_mpi
def test_stages_train_a_built_in_model_and_export_it_whole(comm, shared_path, model):
    toys.on_first(comm, lambda: write_cifar10(shared_path / "data", train=10, test=2))
    flags = ["--dataset", "cifar10", "--data-root", shared_path / "data", "--model", model, "--epochs", "1"]
    flags += ["--stages", "2", "--microbatches", "2", "--lr", "0.001", "--out", shared_path / "run"]
    assert training.run(flags, comm) == 0
    torch.manual_seed(0)
    untrained, trained = models.build(model, (3, 32, 32), 10), toys.weights(shared_path / "run")
    assert trained.keys() == untrained.state_dict().keys()
    first, *_, last = untrained.named_parameters()
    assert all(0 < (trained[name] - start).abs().max() < 0.1 for name, start in (first, last))


@pytest.mark.ranks(8)
@pytest.mark.any_mpi
def test_no_flags_reach_80_per_cent(comm, shared_path, monkeypatch, capsys):
    monkeypatch.chdir(shared_path)
    assert training.run([], comm) == 0
    (out,) = (shared_path / "runs").iterdir()
    assert toys.metrics(out)[-1]["test_acc"] >= 80
    assert config(out)["format_version"] == 1
    assert config(out)["options"]["schedule"] == "one-peer"
    stdout, stderr = toys.printed(comm, capsys)
    assert stdout.count("one-peer gossip") == stdout.count("epoch 10/10") == stdout.count("done:") == 1
    assert stderr == ""


@pytest.mark.ranks(8)
@pytest.mark.parametrize("stem", PUBLISHED)
@pytest.mark.any_mpi
def test_the_published_command_lines_write_the_original_logs(comm, shared_path, monkeypatch, stem):
    monkeypatch.chdir(shared_path)
    toys.on_first(comm, lambda: write_cifar10("data", train=40, test=5))
    assert training.run(PUBLISHED[stem].replace("--epoch 200", "--epoch 2").split(), comm) == 0
    kinds = ["recordtime", "comptime", "commtime", "time", "losses", "tacc", "acc"]
    logs = {kind: np.array([np.loadtxt(f"{stem}-r{rank}-{kind}.log") for rank in range(8)]) for kind in kinds}
    folder = (shared_path / stem).parent
    assert len(list(folder.iterdir())) == 7 * 8 + 1
    assert (folder / "ExpDescription").read_text().split("\n")[1] == "experiment" * ("MATCHA" in stem)

    lines = toys.metrics(next((shared_path / "runs").iterdir()))
    for kind, name in {"losses": "train_loss", "tacc": "train_acc", "acc": "local_test_acc"}.items():
        np.testing.assert_allclose(logs[kind].mean(0), [line[name] for line in lines])
    np.testing.assert_allclose(logs["commtime"].mean(0).cumsum(), [line["comm_s"] for line in lines])
    np.testing.assert_allclose(logs["time"], logs["comptime"] + logs["commtime"])


@pytest.mark.ranks(2)
def test_the_seed_decides_the_model(comm, shared_path):
    one, same, other = (toys.train(comm, shared_path / f"{n}", "--seed", n // 2) for n in range(3))
    assert (one / "model.pt").read_bytes() == (same / "model.pt").read_bytes()
    assert not torch.equal(toys.weights(one)["1.weight"], toys.weights(other)["1.weight"])


@pytest.mark.ranks(2)
def test_leader_steps_are_every_kth_of_an_epoch_and_its_last(comm, shared_path, monkeypatch):
    losses, step = [], Gossip.step
    monkeypatch.setattr(Gossip, "step", lambda self, loss=None: losses.append(loss) or step(self, loss))
    toys.train(comm, shared_path, "--algorithm", "leader", "--leader-every", "6")
    assert [index for index, loss in enumerate(losses) if loss is not None] == [0, 6, 12, 14, 15, 21, 27, 29]


@pytest.mark.ranks(2)
def test_a_silent_leader_step_moves_to_the_next_that_communicates(comm, shared_path, monkeypatch):
    heard, update = [], Leader.update

    def note(self, x, neighbours):
        heard.append((neighbours.step, neighbours.loss is not None))
        update(self, x, neighbours)

    monkeypatch.setattr(Leader, "update", note)
    flags = ["--algorithm", "leader", "--leader-every", "8", "--schedule", "fixed", "--budget", "0.25"]
    toys.train(comm, shared_path, *flags, "--epochs", "1")
    assert heard == [(3, True), (7, False), (11, True)]


@pytest.mark.ranks(4)
@pytest.mark.parametrize("algorithm", ["mix", "allreduce"])
def test_a_stage_may_have_no_parameters(comm, shared_path, algorithm):
    flags = ["--model", "toys:plain", "--stages", "2", "--balance", "1,3", "--algorithm", algorithm]
    assert toys.metrics(toys.train(comm, shared_path, *flags))[-1]["test_acc"] > 70


@pytest.mark.ranks(3)
def test_one_ranks_divergence_stops_all_and_saves_nothing_of_it(comm, shared_path, capsys):
    with toys.watching(lambda batch, x: x * math.nan if comm.rank == 2 and batch == 14 else x):
        toys.train(comm, shared_path, "--checkpoint-every", "3", "--epochs", "1000", expect=1)
    error = toys.printed(comm, capsys)[1]
    assert error.count("diverged") == 1 and "step 14" in error and "--lr" in error
    assert toys.checkpoints(shared_path)[-1].name == "step-00000012"
    assert not (shared_path / "model.pt").exists()


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stages 3", "-np 3 or 6, or --stages 1, 2, 4"),
        ("--graph graph0", "graph0 has 8 nodes"),
        ("--model toys:nothing", "toys has no 'nothing'"),
        ("--model toys:two_outputs", "returns (2, 2)"),
        ("--model toys:wrong_inputs", "does not fit toys:blobs"),
        ("--classes 2", "toys:blobs has 3"),
        ("--algorithm leader --algorithm-option gamma=1", "gamma"),
        ("--schedule toys:Ring --budget 0.5", "--budget has no effect"),
        ("--schedule toys:plain", "not a graph_manager.Schedule"),
        ("--algorithm choco --wire bf16", "--wire cannot go with --algorithm choco"),
        ("--model toys:tied --stages 2 --balance 2,2 --algorithm choco", "ties weights across stages"),
        ("--plan missing.json", "missing.json"),
        ("--algorithm ddp --backend nccl", "use gloo"),
        ("--survive", "--with-ft ulfm"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_no_folder(comm, shared_path, capsys, flags, message):
    toys.train(comm, shared_path / "run", *flags.split(), expect=2)
    error = toys.printed(comm, capsys)[1]
    assert error.startswith("error: ") and error.count("\n") == 1 and message in error
    assert list(shared_path.iterdir()) == []


@pytest.mark.ranks(2)
def test_ranks_with_different_flags_are_refused(comm, shared_path, capsys):
    toys.train(comm, shared_path, "--lr", ["0.1", "0.2"][comm.rank], expect=2)
    assert "--lr is 0.1 on rank 0 but 0.2 on rank 1" in toys.printed(comm, capsys)[1]
    toys.train(comm, shared_path, "--lr", ["0.1", "fast"][comm.rank], expect=2)
    assert "on rank 1: --lr" in toys.printed(comm, capsys)[1]


@pytest.mark.ranks(3)
def test_a_second_job_cannot_write_the_folder(comm, shared_path, capsys, monkeypatch):
    def let_the_other_try(batch, x):
        if batch == 1:
            comm.Barrier()
            comm.Barrier()
        return x

    monkeypatch.setattr("decentsgd.training.storage.folder.LOCK_PATIENCE_S", 0.1)
    job = comm.Split(comm.rank // 2)
    if comm.rank < 2:
        with toys.watching(let_the_other_try):
            toys.train(job, shared_path)
    else:
        comm.Barrier()
        toys.train(job, shared_path, "--resume", expect=2)
        comm.Barrier()
    job.Free()
    assert "another job is writing" in toys.printed(comm, capsys)[1]


@pytest.mark.ranks(4)
def test_tied_weights_stay_equal_under_gossip(comm, shared_path):
    toys.train(
        comm, shared_path, "--model", "toys:tied", "--stages", "2", "--balance", "2,2", "--budget", "0.5"
    )
    weights = toys.weights(shared_path)
    assert torch.equal(weights["0.weight"], weights["2.weight"])


@pytest.mark.ranks(2)
def test_ddp_takes_a_model_with_an_unused_parameter(comm, shared_path):
    toys.train(comm, shared_path, "--model", "toys:half_unused", "--algorithm", "ddp")
    assert toys.metrics(shared_path)[-1]["disagreement"] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("flags", "setting"),
    [("", "piece_bytes"), ("--algorithm ddp", "ddp"), ("--algorithm allreduce --stages 2", "balance")],
)
@pytest.mark.any_mpi
def test_a_plan_is_applied_and_not_needed_again(comm, shared_path, capsys, flags, setting):
    plan, out = shared_path / "plan.json", shared_path / "run"
    toys.on_first(comm, lambda: shutil.copy(ROOT / "tests/fixtures/profile-v1.json", plan))
    flags = ["--dataset", "fashion-sample", "--batch-size", "500", "--plan", plan, *flags.split()]
    flags += ["--device", "cpu", "--out", out]
    assert training.run([*flags, "--model", "mlp"], comm) == 2
    assert training.run([*flags, "--steps", "1"], comm) == 0
    assert "plan.json sets " in toys.printed(comm, capsys)[0]
    toys.on_first(comm, plan.unlink)
    assert training.run([*flags, "--steps", "2", "--resume"], comm) == 0
    first, second = (toys.manifest(folder)["tuning"][setting] for folder in toys.checkpoints(out))
    assert first and first == second


@pytest.mark.ranks(2)
@pytest.mark.any_mpi
def test_tensorboard_has_every_epoch_once_after_a_resume(comm, shared_path):
    pytest.importorskip("tensorboard")
    toys.train(comm, shared_path, "--tensorboard")
    toys.train(comm, shared_path, "--tensorboard", "--resume", "--epochs", "3")
    if comm.rank == 0:
        from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

        events = EventAccumulator(str(shared_path / "tensorboard")).Reload().Scalars("train_loss")
        assert [event.step for event in events] == [1, 2, 3]
        losses = [line["train_loss"] for line in toys.metrics(shared_path)]
        assert [event.value for event in events] == pytest.approx(losses)


@pytest.mark.cuda
@pytest.mark.ranks(2)
@pytest.mark.parametrize("flags", ["--overlap --amp fp16", "--algorithm ddp --backend gloo", "--stages 2"])
def test_training_and_resuming_on_a_gpu(comm, shared_path, flags):
    flags = ["--device", "cuda", "--batch-size", "10", *flags.split()]
    toys.train(comm, shared_path, *flags, "--epochs", "1")
    toys.train(comm, shared_path, *flags, "--epochs", "4", "--resume")
    assert toys.metrics(shared_path)[-1]["test_acc"] > 60
    assert all(value.device.type == "cpu" for value in toys.weights(shared_path).values())


@pytest.mark.ranks(2)
def test_quasi_global_momentum_with_rare_mixing_is_refused(comm, shared_path, capsys):
    toys.train(comm, shared_path, "--optimizer", "qgm", "--budget", "0.02", "--epochs", "1", expect=2)
    assert toys.printed(comm, capsys)[1].count("error: quasi-global momentum drives the ranks apart") == 1
