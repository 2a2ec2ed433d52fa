"""`framework_forks.py FOLDER CHECKS CHECKS` runs checks on two ranks of torchrun's agent, and then alone.

Importing the frameworks is slow, so the ranks are forks of one process that has imported them.
"""

import runpy
import sys
from pathlib import Path

import lightning  # noqa: F401
import peft  # noqa: F401
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from transformers import GPT2LMHeadModel, Seq2SeqTrainer  # noqa: F401


def run(folder, checks):
    sys.argv[1:] = [str(folder), *checks.split()]
    runpy.run_path(str(Path(__file__).with_name("framework_checks.py")), run_name="__main__")


if __name__ == "__main__":
    root, on_two_ranks, alone = sys.argv[1:]
    meeting = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    config = LaunchConfig(1, 1, 2, run_id="checks", max_restarts=0, start_method="fork", **meeting)
    elastic_launch(config, run)(Path(root, "two"), on_two_ranks)
    run(Path(root, "one"), alone)
