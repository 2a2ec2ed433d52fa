"""The recipe and the files of language models, through `train`."""

import pytest

from decentsgd.training import run
from decentsgd.training.job.optimizing import LocalStep

TOY = "--dataset toys:blobs --model mlp --batch-size 4"


def train(out, flags, expect=0):
    assert run([*f"--device cpu --virtual 1 --resume {flags}".split(), "--out", out]) == expect
    return out


@pytest.fixture
def rates(monkeypatch):
    seen, step = [], LocalStep.__call__
    monkeypatch.setattr(LocalStep, "__call__", lambda *given: seen.append(given[3]) or step(*given))
    return seen


def test_wsd_warms_up_holds_and_decays(tmp_path, rates):
    train(tmp_path, f"{TOY} --lr 0.008 --lr-schedule wsd --steps 40")
    assert rates == pytest.approx([0, 0.004, *[0.008] * 30, *(0.001 * left for left in range(8, 0, -1))])


def test_the_decay_of_wsd_moves_with_the_end_of_a_resumed_run(tmp_path, rates, capsys):
    for steps in (4, 8):
        train(
            tmp_path, f"{TOY} --lr 0.04 --lr-schedule wsd --warmup-steps 2 --decay-share 0.5 --steps {steps}"
        )
    assert rates == pytest.approx([0, 0.02, 0.04, 0.02, 0.04, 0.03, 0.02, 0.01])
    assert "the learning rate rises again" in capsys.readouterr().out


def test_muon_resumes_exactly_and_needs_a_hidden_matrix(tmp_path, capsys):
    flags = f"{TOY} --optimizer muon --steps"
    straight = train(tmp_path / "straight", f"{flags} 4")
    train(tmp_path / "resumed", f"{flags} 2")
    assert (train(tmp_path / "resumed", f"{flags} 4") / "model.pt").read_bytes() == (
        straight / "model.pt"
    ).read_bytes()
    train(tmp_path / "flat", "--dataset toys:blobs --model toys:plain --optimizer muon", expect=2)
    assert "toys:plain has none" in capsys.readouterr().err
