"""What the second release stored must go on to the result that the release gave."""

import json
import shutil

import pytest
import torch

import release_2
import toys
from decentsgd.graph_manager import restore_schedule

ON_A_DIFFERENCE_WIRE = {"streamed", "link-aware"}
REPLACED = {"traffic"}  # its method scaled the learning rate


def close(name):
    """That wire rotates in float32, and Intel's and AMD's matrix products round differently."""
    return {"rtol": 1e-5, "atol": 1e-6} if name in ON_A_DIFFERENCE_WIRE else {"rtol": 1e-7, "atol": 1e-9}


def about(line, name):
    """Such rounding can flip one of a tiny model's codes. That keeps the mean, but moves the ranks' models.

    Noise in the rotation's last bits moves the loss by up to 1e-5 of itself, and the disagreement by 17 %.
    """
    loose = {"train_loss": 3e-5, "disagreement": 0.3} if name in ON_A_DIFFERENCE_WIRE else {}
    return {key: pytest.approx(value, rel=loose.get(key, 1e-7)) for key, value in line.items()}


@pytest.mark.parametrize("name", sorted(release_2.RUNS.keys() - REPLACED))
def test_a_run_ends_as_in_the_release(tmp_path, capsys, name):
    finished, out = release_2.FOLDER / "runs" / name, tmp_path / "run"
    shutil.copytree(finished, out, ignore=shutil.ignore_patterns("model.pt", "config.json"))
    assert release_2.train(f"{release_2.RUNS[name]} {release_2.LENGTH}", out) == 0
    assert "resuming after step 13" in capsys.readouterr().out
    torch.testing.assert_close(toys.weights(out), toys.weights(finished), **close(name))
    lines, expected = toys.untimed(out), toys.untimed(finished)
    if "--log-every" in release_2.RUNS[name]:  # the release did not count what logging sends
        assert lines[-1].pop("bytes_sent") > expected[-1].pop("bytes_sent")
    assert lines == [about(line, name) for line in expected]
    ours, theirs = (json.loads((folder / "config.json").read_text()) for folder in (out, finished))
    assert ours["changes"] == theirs["changes"]


@pytest.mark.virtual(release_2.RANKS)
@pytest.mark.parametrize("name", sorted(release_2.GOSSIPS.keys() - REPLACED))
def test_a_gossip_ends_as_in_the_release(comm, name):
    stored = torch.load(release_2.FOLDER / f"gossip/{name}.pt", weights_only=True)[comm.rank]
    model, optimizer, gossip = release_2.start(name)
    with gossip:
        gossip.load_state_dict(stored["half"])
        release_2.advance(model, optimizer, gossip, comm.rank, release_2.STEPS)
    torch.testing.assert_close(dict(model.state_dict()), stored["end"], **close(name))
    assert gossip.bytes_sent == stored["bytes_sent"]


def test_a_run_under_traffic_goes_on_under_the_new_method(tmp_path, capsys):
    finished, out = release_2.FOLDER / "runs/traffic", tmp_path / "run"
    shutil.copytree(finished, out, ignore=shutil.ignore_patterns("model.pt"))
    assert release_2.train(f"{release_2.RUNS['traffic']} {release_2.LENGTH}", out) == 0
    assert "resuming after step 13" in capsys.readouterr().out
    torch.testing.assert_close(toys.weights(out), toys.weights(finished), rtol=0, atol=0.01)
    state = torch.load(toys.checkpoints(out)[-1] / "rank-1.pt", weights_only=True)
    assert state["mixer"]["steps"] == 16
    assert {each["step"].item() for each in state["local_step"]["optimizer"]["state"].values()} == {16}


@pytest.mark.virtual(release_2.RANKS)
def test_a_gossip_under_traffic_keeps_its_weights_and_goes_on_under_the_new_method(comm):
    stored = torch.load(release_2.FOLDER / "gossip/traffic.pt", weights_only=True)[comm.rank]["half"]
    model, optimizer, gossip = release_2.start("traffic")
    gossip.load_state_dict(stored)
    torch.testing.assert_close(dict(model.named_parameters()), stored["parameters"], rtol=0, atol=0)
    assert (gossip.steps, gossip.bytes_sent) == (release_2.HALF, stored["bytes_sent"])
    release_2.advance(model, optimizer, gossip, comm.rank, 60)
    assert gossip.bytes_sent > stored["bytes_sent"]


@pytest.mark.parametrize("name", release_2.SCHEDULES)
def test_a_schedule_has_the_rounds_of_the_release(name):
    stored = json.loads((release_2.FOLDER / f"schedules/{name}.json").read_text())
    schedule = restore_schedule(stored["state"])
    assert [[list(map(list, r.arcs)) for r in schedule.rounds_at(t)] for t in range(12)] == stored["arcs"]
