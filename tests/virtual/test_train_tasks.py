"""Tasks, runs counted in steps, and the methods that save bytes, through `train`."""

import json
import math
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import decentsgd
import toys
from decentsgd import training
from decentsgd.training import exporting
from launching import ROOT


class Line(training.Task):
    """Regression on dicts of inputs, with no metric that the package knows."""

    def __init__(self, slope=2.0):
        x = torch.randn(80, 1)
        pairs = [({"x": each}, slope * each) for each in x]
        self.train, self.test = pairs[:64], pairs[64:]

    def build_model(self):
        model = nn.Linear(1, 1, bias=False)
        model.register_forward_pre_hook(lambda _, inputs: inputs[0]["x"])
        return model

    def loss(self, output, target):
        return (output - target).square().mean()

    def metrics(self, output, target):
        return {"error": (output - target).abs(), "loss": self.loss(output, target)}


def run(out, *flags, expect=0):
    assert training.run(["--virtual", "2", "--out", out, *flags]) == expect
    return out


def test_a_users_task_logs_its_own_metrics(tmp_path):
    flags = ["--task", f"{__name__}:Line", "--task-option", "slope=3", "--batch-size", "3", "--lr", "0.01"]
    last = toys.metrics(run(tmp_path, *flags, "--epochs", "2"))[-1]
    with decentsgd.data.on_demand.seeded(0):
        x = torch.stack([inputs["x"] for inputs, _ in Line().test])
    errors = ((toys.weights(tmp_path)["weight"] - 3) * x).numpy()
    assert (last["test_error"], last["test_loss"]) == pytest.approx(
        (abs(errors).mean(), (errors**2).mean()), 1e-4
    )
    assert {"train_error", "train_loss", "local_test_error"} < last.keys() and "test_acc" not in last


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--task {__name__}:Line --model mlp", "--model has no effect"),
        (f"--task {__name__}:Line --task-option slop=1", "its options are: slope"),
        (f"--task {__name__}:Line --split dirichlet:0.1", "needs the task's `groups`"),
        ("--task toys:plain", "not a decentsgd.training.Task"),
        ("--task language --model lenet", "the data is text"),
        ("--task language --dataset nowhere.txt", "nowhere.txt was not found"),
        ("--model gpt", "a model of text"),
        ("--algorithm ddp", "cannot run on virtual ranks"),
        ("--survive", "survive needs MPI"),
        ("--steps 5 --epochs 2", "--epochs has no effect with --steps"),
        ("--algorithm diloco --algorithm-option bit=4", "its options are: period, lr, momentum, bits"),
        ("--algorithm local-sgd --traffic 0.1 --algorithm-option period=3", "traffic sets the period"),
    ],
)
def test_what_does_not_fit_is_refused(tmp_path, capsys, flags, message):
    run(tmp_path / "run", *flags.split(), expect=2)
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_the_language_task_learns_the_users_text_and_its_model_can_be_rebuilt(tmp_path):
    (text := tmp_path / "text.txt").write_text((ROOT / "README.md").read_text() * 3)
    flags = ["--task", "language", "--dataset", text, "--task-option", "context=16", "--steps", "40"]
    last = toys.metrics(run(tmp_path / "run", *flags, "--traffic", "0.05"))[-1]
    assert last["test_loss"] < 4 and last["test_perplexity"] == pytest.approx(math.exp(last["test_loss"]))
    decentsgd.models.build("gpt", (16,), 256).load_state_dict(toys.weights(tmp_path / "run"))


def test_a_hugging_face_model_is_fine_tuned_and_loads_back(tmp_path):
    import tokenizers
    import transformers

    words = {word: index for index, word in enumerate(["one", "two", "three", "four"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "tiny")
    config = transformers.GPT2Config(vocab_size=4, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path / "tiny")
    (tmp_path / "text.txt").write_text("one two three four\n" * 200)
    flags = [
        "--task",
        "language",
        "--model",
        tmp_path / "tiny",
        "--dataset",
        tmp_path / "text.txt",
        "--lr",
        "0.02",
    ]
    run(tmp_path / "long", *flags, expect=2)
    out = run(tmp_path / "run", *flags, "--task-option", "context=8", "--steps", "40")
    assert toys.metrics(out)[-1]["test_loss"] < 0.5 * math.log(4)
    assert exporting.main([str(out), str(tmp_path / "hf")]) == 2
    assert exporting.main([str(out), str(tmp_path / "hf"), "--model", str(tmp_path / "tiny")]) == 0
    model.load_state_dict(toys.weights(out))
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    torch.testing.assert_close(exported.state_dict(), model.state_dict())
    assert len(transformers.AutoTokenizer.from_pretrained(tmp_path / "hf").tokenize("one two")) == 2


def test_steps_evaluate_log_and_save_only_as_asked_and_change_nothing(tmp_path):
    flags = [*toys.FLAGS[:-2], "--lr-schedule", "cosine", "--overlap"]
    by_epochs = run(tmp_path / "epochs", *flags, "--epochs", "2")
    plain = run(tmp_path / "plain", *flags, "--steps", "30")
    watched = run(tmp_path / "watched", *flags, "--steps", "30", "--eval-every", "20", "--log-every", "5")
    assert [line["step"] for line in toys.metrics(plain)] == [30] and len(toys.checkpoints(plain)) == 1
    assert [(line["step"], line["epoch"]) for line in toys.metrics(watched)] == [(20, 20 / 15), (30, 2)]
    torch.testing.assert_close(toys.weights(watched), toys.weights(plain), rtol=0, atol=0)
    torch.testing.assert_close(toys.weights(by_epochs), toys.weights(plain))
    steps = [json.loads(line) for line in (watched / "steps.jsonl").read_text().splitlines()]
    first_epoch = toys.metrics(by_epochs)[0]
    assert [line["step"] for line in steps] == [5, 10, 15, 20, 25, 30]
    assert sum(line["train_loss"] for line in steps[:3]) / 3 == pytest.approx(first_epoch["train_loss"])
    assert steps[2]["disagreement"] == pytest.approx(first_epoch["disagreement"])


@pytest.mark.parametrize(
    "flags",
    [
        "--traffic 0.2",
        "--traffic 0.2 --overlap --delay 2 --optimizer adamw --lr 0.03",
        "--traffic 0.2 --overlap --stages 2 --microbatches 1",
        "--wire diff4 --outer-lr 0.8 --outer-momentum 0.5 --outer-every 4 --drift 0.1 --budget 0.5",
        "--algorithm local-sgd --traffic 0.3",
        "--algorithm diloco --algorithm-option period=3 --algorithm-option bits=4",
        "--algorithm sparseloco --algorithm-option period=3",
        "--algorithm powersgd",
    ],
)
def test_a_run_that_saves_bytes_learns_and_resumes_to_the_same_bits(tmp_path, flags):
    flags = [
        *toys.FLAGS[:-2],
        "--virtual",
        "4",
        "--steps",
        "25",
        "--checkpoint-every",
        "13",
        "--log-every",
        "4",
        *flags.split(),
    ]
    straight = run(tmp_path / "straight", *flags)
    shutil.rmtree(toys.checkpoints(out := shutil.copytree(straight, tmp_path / "resumed"))[-1])
    toys.assert_same_run(run(out, *flags, "--resume"), straight)
    assert toys.metrics(out)[-1]["test_acc"] > 50

    def logged(folder):
        lines = map(json.loads, (folder / "steps.jsonl").read_text().splitlines())
        return [(line["step"], line["train_loss"], line["bytes_sent"]) for line in lines]

    assert logged(out) == logged(straight)


def test_a_run_does_not_import_the_compiler(tmp_path):
    script = (
        "import sys; from decentsgd.training import run;"
        "flags = '--task quadratic --virtual 2 --optimizer adamw --resume --out . --steps'.split();"
        "sys.exit(run([*flags, 1]) or run([*flags, 2]) or 'torch._dynamo' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=200)
