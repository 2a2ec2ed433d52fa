"""The examples. Those that need no launcher run on virtual ranks."""

import json
import re
import runpy

import pytest
import torch
from torch import nn

import decentsgd
import decentsgd.training
from launching import ROOT, mpirun

pytestmark = pytest.mark.any_mpi


def example(ranks, name, *arguments):
    job = mpirun(ranks, ROOT / "examples" / name, *arguments)
    assert job.returncode == 0, job.stderr
    return job.stdout


def test_the_loop_from_ddp_learns_and_resumes_from_the_last_epoch_that_all_saved(tmp_path):
    output = example(2, "from_ddp.py", "--out", tmp_path)
    assert float(re.search(r"test accuracy ([\d.]+)", output)[1]) > 95
    straight = torch.load(tmp_path / "model.pt")
    for lost in ("model.pt", "epoch4-rank0.pt", "epoch4-rank1.pt", "epoch3-rank1.pt"):
        (tmp_path / lost).unlink()
    kept = (tmp_path / "epoch2-rank0.pt").stat().st_mtime_ns
    example(2, "from_ddp.py", "--out", tmp_path)
    assert (tmp_path / "epoch2-rank0.pt").stat().st_mtime_ns == kept
    torch.testing.assert_close(torch.load(tmp_path / "model.pt"), straight, rtol=0, atol=0)


def test_a_language_model_is_tuned_and_saved(tmp_path, monkeypatch):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

    words = ["each", "rank", "averages", "with", "its", "neighbours"]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "each"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tiny, text, out = tmp_path / "tiny", tmp_path / "text.txt", tmp_path / "out"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tiny)
    config = GPT2Config(vocab_size=6, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tiny)
    text.write_text(" ".join(words * 100))

    flags = ["--model", tiny, "--text", text, "--out", out, "--lr", 0.01, "--steps", 30, "--autocast"]
    monkeypatch.setattr("sys.argv", ["", *map(str, flags)])
    script = compile((ROOT / "examples/language_model.py").read_text(), "language_model.py", "exec")
    decentsgd.simulate(lambda world: exec(script, {"__name__": "__main__"}), 2)
    model = AutoModelForCausalLM.from_pretrained(out)
    assert model(torch.arange(6)[None]).logits.argmax(dim=-1).tolist() == [[1, 2, 3, 4, 5, 0]]
    assert model.lm_head.weight is model.transformer.wte.weight


def test_the_pipelines_saved_model_is_whole_tied_and_has_learned(tmp_path, monkeypatch):
    program = runpy.run_path(str(ROOT / "examples/pipeline_gossip.py"))
    monkeypatch.setattr("sys.argv", ["", "--steps", "70", "--out", str(tmp_path / "model.pt")])
    decentsgd.simulate(lambda world: program["main"](), 4)
    state = torch.load(tmp_path / "model.pt", weights_only=True)
    assert torch.equal(state["0.weight"], state["4.weight"])

    model = nn.Sequential(*(each if isinstance(each, nn.Module) else each() for each in program["layers"]()))
    model.load_state_dict(state)
    tokens = torch.tensor(
        [[(start + stride * k) % 16 for k in range(9)] for start in range(16) for stride in (1, 2, 3)]
    )
    right = model(tokens[:, :-1]).argmax(-1) == tokens[:, 1:]
    assert right[:, 1:].float().mean() > 0.9


def test_a_rule_and_a_schedule_from_outside_the_package_train(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    method = "--schedule examples.own_method:RandomPairs --algorithm examples.own_method:HeavyBall"
    flags = f"{method} --algorithm-option beta=0.1 --model mlp --epochs 1 --virtual 3 --out"
    assert decentsgd.training.run([*flags.split(), str(tmp_path)]) == 0
    metrics = json.loads((tmp_path / "metrics.jsonl").read_text())
    assert metrics["test_acc"] > 60
    assert metrics["bytes_sent"] == pytest.approx(
        metrics["step"] * 2 * 648_010 * 4, rel=0.02
    )  # a pair a step
