"""examples/nanogpt.py, on processes that are really killed."""

import multiprocessing
import os
import re
import runpy
import sys

import numpy as np
import pytest
import torch

from launching import ROOT
from meeting import PATIENCE_S, SECRET, Point, until

pytestmark = [pytest.mark.any_mpi, pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch 2.9")]


def machine(log, flags):
    os.environ |= {"DECENTSGD_SECRET": SECRET.decode(), "CUDA_VISIBLE_DEVICES": ""}
    sys.argv, sys.stdout = ["nanogpt.py", *flags.split()], open(log, "w", buffering=1)  # noqa: SIM115
    torch.set_num_threads(1)
    torch.manual_seed(0)
    runpy.run_path(str(ROOT / "examples/nanogpt.py"), run_name="__main__")


def test_it_outlives_a_death_takes_a_newcomer_and_resumes(tmp_path):
    for name in ("train.bin", "val.bin"):
        (np.arange(500) * 7 % 40).astype("<u2").tofile(tmp_path / name)
    context, point, started = multiprocessing.get_context("forkserver"), Point(), []
    context.set_forkserver_preload(["decentsgd.gossip", "torch._dynamo"])
    flags = f"--meet {point.address} --data {tmp_path} --vocab 40 --context 8 --width 32 --layers 1"

    def start(name, steps=10**6):
        (tmp_path / f"{name}.log").write_text("")
        own = f"{flags} --traffic 0.2 --lr 0.02 --save-every 10 --steps {steps} --out {tmp_path / name}"
        started.append(process := context.Process(target=machine, args=(tmp_path / f"{name}.log", own)))
        process.start()
        return process

    def said(name, pattern):
        return until(lambda: re.search(pattern, (tmp_path / f"{name}.log").read_text()))

    try:
        first, doomed = start("first"), start("doomed")
        said("first", "machines: 2")
        doomed.kill()
        alone_at = int(said("first", r"step (\d+).*machines: 1")[1])
        newcomer = start("newcomer")
        assert int(said("newcomer", r"starting at step (\d+)\n")[1]) >= alone_at
        said("newcomer", "machines: 2")
        for process in (first, newcomer):
            process.kill()
            process.join()
        names = "doomed", "newcomer"
        newest = torch.load(tmp_path / "newcomer/checkpoint.pt")["steps"]
        for process in [start(name, newest + 30) for name in names]:
            process.join(PATIENCE_S)
            assert process.exitcode == 0
    finally:
        for process in started:
            process.kill()
        point.stop()
    assert [int(said(name, r"starting at step (\d+)")[1]) for name in names] == [newest, newest]
    assert float(said("doomed", r"done: validation loss ([\d.]+)")[1]) < 0.5
    torch.testing.assert_close(*(torch.load(tmp_path / name / "model.pt") for name in names), rtol=0, atol=0)
