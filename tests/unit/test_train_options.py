import re
import subprocess
import sys

import pytest

from decentsgd import InputError, algorithms
from decentsgd.training.options.command_line import help_text, parse
from decentsgd.training.options.declared import FLAGS, flag


def options(line):
    return parse(line.split()).options


def test_values_are_read_with_their_types():
    chosen = options(
        "--algorithm choco --algorithm-option compressor=qsgd:8 --algorithm-option gamma=0.2 --amp "
        "--lr-schedule step --lr-milestones 3,5 --model vgg --optimizer adamw"
    ).record()
    assert chosen["algorithm_option"] == {"compressor": "qsgd:8", "gamma": 0.2}
    assert (chosen["amp"], chosen["lr_milestones"], chosen["model"]) == ("bf16", [3, 5], "VGG")
    assert (chosen["lr"], chosen["momentum"]) == (0.001, None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--epoc 3", "did you mean --epochs"),
        ("--overlpa", "did you mean --overlap"),
        ("--overlap yes", "'yes' follows no flag"),
        ("--lr", "--lr: expected one argument"),
        ("--lr nan", "--lr: expected a number above 0"),
        ("--budget 1.5", "at most 1"),
        ("--batch-size 0", "at least 1"),
        ("--seed -1", "from 0 to"),
        ("--model alexnet", "lenet"),
        ("--algorithm matcha", "use --schedule matcha"),
        ("--split dirichlet", "dirichlet:0.1"),
        ("--algorithm-option gamma", "KEY=VALUE"),
        ("--resume", "--resume needs --out"),
        ("--stages 2 --algorithm ddp", "cannot be cut"),
        ("--stages 2 --survive", "--survive cannot go with --stages"),
        ("--algorithm ps --survive", "--survive cannot go with --algorithm ps"),
        ("--stages 2 --balance 1,2,3", "lists 3 stages"),
        ("--warmup-epochs 1 --warmup-from 1", "below --lr"),
    ],
)
def test_a_bad_flag_is_named(line, message):
    with pytest.raises(InputError, match=re.escape(message)):
        options(line)


@pytest.mark.parametrize(
    "line",
    [
        "--graph ring --algorithm allreduce",
        "--overlap --algorithm ddp",
        "--wire bf16 --algorithm ps",
        "--plan plan.json --algorithm ring-allreduce",
        "--leader-every 2",
        "--rotate 2",
        "--momentum 0.5 --optimizer adam",
        "--nesterov --momentum 0",
        "--lr-milestones 3",
        "--warmup-from 0.001",
        "--microbatches 2",
        "--backend gloo",
    ],
)
def test_a_flag_without_effect_is_refused(line):
    with pytest.raises(InputError, match=f"^{line.split()[0]} has no effect with|on the complete"):
        options(line)


def test_help_loads_neither_torch_nor_mpi():
    script = (
        "import sys; from decentsgd import training; code = training.run(['--help']);"
        "sys.exit(code or any(name in sys.modules for name in ('torch', 'mpi4py.MPI')))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "--checkpoint-every STEPS" in done.stdout


def test_help_lists_every_flag():
    listed = re.findall(r"^  (--[\w-]+)", help_text(), re.MULTILINE)
    assert [field.name for field in FLAGS if flag(field.name) not in listed] == []


@pytest.mark.parametrize("name", algorithms.RULES)
def test_what_the_table_says_of_a_rule_without_torch_is_true(name):
    assert algorithms.build(name).uses_loss == algorithms.RULES[name].uses_loss
