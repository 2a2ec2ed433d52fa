"""`python -m decentsgd.profile`, as a user runs it."""

import json

import pytest

from decentsgd import InputError, models
from decentsgd.graph_manager import load_graph
from decentsgd.profile import parse
from decentsgd.profiling import load_plan
from decentsgd.profiling.command import _check
from launching import ROOT, mpirun

COMMAND = ("-m", "decentsgd.profile", "--device", "cpu")


def test_two_ranks_write_a_plan_and_a_picture(tmp_path):
    flags = "--model mlp --stages 2 --schedule fixed --out plans/mlp.json --plot mlp.svg"
    done = mpirun(2, *COMMAND, *flags.split(), cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    for text in ("Predicted step times", "DDP, planned buckets", "gossip, blocking", "Stages: balance"):
        assert done.stdout.count(text) == 1
    stored = json.loads((tmp_path / "plans/mlp.json").read_text())
    assert stored["network"]["exchange"]["bandwidth_bytes_per_s"] > 0
    plan = load_plan(tmp_path / "plans/mlp.json", models.build("mlp", (1, 28, 28), 10))
    assert plan.gossip.schedule == "fixed" and len(plan.stage_balance) == 2
    assert "message size (bytes)" in (tmp_path / "mlp.svg").read_text()
    ((_, _, link),) = load_graph(tmp_path / "plans/mlp-links.gml", 2).edges(data=True)
    assert link["bandwidth_mbit"] > 0 and link["latency_ms"] > 0


@pytest.mark.any_mpi
def test_one_rank_profiles_the_layers_of_a_users_model(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\ndef build(classes):\n"
        "    return nn.Sequential(nn.Flatten(), nn.Linear(784, classes))\n"
    )
    done = mpirun(1, *COMMAND, "--model", "mine:build", "--plot", "step.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "network was not measured" in done.stdout
    stored = json.loads((tmp_path / "profile.json").read_text())
    assert stored["network"] is None and stored["model"]["trainable_bytes"] == 4 * 7850
    assert (tmp_path / "step.png").read_bytes().startswith(b"\x89PNG")


def test_bad_input_gets_one_message_and_keeps_the_old_plan(tmp_path):
    earlier = (ROOT / "tests/fixtures/profile-v1.json").read_text()
    (tmp_path / "profile.json").write_text(earlier)
    done = mpirun(2, *COMMAND, "--stages", "99", cwd=tmp_path)
    assert done.returncode == 2
    assert done.stderr.count("error: ") == 1 and "--stages" in done.stderr and "Traceback" not in done.stderr
    assert (tmp_path / "profile.json").read_text() == earlier


@pytest.mark.any_mpi
def test_a_plan_replaces_only_a_plan(tmp_path):
    (tmp_path / "config.json").write_text('{"format_version": 1}')
    with pytest.raises(InputError, match="is not a plan"):
        _check(parse(["--out", str(tmp_path / "config.json")]), ranks=1, nodes=1)
