"""`train --resume` with another budget, another traffic or other ranks."""

import json
import shutil

import pytest
import torch

import release_1
import toys
from decentsgd import simulate
from decentsgd.comm.local.group import LocalGroup
from decentsgd.engine import traffic
from decentsgd.reporting.command import main as report
from decentsgd.training import run


def train(out, flags, expect=0):
    common = "--dataset toys:blobs --model toys:plain --batch-size 4 --device cpu --virtual 2 --resume"
    assert run([*common.split(), *flags.split(), "--out", out]) == expect
    return out


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def changes(out):
    return json.loads((out / "config.json").read_text())["changes"]


def test_another_budget_goes_on_with_each_ranks_model_and_optimizer(tmp_path, capsys):
    """At budget 0.01 these steps are as silent as at 0, so the change must not show in the result."""
    straight = train(tmp_path / "straight", "--budget 0 --steps 9 --eval-every 4")
    out = train(tmp_path / "changed", "--budget 0.01 --steps 4 --eval-every 4")
    assert toys.metrics(out)[-1]["bytes_sent"] == 0
    toys.assert_same_run(train(out, "--budget 0 --steps 9 --eval-every 4"), straight)
    said = capsys.readouterr().out
    assert "--budget was 0.01 and is now 0" in said and "nothing was reset" in said

    train(tmp_path / "seed", "--budget 0 --steps 9 --eval-every 4 --seed 1")
    capsys.readouterr()
    assert report([str(out), str(tmp_path / "seed")]) == 0
    table = capsys.readouterr().out
    assert table.count("changed at step 4 from budget=0.01") == 1 and "seeds |" not in table


@pytest.mark.parametrize(
    ("first", "then", "before"),
    [
        ("", "--traffic 0.3 --overlap", {"traffic": None, "budget": 1, "overlap": False, "wire": "fp32"}),
        ("--traffic 0.3", "--traffic 0.1", {"traffic": 0.3}),
        ("--traffic 0.3", "--budget 0.5 --wire bf16", {"traffic": 0.3, "budget": None, "wire": None}),
        ("--algorithm diloco --traffic 0.3", "--algorithm diloco --traffic 0.5", {"traffic": 0.3}),
        ("--traffic 0.3", "--traffic 0.1 --virtual 3", {"ranks": 2, "traffic": 0.3}),
    ],
)
def test_a_change_is_recorded_and_the_old_checkpoint_stays_whole(tmp_path, capsys, first, then, before):
    old = toys.checkpoints(train(tmp_path, f"{first} --steps 4"))[-1]
    content = files(old)
    train(tmp_path, f"{then} --steps 7 --checkpoint-every 1")
    assert f"stays in {old}" in capsys.readouterr().out
    train(tmp_path, f"{then} --steps 10 --checkpoint-every 1")
    assert "stays in" not in capsys.readouterr().out
    assert files(old) == content
    assert [int(folder.name[5:]) for folder in toys.checkpoints(tmp_path)] == [4, 9, 10]
    assert changes(tmp_path) == [{"step": 4, "before": before, "checkpoint": f"checkpoints/{old.name}"}]


def test_the_old_checkpoint_goes_on_in_another_folder_as_if_nothing_had_happened(tmp_path):
    old = toys.checkpoints(train(tmp_path / "run", "--steps 4"))[-1]
    train(tmp_path / "run", "--steps 8 --budget 0.5 --checkpoint-every 1")
    shutil.copytree(old, tmp_path / "branch/checkpoints" / old.name)
    branch = train(tmp_path / "branch", "--steps 8")
    toys.assert_same_run(branch, train(tmp_path / "straight", "--steps 8 --eval-every 4"))


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ("--budget 0.5", "--steps 8", "give --budget or --traffic to change it on purpose"),
        ("", "--steps 4 --budget 0.5", "has finished"),
        ("", "--steps 8 --budget 0.5 --lr 0.5", "--lr was 0.03"),
        ("--algorithm powersgd", "--algorithm powersgd --traffic 0.1 --steps 8", "--traffic was not given"),
    ],
)
def test_a_change_that_is_not_meant_or_cannot_be_made_is_refused(tmp_path, capsys, first, then, message):
    train(tmp_path, f"{first} --steps 4")
    train(tmp_path, then, expect=2)
    assert message in capsys.readouterr().err and changes(tmp_path) == []


def test_survivors_are_averaged_without_the_dead(tmp_path, monkeypatch):
    shutil.copytree(release_1.FOLDER / "plain/stopped", out := tmp_path / "run")
    manifest = toys.manifest(old := toys.checkpoints(out)[-1])
    del manifest["files"]["rank-2.pt"]
    toys.hold_still(monkeypatch)
    (old / "checkpoint.json").write_text(json.dumps(manifest))
    assert release_1.train("plain", out, "--resume", "--virtual", 4) == 0
    models = [torch.load(old / name)["model"] for name in manifest["files"]]
    torch.testing.assert_close(toys.weights(out), {key: sum(m[key] for m in models) / 3 for key in models[0]})
    assert changes(out)[0]["before"]["ranks"] == 3


def test_a_run_outlives_the_settings_that_traffic_chose(tmp_path, capsys, monkeypatch):
    train(tmp_path, "--traffic 0.3 --algorithm mix --steps 4")
    monkeypatch.setattr(traffic, "_DRIFT", 0.04)
    train(tmp_path, "--traffic 0.3 --algorithm mix --steps 8")
    assert "with another drift" in capsys.readouterr().out
    assert [change["step"] for change in changes(tmp_path)] == [4]


@pytest.mark.parametrize(
    "flags",
    [
        "--algorithm push-sum --graph star",
        "--algorithm leader --overlap --stages 2 --microbatches 1",
        "--sites 2 --budget 0.1",
    ],
)
def test_other_ranks_start_from_the_model_that_the_run_would_have_exported(tmp_path, monkeypatch, flags):
    flags += " --lr 0.3"
    mean = toys.weights(train(tmp_path, f"{flags} --virtual 6 --steps 3"))
    toys.hold_still(monkeypatch)
    torch.testing.assert_close(toys.weights(train(tmp_path, f"{flags} --virtual 4 --steps 4")), mean)


def test_sites_by_host_go_on_where_the_ranks_lie_on_other_hosts(tmp_path, capsys, monkeypatch):
    def on(hosts, steps):
        def host_ranks(group):
            return [rank for rank, host in enumerate(hosts) if host == hosts[group.rank]]

        monkeypatch.setattr(LocalGroup, "host_ranks", host_ranks)
        flags = "--dataset toys:blobs --model toys:plain --batch-size 4 --device cpu --resume --sites host"
        flags += f" --budget 0.1 --steps {steps}"
        assert simulate(lambda _: run([*flags.split(), "--out", tmp_path]), 4) == [0] * 4
        return toys.weights(tmp_path)

    mean = on("aabb", 3)
    toys.hold_still(monkeypatch)
    torch.testing.assert_close(on("abcc", 4), mean)
    assert "exact mean of 2 sites, now on 4 ranks in 3 sites" in capsys.readouterr().out
