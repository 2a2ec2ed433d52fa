"""Plan files, and the command's handling of its flags."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from decentsgd import models, profile
from decentsgd import plan as plan_command
from decentsgd.errors import InputError
from decentsgd.profiling import load_plan, partition, profile_layers
from decentsgd.profiling.summary import summary

FIXTURE = Path(__file__).parents[1] / "fixtures" / "profile-v1.json"


@pytest.fixture(scope="module")
def lenet():
    return models.build("lenet", (1, 28, 28), 10)


def test_a_version_1_file_opens(lenet):
    stored, plan = json.loads(FIXTURE.read_text()), load_plan(FIXTURE, lenet)
    assert stored["format_version"] == 1
    assert (
        plan.network.exchange.bandwidth_bytes_per_s == stored["network"]["exchange"]["bandwidth_bytes_per_s"]
    )
    assert (plan.piece_bytes, plan.budget) == (stored["gossip"]["piece_bytes"], stored["gossip"]["budget"])
    assert sum(bucket.size_bytes for bucket in plan.ddp.buckets) == 4 * 61706
    assert plan.balance(2) == stored["stage_balance"]
    assert len(plan.balance(3)) == 3 and sum(plan.balance(3)) == len(lenet)


@pytest.mark.parametrize(
    ("mbit", "ranks", "traffic"), [(10, 8, 0.023), (10, 2, 0.04), (1e4, 8, 1), (0.01, 8, 0.001)]
)
def test_the_suggested_traffic_fills_most_of_the_compute_time(lenet, mbit, ranks, traffic):
    """In 8 ms of a 10 ms step, 10 Mbit/s carry 10 kB; DDP on 8 ranks sends 1.75 × 4 × 61,706 bytes."""
    plan = load_plan(FIXTURE, lenet)
    network = replace(plan.network, exchange=replace(plan.network.exchange, cost_s_per_byte=8e-6 / mbit))
    plan = replace(plan, network=network, model=replace(plan.model, step_s=0.009, optimizer_s=0.001))
    assert plan.traffic_for(ranks) == traffic
    assert f"train with --traffic {plan.options['traffic']:g}" in summary(plan)


def test_saving_and_loading_change_nothing(lenet, tmp_path):
    plan = load_plan(FIXTURE, lenet)
    plan.save(tmp_path / "new" / "plan.json")
    assert load_plan(tmp_path / "new" / "plan.json", lenet) == plan
    with pytest.raises(InputError, match="cannot write"):
        plan.save(tmp_path / "new")
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "plan.json"]


def test_a_plan_without_a_network(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    partition(profile_layers(model, torch.ones(1, 2), loss_fn=torch.sum, repeats=1)).save(tmp_path / "plan")
    plan = load_plan(tmp_path / "plan", model)
    assert (plan.piece_bytes, plan.budget, plan.ddp_options(), plan.balance(2)) == (None, None, {}, [1, 1])
    assert "network was not measured" in summary(plan)


def test_another_model_is_refused(lenet):
    with pytest.raises(InputError, match=r"another model: .* shape \[10, 84\] there and \[47, 84\] here"):
        load_plan(FIXTURE, models.build("lenet", (1, 28, 28), 47))
    with pytest.raises(InputError, match="another model: it has no parameter weight"):
        load_plan(FIXTURE, nn.Linear(2, 2))
    with pytest.raises(InputError, match="another model: this model has no parameter"):
        load_plan(FIXTURE, lenet[:-1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda plan: plan.update(format_version=2),
            "format 2, and this decentsgd reads a plan up to format 1",
        ),
        (lambda plan: plan.pop("format_version"), "not a plan"),
        (lambda plan: plan["gossip"].pop("budget"), "gossip.budget is missing"),
        (lambda plan: plan["gossip"].update(budget=1.5), "at most 1"),
        (lambda plan: plan["gossip"].update(piece_bytes="1M"), "piece_bytes should be a whole number"),
        (lambda plan: plan["gossip"].update(piece_bytes=0), "piece_bytes should be above 0"),
        (lambda plan: plan["model"]["layers"][1].update(forward_s=float("nan")), r"layers\[1\].forward_s"),
        (lambda plan: plan["model"].update(layers={}), "model.layers should be a list"),
        (lambda plan: plan.update(network=[]), "network should be an object"),
        (lambda plan: plan["ddp"]["buckets"].pop(), "each of model.gradients once"),
        (lambda plan: plan["ddp"]["buckets"][0].update(size_bytes=1), "not the size of its gradients"),
        (lambda plan: plan.update(stage_balance=[1, 1]), "add up to"),
    ],
)
def test_a_damaged_plan_is_refused_with_the_reason(lenet, tmp_path, damage, message):
    stored = json.loads(FIXTURE.read_text())
    damage(stored)
    (tmp_path / "plan.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match=message):
        load_plan(tmp_path / "plan.json", lenet)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "not JSON"),
        (b'{"format', "not JSON"),
        (b"\x80", "not JSON"),
        (b"[]", "not a plan"),
    ],
)
def test_a_file_that_is_no_plan_is_refused(lenet, tmp_path, content, message):
    if content is not None:
        (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_plan(tmp_path / "plan.json", lenet)


def test_an_older_torch_gets_one_bucket_size_and_a_warning(lenet, monkeypatch):
    monkeypatch.setattr(
        nn.parallel.DistributedDataParallel, "__init__", lambda self, bucket_cap_mb=None: None
    )
    plan = load_plan(FIXTURE, lenet)
    with pytest.warns(UserWarning, match="best single size"):
        assert plan.ddp_options() == {"bucket_cap_mb": plan.ddp.single_cap_bytes / 2**20}


def test_help_needs_neither_torch_nor_mpi():
    code = "import sys, runpy; sys.modules.update(torch=None, mpi4py=None); "
    code += "runpy.run_module('decentsgd.profile', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, "--help"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "--stages K" in done.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model alexnet", "resnet18"),
        ("--stages 0", "at least 1"),
        ("--mod lenet", "unrecognized"),
        ("--out a.png --plot a.png", "two files"),
    ],
)
def test_a_bad_flag_gets_one_line(capsys, flags, message):
    assert profile.main(flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and message in line


def test_plan_suggests_the_profiles_traffic_for_other_ranks(lenet, capsys):
    assert (
        plan_command.main(["--profile", str(FIXTURE), "--ranks", "6", "--schedule", "one-peer", "--json"])
        == 0
    )
    suggested = json.loads(capsys.readouterr().out)["suggested_traffic"]
    assert suggested == load_plan(FIXTURE, lenet).traffic_for(6)
    assert plan_command.main(["--profile", str(FIXTURE), "--ranks", "6", "--schedule", "one-peer"]) == 0
    assert f"6 ranks: --overlap --traffic {suggested:g}" in capsys.readouterr().out
    assert plan_command.main(["--profile", str(FIXTURE), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["suggested_options"] == load_plan(FIXTURE, lenet).options
