"""The flags that go with --meet, and the folder that a rank takes."""

import subprocess
import sys

import pytest

from decentsgd import storage
from decentsgd.errors import InputError
from decentsgd.training.options import meet
from decentsgd.training.options.command_line import parse

MEET = "--meet 127.0.0.1:1 --steps 10 --out run"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--meet 127.0.0.1:1 --out run", "needs --steps"),
        ("--meet 127.0.0.1:1 --steps 10", "needs --out"),
        ("--min-ranks 3", "--min-ranks has no effect without --meet"),
        (f"{MEET} --survive", "--survive has no effect with --meet"),
        *(
            (f"{MEET} {flags}", f"--meet cannot go with .*{flags.split()[-2:][0]}")
            for flags in (
                "--algorithm ddp",
                "--task quadratic",
                "--graph ring --rotate 2",
                "--schedule package.module:factory",
                "--stages 2",
                "--sites 2",
                "--async",
                "--virtual 2",
                "--algorithm leader --leader-every 2",
                "--eval-every 5 --until acc=50",
            )
        ),
        (f"{MEET} --graph {__file__}", "cannot go with the graph file"),
    ],
)
def test_what_cannot_work_is_refused(flags, message):
    with pytest.raises(InputError, match=message):
        parse(flags.split())


def test_machines_may_differ_only_in_what_is_their_own():
    def common(flags):
        return meet.common_flags(parse(f"{MEET} {flags}".split()).options.record())

    assert common("--device cpu --workers 2 --checkpoint-every 3 --tensorboard --timeout 5") == common("")
    for flags in ("--lr 0.5", "--eval-every 2", "--log-every 2", "--seed 1", "--batch-size 3"):
        assert common(flags) != common("")


def test_a_rank_takes_the_free_folder_with_the_newest_checkpoint(tmp_path):
    def another_process_takes():
        program = (
            "import sys, decentsgd.storage as s; print(s.free_folder(sys.argv[1], 'step-*').__enter__())"
        )
        return subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True).strip()

    with storage.free_folder(str(tmp_path), "step-*") as mine:
        assert (mine, another_process_takes()) == (str(tmp_path), str(tmp_path / "extra-1"))
    for checkpoint in ("step-9", "extra-1/step-10", "extra-2/step-notes"):
        (tmp_path / checkpoint).mkdir(parents=True)
    with storage.free_folder(str(tmp_path), "step-*") as mine:
        assert (mine, another_process_takes()) == (str(tmp_path / "extra-1"), str(tmp_path))
