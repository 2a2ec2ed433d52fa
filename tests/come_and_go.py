"""Processes that join a job on loopback. They fork from one server, which has imported torch."""

import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn

import decentsgd
import decentsgd.training

EXAMPLES, STEPS = 64, 400
_steps = itertools.count()
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["decentsgd.training.job.run", "decentsgd.integrations.transformers"])


def note(**figures):
    with open(f"notes-{os.getpid()}", "a") as file:
        file.write(json.dumps(figures) + "\n")


def pace():
    """Until the test lets a job run to its end, it slows down, so that a late process still finds it."""
    time.sleep(0 if Path("hurry").exists() else 0.01 if next(_steps) < 150 else 0.3)


class Line(decentsgd.training.Task):
    """Fits y = 2x + 1, and notes the examples of each step."""

    def __init__(self):
        self.train = self.test = [(torch.tensor([k / EXAMPLES]), torch.tensor(k)) for k in range(EXAMPLES)]

    def build_model(self):
        return nn.Linear(1, 1)

    def loss(self, output, target):
        if torch.is_grad_enabled():
            note(examples=target.tolist())
            pace()
        return (output[:, 0] - 2 * target / EXAMPLES - 1).square().mean()


def train(*flags):
    sys.exit(decentsgd.training.run(["--task", "come_and_go:Line", "--device", "cpu", *flags]))


def with_trainer(address, out):
    from transformers import TrainerCallback, TrainingArguments

    from decentsgd.integrations.transformers import GossipTrainer

    class Model(nn.Linear):
        def forward(self, x):
            note(examples=x.long().tolist())
            pace()
            return {
                "loss": (super().forward(x[:, None] / EXAMPLES)[:, 0] - 2 * x / EXAMPLES - 1).square().mean()
            }

    class Noting(TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            note(step=state.global_step, lr=optimizer.param_groups[0]["lr"], count=trainer.gossip.shard[1])

    decentsgd.init(meet=address, min_ranks=1, device="cpu")
    settings = {"learning_rate": 0.1, "logging_steps": 50, "save_steps": 200, "disable_tqdm": True}
    args = TrainingArguments(out, max_steps=STEPS, use_cpu=True, report_to="none", **settings)
    rows = [{"x": float(k)} for k in range(EXAMPLES)]
    trainer = GossipTrainer(model := Model(1, 1), args, train_dataset=rows, callbacks=[Noting()])
    trainer.train()
    note(model=[model.weight.item(), model.bias.item()])


def _in_folder(folder, program, *arguments):
    os.chdir(folder)
    output = os.open(f"output-{os.getpid()}", os.O_WRONLY | os.O_CREAT)
    os.dup2(output, 1)
    os.dup2(output, 2)
    torch.set_num_threads(1)
    program(*arguments)


class Rank:
    def __init__(self, folder, program, *arguments):
        self.folder, self.process = (
            folder,
            FORKS.Process(target=_in_folder, args=(folder, program, *arguments)),
        )
        self.process.start()

    def _text(self, kind):
        path = self.folder / f"{kind}-{self.process.pid}"
        return path.read_text() if path.exists() else ""

    @property
    def output(self):
        return self._text("output")

    def notes(self, key):
        lines = map(json.loads, self._text("notes").split("\n")[:-1])
        return [line[key] for line in lines if key in line]

    def wait_for(self, condition):
        deadline = time.monotonic() + 180
        while not condition():
            assert time.monotonic() < deadline and (self.process.is_alive() or condition()), self.output
            time.sleep(0.02)

    def take_steps(self, count):
        """The examples of its next steps."""
        start = len(self.notes("examples"))
        self.wait_for(lambda: len(self.notes("examples")) >= start + count)
        return self.notes("examples")[start : start + count]

    def end(self):
        self.wait_for(lambda: not self.process.is_alive())
        return self.process.exitcode


class Job:
    def __init__(self, folder):
        self.folder, self._ranks = folder, []
        command = [sys.executable, "-m", "decentsgd.meet", "127.0.0.1:0"]
        self._point = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.address = self._point.stdout.readline().split()[-1]

    def start(self, program, *arguments):
        self._ranks.append(Rank(self.folder, program, *arguments))
        return self._ranks[-1]

    def kill_point(self):
        self._point.kill()

    def hurry(self):
        (self.folder / "hurry").touch()

    def close(self):
        for process in (*(rank.process for rank in self._ranks), self._point):
            process.kill()
        self._point.communicate()
