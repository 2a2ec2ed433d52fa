"""`train` goes on from whatever files are left, and replaces nothing that it did not make."""

import json
import os
import shutil

import pytest
import torch

import toys
from decentsgd.training import run
from decentsgd.training.job.optimizing import LocalStep


def train(out, flags, expect=0):
    common = "--dataset toys:blobs --model toys:normed --batch-size 4 --device cpu --virtual 3 --resume"
    assert run([*common.split(), *flags.split(), "--out", out]) == expect
    return out


def remove(out, *patterns):
    for path in [path for pattern in patterns for path in out.rglob(pattern)]:
        path.unlink()


def truncate(path):
    path.write_bytes(path.read_bytes()[:200])


def change_a_weight(path):
    weight = torch.load(path)["model"]["1.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))


@pytest.mark.parametrize("damage", [change_a_weight, truncate, os.unlink])
@pytest.mark.parametrize("manifest", [True, False])
def test_a_checkpoint_that_lacks_a_file_gives_way_to_a_whole_one(tmp_path, capsys, damage, manifest):
    flags = "--overlap --steps 9 --checkpoint-every 3"
    straight = train(tmp_path / "straight", flags)
    out = shutil.copytree(straight, tmp_path / "run")
    damage(toys.checkpoints(out)[-1] / "rank-1.pt")
    remove(out, "model.pt", "metrics.jsonl", *([] if manifest else ["checkpoint.json", "config.json"]))
    toys.assert_same_run(train(out, flags), straight)
    assert "09/rank-1.pt is missing or damaged, so an earlier" in capsys.readouterr().out
    assert [len(list(folder.iterdir())) for folder in toys.checkpoints(out)] == [3 + manifest, 4]


@pytest.mark.parametrize(
    ("flags", "left", "ranks"),
    [
        ("--budget 0.1", [1, 2], 3),
        ("--traffic 0.3", [2], 2),
        ("--algorithm ps", [0], 3),
        ("--algorithm ps", [0, 2], 4),
        ("--sites 2 --budget 0.1 --virtual 4", [1, 2], 4),
        ("--stages 2 --microbatches 1 --budget 0.1 --virtual 4", [1, 2], 2),
    ],
)
def test_any_ranks_files_are_enough(tmp_path, capsys, monkeypatch, flags, left, ranks):
    history = toys.metrics(train(tmp_path, f"{flags} --steps 4 --checkpoint-every 2"))
    states = [torch.load(toys.checkpoints(tmp_path)[-1] / f"rank-{rank}.pt") for rank in left]
    models = [state["model"] for state in states if state["trains"] or len(states) == 1]
    remove(tmp_path, "*.json*", "model.pt", *(f"rank-{rank}.pt" for rank in range(4) if rank not in left))
    toys.hold_still(monkeypatch)
    monkeypatch.setattr(torch.nn.BatchNorm1d, "forward", lambda self, x: x * self.weight + self.bias)
    train(tmp_path, f"{flags} --steps 7 --checkpoint-every 1 --virtual {ranks}")
    assert "is missing or damaged" in capsys.readouterr().out
    for key, value in toys.weights(tmp_path).items():
        expected = torch.stack([model[key].double() for model in models if key in model]).mean(0)
        torch.testing.assert_close(value, expected.to(value.dtype))
    assert toys.metrics(tmp_path)[:-1] == history
    assert [folder.name[-1] for folder in toys.checkpoints(tmp_path)] == ["6", "7"]


def test_a_dead_ranks_older_file_is_not_in_the_way(tmp_path, capsys):
    older, newer = toys.checkpoints(train(tmp_path, "--steps 4 --checkpoint-every 2"))
    remove(older, "rank-[01].pt")
    remove(newer, "rank-2.pt")
    train(tmp_path, "--steps 5")
    assert "averaged model after step 4" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "gone"), [("", "rank-*"), ("--stages 3 --microbatches 1", "rank-1.pt")])
def test_files_that_make_no_model_are_refused_and_kept(tmp_path, capsys, flags, gone):
    train(tmp_path, f"{flags} --steps 2")
    for path in tmp_path.rglob(gone):
        truncate(path)
    before = toys.contents(tmp_path)
    assert toys.contents(train(tmp_path, f"{flags} --steps 4", expect=2)) == before
    assert "error: no checkpoint" in capsys.readouterr().err


def test_a_finished_model_is_not_replaced_by_the_mean_of_fewer_ranks(tmp_path):
    model = (train(tmp_path, "--budget 0 --steps 4") / "model.pt").read_bytes()
    remove(tmp_path, "rank-0.pt")
    assert (train(tmp_path, "--budget 0 --steps 4") / "model.pt").read_bytes() == model


def test_a_long_run_saves_unasked_and_is_not_changed_by_it(tmp_path, monkeypatch):
    straight = train(tmp_path / "straight", "--overlap --steps 12")
    monkeypatch.setattr("decentsgd.training.job.steps.MOST_UNSAVED_S", 0)
    toys.assert_same_run(out := train(tmp_path / "run", "--overlap --steps 12"), straight)
    assert (len(toys.checkpoints(straight)), len(toys.checkpoints(out))) == (1, 2)


def test_pruning_leaves_a_users_files(tmp_path):
    note = toys.checkpoints(train(tmp_path, "--steps 1"))[0] / "notes.txt"
    note.write_text("mine")
    train(tmp_path, "--steps 4 --checkpoint-every 1")
    assert list(note.parent.iterdir()) == [note]


@pytest.mark.parametrize("name", ["config.json", "steps.jsonl", "metrics.jsonl", "tensorboard/events"])
def test_another_programs_files_are_not_replaced(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"model_type": "gpt2"}')
    before = toys.contents(tmp_path)
    assert run(["--task", "quadratic", "--virtual", "2", "--out", tmp_path]) == 2
    assert toys.contents(train(tmp_path, "--steps 1", expect=2)) == before


def test_only_the_same_run_starts_again_over_logs_without_a_checkpoint(tmp_path, capsys):
    shutil.rmtree(train(tmp_path, "--steps 2") / "checkpoints")
    remove(tmp_path, "model.pt")
    before = toys.contents(tmp_path)
    assert toys.contents(train(tmp_path, "--steps 2 --budget 0.5", expect=2)) == before
    assert "results of another run: --budget was 1" in capsys.readouterr().err
    train(tmp_path, "--steps 2")


def test_the_original_scripts_logs_belong_to_one_run(tmp_path, capsys):
    flags = f"--savePath {tmp_path}/logs/ --graph ring --lr 0.05 --steps"
    train(tmp_path / "first", f"{flags} 1 --description first")
    before = toys.contents(tmp_path / "logs")
    train(tmp_path / "second", f"{flags} 1", expect=2)
    assert "already holds another run's" in capsys.readouterr().err
    assert toys.contents(tmp_path / "logs") == before
    train(tmp_path / "second", f"{flags} 1 --lr 0.02")
    train(tmp_path / "first", f"{flags} 2")
    assert next(tmp_path.rglob("ExpDescription")).read_text().split("\n")[1] == "first"


def test_a_longer_run_stretches_its_cosine(tmp_path, monkeypatch):
    rates, step = [], LocalStep.__call__
    monkeypatch.setattr(LocalStep, "__call__", lambda *given: rates.append(given[3]) or step(*given))
    for length in ("--epochs 1", "--epochs 2", "--steps 6"):
        train(tmp_path, f"--virtual 1 --batch-size 60 --lr 0.4 --lr-schedule cosine {length}")
    assert rates == pytest.approx([0.4, 0.2, 0.2, 0.2 - 0.02**0.5, 0.1, 0.2 - 0.03**0.5])
    assert [folder.name[-1] for folder in toys.checkpoints(tmp_path)] == ["2", "4", "6"]


@pytest.mark.parametrize("method", ["--budget 0.5", "--algorithm allreduce"])
def test_bytes_count_what_logging_sends_and_never_fall(tmp_path, method):
    quiet = toys.metrics(train(tmp_path / "quiet", f"{method} --steps 6"))[-1]
    tested = toys.metrics(train(tmp_path / "tested", f"{method} --steps 6 --eval-every 1"))[-1]
    assert tested["bytes_sent"] == quiet["bytes_sent"]
    out = train(tmp_path / "run", f"{method} --steps 6 --log-every 1 --checkpoint-every 5")
    assert toys.metrics(out)[-1]["bytes_sent"] > quiet["bytes_sent"]
    shutil.rmtree(toys.checkpoints(out)[-1])
    remove(out, "rank-[01].pt")
    train(out, f"{method} --steps 8 --log-every 1 --virtual 2")
    lines = [json.loads(line) for line in (out / "steps.jsonl").read_text().splitlines()]
    assert [line["bytes_sent"] for line in lines] == sorted({line["bytes_sent"] for line in lines})
