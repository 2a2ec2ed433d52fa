import re

import pytest

from decentsgd import InputError
from decentsgd.training.options.command_line import parse, parse_experiment
from launching import ROOT


@pytest.fixture
def read(tmp_path):
    def read(text, flags="", encoding="utf-8"):
        (tmp_path / "study.toml").write_bytes(text.encode(encoding))
        return parse_experiment(["--config", str(tmp_path / "study.toml"), *flags.split()])

    return read


def test_a_file_as_windows_saves_it_means_what_its_flags_do(read):
    text = """batch-size = 4
    weight_decay = 1e-4  # a comment
    steps = 1e3
    overlap = true
    nesterov = false
    amp = true
    lr_schedule = 'step'
    lr-milestones = [3, 5]
    [algorithm-option]
    gamma = 0.2"""
    flags = "--batch-size 4 --weight-decay 1e-4 --steps 1000 --overlap --amp --lr-schedule step "
    expected = parse((flags + "--lr-milestones 3,5 --algorithm-option gamma=0.2").split())
    assert read(text.replace("\n", "\r\n"), encoding="utf-8-sig").requests == [expected]


def test_flags_win(read):
    text = "lr = 1\nsteps = 9\ngraph = 'ring'\ntask-option = {a = 1, b = 2}"
    (request,) = read(text, "--lr 2 --epochs 3 --task-option b=5 --algorithm allreduce").requests
    options = request.options
    assert (options.lr, options.steps, options.epochs) == (2, None, 3)
    assert dict(options.task_option) == {"a": 1, "b": 5}
    assert "graph has no effect with --algorithm allreduce" in request.notes[0]


def test_a_sweep_is_its_cases_times_its_axes(read):
    text = """graph = 'ring'
    [sweep]
    seed = [0, 1]
    budget = [0.5, 1]
    [[case]]
    name = '../a'
    lr = 0.5
    [[case]]
    algorithm = 'allreduce'"""
    runs = {request.options.out: request.options for request in read(text, "--seed 7 --out o").requests}
    assert {out: (o.seed, o.record()["budget"], o.lr, o.resume) for out, o in runs.items()} == {
        "o/%2E.%2Fa,seed=7,budget=0.5": (7, 0.5, 0.5, True),
        "o/%2E.%2Fa,seed=7,budget=1.0": (7, 1, 0.5, True),
        "o/algorithm=allreduce,seed=7": (7, None, 0.03, True),
    }
    assert len(read(text).requests) == 6


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "unknown key 'epoch'; did you mean epochs?"),
        ("lr = 'fast'", "lr: expected a number above 0, not 'fast'"),
        ("lr = true", "lr takes a value"),
        ("steps = 1.5", "steps: expected a whole number"),
        ("overlap = 'no'", "overlap must be true or false"),
        ("seed = [1, 2]", "put the list under [sweep]"),
        ("graph = ring", "is not TOML"),
        ("batch-size = 1\nbatch_size = 2", "given twice"),
        ("algorithm = 'ddp'\ngraph = 'ring'", "graph has no effect with --algorithm ddp, which"),
        ("link-mbit = 10", "without --virtual"),
        ("steps = 5\nuntil = 'loss=1'", "no --eval-every"),
        ("until = 'bleu=1'", "say which way bleu goes"),
        ("[sweep]\nlr = 1", "must be a list"),
        ("[sweep]\nseed = []", "must be a list"),
        ("[case]\nlr = 1", "double brackets"),
        ("[[case]]\nname = 'a'\nlr = 1\n[[case]]\nname = 'A'", "its own name"),
        (f"[sweep]\nseed = {list(range(101))}\nepochs = {list(range(1, 101))}", "the limit is 10,000"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(read, text, message):
    with pytest.raises(InputError, match=f"{re.escape(message)}"):
        read(text)


@pytest.mark.parametrize("name", ["heterogeneity", "language", "relaysgd"])
def test_the_shipped_configs_are_read(name):
    assert len(parse_experiment(["--config", str(ROOT / f"examples/configs/{name}.toml")]).requests) == 12
