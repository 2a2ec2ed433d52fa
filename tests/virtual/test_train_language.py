"""The recipe and the files of language models, through `train`."""

import math

import numpy as np
import pytest
import torch

import toys
from decentsgd import models
from decentsgd.training import exporting, run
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


def test_muon_needs_a_hidden_matrix(tmp_path, capsys):
    train(tmp_path / "flat", "--dataset toys:blobs --model toys:plain --optimizer muon", expect=2)
    assert "toys:plain has none" in capsys.readouterr().err


def token_flags(folder):
    """Each token is its predecessor plus 7, modulo 40."""
    folder.mkdir()
    for name, count in (("train_0.bin", 130), ("train_1.bin", 70), ("val.bin", 50)):
        (np.arange(count) * 7 % 40).astype("<u2").tofile(folder / name)
    sizes = " ".join(f"--task-option {each}" for each in ("context=8", "layers=1", "width=24", "heads=3"))
    return f"--task language --dataset {folder} {sizes}"


def test_token_files_are_learned_and_resume_exactly_but_only_on_the_same_tokens(tmp_path, capsys):
    flags = f"{token_flags(tmp_path / 'data')} --virtual 2 --optimizer muon --lr 0.03 --lr-schedule constant"
    straight = train(tmp_path / "straight", f"{flags} --steps 14")
    assert toys.metrics(straight)[-1]["test_loss"] < 0.5 * math.log(40)
    for steps in (4, 14):
        resumed = train(tmp_path / "resumed", f"{flags} --steps {steps}")
    torch.testing.assert_close(toys.weights(resumed), toys.weights(straight), rtol=0, atol=0)
    np.zeros(70, "<u2").tofile(tmp_path / "data" / "train_1.bin")
    train(resumed, f"{flags} --steps 20", expect=2)
    assert "cannot resume with another data" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["gpt", "gpt-124m"])
def test_transformers_loads_the_export_with_equal_logits(tmp_path, capsys, name):
    transformers = pytest.importorskip("transformers")
    out = train(tmp_path / "run", f"{token_flags(tmp_path / 'data')} --model {name} --lr 0.05 --steps 4")
    assert exporting.main([str(out), str(tmp_path / "hf")]) == 0
    ours, tokens = models.build(name, (8,), 40, layers=1, width=24, heads=3), torch.randint(40, (3, 8))
    ours.load_state_dict(toys.weights(out))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(theirs(tokens).logits, ours(tokens), rtol=0, atol=1e-5)
    assert exporting.main([str(out), str(tmp_path / "hf")]) == 2
    assert "not an empty folder" in capsys.readouterr().err
